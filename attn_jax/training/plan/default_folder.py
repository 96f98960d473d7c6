"""Where a run goes when no folder is named."""

import json
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from attn_jax.config.loading import as_flat_dict, sources_of
from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import changed_field, custom_fields, custom_parts
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.corpus.origins import with_absolute_paths
from attn_jax.errors import UserError
from attn_jax.files.paths import Name
from attn_jax.storage.history import History
from attn_jax.storage.run_folder import RunFolder, RunRecord
from attn_jax.storage.saved_model import build_model
from attn_jax.training.plan.own_code import model_code
from attn_jax.training.plan.own_parts import OwnParts, recorded_in
from attn_jax.training.plan.settings import as_asked

_RUNS = Path("runs")


def folder_for_a_preset(config: Name) -> Path:
    """The command line's: `runs/demo` for the preset `demo`, or for `demo.yaml`."""
    return _RUNS / Path(config).stem


def default_folder(name: str, config: Config, factory: ModelFactory, own: OwnParts) -> str:
    """For `attn_jax.train`: that of the same call before, or else a new one. A call is known by its presets, the
    settings that it gives, and its own code. So it finds its run even after a preset or a default has changed."""
    model = build_model(factory, replace(config.model, custom=None), 1, "the run")
    call = [sources_of(config).presets, as_asked(config), model_code(model), *own.identities()]
    runs = {path: record for path, record in _runs_named(name).items() if _has_the_model(record, model)}
    for path, record in runs.items():
        presets = record.sources and record.sources.presets
        if call == [presets, record.asked, record.model_code, *recorded_in(record.config)]:
            return str(path)

    older = [path for path, record in runs.items() if record.asked is None and _has_the_settings(record, config)]
    older = [path for path in older if _logged_a_loss_of_its_own(path) == bool(own.loss)]
    if len(older) == 1 and not (
        own.optimizer or own.metric
    ):  # several differ in a loss, which their format did not record
        return str(older[0])

    identity = json.dumps([*call, custom_fields(model)], sort_keys=True).encode()
    folders = (_RUNS / f"{name}-{zlib.crc32(identity, attempt):08x}" for attempt in count())
    return str(next(folder for folder in folders if not RunFolder(folder).manifest.exists()))


def _runs_named(name: str) -> dict[Path, RunRecord]:
    runs = {}
    for path in sorted(_RUNS.glob("*-" + "[0-9a-f]" * 8)):
        if path.name[:-9] == name:
            with suppress(UserError, FileNotFoundError):
                runs[path] = RunFolder(path).read()
    return runs


def _has_the_model(record: RunRecord, model: Transformer) -> bool:
    stored = record.config.model
    is_named_by_hand = record.sources is not None and "model.custom" in record.sources.given
    has_the_classes = is_named_by_hand or stored.custom == custom_parts(model)
    return has_the_classes and not changed_field(stored.custom_fields, custom_fields(model))


def _has_the_settings(record: RunRecord, config: Config) -> bool:
    """For version 2, which has the settings only as training left them."""
    sources, stored = sources_of(config), as_flat_dict(record.config)
    typed, now = as_flat_dict(config), as_flat_dict(replace(config, data=with_absolute_paths(config.data)))

    def is_equal(key: str) -> bool:
        has_moved = isinstance(stored[key], str) and stored[key].endswith(f"/{typed[key]}")  # with the project
        return stored[key] == now[key] or has_moved or (key == "train.steps" and config.train.minutes is not None)

    return record.sources == sources and all(map(is_equal, sources.given))


def _logged_a_loss_of_its_own(path: Path) -> bool:
    with suppress(UserError):
        return any(name.startswith("extra/") for line in History.read(path).records for name in line)
    return False
