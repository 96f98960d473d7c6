"""Where a run goes when no folder is named."""

import json
import secrets
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from attn_jax.config.loading import as_flat_dict, sources_of
from attn_jax.config.schema import Config
from attn_jax.corpus.origins import with_absolute_paths
from attn_jax.errors import UserError
from attn_jax.storage.history import History
from attn_jax.storage.run_folder import RunFolder
from attn_jax.training.plan.own_parts import recorded_in
from attn_jax.training.plan.settings import as_asked

RUNS = Path("runs")


def default_folder(name: str, config: Config, *, has_own_code: bool) -> str:
    """Returns the folder of the same call of `attn_jax.train` before, or else a new one.

    A call is known by its presets and the settings that it gives, so it finds its run even after a preset or a default
    has changed. Nothing can tell whether a user's code is the same as before, so that always gets a new folder.
    """
    if has_own_code:
        return str(RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    for path in sorted(RUNS.glob("*-" + "[0-9a-f]" * 8)):
        with suppress(UserError, FileNotFoundError):
            if path.name[:-9] == name and _is_the_run_of(RunFolder(path), config):
                return str(path)
    identity = json.dumps([config.presets, as_asked(config)], sort_keys=True).encode()
    folders = (RUNS / f"{name}-{zlib.crc32(identity, attempt):08x}" for attempt in count())
    return str(next(folder for folder in folders if not RunFolder(folder).manifest.exists()))


def _is_the_run_of(run: RunFolder, config: Config) -> bool:
    record = run.read()
    if record.sources != sources_of(config) or record.config.custom or any(recorded_in(record.config)):
        return False
    if record.asked is not None:
        return record.asked == as_asked(config)

    # Version 2 has the settings only as training left them, and shows a user's loss only by its further terms.
    stored, typed = as_flat_dict(record.config), as_flat_dict(config)
    now = as_flat_dict(replace(config, data=with_absolute_paths(config.data)))

    def is_equal(key: str) -> bool:
        has_moved = isinstance(stored[key], str) and stored[key].endswith(f"/{typed[key]}")  # with the project
        return stored[key] == now[key] or has_moved or (key == "train.steps" and config.train.minutes is not None)

    logged = History.read(str(run.path)).records if run.metrics.exists() else []
    has_own_loss = any(name.startswith("extra/") for line in logged for name in line)
    return all(map(is_equal, sources_of(config).given)) and not has_own_loss
