"""Trains one architecture at several rates and seeds at once, under `vmap`.

One small model leaves a GPU waiting for kernels to start, so there a dozen should take little longer.
"""

import dataclasses
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

import attn_jax
from attn_jax.batches.stream import BatchStream, Cursor
from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config
from attn_jax.core.batch import Batch
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.progress import Progress


class Trial(NamedTuple):
    learning_rate: Any
    seed: Any  # for the first weights and for dropout; all trials get the same batches


class Trained(NamedTuple):
    weights: Params
    losses: np.ndarray  # of each update, without smoothing


def train_together(model: Transformer, config: Config, stream: BatchStream, trials: Sequence[Trial]) -> list[Trained]:
    def update(state: Any, trial: Trial, batch: Batch) -> Any:
        train = dataclasses.replace(config.train, learning_rate=trial.learning_rate)
        own = dataclasses.replace(config, seed=trial.seed, train=train)
        state, metrics = attn_jax.update(state, batch, model=model, config=own)
        return state, metrics.loss.nll / metrics.loss.tokens.astype(np.float32)

    seeds = {trial.seed for trial in trials}
    first = {seed: attn_jax.initial_state(model, with_values(config, {"seed": seed})) for seed in seeds}
    states = jax.tree.map(lambda *arrays: np.stack(arrays), *(first[seed] for _, seed in trials))
    stacked = jax.device_put(Trial(*map(np.array, zip(*trials, strict=True))))
    update_all, losses = jax.jit(jax.vmap(update, in_axes=(0, 0, None)), donate_argnums=0), []
    with Progress("step", config.train.steps) as progress:
        for step, (batch, _) in enumerate(islice(stream.from_cursor(Cursor()), config.train.steps), 1):
            states, loss = update_all(states, stacked, batch)
            losses.append(loss)
            progress.update(step, f"{len(trials)} at once")
    weights, curves = jax.device_get(states.weights), np.array(jax.device_get(losses)).T
    return [Trained(jax.tree.map(lambda x, i=index: x[i], weights), curve) for index, curve in enumerate(curves)]
