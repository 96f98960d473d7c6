"""Section 6.1: beam search with a length penalty."""

from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.decoding.config import PenaltyForm, length_penalty
from attn_jax.core.decoding.stepping import Hypotheses, Step, Stragglers, check_room, forcing, run
from attn_jax.core.ops.fast import gpu

_BLOCK_SIZES = (64, *range(32, 256))


class _Sentences(NamedTuple):
    active: Bool[Array, " batch"]
    limits: Int[Array, " batch"]
    tokens: Int[Array, "batch beams max_length"]
    log_probs: Float[Array, "batch beams"]
    last: Int[Array, "batch beams"]
    parents: Int[Array, "batch beams"]
    finished: Hypotheses
    is_cut_off: Bool[Array, " batch"]
    leader_has_ended: Bool[Array, " batch"]


def beam_search(
    step: Step,
    state: Any,
    limits: Int[Array, " batch"],
    *,
    max_length: int,
    eos_id: int,
    beam_size: int,
    n_best: int = 1,
    start_id: int = 0,
    alpha: float = 0.6,
    penalty: PenaltyForm = "wu",
    early_stopping: bool | Literal["count", "estimate"] = False,
    cut_off: Literal["last", "scored", "closed"] = "last",
    stragglers: Stragglers | None = None,
    prefix: Int[Array, "batch _"] | None = None,
) -> Hypotheses:
    """Finds the `n_best` hypotheses of each sentence by log-probability / length penalty, with `alpha >= 0`.

    A beam ends when its EOS is among a step's `beam_size` best continuations. A sentence's search goes on until no
    live beam could still enter its n best, or to its own entry of `limits`; other sentences never change its result.
    With `early_stopping`, it also ends once `beam_size` beams have, if one of them was then the likeliest: a sure
    model's other beams soon end in nonsense. Published models use transformers' two rules. "count" ends as soon as
    `beam_size` beams have. "estimate" goes on while a live beam, if it ended now, would be among the best `beam_size`.

    Beams that were `cut_off` at the limit rank "last", after all that ended. In transformers they compete: "scored" as
    they stand, or "closed" by one more token, an EOS that costs nothing and is not returned.

    `step(state, tokens, parents)` returns `(log_probs, state)`: beam `i` is now what was beam `parents[:, i]`,
    followed by `tokens[:, i]`, and `log_probs` is [batch, beams, vocab]. The first call gets `start_id`.

    Every hypothesis begins with its sentence's row of `prefix`, which is padded with -1. Those tokens count in its
    length and its score.
    """
    check_room(state, limits, stragglers.after if stragglers else max_length)
    step, state, stragglers = forcing(prefix, step, state, stragglers)
    batch, limits = len(limits), jnp.minimum(limits, max_length)
    penalty_at = partial(length_penalty, alpha=alpha, form=penalty)
    kept = max(n_best, beam_size) if early_stopping else n_best  # the early rules look at so many that have ended
    closing = int(cut_off == "closed")

    def advance(position: Int[Array, ""], now: _Sentences, state: Any) -> tuple[_Sentences, Any]:
        next_log_probs, state = step(state, now.last, now.parents)
        length, active = position + 1, now.active[:, None]

        # Each beam has one EOS, so twice the beam size always holds enough that go on.
        log_probs, parents, last = _best_continuations(now.log_probs, next_log_probs, 2 * beam_size)
        tokens = _take(now.tokens, parents).at[:, :, position].set(last)

        ends = active & (last == eos_id) & (jnp.arange(last.shape[1]) < beam_size)
        scores = jnp.where(ends, log_probs / penalty_at(length), -jnp.inf)
        finished = _join(now.finished, Hypotheses(tokens, jnp.full_like(last, length), scores))
        finished = _take(finished, jax.lax.top_k(finished.scores, kept)[1])

        log_probs, alive = jax.lax.top_k(jnp.where(last == eos_id, -jnp.inf, log_probs), beam_size)
        tokens, last, parents = _take((tokens, last, parents), alive)

        # Log-probabilities only fall, so a beam can at best keep its own and get the largest penalty.
        goes_on = now.active & (log_probs[:, 0] / penalty_at(now.limits + closing) > finished.scores[:, n_best - 1])
        leader_has_ended = now.leader_has_ended | ends[:, 0]
        if early_stopping == "estimate":
            goes_on &= log_probs[:, 0] / penalty_at(length) > finished.scores[:, -1]
        elif early_stopping:
            goes_on &= ~((finished.scores[:, -1] > -jnp.inf) & (leader_has_ended | (early_stopping == "count")))
        is_cut_off = (goes_on if closing else now.active) & (length == now.limits)
        after = _Sentences(
            active=goes_on & (length < now.limits),
            limits=now.limits,
            tokens=jnp.where(active[:, :, None], tokens, now.tokens),
            log_probs=jnp.where(active, log_probs, now.log_probs),
            last=last,
            parents=parents,
            finished=finished,
            is_cut_off=now.is_cut_off | is_cut_off,
            leader_has_ended=leader_has_ended,
        )
        return after, state

    beams = jnp.broadcast_to(jnp.arange(beam_size, dtype=jnp.int32), (batch, beam_size))
    start = _Sentences(
        active=limits > 0,
        limits=limits,
        tokens=jnp.zeros((batch, beam_size, max_length), jnp.int32),
        log_probs=jnp.where(beams == 0, jnp.float32(0), -jnp.inf),  # the beams start out alike, so only one counts
        last=jnp.full_like(beams, start_id),
        parents=beams,
        finished=Hypotheses(
            jnp.zeros((batch, kept, max_length), jnp.int32),
            jnp.zeros((batch, kept), jnp.int32),
            jnp.full((batch, kept), -jnp.inf, jnp.float32),
        ),
        is_cut_off=jnp.zeros(batch, bool),
        leader_has_ended=jnp.zeros(batch, bool),
    )
    end = run(advance, start, state, stragglers)

    lengths = jnp.broadcast_to(limits[:, None], beams.shape)
    scores = jnp.where(end.is_cut_off[:, None], end.log_probs / penalty_at(jnp.maximum(lengths, 1) + closing), -jnp.inf)
    found = _join(end.finished, Hypotheses(end.tokens, lengths, scores))
    order = found.scores == -jnp.inf if cut_off == "last" else -found.scores
    return _take(found, jnp.argsort(order, axis=1, stable=True)[:, :n_best])


