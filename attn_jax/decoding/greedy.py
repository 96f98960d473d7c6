"""Greedy search: the likeliest token at each step."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from attn_jax.decoding.search import Hypotheses, PenaltyForm, Step, length_penalty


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
) -> Hypotheses:
    """Runs `step` with one beam until each sentence has EOS or `limits` tokens. The penalty only scales the score."""
    limits = jnp.minimum(limits, max_length)[:, None]
    zeros = jnp.zeros_like(limits, jnp.int32)

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        position, active, last, state, found = carry
        log_probs, state = step(state, last, zeros)
        last = log_probs.argmax(-1).astype(jnp.int32)
        found = Hypotheses(
            found.tokens.at[:, :, position].set(last),
            found.lengths + active,
            found.scores + jnp.where(active, log_probs.max(-1), 0),
        )
        return position + 1, active & (last != eos_id) & (found.lengths < limits), last, state, found

    empty = Hypotheses(jnp.zeros((len(limits), 1, max_length), jnp.int32), zeros, zeros.astype(jnp.float32))
    *_, found = jax.lax.while_loop(
        lambda carry: carry[1].any(), advance, (0, limits > 0, zeros + start_id, state, empty)
    )
    return found._replace(scores=found.scores / length_penalty(jnp.maximum(found.lengths, 1), alpha, penalty))
