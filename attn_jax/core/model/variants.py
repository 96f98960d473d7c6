"""What the settings can put in place of the paper's choices, kept out of the way of the paper's own."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.attention import Bias
from attn_jax.core.ops.backends import Backend
from attn_jax.core.ops.layers import Dense, broadcast_like, look_up, parameter, relu
from attn_jax.core.ops.long_rows import Band, band_positions
from attn_jax.core.ops.positions import fairseq_sinusoids, relative_buckets, rotated, sinusoids
from attn_jax.errors import UserError

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "swish": jax.nn.swish,
    "swiglu": jax.nn.swish,  # these two are multiplied by a second projection
    "geglu": partial(jax.nn.gelu, approximate=True),
}
FIXED_TABLES = {"sinusoidal": sinusoids, "fairseq_sinusoidal": fairseq_sinusoids}


def add_other_positions(module: Any, x: Array, positions: Array, max_length: int) -> Array:
    """Adds or concatenates another table of positions than the paper's, or none. Its weights belong to `module`."""
    config = module.config
    if not config.has_position_table:
        return x
    if config.positions != "learned":
        table = FIXED_TABLES[config.positions](max_length, config.d_model)
    else:  # sinusoids have this deviation, so both kinds start out equally loud
        shape = (config.max_positions, config.d_model)
        table = parameter(module, "positions", nn.initializers.normal(0.5**0.5), shape)
        if not isinstance(positions, jax.core.Tracer):  # where `jit` hides them, one past the table gets NaN
            check_length(config, int(positions.max()) + 1)
    mode = "fill" if config.positions == "learned" else "clip"
    x = merge(x, broadcast_like(look_up(table, positions, mode), x), config.position_merge)
    if config.position_merge == "concat":
        x = Dense(config.d_model, module.backend, name="projection")(x.astype(module.dtype))
    return x


def rotate(config: ModelConfig, q: Array, k: Array, positions: Array) -> tuple[Array, Array]:
    """Applies rotary positions to the queries and the keys, if the model has them."""
    return (rotated(q, positions), rotated(k, positions)) if config.positions == "rotary" else (q, k)


class RelativeBias(nn.Module):
    """T5's positions: each head adds a learned number to its scores, by how far the key is from the query.

    A sentence's tokens are contiguous in their row, so one bias serves every packed row, and every layer of a stack.
    """

    config: ModelConfig
    both_ways: bool

    def band(self, length: int, backend: Backend) -> Band:
        """Returns the bias between all positions of a row."""
        queries, keys = band_positions(length, backend)
        return Band(self(len(keys) + len(queries), queries, keys), length)

    @nn.compact
    def __call__(self, length: int, queries: Array, keys: Array) -> Bias:
        """Returns the bias between these positions, which are below `length`."""
        config, offsets = self.config, np.arange(1 - length, length)
        shape = (config.relative_buckets, config.num_heads)
        table = parameter(self, "table", self._favouring_near_keys, shape)
        buckets = relative_buckets(offsets, config.relative_buckets, config.relative_distance, both_ways=self.both_ways)
        return table[buckets].T[None, :, keys[None, :] - queries[:, None] + length - 1]

    @nn.nowrap
    def _favouring_near_keys(self, _key: Array, shape: tuple[int, int]) -> Array:
        """Each head starts with a bias that falls with the distance at its own rate. A random one learns slower."""
        distances = np.arange(shape[0]) % (shape[0] // 2 if self.both_ways else shape[0])  # in buckets
        return jnp.asarray(-np.outer(np.log1p(distances), np.geomspace(3, 0.2, shape[1])), jnp.float32)


def position_bias(config: ModelConfig, *, both_ways: bool) -> RelativeBias | None:
    """Makes the module that biases a stack's self-attention, if the model has one."""
    return RelativeBias(config, both_ways) if config.positions == "relative" else None


def check_length(config: ModelConfig, length: int) -> None:
    """Refuses a sentence that has more tokens than there are learned positions."""
    if config.positions == "learned" and length > config.max_positions:
        raise UserError(
            f"a sentence has {length:,} tokens, but there are {config.max_positions:,} learned positions. "
            "Shorten it, or train with a larger model.max_positions."
        )


def ablated_add_norm(module: Any, x: Array, branch: Callable[[Array], Array], norm: Callable[[Array], Array]) -> Array:
    """Applies Add & Norm without its norm, without its sum, or with a concatenation for the sum."""
    config = module.config
    y = branch(norm(x) if config.norm == "pre" else x)
    if config.residual != "none":
        y = merge(x, y, config.residual)
    if config.residual == "concat":
        y = Dense(x.shape[-1], module.backend, name="projection")(y)
    return norm(y) if config.norm == "post" else y


def merge(x: Array, y: Array, how: Literal["add", "concat"] = "add", *, axis: int = -1) -> Array:
    """Adds two arrays of equal shapes, or concatenates them along `axis`, where their other axes must be equal.

    Nothing is broadcast, so a wrong width is an error that names both shapes.
    """
    if how == "add":
        if x.shape != y.shape:
            raise ValueError(f"Adding needs equal shapes, not {x.shape} and {y.shape}.")
        return x + y
    if how != "concat":
        raise ValueError(f"Arrays are merged by 'add' or 'concat', not {how!r}.")
    others = [index for index in range(x.ndim) if index != axis % x.ndim]
    if x.ndim != y.ndim or any(x.shape[index] != y.shape[index] for index in others):
        raise ValueError(f"Concatenating along axis {axis} needs the other axes equal, not {x.shape} and {y.shape}.")
    return jnp.concatenate([x, y], axis)
