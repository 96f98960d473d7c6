"""A whole run: start or resume, update, validate, save, and end with a model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attn_jax.config.schema import Config, TrainConfig
from attn_jax.data.batches import Batch, BatchStream, Cursor
from attn_jax.devices import Runtime, choose_runtime, describe, matrix_rate, prefetch
from attn_jax.model.transformer import Transformer
from attn_jax.progress import Progress
from attn_jax.storage.checkpoints import Bookmark, CheckpointWriter, read_bookmark, read_trees
from attn_jax.storage.metrics import MetricsLog
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.saved_model import write_model
from attn_jax.training.meter import Meter
from attn_jax.training.preparation import Prepared, check_settings, prepared
from attn_jax.training.profiling import Profiler
from attn_jax.training.step import TrainState, initial_state, make_update
from attn_jax.translation.loading import read_checkpoint

log = logging.getLogger(__name__)


def train(
    config: Config,
    folder: Path,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    devices: Sequence[Any] | None = None,
) -> bool:
    """Trains in `folder`, from its latest checkpoint if it has one, and says whether the run reached its end.

    `should_stop` is asked after each update; if it says so, the run saves a checkpoint and returns False.
    """
    check_settings(config)
    runtime, run = choose_runtime(config.runtime, config.model, devices), RunFolder(folder)
    describe(runtime)
    with prepared(config, run, runtime) as data:
        if not _is_over(_loop(config, run, runtime, data, should_stop), config.train):
            return False
        saved = read_checkpoint(run, config.train.final_weights)
        write_model(run.model, saved)
        log.info("saved %s as %s", saved.origin, run.model)
        return True


def _loop(
    config: Config, run: RunFolder, runtime: Runtime, data: Prepared, should_stop: Callable[[], bool]
) -> Bookmark:
    train = config.train
    model = Transformer(config.model, data.tokenizer.vocab_size, runtime.dtype, runtime.attention)
    state, mark = _start(model, config, run, runtime)
    update, peak = make_update(model, config, runtime), matrix_rate(runtime)
    with (
        CheckpointWriter(run, keep_snapshots=train.average_last) as checkpoints,
        MetricsLog(run, mark.step) as metrics_log,
        Progress("step", train.steps, mark.step) as progress,
        Profiler(train.profile, run.tensorboard) as profiler,
        closing(prefetch(_device_batches(data.stream, Cursor(*mark.cursor), train, runtime))) as batches,
    ):
        meter = Meter(metrics_log, progress, train.log_every, model, peak)
        if _snapshot_due(mark, train):  # the last process may have died between the checkpoint and this
            checkpoints.snapshot(mark.step, state.weights)
        while not _is_over(mark, train):
            profiler.before(mark.step + 1, state)
            batch, cursor = next(batches)
            state, metrics = update(state, batch)
            mark = mark._replace(step=mark.step + 1, cursor=cursor)
            meter.add(mark.step, cursor.epoch, metrics)

            if data.validator and (mark.step % train.valid_every == 0 or mark.step == train.steps):
                with meter.paused():
                    mark = data.validator(state.weights, mark, metrics_log)
            if _snapshot_due(mark, train):
                with meter.paused():
                    checkpoints.snapshot(mark.step, state.weights)
            if (stopping := should_stop()) or _checkpoint_due(mark, train):
                with meter.paused():
                    checkpoints.save(state.trees(), mark)
            if stopping:
                break
    if mark.step < train.steps:
        why = f"{mark.stale} validations without a new best" if _is_over(mark, train) else "asked to"
        log.info("stopped at step %s: %s", f"{mark.step:,}", why)
    return mark


def _start(model: Transformer, config: Config, run: RunFolder, runtime: Runtime) -> tuple[TrainState, Bookmark]:
    if run.has_checkpoint:
        mark, like = read_bookmark(run), jax.eval_shape(lambda: initial_state(model, config))
        state = like._replace(step=np.int32(mark.step), **read_trees(run, mark.step, like.trees(), runtime.replicated))
        log.info("resuming %s from step %s", run.path, f"{mark.step:,}")
    else:
        mark, state = Bookmark(), initial_state(model, config)
    size = sum(array.size for array in jax.tree.leaves(state.params))
    log.info("%s parameters, with a vocabulary of %s", f"{size:,}", f"{model.vocab_size:,}")
    return runtime.replicate(state), mark


def _device_batches(
    stream: BatchStream, start: Cursor, train: TrainConfig, runtime: Runtime
) -> Iterator[tuple[Batch, Cursor]]:
    for batch, cursor in stream.from_cursor(start):
        yield runtime.shard(batch.split(len(runtime.devices), train.micro_batches)), cursor


def _is_over(mark: Bookmark, train: TrainConfig) -> bool:
    return mark.step >= train.steps or (train.patience is not None and mark.stale >= train.patience)


def _checkpoint_due(mark: Bookmark, train: TrainConfig) -> bool:
    return mark.step % train.checkpoint_every == 0 or mark.step == mark.best_step or _is_over(mark, train)


def _snapshot_due(mark: Bookmark, train: TrainConfig) -> bool:
    every = train.average_every or train.checkpoint_every
    return mark.step > 0 and (mark.step % every == 0 or _is_over(mark, train))
