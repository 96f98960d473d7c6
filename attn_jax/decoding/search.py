"""What the searches share: the step function that they call, what they return, and the length penalty."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jaxtyping import Array, Float, Int

# step(state, tokens, parents) -> (log_probs, state), with tokens and parents [batch, beams] and log_probs
# [batch, beams, vocab]. Beam i is now what was beam parents[:, i], followed by tokens[:, i]. The step owns its state
# and reorders it itself. The first call gets the start id, and each beam as its own parent.
Step = Callable[[Any, Array, Array], tuple[Array, Any]]
PenaltyForm = Literal["wu", "length"]


class Hypotheses(NamedTuple):
    """Best first. One that was cut off at its limit has no EOS; an unused place has the score -inf."""

    tokens: Int[Array, "batch n max_length"]  # what follows a hypothesis's length means nothing
    lengths: Int[Array, "batch n"]  # EOS counts
    scores: Float[Array, "batch n"]  # log-probability / length penalty


def length_penalty(length: Int[Array, "*shape"], alpha: float, form: PenaltyForm) -> Float[Array, "*shape"]:
    """The paper's ((5 + length) / 6)^alpha, from Wu et al. (2016), or plain length^alpha."""
    return ((5 + length) / 6 if form == "wu" else length * 1.0) ** alpha
