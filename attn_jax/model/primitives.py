"""The smallest layers: dense, the norms and dropout. They work in the dtype of their input."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from attn_jax.config.schema import ModelConfig
from attn_jax.ops import cpu, cudnn
from attn_jax.ops.dropout import dropout
from attn_jax.ops.meshes import varying_like, whole


class Dense(nn.Module):
    """x W + b, where W may be several matrices side by side, each drawn Glorot uniform as if it stood alone."""

    widths: tuple[int, ...]

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        kernel, bias = (weight.astype(x.dtype) for weight in self._weights(x))
        # All tokens as one matrix: given more axes, XLA's CPU back end copies them to get the kernel's gradient.
        return (cpu.matmul(x.reshape(-1, x.shape[-1]), kernel) + bias).reshape(*x.shape[:-1], len(bias))

    def parts(self, x: Float[Array, "*tokens inputs"], backend: str) -> list[Array]:
        """The output of each of the matrices."""
        cuts = tuple(np.cumsum(self.widths[:-1]).tolist())
        if backend != "cudnn" or not cudnn.is_worth_multiplying_apart(x):
            return jnp.split(self(x), cuts, axis=-1)
        kernel, bias = self._weights(x)
        rows, kernel, bias = varying_like((x.reshape(-1, x.shape[-1]), kernel, bias), (x, kernel))
        return [y.reshape(*x.shape[:-1], -1) for y in cudnn.products_apart(rows, kernel, bias, cuts)]

    @nn.compact
    def _weights(self, x: Array) -> tuple[Array, Array]:
        inputs, outputs = x.shape[-1], sum(self.widths)

        def glorot(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
            limits = [jnp.full(width, (6 / (inputs + width)) ** 0.5, jnp.float32) for width in self.widths]
            return jax.random.uniform(key, shape, jnp.float32, -1, 1) * jnp.concatenate(limits)

        kernel = _weight(self, "kernel", glorot, (inputs, outputs))
        bias = _weight(self, "bias", nn.initializers.zeros, (outputs,))
        return kernel, bias


class LayerNorm(nn.Module):
    """(x - mean) / sqrt(variance + 1e-5) * scale + bias, worked out in float32."""

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens d_model"]) -> Float[Array, "*tokens d_model"]:
        scale = _weight(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = _weight(self, "bias", nn.initializers.zeros, x.shape[-1:])
        return (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5) * scale + bias).astype(x.dtype)


class RMSNorm(nn.Module):
    """x / sqrt(mean(x^2) + 1e-5) * scale (Zhang and Sennrich, 2019), worked out in float32."""

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens size"]) -> Float[Array, "*tokens size"]:
        scale, y = _weight(self, "scale", nn.initializers.ones, x.shape[-1:]), x.astype(jnp.float32)
        return (y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-5) * scale).astype(x.dtype)


def make_norm(config: ModelConfig, name: str | None = None) -> nn.Module:
    """The norm of an Add & Norm, or the one that ends a stack."""
    return RMSNorm(name=name) if config.norm_type == "rms" else LayerNorm(name=name)


@nn.nowrap
def drop(self: nn.Module, x: Float[Array, "*shape"], rate: float, *, train: bool) -> Float[Array, "*shape"]:
    """Dropout in training, with a key from the module `self`. Modules take this as a method."""
    return dropout(x, self.make_rng("dropout"), rate) if train and rate else x


def _weight(module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...]) -> Array:
    # `param` traces `init` at every use, only to check the shape, and that is most of the time to trace a model.
    weight: Array | None = module.get_variable("params", name)
    if weight is not None and weight.shape == shape:
        return whole(jnp.asarray(weight))
    return module.param(name, init, shape)
