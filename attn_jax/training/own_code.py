"""Tells one piece of a user's code from another, by what it does and not only by its name."""

import dis
import functools
import hashlib
import inspect
import numbers
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from attn_jax.model.inspection import parts_not_ours
from attn_jax.model.transformer import Transformer

_LIBRARIES = (sys.prefix, sys.base_prefix, site.getusersitepackages(), str(Path(__file__).parents[1]))
_DEEPEST = 8


def loss_identity(loss: Any) -> str:
    """Its name, and a digest of its code and of the values that it reads: `focal#1a2b3c4d`."""
    named = loss
    while isinstance(named, functools.partial):
        named = named.func
    return f"{getattr(named, '__name__', type(named).__name__).strip('<>')}#{_digest(loss)}"


def model_code(model: Transformer) -> str | None:
    """The same digest, of the user's classes in `model`."""
    classes = [type(part) for part in parts_not_ours(model)]
    return _digest(classes) if classes else None


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_described(value, 0)).encode()).hexdigest()[:8]


def _described(value: Any, depth: int) -> Any:
    """As plain values that are the same in another process. What libraries define goes by its name."""

    def each(values: Any) -> list[Any]:
        return [_described(inner, depth + 1) for inner in values]

    if isinstance(value, numbers.Number | str | bytes | None):
        return repr(value)
    if depth > _DEEPEST or inspect.ismodule(value):
        return type(value).__name__
    if isinstance(value, tuple | list):
        return each(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, each(value)))
    if isinstance(value, dict):
        return each(part for item in value.items() for part in item)
    if isinstance(value, functools.partial):
        return each([value.func, value.args, dict(sorted(value.keywords.items()))])
    if isinstance(value, MethodType):
        return each([value.__func__, value.__self__])
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *each(value.co_consts)]
    if isinstance(value, type):
        return [value.__name__, *each(_own_methods(value))]
    if hasattr(value, "__wrapped__"):  # by `jax.jit` or by Flax
        return _described(inspect.unwrap(value), depth)
    if isinstance(value, FunctionType):
        if depth and not _is_own(value):
            return value.__qualname__
        return each([value.__code__, value.__defaults__, value.__kwdefaults__, *_values_read_by(value)])
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        return (
            str(value.dtype) if "key" in str(value.dtype) else hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
        )
    has_settings = hasattr(value, "__dataclass_fields__") or _own_methods(type(value)) or _is_a_namespace(value)
    public = {name: x for name, x in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return each([type(value), public if has_settings else None])


def _is_a_namespace(value: Any) -> bool:
    return type(value).__name__ in ("Namespace", "SimpleNamespace")


def _is_own(function: Any) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES)


def _own_methods(kind: type) -> list[Any]:
    members = [(name, member) for base in kind.__mro__ for name, member in vars(base).items()]
    methods = [member for name, member in members if name == "__call__" or not name.startswith("__")]
    return [method for method in methods if isinstance(method, FunctionType) and _is_own(inspect.unwrap(method))]


def _values_read_by(function: FunctionType) -> Iterator[Any]:
    """From its closure and its module. A counter or a log that it writes to changes as it runs, and is left out."""
    instructions = [x for code in _with_inner_code(function.__code__) for x in dis.get_instructions(code)]
    written = {x.argval for x in instructions if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    fills_containers = any(x.opname == "STORE_SUBSCR" or x.argval in ("append", "extend") for x in instructions)
    names = [x.argval for x in instructions if x.opname == "LOAD_GLOBAL"]
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    values |= inspect.getclosurevars(function).nonlocals
    for name, value in values.items():
        if name not in written and not (fills_containers and isinstance(value, list | dict)):
            yield value


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
