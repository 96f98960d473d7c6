"""Joins a model to a search: from a batch of sources to the token ids of their outputs."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from attn_jax.core.batch import Batch
from attn_jax.core.decoding.beam import beam_search
from attn_jax.core.decoding.config import SearchConfig
from attn_jax.core.decoding.greedy import greedy_search, sample
from attn_jax.core.decoding.repeats import ban_repeated_ngrams, penalise_repeats
from attn_jax.core.decoding.stepping import Hypotheses, Step, Stragglers
from attn_jax.core.ops.meshes import auto_sharded
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.errors import UserError

_FEWEST_ROWS_TO_THIN = 16  # a second loop doubles the time to compile, which a small batch never wins back
_STEPS_FOR_DOCUMENTS = 80
_MANY_ROWS, _THEIR_EXTRA_STEPS = 128, 16  # an accelerator's batch, in which a round of stragglers costs more


def generate(
    seq2seq: Seq2Seq,
    batch: Batch,
    max_length: int | None = None,
    beam_size: int | None = None,
    key: PRNGKeyArray | None = None,
    *,
    n_best: int | None = None,
    **settings: Any,
) -> Hypotheses:
    """Generates an output for each row of `batch`, by the model's own search unless the arguments overrule it.

        found = jax.jit(attn_jax.generate, static_argnames="max_length")(t5, t5.batch(["A cat."]), max_length=32)
        t5.decode(found)

    The result has `tokens` [..., max_length], which are padded with EOS, and `lengths` and `scores` [...]. With
    `n_best`, each has a further axis for that many outputs a row. `max_length` counts EOS, as transformers'
    `max_new_tokens` does. A `key` turns sampling on. `settings` are other `decode.*` settings of the search, such as
    `temperature`. Under `jit`, all but `key` are static. No gradient flows through the result.
    """
    config = _overruled(seq2seq.config.decode, max_length, beam_size, key, n_best, settings)
    if not isinstance(batch.source_segments, jax.core.Tracer) and np.max(batch.source_segments) > 1:
        raise UserError("generate takes one source a row, but this batch is packed. Make it with seq2seq.batch.")
    draws, count = (n_best or 1, 1) if config.sample else (1, n_best or 1)
    forced, eos_id = np.array(seq2seq.tokenizer.forced_ids(), np.int32), seq2seq.tokenizer.eos_id

    def run(model: Seq2Seq, arrays: tuple[Any, Any], key: PRNGKeyArray) -> Hypotheses:
        source, segments = (jnp.asarray(x).reshape(-1, x.shape[-1]).repeat(draws, axis=0) for x in arrays)
        keys = jax.random.split(key, len(source))
        found = search([model], Batch(source, None, segments, None), config, count, keys, forced)
        tokens = jnp.where(jnp.arange(found.tokens.shape[-1]) < found.lengths[..., None], found.tokens, eos_id)
        padding = [(0, 0), (0, 0), (0, max_length - tokens.shape[-1] if max_length else 0)]
        found = found._replace(tokens=jnp.pad(tokens, padding, constant_values=eos_id))
        axes = (*batch.source.shape[:-1], *([n_best] if n_best else []))
        return jax.tree.map(lambda x: x.reshape((*axes, *x.shape[2:])), found)

    key = jax.random.key(config.seed) if key is None else key
    return auto_sharded(run, jax.lax.stop_gradient(seq2seq), (batch.source, batch.source_segments), key)


def _overruled(
    own: SearchConfig, max_length: Any, beam_size: Any, key: Any, n_best: Any, settings: dict[str, Any]
) -> SearchConfig:
    """Returns the model's own search, with the arguments of `generate` applied."""
    for name, value in {"max_length": max_length, "beam_size": beam_size, "n_best": n_best}.items():
        if value is not None and not (isinstance(value, int | np.integer) and value > 0):
            raise UserError(f"{name} should be a positive integer. Under jit, list it in static_argnames.")
    bounds = {field.name: field.metadata for field in dataclasses.fields(SearchConfig)}
    for name, value in settings.items():
        if name not in bounds:
            raise UserError(f"generate has no setting {name}. Its settings are {', '.join(bounds)}.")
        if value is not None and not all(getattr(operator, how)(value, x) for how, x in bounds[name].items()):
            raise UserError(f"{name}={value} is out of range. See decode.{name} among the settings.")
    if key is None and not (own.sample or settings.get("sample")) and {"temperature", "top_k", "top_p"} & set(settings):
        raise UserError("temperature, top_k and top_p shape sampling. Pass a key too, such as jax.random.key(0).")
    if key is not None and (beam_size or 1) > 1:
        raise UserError("a key turns sampling on, which has no beams. Leave out key or beam_size.")
    own = own.without_sampling() if beam_size and key is None else own
    changes = {"beam_size": beam_size or own.beam_size, "sample": own.sample or key is not None}
    if max_length:  # where the model closes a cut-off output with EOS, that takes the last place
        changes |= {"max_length": max(1, max_length - (own.cut_off == "closed")), "extra_length": max_length}
    return dataclasses.replace(own, **changes | settings)


