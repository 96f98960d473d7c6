"""Section 5.4: cross entropy with smoothed labels, together with the output projection.

The logits (tokens by vocabulary) are a step's largest array. The loss is one number, so its gradient can be worked
out at once, a chunk of tokens at a time, while that chunk's logits exist: none are kept or computed again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.ops.backends import Backend, CpuTraining, at_precision, current_precision
from attn_jax.core.ops.fast import cpu, gpu
from attn_jax.core.ops.meshes import auto_sharded, is_per_device, varying_like


class Loss(NamedTuple):
    """Sums over real tokens, in nats. Add them up over batches and devices, then divide by `tokens` once."""

    smoothed: Any
    nll: Any  # without smoothing, for perplexity
    tokens: Any


def logits(
    hidden: Float[Array, "*tokens d_model"],
    embedding: Float[Array, "columns d_model"],
    bias: Float[Array, " columns"] | None = None,
) -> Float[Array, "*tokens columns"]:
    """Section 3.4: the embedding matrix is also the output projection."""
    # The product is written in the compute dtype. The conversion fuses into whatever reads it.
    scores = jnp.einsum("...d,vd->...v", hidden, embedding.astype(hidden.dtype)).astype(jnp.float32)
    return scores if bias is None else scores + bias


def plain_smoothed_loss(
    hidden: Float[Array, "*tokens d_model"],
    embedding: Float[Array, "columns d_model"],
    targets: Int[Array, "*tokens"],
    real: Bool[Array, "*tokens"],
    *,
    smoothing: float = 0.0,
    bias: Float[Array, " columns"] | None = None,
    vocab_size: int | None = None,
) -> Loss:
    """Computes the loss as its formula reads, with one-hot labels and all logits at once."""
    log_probs = jax.nn.log_softmax(logits(hidden, embedding, bias)[..., :vocab_size])
    one_hot = jax.nn.one_hot(targets, log_probs.shape[-1])
    labels = (1 - smoothing) * one_hot + smoothing / log_probs.shape[-1]
    smoothed, nll = (-(q * log_probs).sum(-1).sum(where=real) for q in (labels, one_hot))
    return Loss(smoothed, nll, real.sum())


def smoothed_loss(
    hidden: Float[Array, "*tokens d_model"],
    embedding: Float[Array, "columns d_model"],
    targets: Int[Array, "*tokens"],
    real: Bool[Array, "*tokens"],
    *,
    smoothing: float = 0.0,
    bias: Float[Array, " columns"] | None = None,
    vocab_size: int | None = None,
    r_drop: float = 0.0,
    chunk_tokens: int | None = None,
    backend: Backend = "auto",
) -> Loss:
    """-sum q log softmax(hidden E^T + bias), with q = (1 - smoothing) onehot(target) + smoothing / vocab_size.

    This is for an output layer of your own. For a `Transformer`, use its `loss`, which knows its output matrix, scale
    and bias. Rows of `embedding` from `vocab_size` on are padding, and get no probability. The products run in
    `hidden`'s dtype, and softmax and sums in float32.

    With `r_drop`, the second half of the rows is a second pass over the first, with other dropout (R-Drop; Liang et
    al., 2021). The loss is then the passes' mean, plus `r_drop` * (KL(p || q) + KL(q || p)) / 2.
    """
    vocab = vocab_size or len(embedding)
    chunks = math.ceil(targets.size / (chunk_tokens or targets.size))
    options = _Options(smoothing, r_drop, vocab, backend, current_precision())

    def sums(hidden: Array, embedding: Array, bias: Array | None, targets: Array, real: Array) -> Loss:
        passes = jnp.split(hidden, 2) if r_drop else [hidden]
        targets, real = (x[: len(x) // 2] if r_drop else x for x in (targets, real))
        chunked = partial(_in_chunks, tokens=targets.shape, chunks=chunks)
        padding = 0 if r_drop else -vocab % 8  # tensor cores want multiples of 8
        table, biases = jax.tree.map(
            lambda x: jnp.pad(x[:vocab], [(0, padding)] + [(0, 0)] * (x.ndim - 1)), (embedding, bias)
        )
        arrays = (list(map(chunked, passes)), table, biases), (chunked(targets), chunked(real))
        smoothed, nll = _summed(*varying_like(arrays, arrays), options)
        # The twin has the gradient of `nll`. Unless that is asked for, the compiler drops it.
        if r_drop:
            twin = sum(plain_smoothed_loss(x, table, targets, real, bias=biases).nll for x in passes) / 2
        else:  # smoothing adds the target's lead over the mean logit
            towards_target = embedding[targets] - embedding[:vocab].mean(0)
            lead = (hidden.astype(jnp.float32) * towards_target.astype(jnp.float32)).sum(-1)
            lead += 0 if bias is None else (bias[targets] - bias[:vocab].mean()).astype(jnp.float32)
            twin = smoothed - smoothing * lead.sum(where=real)
        return Loss(smoothed, _with_gradient_of(nll, twin), real.sum())

    with jax.named_scope("cross_entropy"):
        return auto_sharded(sums, hidden, jnp.asarray(embedding), bias, targets, real)


def repeat_rows(x: Any) -> Array:
    """Returns the rows twice over, for R-Drop's two passes."""
    return auto_sharded(lambda x: jnp.tile(x, (2, 1)), x, like=x)


