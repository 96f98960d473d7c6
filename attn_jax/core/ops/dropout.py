"""Dropout whose mask is a hash of the key and each element's index.

A few integer operations an element fuse into their neighbours, where `jax.random` spends twenty rounds of Threefry.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from attn_jax.core.ops.meshes import shard_rows_like


def dropout(
    x: Float[Array, "*shape"], key: PRNGKeyArray, rate: float, *, first: Any = 0, of: int | None = None
) -> Float[Array, "*shape"]:
    """Zeroes each element with probability `rate`, and divides the others by `1 - rate`.

    If `x` holds the rows from `first` on of matrices that have `of` rows, it gets its part of their mask.
    """
    # The barrier has a GPU work out both words of the key in one kernel.
    return _dropout(x, jax.lax.optimization_barrier(jax.random.key_data(key)), first, of, rate)


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _dropout(x: Array, words: Array, first: Any, of: int | None, rate: float) -> Array:
    index = shard_rows_like(jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape), x)
    if of is not None:
        rows, columns = x.shape[-2:]
        index += (index // (rows * columns) * (of - rows) + jnp.uint32(first)) * columns
    # With one round, any two keys would give the same bits in another order.
    bits = _scramble(_scramble(index ^ words[0]) ^ words[-1])
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)


@_dropout.defjvp
def _dropout_tangent(of: int | None, rate: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, words, first = primals
    # Behind a barrier the key looks like another, so a GPU hashes the mask again where it would store and load it.
    again = jax.lax.optimization_barrier(words)
    return _dropout(x, words, first, of, rate), _dropout(tangents[0], again, first, of, rate)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    # MurmurHash3's multipliers. The comparison above reads the high bits, which a product mixes best.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
