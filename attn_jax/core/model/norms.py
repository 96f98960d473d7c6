"""The normalisation layers. They compute in float32, and return the dtype of their input."""

from collections.abc import Callable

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
        return _in_float32(lambda x: jax.nn.standardize(x, epsilon=self.epsilon) * scale + bias, x)


class RMSNorm(nn.Module):
    """x / sqrt(mean(x^2) + epsilon) * scale (Zhang and Sennrich, 2019)."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens size"]) -> Float[Array, "*tokens size"]:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:])
        return _in_float32(lambda x: x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * scale, x)


def _in_float32(norm: Callable[[Array], Array], x: Array) -> Array:
    if x.ndim > 2 and len(x) == 1:  # with such an axis, XLA's sums take a CPU twenty times as long
        return _in_float32(norm, x[0])[None]
    return norm(x.astype(jnp.float32)).astype(x.dtype)


def make_norm(config: ModelConfig, name: str | None = None) -> nn.Module:
    """Makes the kind of norm that `config` names."""
    return (RMSNorm if config.norm_type == "rms" else LayerNorm)(config.norm_epsilon, name=name)
