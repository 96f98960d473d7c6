"""Draws translations at random."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from attn_jax.decoding.greedy import follow
from attn_jax.decoding.search import Hypotheses, PenaltyForm, Step, Stragglers


def sample(
    step: Step,
    state: Any,
    limits: Int[Array, " batch"],
    *,
    keys: Shaped[PRNGKeyArray, " batch"],
    max_length: int,
    eos_id: int,
    start_id: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    alpha: float = 0.6,
    penalty: PenaltyForm = "wu",
    stragglers: Stragglers | None = None,
) -> Hypotheses:
    """One draw for each sentence, which depends on its own key alone. Scores are those of the model, not of the
    sharpened distribution."""

    def draw(log_probs: Float[Array, "some vocab"], rows: Int[Array, " some"], position: Int[Array, ""]) -> Array:
        allowed = truncate(log_probs / temperature, top_k, top_p)
        return jax.vmap(lambda key, x: jax.random.categorical(jax.random.fold_in(key, position), x))(
            keys[rows], allowed
        )

    return follow(draw, step, state, limits, max_length, eos_id, start_id, alpha, penalty, stragglers)


def truncate(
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
