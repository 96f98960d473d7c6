"""Reads the text of a program that XLA compiled for a GPU: which kernels it starts, and what each moves."""

import json
import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Kind = Literal["product", "attention", "all-reduce", "gather or scatter", "other"]

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.+?) ([a-z][a-z-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_NO_KERNEL = {
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "partition-id",
    "replica-id",
    "tuple",
}
_SLICES = {"slice", "dynamic-slice", "gather"}


class Kernel(NamedTuple):
    kind: Kind
    source: str  # the path of modules and functions that it came from
    bytes: float  # read and written
    flops: float = 0.0
    dtype: str = ""  # of a product's operands
    runs: int = 1
    loop: str = ""  # the outermost loop of unknown length that it is in; `runs` counts one turn of such loops


class _Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: list[str]
    attributes: str
    is_root: bool

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def callee(self, role: str) -> str:
        return self.attribute(rf"\b{role}=%?([\w.-]+)")


_Computation = dict[str, _Instruction]


def read_kernels(text: str) -> list[Kernel]:
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            root, name, shape, operation, inside, attributes = found.groups()
            operands = [inside] if operation == "parameter" else re.findall(r"%([\w.-]+)", inside)
            current[name] = _Instruction(name, shape, operation, operands, attributes, bool(root))
    return list(_kernels_of(computations[entry], computations))


def _kernels_of(body: _Computation, computations: dict[str, _Computation]) -> Iterator[Kernel]:
    for instruction in body.values():
        operation = instruction.operation
        if operation == "while":
            turns = instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"')
            for kernel in _kernels_of(computations[instruction.callee("body")], computations):
                if turns:
                    yield kernel._replace(runs=kernel.runs * int(turns))
                else:
                    yield kernel._replace(loop=instruction.name)
        elif operation == "call":
            yield from _kernels_of(computations[instruction.callee("to_apply")], computations)
        elif operation == "async-start":
            yield from _kernels_of(computations[instruction.callee("calls")], computations)
        elif operation == "conditional":
            raise ValueError(f"{instruction.name} is a branch, and which way it goes is not known.")
        elif operation not in _NO_KERNEL and not operation.endswith("-done"):
            yield _kernel(instruction, body, computations)


def _kernel(instruction: _Instruction, body: _Computation, computations: dict[str, _Computation]) -> Kernel:
    source, target = instruction.attribute(r'op_name="([^"]*)"'), instruction.attribute(r'call_target="([^"]*)"')
    inputs = [body[name].shape for name in instruction.operands]
    read = sum(map(_bytes, inputs))
    if instruction.operation == "fusion":
        inside = computations[instruction.callee("calls")]
        for inner in inside.values():  # a library's call, on slices where they lie
            if inner.operation == "custom-call":
                return _kernel(inner, inside, computations)
        return Kernel("other", source, _fusion_bytes(inside))
    if target.startswith("__cublas"):
        (_, output), (dtype, left) = _arrays(instruction.shape)[0], _arrays(inputs[0])[0]  # the rest is workspace
        summed_axes = json.loads(instruction.attribute(r'"lhs_contracting_dimensions":(\[.*?\])'))
        flops = 2.0 * math.prod(output) * math.prod(left[int(axis)] for axis in summed_axes)
        return Kernel("product", source, read + _bytes(instruction.shape, count=1), flops, dtype)
    if target.startswith("__cudnn$fmha"):
        return Kernel("attention", source, read + _bytes(instruction.shape))
    if instruction.operation.startswith("all-reduce"):
        return Kernel("all-reduce", source, read)
    if instruction.operation.startswith(("all-gather", "reduce-scatter")):  # counted by the whole array
        written = _bytes(instruction.shape) - read * instruction.operation.endswith("-start")  # which returns its input
        return Kernel("gather or scatter", source, max(read, written))
    return Kernel("other", source, read + _bytes(instruction.shape))


def _fusion_bytes(body: _Computation) -> float:
    """An input that is only sliced or gathered from counts for what is taken, and an update for what it changes."""

    def taken_from(array: _Instruction) -> float:
        total = 0.0
        for user in body.values():
            if array.name not in user.operands:
                continue
            is_first = user.operands[0] == array.name
            if user.operation in _SLICES and is_first:
                total += _elements(user.shape)
            elif user.operation in ("bitcast", "convert") and not user.is_root:
                total += taken_from(user)
            elif not (user.operation == "dynamic-update-slice" and is_first):
                return _elements(array.shape)
        return min(total, _elements(array.shape))

    def written(array: _Instruction) -> float:
        if array.operation in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in array.operands)
        return _bytes(body[array.operands[1]].shape if array.operation == "dynamic-update-slice" else array.shape)

    total = 0.0
    for instruction in body.values():
        if instruction.operation == "parameter" and (elements := _elements(instruction.shape)):
            total += _bytes(instruction.shape) * taken_from(instruction) / elements
        if instruction.is_root:
            total += written(instruction)
    return total


def _arrays(shape: str) -> list[tuple[str, list[int]]]:
    return [(dtype, [int(size) for size in sizes.split(",") if size]) for dtype, sizes in _ARRAY.findall(shape)]


def _elements(shape: str) -> int:
    return sum(math.prod(sizes) for _, sizes in _arrays(shape))


def _bytes(shape: str, count: int | None = None) -> int:
    total = 0
    for dtype, sizes in _arrays(shape)[:count]:
        bits = 8 if dtype == "pred" else int(re.sub(r"\D", "", dtype))
        total += math.prod(sizes) * bits // 8
    return total
