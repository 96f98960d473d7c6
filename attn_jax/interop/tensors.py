"""Reads a published model's tensors as float32, in little more memory than one copy of them takes."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors

from attn_jax.errors import UserError
from attn_jax.interop.their_files import AGAIN, WEIGHT_FILES, weight_files
from attn_jax.interop.torch_files import Stored, open_torch_file

Tensors = dict[str, np.ndarray]

_BLOCK = 2**20  # numbers that are read at once
_ALIGNMENT = 64  # bytes. On a CPU, JAX shares the memory of such an array, and copies any other
_EMBEDDINGS = ("shared.weight", "embed_tokens.weight", "lm_head.weight")
_FLOATS = ("F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16")


def read_tensors(folder: Path) -> Tensors:
    """Reads all tensors. The embedding matrix may be stored under four names, and equal copies share one array."""
    if not (files := weight_files(folder)):
        raise UserError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}. Save the model with transformers.")
    tensors: Tensors = {}
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing. {AGAIN}")
        with (open_torch_file if file.suffix == ".bin" else _open_safetensors)(file) as found:
            for name, stored in _float_tensors(found, file).items():
                earlier = (x for key, x in tensors.items() if name.endswith(_EMBEDDINGS) and key.endswith(_EMBEDDINGS))
                same = next((x for x in earlier if _is_equal(stored, x)), None)
                tensors[name] = _read_float32(stored) if same is None else same
    return tensors


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    size = 4 * math.prod(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(np.float32).reshape(shape)


def _float_tensors(found: dict[str, Stored], file: Path) -> dict[str, Stored]:
    """Drops integer buffers such as `position_ids`, and refuses quantised weights, whose scales we lack."""
    for name, stored in found.items():
        if name.endswith(".weight") and stored.dtype not in _FLOATS:
            raise UserError(f"{file} has {name} in {stored.dtype}. Give a model whose weights are not quantised.")
    return {name: stored for name, stored in found.items() if stored.dtype in _FLOATS}


def _read_float32(stored: Stored) -> np.ndarray:
    array = aligned_empty(stored.shape)
    for rows in _row_blocks(stored.shape):
        array[rows] = stored.read(rows)
    return array


def _is_equal(stored: Stored, array: np.ndarray) -> bool:
    return stored.shape == array.shape and all(
        np.array_equal(stored.read(x), array[x]) for x in _row_blocks(array.shape)
    )


def _row_blocks(shape: tuple[int, ...]) -> list[slice]:
    step = max(1, _BLOCK // max(1, math.prod(shape[1:])))
    return [slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step)]


@contextmanager
def _open_safetensors(path: Path) -> Iterator[dict[str, Stored]]:
    def read(name: str, rows: slice) -> np.ndarray:
        with safetensors.safe_open(path, "numpy") as file:  # anew, since the pages that it maps count until it closes
            return file.get_slice(name)[rows]

    try:
        with safetensors.safe_open(path, "numpy") as file:
            layouts = {name: (x.get_dtype(), x.get_shape()) for name in file.keys() for x in [file.get_slice(name)]}  # noqa: SIM118
    except safetensors.SafetensorError:
        raise UserError(f"{path} is damaged. {AGAIN}") from None
    yield {
        name: Stored(tuple(shape), dtype, functools.partial(read, name))
        for name, (dtype, shape) in layouts.items()
        if shape
    }
