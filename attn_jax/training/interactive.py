"""Training from Python: in a notebook, or in a caller's own script."""

import contextvars
import dataclasses
import logging
import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from attn_jax.config.loading import as_flat_dict, load_config, override
from attn_jax.config.schema import Config
from attn_jax.errors import UserError
from attn_jax.model.transformer import ModelFactory, Transformer, custom_parts
from attn_jax.storage.history import History
from attn_jax.storage.saved_model import build_model
from attn_jax.training import loop

log = logging.getLogger(__name__)


def train(
    config: Config | str | os.PathLike[str],
    *overrides: str,
    run: str | os.PathLike[str] | None = None,
    model: ModelFactory = Transformer,
) -> History:
    """Trains in the folder `run`, or resumes there, and returns the run's history.

    `config` is a preset's name, a YAML file or a `Config`, and `overrides` are KEY=VALUE words. The default folder
    lies in `runs/` and is named after the settings, so the same call again resumes, and another starts anew. `model`
    makes the Transformer from its settings and its vocabulary's size. An interrupt (Ctrl-C, or a notebook's stop
    button) saves a checkpoint and returns the history so far.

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
        raise UserError("cluster.coordinator is for train.py. From Python, call jax.distributed.initialize instead.")
    if run is None:
        identity = as_flat_dict(settings), custom_parts(build_model(model, settings.model, 1, "the run"))
        run = f"runs/{name}-{zlib.crc32(repr(identity).encode()):08x}"

    finished = _train_until_interrupted(settings, run, model)
    if not finished:
        log.warning("stopped early, with a checkpoint in %s; make the same call to go on", run)
    return dataclasses.replace(History.read(run), interrupted=not finished)


def _train_until_interrupted(config: Config, run: str | os.PathLike[str], model: ModelFactory) -> bool:
    """Python raises KeyboardInterrupt in the main thread, at any point: even between an update using up the old state
    and the loop holding the new one. So the loop runs in another thread, and this one only waits."""
    stop, thread = threading.Event(), ThreadPoolExecutor(1, "train")
    in_context = contextvars.copy_context().run  # by which a notebook knows the cell that output belongs to
    outcome = thread.submit(in_context, lambda: loop.train(config, run, should_stop=stop.is_set, factory=model))
    try:
        try:
            while not outcome.done():
                wait([outcome], timeout=0.2)
        except KeyboardInterrupt:
            stop.set()
            log.warning("stopping after this update; interrupt again to leave it saving in the background")
        return outcome.result()
    finally:
        stop.set()
        thread.shutdown(wait=False)
