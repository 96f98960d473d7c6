"""Changes to a training recipe that are not settings, written as a model and a loss of one's own."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import attn_jax
from attn_jax.config.schema import Config
from attn_jax.data.batches import Batch
from attn_jax.model.transformer import Params
from attn_jax.ops.loss import Loss, in_chunks, logits, smoothed_loss
from attn_jax.ops.r_drop import r_drop_loss

_DROPPED = -1
_DROP_RATE, _REPLACE_RATE = 0.1, 0.05
_CUT_RATE, _SIMCUT_WEIGHT = 0.05, 3
_CHUNK_TOKENS = 512
BOTH_DIRECTIONS_SHARE = 1 / 3  # of the time


class WithDroppedWords(attn_jax.Transformer):
    def _embed(self, tokens: Array) -> Array:
        return jnp.where(tokens[..., None] == _DROPPED, 0, super()._embed(jnp.maximum(tokens, 0)))

    def hidden(self, batch: Batch) -> Array:
        memory = self.encode(batch.source, batch.source_segments, train=True)
        return self.decode(batch.target, batch.target_segments, memory, batch.source_segments, train=True)


def loss(model: Any, params: Params, batch: Batch, key: PRNGKeyArray, config: Config, changes: Collection[str]) -> Any:
    params, real, smoothing = as_used(params, changes), batch.target_segments > 0, config.train.label_smoothing
    replace_rate = _REPLACE_RATE if "replace-words" in changes else 0
    drop_rate = _DROP_RATE if "drop-words" in changes else 0

    def hidden(key: PRNGKeyArray, drop_rate: float) -> Any:
        source_key, target_key, dropout_key = jax.random.split(key, 3)
        noisy = batch._replace(
            source=_with_noise(batch.source, source_key, model.vocab_size, replace_rate, drop_rate),
            target=_with_noise(batch.target, target_key, model.vocab_size, replace_rate, drop_rate),
        )
        return model.apply({"params": params}, noisy, rngs={"dropout": dropout_key}, method="hidden")

    first, second_key = hidden(key, drop_rate), jax.random.fold_in(key, 7)
    given = params["embedding"], batch.target, real
    if "simcut" in changes:
        return _simcut_loss(first, hidden(second_key, drop_rate + _CUT_RATE), *given, smoothing=smoothing)
    if weight := config.train.r_drop:
        passes = jnp.stack([first, hidden(second_key, drop_rate)])
        return r_drop_loss(passes, *given, weight=weight, smoothing=smoothing, chunk_tokens=_CHUNK_TOKENS)
    return smoothed_loss(first, *given, smoothing=smoothing, chunk_tokens=_CHUNK_TOKENS)


def _with_noise(tokens: Array, key: PRNGKeyArray, vocab_size: int, replace_rate: float, drop_rate: float) -> Array:
    """Takase and Kiyono (2021)."""
    draw_key, word_key = jax.random.split(key)
    draws = jax.random.uniform(draw_key, tokens.shape)
    tokens = jnp.where(draws < replace_rate, jax.random.randint(word_key, tokens.shape, 0, vocab_size), tokens)
    return jnp.where(draws > 1 - drop_rate, _DROPPED, tokens)


def _simcut_loss(whole: Array, cut: Array, embedding: Array, targets: Array, real: Array, *, smoothing: float) -> Loss:
    """Gao et al. (2022): the usual loss of one pass, plus KL(p || q) with a second pass that lacks some tokens."""

    @jax.checkpoint
    def sums(chunk: Any) -> tuple[Array, Array]:
        first, second, target, is_real = chunk
        p, q = (jax.nn.log_softmax(logits(x, embedding)) for x in (first, second))
        nll = -jnp.take_along_axis(p, target[:, None], axis=-1)[:, 0]
        total = (1 - smoothing) * nll - smoothing * p.mean(-1) + _SIMCUT_WEIGHT * (jnp.exp(p) * (p - q)).sum(-1)
        return total.sum(where=is_real), nll.sum(where=is_real)

    chunks = math.ceil(2 * targets.size / _CHUNK_TOKENS)
    total, nll = jax.lax.map(sums, [in_chunks(x, targets.shape, chunks) for x in (whole, cut, targets, real)])
    return Loss(total.sum(), nll.sum(), real.sum())


def as_used(params: Params, changes: Collection[str]) -> Params:
    """FixNorm (Nguyen and Salazar, 2019): every embedding has the length 1."""
    if "fixnorm" not in changes:
        return params
    return params | {"embedding": params["embedding"] / jnp.linalg.norm(params["embedding"], axis=1, keepdims=True)}


def in_both_directions(batch: Batch) -> Batch:
    """Ding et al. (2021): every other row is translated backwards."""
    backwards = Batch(batch.target, batch.source, batch.target_segments, batch.source_segments)
    is_odd = np.arange(len(batch.source))[:, None] % 2 == 1
    return Batch(*(np.where(is_odd, *arrays) for arrays in zip(backwards, batch, strict=True)))
