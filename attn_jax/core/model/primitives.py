"""The smallest layers: dense, the norms and dropout. They work in the dtype of their input."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from attn_jax.config.schema import ModelConfig
from attn_jax.core.ops.backends import Backend
from attn_jax.core.ops.dropout import dropout
from attn_jax.core.ops.layers import dense
from attn_jax.core.ops.meshes import whole


class Dense(nn.Module):
    """x W + b."""

    width: int
    backend: Backend = "auto"
    has_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return _dense(self, x, (self.width,))[0]


class Projections(nn.Module):
    """Several of those on one input, such as Q, K and V. Their matrices lie side by side in one kernel."""

    widths: tuple[int, ...]
    backend: Backend = "auto"
    has_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> list[Array]:
        return _dense(self, x, self.widths)


class LayerNorm(nn.Module):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, worked out in float32."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens d_model"]) -> Float[Array, "*tokens d_model"]:
        scale = _weight(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = _weight(self, "bias", nn.initializers.zeros, x.shape[-1:])
        return (jax.nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon) * scale + bias).astype(x.dtype)


class RMSNorm(nn.Module):
    """x / sqrt(mean(x^2) + epsilon) * scale (Zhang and Sennrich, 2019), worked out in float32."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens size"]) -> Float[Array, "*tokens size"]:
        scale, y = _weight(self, "scale", nn.initializers.ones, x.shape[-1:]), x.astype(jnp.float32)
        return (y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon) * scale).astype(x.dtype)


def make_norm(config: ModelConfig, name: str | None = None) -> nn.Module:
    """The norm of an Add & Norm, or the one that ends a stack."""
    return (RMSNorm if config.norm_type == "rms" else LayerNorm)(config.norm_epsilon, name=name)


@nn.nowrap
def drop(self: nn.Module, x: Float[Array, "*shape"], rate: float, *, train: bool) -> Float[Array, "*shape"]:
    """Dropout in training, with a key from the module `self`. Modules take this as a method."""
    return dropout(x, self.make_rng("dropout"), rate) if train and rate else x


def _dense(module: Dense | Projections, x: Array, widths: tuple[int, ...]) -> list[Array]:
    def glorot(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:  # each matrix as if it stood alone
        limits = [jnp.full(width, (6 / (shape[0] + width)) ** 0.5, jnp.float32) for width in widths]
        return jax.random.uniform(key, shape, jnp.float32, -1, 1) * jnp.concatenate(limits)

    kernel = _weight(module, "kernel", glorot, (x.shape[-1], sum(widths)))
    bias = _weight(module, "bias", nn.initializers.zeros, (sum(widths),)) if module.has_bias else None
    outputs = dense(x, kernel, bias, widths, module.backend)
    if module.has_variable("params", "lora_a"):  # see `tuning.py`
        a, b = (whole(jnp.asarray(nn.unbox(module.get_variable("params", name)))) for name in ("lora_a", "lora_b"))
        [narrow] = dense(x, a, None, a.shape[1:], "auto")
        outputs = [y + change for y, change in zip(outputs, dense(narrow, b, None, widths, "auto"), strict=True)]
    return outputs


def _weight(module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...]) -> Array:
    # `param` traces `init` at every use, only to check the shape, and that is most of the time to trace a model.
    weight: Array | None = nn.unbox(module.get_variable("params", name))
    if weight is not None and weight.shape == shape:
        return whole(jnp.asarray(weight))
    return module.param(name, init, shape)
