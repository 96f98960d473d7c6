"""Discourages or bans repeats. `history` is each beam's tokens so far, [batch, beams, steps], padded with -1."""

import jax.numpy as jnp
from jaxtyping import Array


def penalise_repeats(scores: Array, history: Array, penalty: float) -> Array:
    """Lowers the score of each token in `history` by the factor `penalty` (Keskar et al., 2019)."""
    is_repeated = _set_at_tokens(jnp.zeros(scores.shape, bool), history, history >= 0, True)
    return jnp.where(is_repeated, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def ban_repeated_ngrams(log_probs: Array, history: Array, newest: Array, size: int) -> Array:
    """Bans each token that would complete an n-gram of `size` tokens for the second time."""
    repeats = history >= 0
    for back in range(1, size):
        before = jnp.pad(history, [(0, 0), (0, 0), (back, 0)], constant_values=-1)[:, :, :-back]
        repeats &= (before >= 0) & (before == history[:, :, jnp.maximum(newest + 1 - back, 0), None])
    return _set_at_tokens(log_probs, history, repeats, -jnp.inf)


def _set_at_tokens(by_token: Array, tokens: Array, is_chosen: Array, value: float) -> Array:
    """Returns `by_token` with `value` at each beam's chosen `tokens`."""
    batch, beams, vocab = by_token.shape
    where = jnp.arange(batch)[:, None, None], jnp.arange(beams)[:, None], jnp.where(is_chosen, tokens, vocab)
    return by_token.at[where].set(value, mode="drop")