class _Options(NamedTuple):
    """What is fixed when a loss is compiled."""

    smoothing: float
    r_drop: float
    vocab_size: int
    backend: Backend
    precision: str | None


class _Prediction(NamedTuple):
    """Log-probabilities, losses and the gradient of the smoothed loss, for one chunk of tokens."""

    log_probs: Float[Array, "tokens columns"]
    smoothed: Float[Array, " tokens"]
    nll: Float[Array, " tokens"]
    d_logits: Float[Array, "tokens columns"]


class _Products(NamedTuple):
    """The three products of a chunk."""

    scores: Callable[[Array, Array], Array]  # of the hidden states and the table
    d_hidden: Callable[[Array, Array], Array]  # of the logits' gradient and the table
    d_table: Callable[[Array, Array], Array]  # of the hidden states and the logits' gradient


_PRODUCTS = _Products(logits, jnp.matmul, lambda x, d: jnp.einsum("tv,td->vd", d, x, preferred_element_type="float32"))
# The last gives its result transposed, which is undone once for all chunks.
_CPU_PRODUCTS = _Products(cpu.product_with_transpose, cpu.product, lambda x, d: cpu.product(cpu.transposed(x), d))


def _sums_and_gradients(inputs: Any, labels: Any, options: _Options) -> tuple[tuple[Array, Array], Any]:
    """Returns the smoothed and the plain loss, and the gradient of the first for `inputs`."""
    (passes, embedding, bias), (smoothing, r_drop, vocab_size, backend, precision) = inputs, options
    on_cpu = isinstance(backend, CpuTraining) and cpu.can_multiply(passes[0], embedding) and backend
    products = _CPU_PRODUCTS if on_cpu else _PRODUCTS
    table = embedding.astype(on_cpu.operands if on_cpu else passes[0].dtype)
    # The mean logit is linear in the hidden state, which saves a pass over the logits.
    mean_row = embedding[:vocab_size].mean(0, dtype=jnp.float32)
    mean_bias = 0 if bias is None else bias[:vocab_size].mean()

    def predict(hidden: Array, targets: Array) -> _Prediction:
        column, scores = jnp.arange(len(table)), products.scores(hidden.astype(table.dtype), table)
        scores = scores if bias is None else scores + bias
        is_word = column < vocab_size
        if vocab_size < len(table):
            scores = jnp.where(is_word, scores, -jnp.inf)
        log_sum = gpu.log_sum_exp(scores)
        nll = log_sum - jnp.take_along_axis(scores, targets[:, None], axis=-1)[:, 0]
        uniform = log_sum - (hidden.astype(jnp.float32) * mean_row).sum(-1) - mean_bias
        one_hot = (column == targets[:, None]).astype(jnp.float32)
        q = (1 - smoothing) * one_hot + smoothing / vocab_size * is_word.astype(jnp.float32)
        log_probs = scores - log_sum[:, None]
        return _Prediction(log_probs, (1 - smoothing) * nll + smoothing * uniform, nll, jnp.exp(log_probs) - q)

    def add_chunk(totals: Any, chunk: Any) -> tuple[Any, list[Array]]:
        passes, (targets, real) = chunk
        predictions, d_passes = [predict(hidden, targets) for hidden in passes], []
        for hidden, own, other in zip(passes, predictions, predictions[::-1], strict=True):
            own = _half_of_r_drop(own, other, r_drop) if r_drop else own
            d_logits = jnp.where(real[:, None], own.d_logits, 0).astype(table.dtype)
            d_bias = None if bias is None else d_logits.sum(0, dtype=jnp.float32)
            d_passes.append(products.d_hidden(d_logits, table))
            d_embedding = products.d_table(hidden.astype(table.dtype), d_logits)
            sums = own.smoothed.sum(where=real), own.nll.sum(where=real), d_embedding, d_bias
            totals = jax.tree.map(jnp.add, totals, sums)
        return totals, d_passes

    zeros = jax.tree.map(
        partial(jnp.zeros_like, dtype=jnp.float32), (0.0, 0.0, embedding.T if on_cpu else embedding, bias)
    )
    (smoothed, nll, d_embedding, d_bias), d_passes = jax.lax.scan(
        at_precision(precision, add_chunk), varying_like(zeros, passes), (passes, labels)
    )
    return (smoothed, nll), (d_passes, cpu.transposed(d_embedding) if on_cpu else d_embedding, d_bias)


