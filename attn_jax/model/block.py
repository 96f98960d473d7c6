"""What all parts of the model share."""

import dataclasses

import flax.linen as nn
from jaxtyping import Array, Float

from attn_jax.config.schema import ModelConfig
from attn_jax.ops.attention import Backend
from attn_jax.ops.dropout import dropout


class Block(nn.Module):
    """A module with the model's settings. Weights are float32, and the arithmetic is in the dtype of the input."""

    config: ModelConfig
    backend: Backend = dataclasses.field(default="auto", kw_only=True)

    @nn.nowrap
    def drop(self, x: Float[Array, "*shape"], rate: float, *, train: bool) -> Float[Array, "*shape"]:
        return dropout(x, self.make_rng("dropout"), rate) if train and rate else x
