"""The model's loss, given the decoder's output: the paper's, or R-Drop's."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.ops.loss import Loss, smoothed_loss
from attn_jax.core.ops.meshes import left_to_the_compiler
from attn_jax.core.ops.r_drop import r_drop_loss


def output_loss(
    hidden: Float[Array, "rows length d_model"],
    embedding: Float[Array, "vocab d_model"],
    bias: Float[Array, " vocab"] | None,
    targets: Int[Array, "rows length"],
    real: Bool[Array, "rows length"],
    *,
    r_drop: float,
    **options: Any,
) -> Loss:
    """With `r_drop`, the second half of the rows is the second pass. `options` are those of `smoothed_loss`."""

    def of_both_passes(hidden: Array, embedding: Array, bias: Array | None, targets: Array, real: Array) -> Loss:
        rows = len(targets) // 2
        passes = hidden.reshape(2, rows, *hidden.shape[1:])
        return r_drop_loss(passes, embedding, targets[:rows], real[:rows], weight=r_drop, bias=bias, **options)

    if r_drop:
        return left_to_the_compiler(of_both_passes, hidden, embedding, bias, targets, real)
    vocab_size = len(embedding)
    padding = -vocab_size % 8  # tensor cores want multiples of 8
    embedding = jnp.pad(embedding, [(0, padding), (0, 0)])
    bias = None if bias is None else jnp.pad(bias, (0, padding))
    return smoothed_loss(hidden, embedding, targets, real, bias=bias, vocab_size=vocab_size, **options)
