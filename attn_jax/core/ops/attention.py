"""Section 3.2.1: scaled dot-product attention, fused and plain, and the masks of packed rows."""

from collections.abc import Callable
from typing import get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attn_jax.core.ops.backends import Backend, CpuTraining, Kernel
from attn_jax.core.ops.fast import cpu, cudnn, gpu
from attn_jax.core.ops.positions import Segments

# True where a query may see a key: [queries, keys], [batch, queries, keys] or [batch, heads, queries, keys], where
# any axis may have the size 1.
Mask = Bool[Array, "..."]
Bias = Float[Array, "_ _ _ _"]  # [batch, heads, queries, keys], where the first three may have the size 1

Queries = Float[Array, "batch queries heads d_k"]
Keys = Float[Array, "batch keys heads d_k"]
Values = Float[Array, "batch keys heads d_v"]
Output = Float[Array, "batch queries heads d_v"]
Weights = Float[Array, "batch heads queries keys"]


def attention(
    q: Float[Array, "batch queries heads d_k"],
    k: Float[Array, "batch keys heads d_k"],
    v: Float[Array, "batch keys heads d_v"],
    mask: Mask | None = None,
    *,
    bias: Bias | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
) -> Float[Array, "batch queries heads d_v"]:
    """Equation 1: softmax(Q K^T / sqrt(d_k)) V. `scale` stands in for 1 / sqrt(d_k), and `bias` is added to the scores.

    `mask` is true where a query may see a key. It is [queries, keys], [batch, queries, keys] or [batch, heads,
    queries, keys], and any axis may have the size 1. Let each query see some key: what it gets otherwise depends on
    the back end. "xla" and "cudnn" are the fused calls, and need d_k = d_v. "auto" is "xla" if it can be, or "plain".
    """
    return attention_to(k, v, scale=scale, backend=backend)(q, mask, bias, None)


def attention_to(k: Keys, v: Values, *, scale: float | None, backend: Backend) -> Callable[..., Output]:
    """Chooses the kernel, and returns `attend(q, mask, bias, drop)`, which may serve many blocks of queries."""
    d_k, d_v, kernel = k.shape[-1], v.shape[-1], backend.kernel if isinstance(backend, CpuTraining) else backend
    if kernel not in get_args(Kernel):
        raise ValueError(f"The back end should be one of {get_args(Kernel)}, not {backend!r}.")
    if kernel == "plain" or (kernel == "auto" and d_k != d_v):
        return lambda q, mask, bias, drop: plain_attention(q, k, v, mask, bias=bias, scale=scale, drop=drop)[0]
    if d_k != d_v:
        raise ValueError(f"The {kernel} back end needs d_k = d_v, not {d_k} and {d_v}. Use 'plain' or 'auto'.")
    on_cpu = isinstance(backend, CpuTraining) and k.dtype == jnp.float32 and cpu.attention_to(k, v, backend.operands)

    def fused(q: Array, mask: Array | None, bias: Array | None, _drop: None) -> Array:
        if mask is not None:  # cuDNN does not broadcast over queries
            mask = _with_four_axes(mask, (len(q), q.shape[2], q.shape[1], k.shape[1]))
            mask = jnp.broadcast_to(mask, (len(q), mask.shape[1], q.shape[1], k.shape[1]))
        if on_cpu and q.shape[2] == k.shape[2]:
            return on_cpu(q * (d_k**-0.5 if scale is None else scale), mask, bias)
        with jax.numpy_dtype_promotion("standard"):  # JAX's call needs that, even where the caller wants strict
            if backend == "cudnn":
                return cudnn.cudnn_attention(q, k, v, mask, bias, scale)
            return jax.nn.dot_product_attention(q, k, v, mask=mask, bias=bias, scale=scale, implementation="xla")

    return fused


