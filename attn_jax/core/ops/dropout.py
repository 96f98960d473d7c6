"""Dropout whose mask is a hash of the key and each element's index.

A few integer operations an element fuse into their neighbours, where `jax.random` spends twenty rounds of Threefry.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from attn_jax.core.ops.meshes import shard_rows_like


def dropout(x: Float[Array, "*shape"], key: PRNGKeyArray, rate: float) -> Float[Array, "*shape"]:
    """Zeroes each element with probability `rate`, and divides the others by `1 - rate`."""
    # The barrier has a GPU work out both words of the key in one kernel.
    return _dropout(x, jax.lax.optimization_barrier(jax.random.key_data(key)), rate)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _dropout(x: Array, words: Array, rate: float) -> Array:
    index = shard_rows_like(jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape), x)
    # With one round, any two keys would give the same bits in another order.
    bits = _scramble(_scramble(index ^ words[0]) ^ words[-1])
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)


@_dropout.defjvp
def _dropout_tangent(rate: float, primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    x, words = primals
    # Behind a barrier the key looks like another, so a GPU hashes the mask again where it would store and load it.
    return _dropout(x, words, rate), _dropout(tangents[0], jax.lax.optimization_barrier(words), rate)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    # MurmurHash3's multipliers. The comparison above reads the high bits, which a product mixes best.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
