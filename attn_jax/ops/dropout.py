"""Dropout whose mask is a hash of the key and each element's index.

A few integer operations an element fuse into their neighbours, where `jax.random` spends twenty rounds of Threefry.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32


def dropout(x: Float[Array, "*shape"], key: PRNGKeyArray, rate: float) -> Float[Array, "*shape"]:
    """Zeroes each element with probability `rate`, and divides the others by `1 - rate`."""
    words = jax.random.key_data(key)
    index = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    # With one round, any two keys would give the same bits in another order.
    bits = _scramble(_scramble(index ^ words[0]) ^ words[-1])
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)


def plain_dropout(x: Float[Array, "*shape"], key: PRNGKeyArray, rate: float) -> Float[Array, "*shape"]:
    """The same distribution, drawn by `jax.random`."""
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x * (1 / (1 - rate)), 0)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    # MurmurHash3's multipliers. The comparison above reads the high bits, which a product mixes best.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
