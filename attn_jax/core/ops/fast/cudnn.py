"""cuDNN's fused attention, and the projections that feed it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attn_jax.core.ops.fast.gpu import materialise


def cudnn_attention(
    q: Float[Array, "batch queries heads size"],
    k: Float[Array, "batch keys heads size"],
    v: Float[Array, "batch keys heads size"],
    mask: Bool[Array, "batch _ queries keys"] | None,
    bias: Array | None,
    scale: float | None,
) -> Float[Array, "batch queries heads size"]:
    """Calls cuDNN's attention, avoiding a fault in its backward pass (NVIDIA/cudnn-frontend, pull request 628).

    On Hopper, the queries' gradient is NaN if there is a mask, the keys number 64 modulo 128, and all of some query's
    scores are below about -89. The kernel takes 128 keys at a time, and does not mask the empty half of the last lot.
    So two such rows go in as one, which has no empty half. Only the shape changes: nothing but the mask is copied.
    """
    fused = partial(jax.nn.dot_product_attention, scale=scale, implementation="cudnn")
    if bias is not None:  # for each row, as the mask is added to it. JAX then sums its gradient over the rows.
        bias = jnp.broadcast_to(bias, (len(q), q.shape[2], q.shape[1], k.shape[1])).astype(q.dtype)
    if (mask is None and bias is None) or not needs_pairing(k.shape[1]):
        return fused(q, k, v, mask=mask, bias=bias)
    mask = jnp.ones((len(q), 1, q.shape[1], k.shape[1]), bool) if mask is None else mask
    mask, bias = _scores_in_pairs(mask, filler=True), None if bias is None else _scores_in_pairs(bias, filler=0)
    joined = fused(_in_pairs(q), _in_pairs(k), _in_pairs(v), mask=mask, bias=bias)
    return joined.reshape(-1, *q.shape[1:])[: len(q)]


def needs_pairing(keys: int) -> bool:
    return keys % 128 == 64


def with_even_rows(x: Array, filler: int = 0) -> Array:
    """Pads to an even number of rows. That is a copy, so it is far cheaper on token ids than on each layer's keys."""
    if len(x) % 2 == 0:
        return x
    return jnp.concatenate([x, jnp.full_like(x[:1], filler)])


def _in_pairs(x: Array) -> Array:
    return with_even_rows(x).reshape(-1, 2 * x.shape[1], *x.shape[2:])


def _scores_in_pairs(x: Array, filler: int) -> Array:
    """Joins the masks or biases of each two rows block-diagonally, so that neither row sees the other."""
    x = with_even_rows(x, filler)
    first, second = x[0::2], x[1::2]
    hidden = jnp.zeros_like(first)
    return jnp.block([[first, hidden], [hidden, second]])


def is_worth_multiplying_apart(x: Array) -> bool:
    """Returns whether `x` is so large that the copies saved outweigh the launch of more kernels."""
    return x.size >= 2**21


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def products_apart(x: Array, kernel: Array, bias: Array, cuts: tuple[int, ...]) -> list[Array]:
    """Returns x W + b in the dtype of `x`, cut into parts at these columns.

    Each part is a product of its own. cuDNN takes no slices, so the parts of one product would all be copied.
    """
    outputs = []
    for columns, own_bias in zip(jnp.split(kernel, cuts, axis=1), jnp.split(bias, cuts), strict=True):
        columns = columns.astype(x.dtype)
        outputs.append(_unshared(x, columns) @ columns + own_bias.astype(x.dtype))
    return outputs


def _multiply_and_keep(x: Array, kernel: Array, bias: Array, cuts: tuple[int, ...]) -> tuple[list[Array], Any]:
    return products_apart(x, kernel, bias, cuts), (x, kernel)


def _gradients_together(cuts: tuple[int, ...], kept: tuple[Array, Array], d_parts: list[Array]) -> tuple[Array, ...]:
    x, kernel = kept
    # Unlike a concatenation, this shares its kernel with the sum for the bias.
    d_joined = jnp.zeros((len(x), kernel.shape[1]), x.dtype)
    for start, d in zip((0, *cuts), d_parts, strict=True):
        d_joined += jnp.pad(d, [(0, 0), (start, kernel.shape[1] - start - d.shape[1])])
    # Were this cast shared with the forward pass, each part there would need a kernel to cut it out.
    d_x = d_joined @ materialise(kernel).astype(x.dtype).T
    d_kernel = _unshared(x, d_joined).T @ d_joined
    return d_x, d_kernel.astype(kernel.dtype), d_joined.sum(0, dtype=kernel.dtype)


products_apart.defvjp(_multiply_and_keep, _gradients_together)


def _unshared(x: Array, other: Array) -> Array:
    """Hides from XLA that other products read `x` too. It would join those products, and copy to do so."""
    return jax.lax.optimization_barrier((x, other))[0]
