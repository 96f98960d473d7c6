"""How likely a model, or several together, finds given translations: for validation, `eval` and `rescore`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.batches.packing import batch_shapes, plan_updates
from attn_jax.batches.stream import Batch, fill
from attn_jax.batches.token_store import TokenPairs
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.devices.runtime import OverRows, Runtime
from attn_jax.translation.engines.jax_search import mean_probability, power_of_two
from attn_jax.translation.pairs import Likelihoods

_ROW_LENGTH = 64

# Which pairs each batch holds and, for their tokens end to end, the two terms of `Likelihoods`.
Batches = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]


def likelihoods(batches: Batches, pairs: TokenPairs) -> Likelihoods:
    """Of each target, given its source."""
    lengths = pairs.target.lengths + 1
    found = Likelihoods(np.zeros(len(lengths)), np.zeros(len(lengths)), lengths)
    for members, chosen, uniform in batches:
        sentence_of_token = np.repeat(np.arange(len(members)), lengths[members])
        found.log_probability[members] = np.bincount(sentence_of_token, chosen)
        found.uniform[members] = np.bincount(sentence_of_token, uniform)
    return found


def row_length_for(tokens: int) -> int:
    """One of a few lengths, so that few shapes are compiled."""
    return max(_ROW_LENGTH, min(power_of_two(tokens), math.ceil(tokens / 1024) * 1024))


def by_batch(
    models: tuple[Transformer, ...],
    params: tuple[Params, ...],
    runtime: Runtime,
    pairs: TokenPairs,
    eos_id: int,
    batch_tokens: int,
) -> Batches:
    """A batch has `batch_tokens` slots on each device."""
    source_lengths, lengths = pairs.source.lengths + 1, pairs.target.lengths + 1
    longest = row_length_for(int(np.max([source_lengths, lengths], initial=1)))
    shapes = batch_shapes(runtime.device_count * max(_ROW_LENGTH, batch_tokens), _ROW_LENGTH, longest)
    for plan in plan_updates(np.arange(len(lengths)), source_lengths, lengths, shapes, np.random.default_rng(0)):
        batch = fill(plan, pairs, eos_id)
        chosen, uniform = _compiled(models, runtime).start(params, batch)()
        is_real = batch.target_segments != 0
        yield plan.rows.indices, chosen[is_real], uniform[is_real]


@functools.lru_cache(maxsize=32)
def _compiled(models: tuple[Transformer, ...], runtime: Runtime) -> OverRows:
    def per_token(params: tuple[Params, ...], batch: Batch) -> Any:
        chosen, uniform = [], []
        for model, weights in zip(models, params, strict=True):
            log_probs = jax.nn.log_softmax(jnp.asarray(model.apply({"params": weights}, *batch)))
            chosen.append(jnp.take_along_axis(log_probs, batch.target[:, :, None], axis=-1)[:, :, 0])
            uniform.append(log_probs.mean(-1))
        return mean_probability(chosen), mean_probability(uniform)

    return runtime.over_rows(per_token)
