"""Searches for translations of token ids: batches them by length, and joins the model to a search on all devices."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from attn_jax.batches.packing import Shape
from attn_jax.config.schema import DecodeConfig, ModelConfig
from attn_jax.core.decoding.beam import beam_search
from attn_jax.core.decoding.greedy import greedy_search, sample
from attn_jax.core.decoding.stepping import Hypotheses, Step, Stragglers
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.devices.runtime import OverRows, Runtime
from attn_jax.translation.engines.batch_sizes import cache_growth

# Of the `decode.*` settings, those that a compiled search depends on.
SEARCH_SETTINGS = (
    *("beam_size", "length_penalty", "alpha", "extra_length", "max_length"),
    *("min_length", "no_repeat_ngram", "repetition_penalty", "renormalize", "early_stopping", "cut_off"),
    *("sample", "temperature", "top_k", "top_p"),
)
_FEWEST_ROWS_TO_THIN = 16  # a second loop doubles the time to compile, which a small batch never wins back
_MANY_ROWS, _THEIR_EXTRA_STEPS = 128, 16  # an accelerator's batch, in which a round of stragglers costs more
_WIDEST_SMALL_MODEL = 256
_SHORTEST_ROW = 32
_FEW_ROWS = 8
_USUAL_BEAMS = 4


class Weights(NamedTuple):
    params: tuple[Params, ...]  # one for each model of an ensemble
    blank: Any  # for each id, whether it decodes to nothing visible
    banned: Any  # and whether it is never to be written; None spares a pass over the vocabulary
    forced: Any = None  # the ids that every output begins with, such as its language's


class Sources(NamedTuple):
    """One sentence a row, with EOS. A length of 0 marks a filler row."""

    tokens: Any
    lengths: Any
    seeds: Any  # for sampling


def search_batch_tokens(config: DecodeConfig, batch_tokens: int, n_best: int = 1) -> int:
    """The source slots in a batch on each device. Beams wider than the paper's get fewer, for the same memory."""
    return (config.batch_tokens or batch_tokens) * _USUAL_BEAMS // max(_USUAL_BEAMS, _beams(config, n_best))


def usual_batch_tokens(model: ModelConfig, runtime: Runtime) -> int:
    """A CPU wants just enough rows for its products: they are then more alike in length, and end together.

    A model whose cache is larger than that of the paper's base model gets fewer, in powers of two.
    """
    growth = power_of_two(cache_growth(model))
    if not runtime.on_cpu:
        return 16_384 // growth
    return min(512 if model.d_model <= _WIDEST_SMALL_MODEL else 1024, 2048 // growth)


def _beams(config: DecodeConfig, n_best: int) -> int:
    return 1 if config.sample else max(config.beam_size, n_best)


@functools.lru_cache(maxsize=32)
def compiled_search(
    models: tuple[Transformer, ...], runtime: Runtime, config: DecodeConfig, eos_id: int, n_best: int
) -> OverRows:
    """Weights are an argument, so that validation and later calls reuse what is compiled."""
    return runtime.over_rows(functools.partial(_search, models, config, eos_id, n_best))


def mean_probability(log_probs: Sequence[Array]) -> Array:
    """An ensemble's log-probabilities: those of the mean of its models' distributions."""
    return log_probs[0] if len(log_probs) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), 0) - jnp.log(len(log_probs))


