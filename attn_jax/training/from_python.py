"""Training from Python: in a notebook, or in a caller's own script."""

import contextvars
import dataclasses
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from attn_jax.config.loading import load_config, override
from attn_jax.config.schema import Config
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.core.update.losses import UsersLoss
from attn_jax.core.update.optimizer import Optimizer
from attn_jax.devices.cluster import join_cluster
from attn_jax.devices.hosts import Hosts
from attn_jax.errors import UserError, only_reporting
from attn_jax.evaluation.evaluate import final_test
from attn_jax.evaluation.metrics import rouge_in_words
from attn_jax.files.paths import Name
from attn_jax.storage.history import History, OnRecord
from attn_jax.training.plan.default_folder import default_folder
from attn_jax.training.plan.own_parts import Metric, OwnParts
from attn_jax.training.run import loop

log = logging.getLogger(__name__)


def train(
    config: Config | Name,
    *overrides: str,
    run: Name | None = None,
    model: ModelFactory = Transformer,
    loss: UsersLoss | None = None,
    optimizer: Optimizer | None = None,
    metric: Metric | None = None,
    callback: OnRecord | None = None,
) -> History:
    """Trains in the folder `run`, or resumes there, and returns the run's history.

    `config` is a preset's name, a YAML file or a `Config`, and `overrides` are KEY=VALUE words. `model` makes the
    Transformer from its settings and its vocabulary's size, and `loss` and `optimizer` are as in `update`.
    `metric(translations, references)` scores each validation, and its highest picks the best checkpoint. `callback` is
    called in this thread with each new line of metrics.jsonl. An interrupt (Ctrl-C, or a notebook's stop button) saves
    a checkpoint and returns the history so far.

    Without `run`, the folder lies in `runs/`. The same call again resumes there, and one with other settings starts
    anew. A call with its own `model`, `loss`, `optimizer` or `metric` always starts anew, unless it names its `run`.

        history = attn_jax.train("demo", "train.steps=300")
        translator = attn_jax.load(history.folder)
    """
    if isinstance(config, Config):
        name, settings = "run", override(config, overrides, allowed=("",))
    elif isinstance(config, str | os.PathLike):
        name, settings = Path(config).stem, load_config(config, *overrides)
    else:
        raise UserError(f"train takes a preset's name, a YAML file or a Config, but got a {type(config).__name__}.")
    if settings.cluster.coordinator not in (None, "alone"):
        if run is None:
            raise UserError("the hosts of a cluster need one folder. Give each the same run=...")
        join_cluster(settings.cluster)
    own = OwnParts(loss, optimizer, metric)
    if run is None:
        run = default_folder(name, settings, has_own_code=model is not Transformer or any(own.names()))

    finished = _until_interrupted(partial(loop.train, settings, run, factory=model, own=own), callback)
    if not finished:
        log.warning("stopped early, with a checkpoint; to go on, make the same call with run=%r", os.fspath(run))
    history = History(os.fspath(run), [])
    with only_reporting("reading the run's history"):
        history = History.read(run)
    if finished and Hosts().is_leader and (tested := final_test(run, model)):
        history = dataclasses.replace(history, test=next(iter(tested.values()))[1])
        for task, (_, scores) in tested.items():
            rouge = rouge_in_words(scores.details)
            figures = scores.bleu, scores.chrf, scores.exact_match, scores.perplexity, rouge
            log.info(
                "test%s: BLEU %.2f  chrF %.2f  exact match %.2f%%  perplexity %.2f%s", task and f" of {task}", *figures
            )
    return dataclasses.replace(history, interrupted=not finished)


def _until_interrupted(train: Callable[..., bool], callback: OnRecord | None) -> bool:
    """Runs the loop in another thread, and waits. Python raises KeyboardInterrupt in the main thread at any point:
    even after an update has used up the old state, and before the loop holds the new one."""
    stop, thread = threading.Event(), ThreadPoolExecutor(1, "train")
    records: deque[dict[str, float]] = deque()
    in_context = contextvars.copy_context().run  # by which a notebook knows the cell that output belongs to
    outcome = thread.submit(in_context, lambda: train(should_stop=stop.is_set, on_record=records.append))

    def report_until_done() -> None:
        is_done = False
        while not is_done:
            is_done = bool(wait([outcome], timeout=0.2).done)
            while records:
                record = records.popleft()
                if callback:
                    with only_reporting("the callback"):
                        callback(record)

    try:
        try:
            report_until_done()
        except KeyboardInterrupt:
            stop.set()
            log.warning("stopping after this update; interrupt again to leave it saving in the background")
            report_until_done()
        return outcome.result()
    finally:
        stop.set()
        thread.shutdown(wait=False)
