"""R-Drop (Liang et al., 2021): two passes with different dropout should predict the same.

As in `loss.py`, the gradient is worked out with the loss, a chunk of tokens at a time.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.ops.backends import Backend
from attn_jax.core.ops.loss import Loss, Output, Projection, in_chunks, plain_smoothed_loss, with_gradient_of
from attn_jax.core.ops.meshes import left_to_the_compiler, varying_like
from attn_jax.core.ops.precision import at_precision, present_precision


def twice(batch: Sequence[Array]) -> list[Array]:
    """The rows, and then the same rows again."""
    return [left_to_the_compiler(lambda x: jnp.tile(x, (2, 1)), x, like=x) for x in batch]


def r_drop_loss(
    hidden: Float[Array, "2 *tokens d_model"],
    embedding: Float[Array, "vocab d_model"],
    targets: Int[Array, "*tokens"],
    real: Bool[Array, "*tokens"],
    *,
    weight: float,
    smoothing: float = 0.0,
    bias: Float[Array, " vocab"] | None = None,
    chunk_tokens: int | None = None,
    backend: Backend = "auto",
) -> Loss:
    """The mean of the two passes' smoothed losses, plus `weight` * (KL(p || q) + KL(q || p)) / 2.

    Its paper adds the two losses up, so its alpha is twice this `weight`.
    """
    chunked = partial(
        in_chunks, tokens=targets.shape, chunks=math.ceil(2 * targets.size / chunk_tokens) if chunk_tokens else 1
    )
    arrays = ([chunked(x) for x in hidden], embedding, bias), (chunked(targets), chunked(real))
    output = Output(smoothing, len(embedding), backend, present_precision())
    smoothed, nll = _summed(*varying_like(arrays, arrays), weight, output)
    # Unless nll's gradient is asked for, this is never run.
    plain_nll = sum(plain_smoothed_loss(x, embedding, targets, real, bias=bias).nll for x in hidden) / 2
    return Loss(smoothed, with_gradient_of(nll, plain_nll), real.sum())


def _sums_and_gradients(inputs: Any, given: Any, weight: float, output: Output) -> tuple[tuple[Array, Array], Any]:
    passes, embedding, bias = inputs
    projection = Projection(embedding, bias, passes[0].dtype, output)

    def add_chunk(totals: Any, chunk: Any) -> tuple[Any, list[Array]]:
        both, (target, is_real) = chunk
        first, second = (projection.predict(h, target) for h in both)
        d_both = []
        for h, own, other in ((both[0], first, second), (both[1], second, first)):
            p, q, log_ratio = jnp.exp(own.log_probs), jnp.exp(other.log_probs), own.log_probs - other.log_probs
            divergence = (p * log_ratio).sum(-1)  # KL(p || q)
            smoothed = own.smoothed + weight * divergence

            # KL(p || q) gives the first term, and the other pass's KL(q || p) the second.
            d_divergences = p * (log_ratio - divergence[:, None]) + (p - q)
            d_logits = (p - own.labels + weight * d_divergences) / 2
            d_hidden, d_embedding, d_bias = projection.gradients(h, d_logits, is_real)
            sums = smoothed.sum(where=is_real) / 2, own.nll.sum(where=is_real) / 2, d_embedding, d_bias
            totals = jax.tree.map(jnp.add, totals, sums)
            d_both.append(d_hidden)
        return totals, d_both

    zeros = jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), (0.0, 0.0, embedding, bias))
    (smoothed, nll, d_embedding, d_bias), d_passes = jax.lax.scan(
        at_precision(output.precision, add_chunk), varying_like(zeros, passes), (passes, given)
    )
    return (smoothed, nll), (d_passes, d_embedding, d_bias)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))  # not custom_vjp, which would refuse `jax.jvp`
def _summed(inputs: Any, given: Any, weight: float, output: Output) -> tuple[Array, Array]:
    return _sums_and_gradients(inputs, given, weight, output)[0]


@_summed.defjvp
def _summed_and_slope(weight: float, output: Output, primals: Any, tangents: Any) -> Any:
    (smoothed, nll), gradients = _sums_and_gradients(primals[0], primals[1], weight, output)
    slopes = jax.tree.map(lambda g, t: (g.astype(jnp.float32) * t.astype(jnp.float32)).sum(), gradients, tangents[0])
    return (smoothed, nll), (jnp.stack(jax.tree.leaves(slopes)).sum(), jnp.zeros_like(nll))