def search(
    members: Sequence[Seq2Seq], batch: Batch, config: SearchConfig, n_best: int, keys: Any, forced: Any, *memory: Array
) -> Hypotheses:
    """Searches with one model, or with an ensemble. A row without tokens is padding, and finds nothing.

    `keys` has one key a row, for sampling. Every output begins with the ids in `forced`, at no cost to its score.
    One model may be given its encoder's output, as `memory`.
    """
    (rows, width), beams = batch.source.shape, config.beams_for(n_best)
    positions = min(member.model.config.position_limit for member in members)
    max_length = min(width + config.extra_length, config.max_length or positions, positions)
    lengths = jnp.count_nonzero(batch.source_segments, axis=1)

    def select(state: Any, chosen: Array) -> Any:
        caches, history = state
        return [cache.select(chosen, max_length) for cache in caches], None if history is None else history[chosen]

    stragglers, steps = None, max_length
    if rows >= _FEWEST_ROWS_TO_THIN:
        # Each step reads the whole cache, and few outputs come near their limit: only those get the room.
        steps = min(max_length, width + (_THEIR_EXTRA_STEPS if rows >= _MANY_ROWS else 0))
        if memory:  # of documents, whose answers are mostly far shorter than they are
            steps = min(steps, (config.min_length or 0) + _STEPS_FOR_DOCUMENTS)
        stragglers = Stragglers(rows // 4, steps, select)

    models = list(map(_with_kernels_cast, members))
    caches = [apply(batch.source, batch.source_segments, beams, steps, *memory, method="start") for apply in models]
    has_history = config.no_repeat_ngram or config.repetition_penalty != 1
    return _algorithm(config, beams, n_best, keys)(
        _step_function(models, members[0], config, len(forced)),
        (caches, jnp.full((rows, beams, max_length + 1), -1, jnp.int32) if has_history else None),
        jnp.where(lengths > 0, lengths + config.extra_length, 0),
        max_length=max_length,
        eos_id=members[0].tokenizer.eos_id,
        alpha=config.alpha,
        penalty=config.length_penalty,
        stragglers=stragglers,
        prefix=jnp.broadcast_to(forced, (rows, len(forced))) if len(forced) else None,
    )


def mean_probability(log_probs: Sequence[Array]) -> Array:
    """Returns an ensemble's log-probabilities: those of the mean of its models' distributions."""
    return log_probs[0] if len(log_probs) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), 0) - jnp.log(len(log_probs))


def _with_kernels_cast(member: Seq2Seq) -> Callable[..., Any]:
    """Binds the weights to the model's `apply`. The kernels are cast once here, and not at every step."""
    dtype = member.model.dtype
    params = jax.tree.map_with_path(lambda path, x: x.astype(dtype) if path[-1].key == "kernel" else x, member.params)
    return partial(member.model.apply, {"params": params})


def _algorithm(config: SearchConfig, beams: int, n_best: int, keys: Any) -> Callable[..., Hypotheses]:
    if config.sample:
        return partial(sample, keys=keys, temperature=config.temperature, top_k=config.top_k, top_p=config.top_p)
    rules: dict[str, Any] = {"early_stopping": config.early_stopping, "cut_off": config.cut_off}
    return greedy_search if beams == 1 else partial(beam_search, beam_size=beams, n_best=n_best, **rules)


def _step_function(models: list[Callable[..., Any]], first: Seq2Seq, config: SearchConfig, forced: int) -> Step:
    """The step's state is each model's cache and, if repeats are banned or penalised, each beam's tokens so far."""
    tokenizer, ids, start_id = first.tokenizer, jnp.arange(first.model.vocab_size), first.model.config.start_id
    is_eos = ids == tokenizer.eos_id
    never_written = [tokenizer.pad_id] * (tokenizer.pad_id is not None) + [tokenizer.unk_id] * config.ban_unknown

    def step(state: Any, tokens: Array, parents: Array) -> Any:
        caches, history = state
        position, has_beams = caches[0].position, tokens.shape[1] > 1
        stepped = [apply(tokens, x.reorder(parents), method="step") for apply, x in zip(models, caches, strict=True)]
        logits = [x for x, _ in stepped]
        if history is not None:
            newest = jnp.where(position > 0, tokens, -1 if start_id is None else start_id)
            history = jnp.take_along_axis(history, parents[:, :, None], axis=1).at[:, :, position].set(newest)
        if config.repetition_penalty != 1 and not has_beams:  # transformers penalises one path's logits
            logits = [penalise_repeats(x, history, config.repetition_penalty) for x in logits]
        log_probs = mean_probability(list(map(jax.nn.log_softmax, logits)))
        if config.repetition_penalty != 1 and has_beams:  # and beams' log-probabilities
            log_probs = penalise_repeats(log_probs, history, config.repetition_penalty)

        if config.min_length is None:  # so it cannot end at once, and after a bare space something visible follows
            blank = jnp.asarray(tokenizer.blank_ids).at[tokenizer.unk_id].set(False)  # which stands for a letter
            banned = ((position == forced) & is_eos) | (((position == forced + 1) & blank[tokens])[:, :, None] & blank)
        else:
            banned = (position < config.min_length) & is_eos
        for token in never_written:
            banned |= ids == token
        log_probs = jnp.where(banned, -jnp.inf, log_probs)
        if config.no_repeat_ngram:
            log_probs = ban_repeated_ngrams(log_probs, history.at[:, :, 0].set(-1), position, config.no_repeat_ngram)
        if config.renormalize:
            log_probs = jax.nn.log_softmax(log_probs)
        if forced:  # the search picks those tokens, and this makes them free
            log_probs = jnp.where(position < forced, 0, log_probs)
        return log_probs, ([cache for _, cache in stepped], history)

    return step