def attention_weights(
    q: Queries, k: Keys, mask: Mask | None = None, *, bias: Bias | None = None, scale: float | None = None
) -> Weights:
    """Returns softmax(Q K^T / sqrt(d_k)) in float32: the weights that `attention` averages the values with."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    return _softmax(scores, mask, bias, q.shape[-1] ** -0.5 if scale is None else scale)


def plain_attention(
    q: Queries,
    k: Keys,
    v: Values,
    mask: Mask | None = None,
    *,
    bias: Bias | None = None,
    scale: float | None = None,
    drop: Callable[[Array], Array] | None = None,
) -> tuple[Output, Weights]:
    """Computes equation 1 without a fused kernel. It also returns the weights, as they were before `drop`."""
    weights = attention_weights(q, k, mask, bias=bias, scale=scale)
    used = drop(weights) if drop else weights
    return jnp.einsum("bhqk,bkhd->bqhd", used.astype(v.dtype), v), weights


def cached_attention(
    q: Queries,
    k: Float[Array, "batch kv_heads keys d_k"],
    v: Float[Array, "batch kv_heads keys d_v"],
    mask: Mask | None = None,
    *,
    bias: Bias | None = None,
    scale: float | None = None,
) -> Output:
    """Computes equation 1 for a few queries and a large cache, in an order that avoids copying the cache."""
    by_head, (batch, queries, heads, d_k) = ((0, 1), (0, 1)), q.shape

    def grouped(x: Array) -> Array:  # heads that share their keys go as further queries of one head
        return x.reshape(*k.shape[:2], -1, x.shape[-1])

    def apart(x: Array) -> Array:
        return x.reshape(batch, heads, queries, -1)

    scores = jax.lax.dot_general(
        k, grouped(q.swapaxes(1, 2)), (((3,), (3,)), by_head), preferred_element_type=jnp.float32
    )
    scores = gpu.cpu_barrier(scores)  # or XLA folds the swap below into the product, and copies `k`
    weights = _softmax(apart(scores.swapaxes(2, 3)), mask, bias, d_k**-0.5 if scale is None else scale)
    return apart(jax.lax.dot_general(grouped(weights).astype(v.dtype), v, (((3,), (2,)), by_head))).swapaxes(1, 2)


def pad_rows_for(backend: Backend, batch: list[Array]) -> list[Array]:
    """Adds a row of padding to a batch's arrays, if this back end takes the rows in pairs and needs one."""
    if backend == "cudnn" and any(cudnn.needs_pairing(x.shape[1]) for x in batch):
        return [cudnn.with_even_rows(x) for x in batch]
    return batch


def segment_mask(
    query_segments: Segments, key_segments: Segments, *, causal: bool = False
) -> Bool[Array, "batch queries keys"]:
    """Makes the mask that lets a token see its own sentence only and, if `causal`, nothing after itself."""
    queries, keys = query_segments.astype(jnp.int32)[:, :, None], key_segments.astype(jnp.int32)[:, None, :]
    # Nothing reads padding's output, so it may see everything: no kernel then meets a fully masked row.
    mask = (queries == keys) | (queries == 0)
    return mask & jnp.tri(mask.shape[1], mask.shape[2], dtype=bool) if causal else mask


def _softmax(scores: Array, mask: Array | None, bias: Array | None, scale: float) -> Array:
    scores = scores * scale if bias is None else scores * scale + bias.astype(jnp.float32)
    if mask is not None:  # not -inf, which makes NaN of a query that sees nothing
        scores = jnp.where(_with_four_axes(mask, scores.shape), scores, jnp.finfo(jnp.float32).min)
    return jax.nn.softmax(scores, axis=-1)


def _with_four_axes(mask: Array, scores: tuple[int, ...]) -> Array:
    if mask.dtype != bool:  # an additive mask has 0 where this one is true
        raise ValueError(f"A mask is boolean, and true where a query may see a key, but this one is {mask.dtype}.")
    full = mask[None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
    if full.ndim != 4 or any(size not in (1, wanted) for size, wanted in zip(full.shape, scores, strict=True)):
        raise ValueError(
            f"A mask of the shape {mask.shape} does not fit [batch, heads, queries, keys] = {scores}. "
            "For padding that is marked [batch, keys], pass mask[:, None]."
        )
    return full
