"""Section 5.4: cross entropy with smoothed labels, together with the output projection.

The logits (tokens by vocabulary) are a step's largest array. The loss is one number, so its gradient can be worked
out at once, a chunk of tokens at a time, while that chunk's logits exist: none are kept or computed again.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.ops.backends import Backend, CpuTraining
from attn_jax.core.ops.fast import cpu, gpu
from attn_jax.core.ops.layers import matmul
from attn_jax.core.ops.meshes import left_to_the_compiler, sees_only_its_own_rows, varying_like
from attn_jax.core.ops.precision import at_precision, present_precision


class Loss(NamedTuple):
    """Sums over real tokens, in nats. Add them up over batches and devices, then divide by `tokens` once."""

    smoothed: Any
    nll: Any  # without smoothing, for perplexity
    tokens: Any


def smoothed_loss(
    hidden: Float[Array, "*tokens d_model"],
    embedding: Float[Array, "columns d_model"],
    targets: Int[Array, "*tokens"],
    real: Bool[Array, "*tokens"],
    *,
    smoothing: float = 0.0,
    bias: Float[Array, " columns"] | None = None,
    vocab_size: int | None = None,
    chunk_tokens: int | None = None,
    backend: Backend = "auto",
) -> Loss:
    """-sum q log softmax(hidden E^T + bias), with q = (1 - smoothing) onehot(target) + smoothing / vocab_size.

    Rows of `embedding` from `vocab_size` on are padding, and get no probability. The products run in `hidden`'s
    dtype, softmax and sums in float32. It has a gradient, but no forward-mode derivative.
    """
    vocab = vocab_size or len(embedding)

    def sums(hidden: Array, embedding: Array, bias: Array | None, targets: Array, real: Array) -> Loss:
        chunked = partial(
            in_chunks, tokens=targets.shape, chunks=math.ceil(targets.size / (chunk_tokens or targets.size))
        )
        arrays = chunked(hidden), embedding, bias, chunked(targets), chunked(real)
        smoothed, nll = _summed(*varying_like(arrays, arrays), Output(smoothing, vocab, backend, present_precision()))
        # Smoothing adds the target's lead over the mean logit. Unless nll's gradient is asked for, this is never run.
        towards_target = embedding[targets] - embedding[:vocab].mean(0)
        lead = (hidden.astype(jnp.float32) * towards_target.astype(jnp.float32)).sum(-1)
        lead += 0 if bias is None else (bias[targets] - bias[:vocab].mean()).astype(jnp.float32)
        return Loss(smoothed, with_gradient_of(nll, smoothed - smoothing * lead.sum(where=real)), real.sum())

    return left_to_the_compiler(sums, hidden, jnp.asarray(embedding), bias, targets, real)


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
    """The same loss as its formula reads, with one-hot labels and all logits at once."""
    log_probs = jax.nn.log_softmax(logits(hidden, embedding, bias)[..., :vocab_size])
    one_hot = jax.nn.one_hot(targets, log_probs.shape[-1])
    labels = (1 - smoothing) * one_hot + smoothing / log_probs.shape[-1]
    smoothed, nll = (-(q * log_probs).sum(-1).sum(where=real) for q in (labels, one_hot))
    return Loss(smoothed, nll, real.sum())


def logits(
    hidden: Float[Array, "*tokens d_model"],
    embedding: Float[Array, "columns d_model"],
    bias: Float[Array, " columns"] | None = None,
    backend: Backend = "auto",
) -> Float[Array, "*tokens columns"]:
    """Section 3.4: the embedding matrix is also the output projection."""
    if isinstance(backend, CpuTraining) and cpu.takes(hidden, embedding):
        scores = matmul(hidden, embedding.T, backend)
    else:  # the product is written in the compute dtype; the conversion fuses into whatever reads it
        scores = jnp.einsum("...d,vd->...v", hidden, embedding.astype(hidden.dtype)).astype(jnp.float32)
    return scores if bias is None else scores + bias


def _embedding_gradient(
    hidden: Float[Array, "tokens d_model"], d_logits: Float[Array, "tokens columns"], backend: Backend
) -> Float[Array, "columns d_model"]:
    if isinstance(backend, CpuTraining) and cpu.takes(hidden, d_logits):
        return matmul(hidden.T, d_logits, backend).T
    return jnp.einsum("tv,td->vd", d_logits, hidden, preferred_element_type=jnp.float32)


def in_chunks(x: Array, tokens: tuple[int, ...], chunks: int) -> Array:
    """Turns the leading axes, of the shape `tokens`, into at most so many equal chunks, padded with zeros."""
    rest = x.shape[len(tokens) :]
    # Where the rows may lie on several devices, a chunk takes a stretch of every row, so that all have a share in it.
    rows = 1 if len(tokens) < 2 or sees_only_its_own_rows() else tokens[0]
    x = x.reshape(rows, -1, *rest)
    size = math.ceil(x.shape[1] / chunks)
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * len(rest))
    return x.reshape(rows, -1, size, *rest).swapaxes(0, 1).reshape(-1, rows * size, *rest)


@jax.custom_jvp
def with_gradient_of(value: Array, _twin: Array) -> Array:
    return value


with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


class Output(NamedTuple):
    """What is fixed when a loss is compiled."""

    smoothing: float
    vocab_size: int
    backend: Backend
    precision: str | None


class Prediction(NamedTuple):
    """For each token of a chunk."""

    log_probs: Float[Array, "tokens columns"]
    labels: Float[Array, "tokens columns"]
    smoothed: Float[Array, " tokens"]
    nll: Float[Array, " tokens"]


class Projection:
    """The output layer, for a loss that works out its own gradient. It is made once, outside the loop over chunks."""

    def __init__(self, embedding: Array, bias: Array | None, dtype: Any, output: Output) -> None:
        self._table, self._bias = embedding.astype(dtype), bias
        self._smoothing, self._vocab_size, self._backend, _ = output
        # The mean logit is linear in the hidden state, which saves a pass over the logits.
        self._mean_row = embedding[: self._vocab_size].mean(0, dtype=jnp.float32)
        self._mean_bias = 0 if bias is None else bias[: self._vocab_size].mean()

    def predict(self, hidden: Float[Array, "tokens d_model"], targets: Int[Array, " tokens"]) -> Prediction:
        column, smoothing = jnp.arange(len(self._table)), self._smoothing
        is_word = column < self._vocab_size
        scores = logits(hidden, self._table, self._bias, self._backend)
        if self._vocab_size < len(self._table):
            scores = jnp.where(is_word, scores, -jnp.inf)
        log_sum = gpu.log_sum_exp(scores)
        nll = log_sum - jnp.take_along_axis(scores, targets[:, None], axis=-1)[:, 0]
        uniform = log_sum - (hidden.astype(jnp.float32) * self._mean_row).sum(-1) - self._mean_bias
        one_hot = (column == targets[:, None]).astype(jnp.float32)
        labels = (1 - smoothing) * one_hot + smoothing / self._vocab_size * is_word.astype(jnp.float32)
        return Prediction(scores - log_sum[:, None], labels, (1 - smoothing) * nll + smoothing * uniform, nll)

    def gradients(self, hidden: Array, d_logits: Array, real: Array) -> tuple[Array, Array, Array | None]:
        """For the hidden states, the embedding and the bias, from the real tokens alone."""
        d_logits = jnp.where(real[:, None], d_logits, 0).astype(hidden.dtype)
        d_bias = None if self._bias is None else d_logits.sum(0, dtype=jnp.float32)
        d_hidden = matmul(d_logits, self._table, self._backend)
        return d_hidden, _embedding_gradient(hidden, d_logits, self._backend), d_bias


def _sums_and_gradients(
    hidden: Array, embedding: Array, bias: Array | None, targets: Array, real: Array, output: Output
) -> tuple[tuple[Array, Array], tuple[Array, Array, Array | None]]:
    projection = Projection(embedding, bias, hidden.dtype, output)

    def add_chunk(totals: Any, chunk: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        h, target, is_real = chunk
        log_probs, labels, smoothed, nll = projection.predict(h, target)
        d_hidden, d_embedding, d_bias = projection.gradients(h, jnp.exp(log_probs) - labels, is_real)
        sums = smoothed.sum(where=is_real), nll.sum(where=is_real), d_embedding, d_bias
        return jax.tree.map(jnp.add, totals, sums), d_hidden

    zeros = jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), (0.0, 0.0, embedding, bias))
    (smoothed, nll, d_embedding, d_bias), d_hidden = jax.lax.scan(
        at_precision(output.precision, add_chunk), varying_like(zeros, hidden), (hidden, targets, real)
    )
    return (smoothed, nll), (d_hidden, d_embedding.astype(embedding.dtype), d_bias)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _summed(
    hidden: Array, embedding: Array, bias: Array | None, targets: Array, real: Array, output: Output
) -> tuple[Array, Array]:
    # Where nobody asks for gradients, the compiler drops their computation.
    return _sums_and_gradients(hidden, embedding, bias, targets, real, output)[0]


def _scale_gradients(_output: Output, gradients: Any, cotangents: Any) -> Any:
    return *jax.tree.map(lambda g: (cotangents[0] * g.astype(jnp.float32)).astype(g.dtype), gradients), None, None


_summed.defvjp(_sums_and_gradients, _scale_gradients)
