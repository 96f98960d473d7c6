"""Sections 3.4 and 3.5: from tokens to vectors with their positions, and from vectors back to tokens."""

from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attn_jax.core.model import variants
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.norms import make_norm
from attn_jax.core.model.sublayers import Part
from attn_jax.core.ops.layers import look_up, parameter
from attn_jax.core.ops.loss import Loss, logits, smoothed_loss
from attn_jax.core.ops.positions import sinusoids


class Embedding(nn.Module):
    """Section 3.4: one matrix embeds both languages, and turns the decoder's output into logits."""

    config: ModelConfig
    vocab_size: int

    def setup(self) -> None:
        shape = (self.vocab_size, self.config.d_model)
        draw = nn.initializers.normal(shape[1] ** -0.5)
        self.matrix = parameter(self, "embedding", draw, shape)
        self.output = self.matrix if self.config.tie_output else parameter(self, "output", draw, shape)
        self.bias = parameter(self, "bias", nn.initializers.zeros, shape[:1]) if self.config.output_bias else None

    def __call__(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length d_model"]:
        return self._scale_input(look_up(self.matrix, tokens))

    def previous(
        self, tokens: Int[Array, "batch length"], positions: Int[Array, "#batch #length"]
    ) -> Float[Array, "batch length d_model"]:
        """Embeds the decoder's inputs. At a sentence's first position, that is zeros or the start token."""
        if self.config.start_id is None:
            return jnp.where(positions[:, :, None] == 0, 0, self(tokens))
        return self(jnp.where(positions == 0, self.config.start_id, tokens))

    def logits(self, hidden: Float[Array, "batch length d_model"]) -> Float[Array, "batch length vocab"]:
        return logits(self._scale_output(hidden), self.output, self.bias)

    def loss(self, hidden: Array, targets: Array, real: Array, **options: Any) -> Loss:
        """Returns the summed cross entropy of the logits at the `real` tokens."""
        return smoothed_loss(self._scale_output(hidden), self.output, targets, real, bias=self.bias, **options)

    def _scale_input(self, x: Array) -> Array:
        return x * self.config.d_model**0.5 if self.config.scale_embeddings else x

    def _scale_output(self, hidden: Array) -> Array:
        return hidden * self.config.d_model**-0.5 if self.config.scale_output else hidden


class PositionalEncoding(Part):
    """Sections 3.5 and 5.4: Dropout(x + PE(position)), in `dtype`."""

    _: KW_ONLY
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch length d_model"],
        positions: Int[Array, "#batch #length"],
        max_length: int,
        *,
        train: bool,
    ) -> Float[Array, "batch length d_model"]:
        config = self.config
        if (config.positions, config.position_merge) == ("sinusoidal", "add"):
            x = x + look_up(sinusoids(max_length, config.d_model), positions, "clip")
        else:
            x = variants.add_other_positions(self, x, positions, max_length)
        if config.embedding_norm:
            x = make_norm(config, name="norm")(x)
        return self.drop(x.astype(self.dtype), config.dropout, train=train)