def _half_of_r_drop(own: _Prediction, other: _Prediction, weight: float) -> _Prediction:
    """Returns one pass's share of R-Drop's loss and gradient."""
    p, q, log_ratio = jnp.exp(own.log_probs), jnp.exp(other.log_probs), own.log_probs - other.log_probs
    divergence = (p * log_ratio).sum(-1)  # KL(p || q)
    # KL(p || q) gives the first term, and the other pass's KL(q || p) the second.
    d_logits = own.d_logits + weight * (p * (log_ratio - divergence[:, None]) + (p - q))
    return _Prediction(own.log_probs, (own.smoothed + weight * divergence) / 2, own.nll / 2, d_logits / 2)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _summed(inputs: Any, labels: Any, options: _Options) -> tuple[Array, Array]:
    # Where nobody asks for gradients, the compiler drops their computation.
    return _sums_and_gradients(inputs, labels, options)[0]


@_summed.defjvp
def _summed_tangent(options: _Options, primals: Any, tangents: Any) -> Any:
    # Behind a rule of its own, the loop stays whole. JAX would hoist its constants out, each as large as the logits.
    function = partial(_sums_and_gradients, options=options)
    opaque = jax.custom_jvp(lambda *arrays: function(*arrays))
    opaque.defjvp(partial(jax.jvp, function))
    (smoothed, nll), gradients = opaque(*primals)
    slopes = jax.tree.map(lambda g, t: (g.astype(jnp.float32) * t.astype(jnp.float32)).sum(), gradients, tangents[0])
    return (smoothed, nll), (jnp.stack(jax.tree.leaves(slopes)).sum(), jnp.zeros_like(nll))


@jax.custom_jvp
def _with_gradient_of(value: Array, _twin: Array) -> Array:
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _in_chunks(x: Array, tokens: tuple[int, ...], chunks: int) -> Array:
    """Turns the leading axes, of the shape `tokens`, into at most `chunks` equal chunks, padded with zeros."""
    rest = x.shape[len(tokens) :]
    # Where the rows may lie on several devices, a chunk takes a stretch of every row, so that all have a share in it.
    rows = 1 if len(tokens) < 2 or is_per_device() else tokens[0]
    x = x.reshape(rows, -1, *rest)
    size = math.ceil(x.shape[1] / chunks)
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * len(rest))
    return x.reshape(rows, -1, size, *rest).swapaxes(0, 1).reshape(-1, rows * size, *rest)
