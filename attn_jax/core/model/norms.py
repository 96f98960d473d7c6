"""The normalisation layers. They compute in float32, and return the dtype of their input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.layers import parameter


class LayerNorm(nn.Module):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias (Ba et al., 2016)."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens d_model"]) -> Float[Array, "*tokens d_model"]:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = parameter(self, "bias", nn.initializers.zeros, x.shape[-1:])
        return (jax.nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon) * scale + bias).astype(x.dtype)


class RMSNorm(nn.Module):
    """x / sqrt(mean(x^2) + epsilon) * scale (Zhang and Sennrich, 2019)."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens size"]) -> Float[Array, "*tokens size"]:
        scale, y = parameter(self, "scale", nn.initializers.ones, x.shape[-1:]), x.astype(jnp.float32)
        return (y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon) * scale).astype(x.dtype)


def make_norm(config: ModelConfig, name: str | None = None) -> nn.Module:
    """Makes the kind of norm that `config` names."""
    return (RMSNorm if config.norm_type == "rms" else LayerNorm)(config.norm_epsilon, name=name)
