"""The two smallest layers. Weights are float32, and the arithmetic is in the dtype of the input."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray


class Dense(nn.Module):
    """x W + b, where W may be several matrices side by side, each drawn Glorot uniform as if it stood alone."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        inputs, outputs = x.shape[-1], sum(self.widths)

        def glorot(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
            limits = [jnp.full(width, (6 / (inputs + width)) ** 0.5, jnp.float32) for width in self.widths]
            return jax.random.uniform(key, shape, jnp.float32, -1, 1) * jnp.concatenate(limits)

        kernel = _weight(self, "kernel", glorot, (inputs, outputs)).astype(x.dtype)
        bias = _weight(self, "bias", nn.initializers.zeros, (outputs,)).astype(x.dtype)
        # All tokens as one matrix: given more axes, XLA's CPU back end copies them to get the kernel's gradient.
        return (x.reshape(-1, inputs) @ kernel + bias).reshape(*x.shape[:-1], outputs)


class LayerNorm(nn.Module):
    """(x - mean) / sqrt(variance + 1e-5) * scale + bias, worked out in float32."""

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens d_model"]) -> Float[Array, "*tokens d_model"]:
        scale = _weight(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = _weight(self, "bias", nn.initializers.zeros, x.shape[-1:])
        return (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5) * scale + bias).astype(x.dtype)


def _weight(module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...]) -> Array:
    # `param` traces `init` at every use, only to check the shape, and that is most of the time to trace a model.
    weight: Array | None = module.get_variable("params", name)
    if weight is not None and weight.shape == shape:
        return jnp.asarray(weight)
    return module.param(name, init, shape)
