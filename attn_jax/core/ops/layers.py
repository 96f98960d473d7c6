"""A layer's arithmetic apart from attention, each piece by the quickest way for its back end."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from attn_jax.core.ops.backends import Backend, CpuTraining
from attn_jax.core.ops.fast import cpu, cudnn, gpu
from attn_jax.core.ops.meshes import varying_like

relu = gpu.relu  # max(0, x), in the form that is quickest everywhere


def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"], backend: Backend
) -> Float[Array, "*batch m n"]:
    if isinstance(backend, CpuTraining) and cpu.takes(a, b):
        return cpu.matmul(a, b, backend.operands)
    return a @ b


def dense(
    x: Float[Array, "*tokens inputs"], kernel: Array, bias: Array | None, widths: tuple[int, ...], backend: Backend
) -> list[Array]:
    """x W + b in the dtype of `x`, for each of the matrices that lie side by side in `kernel`."""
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


def output_of_a_sublayer(x: Array, *, train: bool) -> Array:
    """`x` itself. In training, what reads it then loads it, and does not work it out again."""
    return gpu.as_stored(x) if train else x
