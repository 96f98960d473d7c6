"""Products and attention, arranged so that XLA trains with its quickest CPU kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attn_jax.core.ops.backends import Backend, CpuTraining
from attn_jax.core.ops.meshes import varying_like

_barrier = jax.lax.optimization_barrier
_SHORTEST_SIDE = 32  # a precaution: XLA may give thinner matrices to another kernel


def can_multiply(a: Array, b: Array) -> bool:
    """Returns whether `matmul` suits these matrices."""
    return a.dtype == b.dtype == jnp.float32 and min(*a.shape[-2:], *b.shape[-2:]) >= _SHORTEST_SIDE


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(a: Array, b: Array, operands: str) -> Array:
    """Returns `a @ b`, with both rounded to the dtype `operands`. Sums are always in float32."""
    return _multiply_and_keep(a, b, operands)[0]


def _multiply_and_keep(a: Array, b: Array, operands: str) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(operands), b.astype(operands)
    return _product(a, b), (a, b)


def _matmul_gradients(operands: str, kept: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (a, b), d_out = kept, d_out.astype(operands)
    # A transpose is a copy here, so the smaller matrix gets it.
    d_b = _product(a.mT, d_out) if a.size <= d_out.size else _product(d_out.mT, a).mT
    return _product(d_out, b.mT), d_b


matmul.defvjp(_multiply_and_keep, _matmul_gradients)


def _product(a: Array, b: Array) -> Array:
    """Multiplies behind barriers. XLA would otherwise fold a nearby transpose into the product, and then use a kernel
    of half the speed, which also fails on bfloat16."""
    return _barrier(jnp.matmul(_row_major(a), _row_major(b), preferred_element_type=jnp.float32))


def _row_major(x: Array) -> Array:
    """Forces the row-major layout. Behind a barrier alone, a transpose keeps its own, and is multiplied in float32."""
    return _barrier(x.ravel()).reshape(x.shape)


def attention(
    q: Float[Array, "batch queries heads d_k"],
    k: Float[Array, "batch keys heads d_k"],
    v: Float[Array, "batch keys heads d_v"],
    mask: Bool[Array, "#batch #heads #queries #keys"] | None,
    scale: float,
    bias: Array | None = None,
) -> Float[Array, "batch queries heads d_v"]:
    """Computes equation 1, with its gradient written out as FlashAttention has it (Dao et al., 2022)."""
    q, k, v = (_barrier(x.swapaxes(1, 2)) for x in (q * scale, k, v))
    if bias is not None:  # JAX then sums its gradient over the rows
        bias = varying_like(jnp.broadcast_to(bias.astype(q.dtype), (*q.shape[:3], k.shape[2])), q)
    return _barrier(_attention(q, k, v, mask, bias)).swapaxes(1, 2)


@jax.custom_vjp
def _attention(q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None) -> Array:
    return _attend_and_keep(q, k, v, mask, bias)[0]


def _attend_and_keep(q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None) -> tuple[Array, Any]:
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k)
    if bias is not None:
        scores += bias
    if mask is not None:
        scores = jnp.where(mask, scores, jnp.finfo(jnp.float32).min)
    # Without these barriers, XLA joins each sum with what comes before it into one slow loop.
    scores = _barrier(scores)
    powers = _barrier(jnp.exp(scores - scores.max(-1, keepdims=True)))
    weights = powers * _barrier(1 / powers.sum(-1))[..., None]
    out = weights @ v
    return out, (q, k, v, weights, out, bias)


def _attention_gradients(kept: Any, d_out: Array) -> tuple[Array, Array, Array, None, Array | None]:
    (q, k, v, weights, out, bias), d_out = kept, _barrier(d_out)
    expected = _barrier(_barrier(d_out * out).sum(-1))
    d_scores = weights * (jnp.einsum("bhqd,bhkd->bhqk", d_out, v) - expected[..., None])
    d_k, d_v = _row_major(_barrier(d_scores).mT) @ q, _row_major(weights.mT) @ d_out
    return d_scores @ k, d_k, d_v, None, None if bias is None else d_scores


_attention.defvjp(_attend_and_keep, _attention_gradients)


def map_over_devices(function: Callable[[Array], Array], stack: Array, backend: Backend) -> Array:
    """Applies `function` to a stack of matrices that all devices hold. Each does a part, and gathers the rest."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not isinstance(backend, CpuTraining) or not axes or (devices := jax.lax.axis_size(axes)) == 1:
        return function(stack)
    parts = jnp.pad(stack, [(0, -len(stack) % devices), (0, 0), (0, 0)]).reshape(devices, -1, *stack.shape[1:])
    own = function(parts[jax.lax.axis_index(axes)])
    gathered: Array = jax.lax.all_gather(own, axes, tiled=True)
    return gathered[: len(stack)]
