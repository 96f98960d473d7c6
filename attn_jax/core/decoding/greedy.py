"""The searches that follow one path: the likeliest token at each step, or a random draw."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from attn_jax.core.decoding.config import PenaltyForm, length_penalty
from attn_jax.core.decoding.stepping import Hypotheses, Step, Stragglers, check_room, forcing, run


class _Sentences(NamedTuple):
    active: Bool[Array, " batch"]
    rows: Int[Array, " batch"]
    limits: Int[Array, " batch"]
    last: Int[Array, "batch 1"]
    found: Hypotheses


def _likeliest(log_probs: Array, _rows: Array, _position: Array) -> Array:
    return log_probs.argmax(-1)


def greedy_search(
    step: Step,
    state: Any,
    limits: Int[Array, " batch"],
    *,
    max_length: int,
    eos_id: int,
    start_id: int = 0,
    alpha: float = 0.6,
    penalty: PenaltyForm = "wu",
    stragglers: Stragglers | None = None,
    prefix: Int[Array, "batch _"] | None = None,
    choose: Callable[[Array, Array, Array], Array] = _likeliest,
) -> Hypotheses:
    """Runs `step` with one beam until each sentence has EOS or `limits` tokens. The penalty only scales the score.

    `step` and `prefix` are as in `beam_search`. `choose(log_probs, rows, position)` picks a token for some rows.
    """
    check_room(state, limits, stragglers.after if stragglers else max_length)
    step, state, stragglers = forcing(prefix, step, state, stragglers)

    def advance(position: Int[Array, ""], now: _Sentences, state: Any) -> tuple[_Sentences, Any]:
        log_probs, state = step(state, now.last, jnp.zeros_like(now.last))
        last, active = choose(log_probs[:, 0], now.rows, position).astype(jnp.int32)[:, None], now.active[:, None]
        found = Hypotheses(
            jnp.where(active[:, :, None], now.found.tokens.at[:, :, position].set(last), now.found.tokens),
            now.found.lengths + active.astype(jnp.int32),
            now.found.scores + jnp.where(active, jnp.take_along_axis(log_probs[:, 0], last, axis=1), 0),
        )
        goes_on = now.active & (last[:, 0] != eos_id) & (position + 1 < now.limits)
        return _Sentences(goes_on, now.rows, now.limits, last, found), state

    zeros = jnp.zeros((len(limits), 1), jnp.int32)
    empty = Hypotheses(jnp.zeros((len(limits), 1, max_length), jnp.int32), zeros, zeros.astype(jnp.float32))
    start = _Sentences(limits > 0, jnp.arange(len(limits)), jnp.minimum(limits, max_length), zeros + start_id, empty)
    found = run(advance, start, state, stragglers).found
    return found._replace(scores=found.scores / length_penalty(jnp.maximum(found.lengths, 1), alpha, penalty))


def sample(
    step: Step,
    state: Any,
    limits: Int[Array, " batch"],
    *,
    keys: Shaped[PRNGKeyArray, " batch"],
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    **options: Any,
) -> Hypotheses:
    """Samples one output for each sentence, from its own key alone. Scores are those of the model, not of the
    sharpened distribution. `options` are those of `greedy_search`; a `prefix` is a language model's prompt."""

    def draw(log_probs: Float[Array, "some vocab"], rows: Int[Array, " some"], position: Int[Array, ""]) -> Array:
        allowed = filter_top_k_top_p(log_probs / temperature, top_k, top_p)
        return jax.vmap(lambda key, x: jax.random.categorical(jax.random.fold_in(key, position), x))(
            keys[rows], allowed
        )

    return greedy_search(step, state, limits, choose=draw, **options)


def filter_top_k_top_p(
    scores: Float[Array, "batch vocab"], top_k: int | None, top_p: float | None
) -> Float[Array, "batch vocab"]:
    """Keeps the `top_k` best and, of those, the fewest that hold `top_p` of their probability. Ties stay together."""
    if not (top_k or top_p):
        return scores
    best, _ = jax.lax.top_k(scores, min(top_k or scores.shape[-1], scores.shape[-1]))
    if top_p:
        probabilities = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(probabilities, axis=-1) - probabilities < top_p, best, jnp.inf)
    return jnp.where(scores >= best.min(-1, keepdims=True), scores, -jnp.inf)