def _best_continuations(
    log_probs: Float[Array, "batch beams"], next_log_probs: Float[Array, "batch beams vocab"], count: int
) -> tuple[Float[Array, "batch best"], Int[Array, "batch best"], Int[Array, "batch best"]]:
    """Returns the log-probabilities, parent beams and tokens of the `count` best continuations, best first.

    Maxima are far cheaper than top-k, and the best `count` tokens lie in the `count` blocks with the best maxima.
    """
    batch, beams, vocab = next_log_probs.shape
    size = next((size for size in _BLOCK_SIZES if vocab % size == 0), _BLOCK_SIZES[0])  # padding is a slow copy
    padded = jnp.pad(next_log_probs, [(0, 0), (0, 0), (0, -vocab % size)], constant_values=-jnp.inf)
    blocks, per_beam = padded.reshape(batch, -1, size), padded.shape[-1] // size
    blocks = gpu.cpu_barrier(blocks)  # or XLA writes them out once for each of the two uses below
    so_far = jnp.repeat(log_probs, per_beam, axis=1)
    _, chosen = jax.lax.top_k(so_far + blocks.max(-1), min(count, beams * per_beam))

    totals = _take(so_far, chosen)[:, :, None] + _take(blocks, chosen)
    best, index = jax.lax.top_k(totals.reshape(batch, -1), count)
    block = _take(chosen, index // size)
    tokens = block % per_beam * size + index % size
    return best, block // per_beam, jnp.minimum(tokens, vocab - 1)  # even a dead beam needs a real token


def _take(tree: Any, index: Int[Array, "batch chosen"]) -> Any:
    return jax.tree.map(lambda x: x[jnp.arange(len(index))[:, None], index], tree)


def _join(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), first, second)
