"""Sections 3.4 and 3.5: from token ids to the input of a stack."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attn_jax.model.block import Block
from attn_jax.model.primitives import Dense
from attn_jax.ops.merge import merge
from attn_jax.ops.positions import sinusoids


class StackInput(Block):
    """Dropout(sqrt(d_model) * embedding + positional encoding), in `dtype`."""

    dtype: Any = dataclasses.field(default=jnp.float32, kw_only=True)

    @nn.compact
    def __call__(
        self,
        embedded: Float[Array, "batch length d_model"],
        positions: Int[Array, "#batch #length"],
        max_length: int,
        *,
        train: bool,
    ) -> Float[Array, "batch length d_model"]:
        """All `positions` are below `max_length`."""
        config = self.config
        x = embedded * config.d_model**0.5
        if config.positions != "none":
            encoding = jnp.take(self._table(max_length), positions, axis=0, mode="clip")
            x = merge(x, jnp.broadcast_to(encoding, x.shape), config.position_merge)
        x = x.astype(self.dtype)
        if config.position_merge == "concat":
            x = Dense((config.d_model,), name="projection")(x)
        return self.drop(x, config.dropout, train=train)

    @nn.nowrap
    def _table(self, max_length: int) -> Float[Array, "positions d_model"]:
        if self.config.positions == "sinusoidal":
            return sinusoids(max_length, self.config.d_model)
        # Sinusoids have this deviation, so both kinds start out equally loud.
        shape = (self.config.max_positions, self.config.d_model)
        return jnp.asarray(self.param("positions", nn.initializers.normal(0.5**0.5), shape))
