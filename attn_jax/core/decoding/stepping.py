"""What the searches share: the step function that they call, the loop that calls it, and what they return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attn_jax.core.ops.meshes import varying_like

# step(state, tokens, parents) -> (log_probs, state), with tokens and parents [batch, beams] and log_probs
# [batch, beams, vocab]. Beam i is now what was beam parents[:, i], followed by tokens[:, i]. The step owns its state
# and reorders it itself. The first call gets the start id, and each beam as its own parent.
Step = Callable[[Any, Array, Array], tuple[Array, Any]]


class Hypotheses(NamedTuple):
    """The outputs of a search, best first. One that was cut off has no EOS, and an unused place has the score -inf."""

    tokens: Int[Array, "batch n max_length"]  # what follows a hypothesis's length means nothing
    lengths: Int[Array, "batch n"]  # EOS counts
    scores: Float[Array, "batch n"]  # log-probability / length penalty


class Stragglers(NamedTuple):
    """Lets finished sentences leave the batch, which changes no result.

    The whole batch runs until `group` sentences or fewer are unfinished, or for `after` steps, so the first state
    needs room for only that many. The rest then finish `group` at a time, on the state `select(state, rows)`.
    """

    group: int
    after: int
    select: Callable[[Any, Array], Any]


def check_room(state: Any, limits: Int[Array, " batch"], max_length: int) -> None:
    """Refuses a search that is longer than a cache in its state, which it knows by `reorder` and `steps`."""

    def is_cache(node: Any) -> bool:
        return hasattr(node, "reorder") and isinstance(getattr(node, "steps", None), int)

    room = min((x.steps for x in jax.tree.leaves(state, is_leaf=is_cache) if is_cache(x)), default=max_length)

    def check(limits: Any) -> None:
        if (longest := min(int(np.max(limits, initial=0)), max_length)) > room:
            raise ValueError(f"The search may take {longest} steps, but its cache has {room}. Give `start` more steps.")

    if room < max_length and isinstance(limits, jax.core.Tracer):
        jax.debug.callback(check, limits)
    elif room < max_length:
        check(limits)


def forcing(
    prefix: Int[Array, "batch _"] | None, step: Step, state: Any, stragglers: Stragglers | None
) -> tuple[Step, Any, Stragglers | None]:
    """Wraps a step so that each sentence can only begin with its row of `prefix`. Negative ids are padding."""
    if prefix is None:
        return step, state, stragglers

    def forced_step(forced_state: Any, tokens: Array, parents: Array) -> tuple[Array, Any]:
        state, to_come = forced_state
        log_probs, state = step(state, tokens, parents)
        wanted = to_come[:, :1, None]
        is_allowed = (wanted < 0) | (wanted == jnp.arange(log_probs.shape[-1]))
        return jnp.where(is_allowed, log_probs, -jnp.inf), (state, _with_padding(to_come[:, 1:]))

    if stragglers:
        select = stragglers.select
        stragglers = stragglers._replace(select=lambda both, rows: (select(both[0], rows), both[1][rows]))
    return forced_step, (state, _with_padding(jnp.asarray(prefix, jnp.int32))), stragglers


def _with_padding(prefix: Array) -> Array:
    return jnp.pad(prefix, [(0, 0), (0, 1)], constant_values=-1)


def run(advance: Callable[..., tuple[Any, Any]], sentences: Any, state: Any, stragglers: Stragglers | None) -> Any:
    """Repeats `sentences, state = advance(position, sentences, state)` until none of `sentences.active` is left.

    Every array in `sentences` has a row for each sentence. `advance` must leave an inactive row's result alone.
    """

    def repeat(carry: tuple[Any, ...], *, until_left: int = 0, steps: int = 2**31 - 1) -> tuple[Any, ...]:
        return jax.lax.while_loop(
            lambda carry: (carry[0] < steps) & (carry[1].active.sum() > until_left),
            lambda carry: (carry[0] + 1, *advance(*carry)),
            carry,
        )

    start = jnp.int32(0), *varying_like((sentences, state), (sentences, state))
    if stragglers is None:
        return repeat(start)[1]
    position, sentences, state = repeat(start, until_left=stragglers.group, steps=stragglers.after)

    def finish_group(sentences: Any) -> Any:
        rows = jnp.argsort(~sentences.active)[: stragglers.group]
        _, group, _ = repeat((position, jax.tree.map(lambda x: x[rows], sentences), stragglers.select(state, rows)))
        return jax.tree.map(lambda whole, part: whole.at[rows].set(part), sentences, group)

    return jax.lax.while_loop(lambda sentences: sentences.active.any(), finish_group, sentences)
