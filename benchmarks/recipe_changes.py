"""Changes to a training recipe that are not settings, written as a model and a loss of one's own."""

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
from attn_jax.ops.loss import Loss, output_loss

_DROPPED = -1
_DROP_RATE, _REPLACE_RATE = 0.1, 0.05
BOTH_DIRECTIONS_SHARE = 1 / 3  # of the time


class WithDroppedWords(attn_jax.Transformer):
    def _embed(self, tokens: Array) -> Array:
        return jnp.where(tokens[..., None] == _DROPPED, 0, super()._embed(jnp.maximum(tokens, 0)))

    def noisy_loss(self, noisy: Batch, targets: Array, smoothing: float) -> Loss:
        memory = self.encode(noisy.source, noisy.source_segments, train=True)
        hidden = self.decode(noisy.target, noisy.target_segments, memory, noisy.source_segments, train=True)
        return output_loss(hidden, self.embedding, self.bias, targets, noisy.target_segments > 0, smoothing, 0, 512)


def loss(model: Any, params: Params, batch: Batch, key: PRNGKeyArray, config: Config, changes: Collection[str]) -> Any:
    source_key, target_key, dropout_key = jax.random.split(key, 3)
    noisy = batch._replace(
        source=_with_noise(batch.source, source_key, model.vocab_size, changes),
        target=_with_noise(batch.target, target_key, model.vocab_size, changes),
    )
    variables, smoothing = {"params": as_used(params, changes)}, config.train.label_smoothing
    return model.apply(variables, noisy, batch.target, smoothing, rngs={"dropout": dropout_key}, method="noisy_loss")


def _with_noise(tokens: Array, key: PRNGKeyArray, vocab_size: int, changes: Collection[str]) -> Array:
    """Takase and Kiyono (2021)."""
    draw_key, word_key = jax.random.split(key)
    draws = jax.random.uniform(draw_key, tokens.shape)
    if "replace-words" in changes:
        tokens = jnp.where(draws < _REPLACE_RATE, jax.random.randint(word_key, tokens.shape, 0, vocab_size), tokens)
    if "drop-words" in changes:
        tokens = jnp.where(draws > 1 - _DROP_RATE, _DROPPED, tokens)
    return tokens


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
