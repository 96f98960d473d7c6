"""Weights, dense layers and lookups. They hide fast paths, sharding and LoRA's adapters from the model."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from attn_jax.core.ops.backends import Backend, CpuTraining
from attn_jax.core.ops.fast import cpu, cudnn, gpu
from attn_jax.core.ops.meshes import explicit_sharding, replicated, shard_rows_like, varying_like

relu = gpu.relu  # max(0, x), in the form that is quickest everywhere


class Dense(nn.Module):
    """x W + b, in the dtype of `x`.

    Given a tuple of widths, it returns that many projections of one input, such as Q, K and V. Their matrices lie side
    by side in one kernel. If the weights include `lora_a` and `lora_b`, (x A) B is added.
    """

    width: int | tuple[int, ...]
    backend: Backend = "auto"
    has_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Any:
        widths = self.width if isinstance(self.width, tuple) else (self.width,)

        def glorot(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:  # each matrix as if it stood alone
            limits = [jnp.full(width, (6 / (shape[0] + width)) ** 0.5, jnp.float32) for width in widths]
            return jax.random.uniform(key, shape, jnp.float32, -1, 1) * jnp.concatenate(limits)

        kernel = parameter(self, "kernel", glorot, (x.shape[-1], sum(widths)))
        bias = parameter(self, "bias", nn.initializers.zeros, (sum(widths),)) if self.has_bias else None
        outputs = _project(x, kernel, bias, widths, self.backend)
        if (a := _stored(self, "lora_a")) is not None and (b := _stored(self, "lora_b")) is not None:
            [narrow] = _project(x, a, None, a.shape[1:], "auto")
            outputs = [y + change for y, change in zip(outputs, _project(narrow, b, None, widths, "auto"), strict=True)]
        return outputs if isinstance(self.width, tuple) else outputs[0]


def parameter(module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...]) -> Array:
    """Flax's `module.param`, gathered from its shards if it is sharded."""
    # `param` traces `init` at every use, only to check the shape, and that is most of the time to trace a model.
    weight = _stored(module, name)
    return weight if weight is not None and weight.shape == shape else module.param(name, init, shape)


def _stored(module: nn.Module, name: str) -> Array | None:
    weight = nn.unbox(module.get_variable("params", name))
    return None if weight is None else replicated(jnp.asarray(weight))


def look_up(table: Array, ids: Array, mode: str = "fill") -> Array:
    """Returns `table[ids]`, sharded as `ids` is. `mode` says what an id past the table's end gets, as in `jnp.take`."""
    if sharding := explicit_sharding(ids):
        return table.at[ids].get(mode=mode, out_sharding=sharding.update(spec=PartitionSpec(*sharding.spec, None)))
    return jnp.take(table, ids, axis=0, mode=mode)


def broadcast_like(y: Array, x: Array) -> Array:
    """Broadcasts `y` to the shape of `x`, and shards its rows alike."""
    return shard_rows_like(jnp.broadcast_to(y, x.shape), x)


def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"], backend: Backend
) -> Float[Array, "*batch m n"]:
    if isinstance(backend, CpuTraining) and cpu.can_multiply(a, b):
        return cpu.matmul(a, b, backend.operands)
    return a @ b


def _project(x: Array, kernel: Array, bias: Array | None, widths: tuple[int, ...], backend: Backend) -> list[Array]:
    """Returns x W + b for each of the matrices that lie side by side in `kernel`."""
    cuts = tuple(np.cumsum(widths[:-1]).tolist())
    if cuts and backend == "cudnn" and cudnn.is_worth_multiplying_apart(x):
        bias = jnp.zeros_like(kernel[0]) if bias is None else bias
        rows, kernel, bias = varying_like((x.reshape(-1, x.shape[-1]), kernel, bias), (x, kernel))
        return [y.reshape(*x.shape[:-1], -1) for y in cudnn.products_apart(rows, kernel, bias, cuts)]
    kernel, bias = kernel.astype(x.dtype), None if bias is None else bias.astype(x.dtype)
    # All tokens as one matrix: given more axes, XLA's CPU back end copies them to get the kernel's gradient.
    y = matmul(x.reshape(-1, x.shape[-1]), kernel, backend)
    y = (y if bias is None else y + bias).reshape(*x.shape[:-1], kernel.shape[1])
    return jnp.split(y, cuts, axis=-1) if cuts else [y]


def sublayer_output(x: Array, *, train: bool) -> Array:
    """Returns `x`. In training it is written to memory, so that the layers that read it do not compute it again."""
    return gpu.materialise(x) if train else x
