"""Tells one piece of a user's code from another, by what it does and not only by its name."""

import argparse
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import os
import site
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from attn_jax.config.schema import LATER_FIELDS
from attn_jax.core.model.inspection import parts_not_ours
from attn_jax.core.model.transformer import Transformer

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]),
)
_DEEPEST = 12
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def identity_of(code: Any) -> str:
    """Its name, and a digest of its code and of the values that it reads: `focal#1a2b3c4d`."""
    named = code
    while isinstance(named, functools.partial):
        named = named.func
    return f"{getattr(named, '__name__', type(named).__name__).strip('<>')}#{_digest(code)}"


def model_code(model: Transformer) -> str | None:
    """The same digest, of the user's classes in `model`."""
    classes = [type(part) for part in parts_not_ours(model)]
    return _digest(classes) if classes else None


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_described(value, ())).encode()).hexdigest()[:8]


def _described(value: Any, holders: tuple[int, ...]) -> Any:
    """As plain values that are the same in another process. `holders` are the ids of the values that it lies in."""
    if isinstance(value, numbers.Number | str | bytes | enum.Enum | os.PathLike | None):
        return repr(value)
    if isinstance(value, np.ndarray | jax.Array):
        is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return hashlib.sha256(np.asarray(jax.random.key_data(value) if is_key else value).tobytes()).hexdigest()
    if id(value) in holders or len(holders) > _DEEPEST:
        return None
    parts = [_described(part, (*holders, id(value))) for part in _parts_of(value)]
    return sorted(parts, key=repr) if isinstance(value, set | frozenset) else parts


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, tuple | list | set | frozenset):
        return list(value)
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, functools.partial):
        return [value.func, value.args, sorted(value.keywords.items())]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return _steps_of(value)
    if isinstance(value, type):
        return [value.__name__, _own_members(value)]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if inspect.ismodule(value):
        return [value.__name__]
    if _is_own(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_values_read_by(value)]
    if hasattr(value, "__wrapped__"):  # by `jax.jit` or by Flax
        return [value.__wrapped__]
    if isinstance(value, FunctionType):  # a library's goes by its name, and by the values that it was made with
        return [value.__qualname__, *inspect.getclosurevars(value).nonlocals.values()]
    return [type(value), getattr(value, "__name__", None), getattr(value, "params", None), _settings_of(value)]


def _is_own(thing: Any) -> bool:
    """Whether this function, class or module is the user's. One from a notebook has no file."""
    if isinstance(thing, FunctionType):
        return not thing.__code__.co_filename.startswith(_LIBRARIES)
    if isinstance(thing, type):
        module = sys.modules.get(thing.__module__)
        return module is None or _is_own(module)
    if not inspect.ismodule(thing) or thing.__name__ in sys.builtin_module_names:
        return False
    return thing.__name__ == "__main__" or not (getattr(thing, "__file__", None) or _LIBRARIES[0]).startswith(
        _LIBRARIES
    )


def _own_members(kind: type) -> list[tuple[str, Any]]:
    """Without those that Python and `dataclasses` add."""
    members = [item for base in filter(_is_own, kind.__mro__) for item in vars(base).items()]
    return [(name, x) for name, x in members if name == "__call__" or not name.startswith("__")]


def _settings_of(value: Any) -> dict[str, Any]:
    """Of an object that holds settings or is the user's own: the attributes that its methods do not change."""
    if dataclasses.is_dataclass(value):
        is_ours = any(kind.__module__.startswith("attn_jax.") for kind in type(value).__mro__)
        later = [name for name, usual in LATER_FIELDS.items() if is_ours and getattr(value, name, usual) == usual]
        names = [field.name for field in dataclasses.fields(value) if field.name not in later]
    elif _is_own(type(value)) or isinstance(value, argparse.Namespace | SimpleNamespace):
        names = list(getattr(value, "__dict__", ()))
    else:
        return {}
    methods = [x for _, x in _own_members(type(value)) if isinstance(x, FunctionType)]
    written = {name for method in methods for name in _written_by(method.__code__)}
    return {name: getattr(value, name, None) for name in names if name not in written}


def _values_read_by(function: FunctionType) -> Iterator[Any]:
    """From its closure and its module, and from the user's other modules."""
    instructions, written = list(_instructions(function.__code__)), _written_by(function.__code__)
    names = [x.argval for x in instructions if x.opname == "LOAD_GLOBAL"]
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    values |= inspect.getclosurevars(function).nonlocals
    yield from (value for name, value in values.items() if name not in written)
    for first, second in pairwise(instructions):
        module = values.get(first.argval) if first.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None
        if inspect.ismodule(module) and _is_own(module) and second.opname in _ATTRIBUTE_LOADS:
            yield getattr(module, second.argval, None)


def _written_by(code: CodeType) -> set[str]:
    """A counter or a log changes as the code runs: `n += 1`, `seen.append(x)` or `counts[key] += 1`."""
    instructions = list(_instructions(code))
    written = {x.argval for x in instructions if x.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    for load, second, third in zip(instructions, instructions[1:], instructions[2:], strict=False):
        is_filled = second.argval in ("append", "extend") or third.opname == "STORE_SUBSCR"
        if isinstance(load.argval, str) and (is_filled or (third.opname, third.arg) == ("COPY", 2)):
            written.add(load.argval)
    return written


def _steps_of(code: CodeType) -> list[Any]:
    """Its instructions, less what depends on where it was compiled: in a file, or a cell at a time."""
    kept = [x for x in dis.get_instructions(code) if x.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")]
    offsets = [x.offset for x in kept]

    def argument(x: dis.Instruction) -> Any:
        if x.opcode in dis.hasjrel:
            return bisect_left(offsets, x.argval)
        return code.co_consts[x.arg or 0] if x.opcode in dis.hasconst else x.argval

    return [part for x in kept for part in (x.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(x))]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
