"""Reads the tensors that `torch.save` wrote, without PyTorch. Many published models come in no other form.

Such a file is a pickle, which may name any function to be called. So it is never unpickled: its instructions are read
as data, and any but those that lay out tensors are refused.
"""

import functools
import math
import pickletools
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from attn_jax.errors import UserError

_STORAGES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
}
_PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, EOFError, struct.error, zipfile.BadZipFile)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINSTRING", "GLOBAL")

# How many values each instruction takes from the stack; 0 is all since the last mark. BUILD sets only metadata.
_OPERAND_COUNTS = {
    "TUPLE": 0,
    "TUPLE1": 1,
    "TUPLE2": 2,
    "TUPLE3": 3,
    "APPEND": 1,
    "APPENDS": 0,
    "SETITEM": 2,
    "SETITEMS": 0,
}
_OPERAND_COUNTS |= {"BINPERSID": 1, "REDUCE": 2, "BUILD": 1}
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections OrderedDict": dict,
    "torch._utils _rebuild_tensor_v2": lambda *fields: _Tensor(*fields[:4]),
    "torch._utils _rebuild_parameter": lambda tensor, *_: tensor,
}


class Stored(NamedTuple):
    """A tensor in a file, whose rows are read on demand."""

    shape: tuple[int, ...]
    dtype: str  # as its format names it
    read: Callable[[slice], np.ndarray]  # reads a range of its rows


class _Storage(NamedTuple):
    start: int  # in the file, in bytes
    size: int  # in numbers
    dtype: np.dtype


class _Tensor(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _parse_pickle(file: IO[bytes], dtypes: dict[str, np.dtype]) -> Any:
    """Returns the value that the next pickle describes, and adds the dtype of each of its storages to `dtypes`."""
    stacks: list[list[Any]] = [[]]
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(file):
        name, stack = opcode.name, stacks[-1]
        if name in _LITERALS or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name == "MARK":
            stacks.append([])
        elif name not in ("PROTO", "STOP"):
            items = [stack.pop() for _ in range(_OPERAND_COUNTS[name])][::-1] if _OPERAND_COUNTS[name] else stacks.pop()
            _apply_opcode(name, items, stacks[-1], dtypes)
    return stacks[0][-1]


def _apply_opcode(name: str, items: list[Any], stack: list[Any], dtypes: dict[str, np.dtype]) -> None:
    if name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif name.startswith("SETITEM"):
        stack[-1].update(zip(map(str.__str__, items[::2]), items[1::2], strict=True))
    elif name == "BINPERSID":
        _, kind, storage, *_ = items[0]
        dtypes[storage] = np.dtype(_STORAGES[kind.removeprefix("torch ")])
        stack.append(storage)
    elif name == "REDUCE":
        stack.append(_CONSTRUCTORS[items[0]](*items[1]))


@contextmanager
def open_torch_file(path: Path) -> Iterator[dict[str, Stored]]:
    """Yields the file's tensors by name, apart from scalars."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        try:
            tensors, storages = _read_zip(file) if is_zip else _read_stream(file)
            if any(x.start + x.size * x.dtype.itemsize > path.stat().st_size for x in storages.values()):
                raise ValueError("the file is cut short")
            found = {name: _checked_tensor(file, x, storages[x.storage]) for name, x in tensors.items() if x.shape}
        except _PARSING_ERRORS as error:
            raise UserError(f"{path} is damaged, or holds more than tensors. Save the model as safetensors.") from error
        yield found


def _read_zip(file: IO[bytes]) -> tuple[dict[str, _Tensor], dict[str, _Storage]]:
    """Reads the zip format, which PyTorch has written since 1.6."""
    with zipfile.ZipFile(file) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("PyTorch compresses nothing, and a small file must not unpack to a huge one")
        if archive.testzip():
            raise ValueError("a checksum is wrong")
        dtypes: dict[str, np.dtype] = {}
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as pickled:
            tensors = _parse_pickle(pickled, dtypes)
        storages = {}
        for key, dtype in dtypes.items():
            member = archive.getinfo(f"{folder}/data/{key}")
            file.seek(member.header_offset + 26)  # a member's header ends with two lengths, and so many bytes follow
            skipped = sum(struct.unpack("<HH", file.read(4)))
            storages[key] = _Storage(file.tell() + skipped, member.file_size // dtype.itemsize, dtype)
        return tensors, storages


def _read_stream(file: IO[bytes]) -> tuple[dict[str, _Tensor], dict[str, _Storage]]:
    """Reads the older format of most OPUS-MT models: five pickles, then each storage after its length."""
    dtypes: dict[str, np.dtype] = {}
    _magic, _version, _system, tensors, keys = (_parse_pickle(file, dtypes) for _ in range(5))
    storages = {}
    for key in keys:
        [size] = struct.unpack("<I4x", file.read(8))
        storages[key] = _Storage(file.tell(), size, dtypes[key])
        file.seek(size * dtypes[key].itemsize, 1)
    return tensors, storages


def _checked_tensor(file: IO[bytes], tensor: _Tensor, storage: _Storage) -> Stored:
    if not all(isinstance(x, int) and x >= 0 for x in (tensor.offset, *tensor.shape, *tensor.strides)):
        raise ValueError("a size is no count")
    if max(math.prod(tensor.shape), tensor.offset + _extent(tensor.shape, tensor.strides)) > storage.size:
        raise ValueError("more values than are stored")
    return Stored(tuple(tensor.shape), storage.dtype.name, functools.partial(_read_rows, file, tensor, storage))


def _read_rows(file: IO[bytes], tensor: _Tensor, storage: _Storage, rows: slice) -> np.ndarray:
    shape, size = (rows.stop - rows.start, *tensor.shape[1:]), storage.dtype.itemsize
    file.seek(storage.start + size * (tensor.offset + rows.start * tensor.strides[0]))
    content = file.read(size * _extent(shape, tensor.strides))
    return np.ndarray(shape, storage.dtype, content, 0, [stride * size for stride in tensor.strides])


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Returns how many elements of its storage a tensor spans, from its first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) if all(shape) else 0
