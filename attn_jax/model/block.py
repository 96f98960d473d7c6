"""What all parts of the model share."""

from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from attn_jax.config.schema import ModelConfig
from attn_jax.ops.attention import Backend
from attn_jax.ops.dropout import dropout

Part = TypeVar("Part", bound="Block")


class Dense(nn.Dense):
    """Multiplies all tokens as one matrix. Given more axes, XLA's CPU back end copies to get the kernel's gradient."""

    def __call__(self, inputs: Array) -> Array:
        return super().__call__(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], self.features)


class Block(nn.Module):
    """A module with the model's settings. Weights are float32; `dtype` is that of the arithmetic."""

    config: ModelConfig
    dtype: Any = jnp.float32
    backend: Backend = "auto"

    @nn.nowrap
    def part(self, kind: type[Part], **fields: Any) -> Part:
        """A sub-module with the same settings."""
        return kind(self.config, self.dtype, self.backend, **fields)

    @nn.nowrap
    def dense(self, *widths: int) -> nn.Dense:
        """One product for several matrices side by side, each drawn Glorot uniform as if it stood alone."""

        def init(key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32) -> Array:
            limits = [jnp.full(width, (6 / (shape[0] + width)) ** 0.5, dtype) for width in widths]
            return jax.random.uniform(key, shape, dtype, -1, 1) * jnp.concatenate(limits)

        return Dense(sum(widths), dtype=self.dtype, kernel_init=init)

    @nn.nowrap
    def layer_norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(epsilon=1e-5, dtype=self.dtype)

    @nn.nowrap
    def drop(self, x: Float[Array, "*shape"], *, train: bool) -> Float[Array, "*shape"]:
        if not train or self.config.dropout == 0:
            return x
        return dropout(x, self.make_rng("dropout"), self.config.dropout)
