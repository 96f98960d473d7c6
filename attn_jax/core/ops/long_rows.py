"""Attention on a block of queries at a time, so that its memory grows with a row's length and not with the square.

That must hold for its mask and its bias too. So the model describes them briefly, and each block makes its own part.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from attn_jax.core.ops.attention import Bias, Keys, Mask, Output, Queries, Values, attention_to, segment_mask
from attn_jax.core.ops.backends import Backend, CpuTraining
from attn_jax.core.ops.remat import keeping_attention


class SegmentMask(struct.PyTreeNode):
    """Stands for `segment_mask(queries, keys, causal=causal)`."""

    queries: Any
    keys: Any
    causal: bool = struct.field(pytree_node=False, default=False)


class Band(struct.PyTreeNode):
    """A bias for self-attention that depends only on how far a key lies from its query, at `band_positions`.

    It has rows for one block of queries. Each block's bias is a window on it, which moves left as the block moves on.
    """

    values: Any
    length: int = struct.field(pytree_node=False)


AnyMask = Mask | SegmentMask
AnyBias = Bias | Band


def attention_in_blocks(
    q: Queries,
    k: Keys,
    v: Values,
    mask: AnyMask | None = None,
    *,
    bias: AnyBias | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
    drop: Callable[..., Array] | None = None,
) -> Output:
    """Computes `attention`. With several blocks, the backward pass works each block's scores out again.

    `drop(weights, first=, of=)` is dropout for the weights of the queries from `first` on, among `of` in all.
    """
    queries, attend = q.shape[1], attention_to(k, v, scale=scale, backend="plain" if drop else backend)
    if (size := _block_size(queries, backend)) == queries:
        return attend(q, dense(mask), dense(bias), drop)

    def block(first: Array) -> Array:
        own_bias = _window(bias, first) if isinstance(bias, Band) else _some_queries(bias, first, size, axis=2)
        own_drop = drop and partial(drop, first=first, of=queries)
        return attend(_some_queries(q, first, size, axis=1), _mask_of(mask, first, size), own_bias, own_drop)

    blocks = jax.lax.map(keeping_attention(block), jnp.arange(0, queries, size))
    return blocks.swapaxes(0, 1).reshape(len(q), -1, *blocks.shape[3:])[:, :queries]


def _block_size(queries: int, backend: Backend) -> int:
    """An accelerator wants few, large kernels. A CPU that must loop anyway wants a block to stay in its cache."""
    if queries <= (most := 1024 if backend == "cudnn" else 512):
        return queries
    blocks = -(-queries // (128 if isinstance(backend, CpuTraining) else most))
    return -(-queries // (8 * blocks)) * 8


def band_positions(length: int, backend: Backend) -> tuple[Int[Array, " queries"], Int[Array, " keys"]]:
    """Returns the positions of the last block of queries, and of keys that go on for as far as it has moved."""
    size = _block_size(length, backend)
    last = (length - 1) // size * size
    return last + jnp.arange(size), jnp.arange(last + length)


def dense(x: SegmentMask | Band | Array | None) -> Array | None:
    """Returns the whole array that a mask or a bias stands for, and any array as it is."""
    if isinstance(x, Band):
        windows = [_window(x, first) for first in range(0, x.length, x.values.shape[2])]
        return jnp.concatenate(windows, axis=2)[:, :, : x.length]
    return segment_mask(x.queries, x.keys, causal=x.causal) if isinstance(x, SegmentMask) else x


def causal(mask: AnyMask | None, length: int) -> AnyMask:
    """Returns the mask with every later key hidden too."""
    if isinstance(mask, SegmentMask):
        return mask.replace(causal=True)
    earlier = jnp.tri(length, dtype=bool)
    return earlier if mask is None else mask & earlier


def _window(band: Band, first: Any) -> Array:
    return jax.lax.dynamic_slice_in_dim(band.values, band.values.shape[3] - band.length - first, band.length, axis=3)


def _mask_of(mask: AnyMask | None, first: Array, size: int) -> Mask | None:
    if not isinstance(mask, SegmentMask):
        return _some_queries(mask, first, size, axis=-2, filler=True)
    own = segment_mask(_some_queries(mask.queries, first, size, axis=1), mask.keys)
    return own & (first + jnp.arange(size)[:, None] >= jnp.arange(own.shape[2])) if mask.causal else own


def _some_queries(x: Array | None, first: Array, size: int, axis: int, filler: Any = 0) -> Any:
    """Cuts one block out of an array, which is padded to whole blocks. An axis of size 1 serves them all."""
    if x is None or x.shape[axis] == 1:
        return x
    padding = [(0, -x.shape[axis] % size if at == axis % x.ndim else 0) for at in range(x.ndim)]
    return jax.lax.dynamic_slice_in_dim(jnp.pad(x, padding, constant_values=filler), first, size, axis % x.ndim)