def _search(
    models: tuple[Transformer, ...], config: DecodeConfig, eos_id: int, n_best: int, weights: Weights, sources: Sources
) -> Hypotheses:
    rows, width = sources.tokens.shape
    beams = _beams(config, n_best)
    positions = min(model.config.position_limit for model in models)
    max_length = min(width + config.extra_length, config.max_length or positions, positions)
    limits = jnp.where(sources.lengths > 0, sources.lengths + config.extra_length, 0)
    segments = (jnp.arange(width) < sources.lengths[:, None]).astype(jnp.int32)

    stragglers = None
    if rows >= _FEWEST_ROWS_TO_THIN:
        # Each step reads the whole cache, and few translations come near their limit: only those get the room.
        after = min(max_length, width + (_THEIR_EXTRA_STEPS if rows >= _MANY_ROWS else 0))
        stragglers = Stragglers(rows // 4, after, functools.partial(_select, steps=max_length))
    steps = stragglers.after if stragglers else max_length

    # Cast once here, not at every step.
    params = jax.tree.map_with_path(
        lambda path, x: x.astype(models[0].dtype) if path[-1].key == "kernel" else x, weights.params
    )
    caches = [
        model.apply({"params": own}, sources.tokens, segments, beams, steps, method="start")
        for model, own in zip(models, params, strict=True)
    ]
    has_history = config.no_repeat_ngram or config.repetition_penalty != 1
    return _algorithm(config, beams, n_best, sources.seeds)(
        _step_function(models, weights._replace(params=params), config, eos_id),
        (caches, jnp.full((rows, beams, max_length + 1), -1, jnp.int32) if has_history else None),
        limits,
        max_length=max_length,
        eos_id=eos_id,
        alpha=config.alpha,
        penalty=config.length_penalty,
        stragglers=stragglers,
    )


def _algorithm(config: DecodeConfig, beams: int, n_best: int, seeds: Array) -> Callable[..., Hypotheses]:
    if config.sample:
        keys = jax.vmap(jax.random.key)(seeds)
        return functools.partial(
            sample, keys=keys, temperature=config.temperature, top_k=config.top_k, top_p=config.top_p
        )
    if beams == 1:
        return greedy_search
    return functools.partial(
        beam_search, beam_size=beams, n_best=n_best, early_stopping=config.early_stopping, cut_off=config.cut_off
    )


def _select(state: Any, rows: Array, steps: int) -> Any:
    caches, history = state
    return [cache.select(rows, steps) for cache in caches], None if history is None else history[rows]


def _step_function(models: tuple[Transformer, ...], weights: Weights, config: DecodeConfig, eos_id: int) -> Step:
    """Its state is each model's cache and, if repeats are banned or penalised, each beam's tokens so far."""
    ids, first = jnp.arange(len(weights.blank)), 0 if weights.forced is None else len(weights.forced)
    start_id = -1 if models[0].config.start_id is None else models[0].config.start_id

    def step(state: Any, tokens: Int[Array, "batch beams"], parents: Int[Array, "batch beams"]) -> Any:
        caches, history = state
        position = caches[0].position
        stepped: list[Any] = [
            model.apply({"params": params}, tokens, cache.reorder(parents), method="step")
            for model, params, cache in zip(models, weights.params, caches, strict=True)
        ]
        logits = [x for x, _ in stepped]
        if history is not None:
            history = jnp.take_along_axis(history, parents[:, :, None], axis=1)
            history = history.at[:, :, position].set(jnp.where(position > 0, tokens, start_id))
        if config.repetition_penalty != 1 and tokens.shape[1] == 1:  # transformers penalises one path's logits
            logits = [_penalised(x, history, config.repetition_penalty) for x in logits]
        log_probs = mean_probability(list(map(jax.nn.log_softmax, logits)))
        if config.repetition_penalty != 1 and tokens.shape[1] > 1:  # and beams' log-probabilities
            log_probs = _penalised(log_probs, history, config.repetition_penalty)

        if config.min_length is None:  # so it cannot end at once, and after a bare space something visible follows
            banned = (position == first) & (ids == eos_id)
            banned |= ((position == first + 1) & weights.blank[tokens])[:, :, None] & weights.blank
        else:
            banned = (position < config.min_length) & (ids == eos_id)
        log_probs = jnp.where(banned if weights.banned is None else banned | weights.banned, -jnp.inf, log_probs)
        if config.no_repeat_ngram:
            log_probs = _without_repeats(log_probs, history.at[:, :, 0].set(-1), position, config.no_repeat_ngram)
        if config.renormalize:
            log_probs = jax.nn.log_softmax(log_probs)
        if first:  # at no cost to the score
            only_the_forced = jnp.where(ids == weights.forced[jnp.minimum(position, first - 1)], 0, -jnp.inf)
            log_probs = jnp.where(position < first, only_the_forced, log_probs)
        return log_probs, ([cache for _, cache in stepped], history)

    return step


def _penalised(scores: Array, history: Array, penalty: float) -> Array:
    """Lowers the score of each token in `history` by the factor `penalty` (Keskar et al., 2019)."""
    is_repeated = _set_at_tokens(jnp.zeros(scores.shape, bool), history, history >= 0, True)
    return jnp.where(is_repeated, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def _without_repeats(log_probs: Array, history: Array, newest: Array, size: int) -> Array:
    """Bans each token that has followed the last `size - 1` before. `history` has -1 where it has no token."""
    repeats = history >= 0
    for back in range(1, size):
        before = jnp.pad(history, [(0, 0), (0, 0), (back, 0)], constant_values=-1)[:, :, :-back]
        repeats &= (before >= 0) & (before == history[:, :, jnp.maximum(newest + 1 - back, 0), None])
    return _set_at_tokens(log_probs, history, repeats, -jnp.inf)


def _set_at_tokens(by_token: Array, tokens: Array, is_chosen: Array, value: float) -> Array:
    """`by_token`, with `value` at each beam's chosen `tokens`."""
    batch, beams, vocab = by_token.shape
    where = jnp.arange(batch)[:, None, None], jnp.arange(beams)[:, None], jnp.where(is_chosen, tokens, vocab)
    return by_token.at[where].set(value, mode="drop")


def length_batches(
    sentences: Sequence[list[int]], seeds: Sequence[int], *, eos_id: int, batch_tokens: int, devices: int
) -> Iterator[tuple[list[int], Sources]]:
    """Yields which sentences a batch holds, in row order, and its arrays. They come in a few fixed shapes.

    The longest go first, so a lack of memory shows at once. Each device gets up to `batch_tokens` source slots.
    """
    order = sorted(range(len(sentences)), key=lambda index: -len(sentences[index]))
    done = 0
    while done < len(order):
        width = _width_for(len(sentences[order[done]]))
        rows = devices * _rows_for(-(-len(sentences) // devices), width, batch_tokens)
        members = order[done : done + rows]
        tokens, lengths = np.full((rows, width), eos_id, np.int32), np.zeros(rows, np.int32)
        for row, index in enumerate(members):
            tokens[row, : len(sentences[index])] = sentences[index]
            lengths[row] = len(sentences[index]) + 1
        row_seeds = np.resize(np.array([seeds[index] for index in members], np.uint32), rows)
        yield members, Sources(tokens, lengths, row_seeds)
        done += rows


def all_shapes(longest: int, batch_tokens: int) -> list[Shape]:
    """Every shape that `length_batches` gives a device, for sentences of up to `longest` tokens."""
    widths = {_width_for(length) for length in range(longest + 1)}
    counts = (1, _FEW_ROWS, batch_tokens + 2 * _FEW_ROWS)
    return sorted({Shape(_rows_for(count, width, batch_tokens), width) for width in widths for count in counts})


def _width_for(tokens: int) -> int:
    return max(_SHORTEST_ROW, power_of_two(tokens + 1))


def _rows_for(sentences: int, width: int, batch_tokens: int) -> int:
    """One, a few or a full batch, by a device's share of the whole call. Each further size would be compiled too."""
    full = max(1, batch_tokens // width)
    if sentences == 1:
        return 1
    if sentences <= 2 * _FEW_ROWS < full:
        return _FEW_ROWS
    return full


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
