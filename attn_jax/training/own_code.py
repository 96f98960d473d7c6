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
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from attn_jax.model.inspection import parts_not_ours
from attn_jax.model.transformer import Transformer

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)
_DEEPEST = 10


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
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, type):
        return [value.__name__, *_own_methods(value)]
    if inspect.ismodule(value):
        return [value.__name__]
    if hasattr(value, "__wrapped__"):  # by `jax.jit` or by Flax
        return [inspect.unwrap(value)]
    if _is_own(value):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_values_read_by(value)]
    if isinstance(value, FunctionType):  # a library's goes by its name, and by the values that it was made with
        return [value.__qualname__, *inspect.getclosurevars(value).nonlocals.values()]
    return [type(value), getattr(value, "__name__", None), getattr(value, "params", None), _settings_of(value)]


def _settings_of(value: Any) -> dict[str, Any]:
    """Of an object that holds settings or is the user's own: the attributes that its methods do not change."""
    methods = _own_methods(type(value))
    if not (methods or dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | SimpleNamespace)):
        return {}
    written = {x.argval for method in methods for x in _instructions(method.__code__) if x.opname == "STORE_ATTR"}
    return {name: x for name, x in getattr(value, "__dict__", {}).items() if name[0] != "_" and name not in written}


def _is_own(function: Any) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(_LIBRARIES)


def _own_methods(kind: type) -> list[FunctionType]:
    members = [(name, member) for base in kind.__mro__ for name, member in vars(base).items()]
    methods = [x for name, x in members if isinstance(x, FunctionType) and (name == "__call__" or name[:2] != "__")]
    return list(filter(_is_own, map(inspect.unwrap, methods)))


def _values_read_by(function: FunctionType) -> Iterator[Any]:
    """From its closure and its module. A counter or a log that it writes to changes as it runs, and is left out."""
    instructions = list(_instructions(function.__code__))
    written = {x.argval for x in instructions if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    fills_containers = any(x.opname == "STORE_SUBSCR" or x.argval in ("append", "extend") for x in instructions)
    names = [x.argval for x in instructions if x.opname == "LOAD_GLOBAL"]
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    values |= inspect.getclosurevars(function).nonlocals
    for name, value in values.items():
        if name not in written and not (fills_containers and isinstance(value, list | dict)):
            yield value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
