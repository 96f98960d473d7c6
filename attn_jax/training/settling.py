"""Settles a run's settings: what the user gave, over what the run began with or inherits from another model."""

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np

from attn_jax.config.loading import CORPUS_KEYS, as_flat_dict, as_typed, sources_of, with_values
from attn_jax.config.schema import Config
from attn_jax.errors import UserError
from attn_jax.model.inspection import changed_field
from attn_jax.model.transformer import ModelFactory, Transformer
from attn_jax.storage.run_folder import RunFolder, RunRecord
from attn_jax.storage.saved_model import SavedModel, build_model, with_custom_parts, with_own_runtime
from attn_jax.storage.weights import read_any
from attn_jax.training.budget import PLANNED_KEYS, under_a_budget
from attn_jax.training.fitting import FITTED_KEYS
from attn_jax.training.losses import UsersLoss

log = logging.getLogger(__name__)

# These may differ from start to start and from host to host. Of files, the fingerprints are compared instead.
LOCAL_KEYS = ("cluster.", *CORPUS_KEYS, "data.dir", "data.cache_dir", "tokenizer.model", "train.init_from")
# These belong to one start, so a resume does not take them over.
_PER_START = (
    *LOCAL_KEYS,
    "runtime.",
    "train.max_minutes",
    "train.profile",
    "train.micro_batches",
    "model.custom",
    "decode.plain_eval",
)
# The weights, the place in the data or the best score would mean something else if one of these changed.
_FIXED = (
    "seed",
    "model.",
    "tokenizer.",
    "data.source_lang",
    "data.target_lang",
    "data.seed",
    "data.hold_out",
    "data.max_length",
    "data.tokenized",
    "train.batch_tokens",
    "train.row_length",
    "train.subword_dropout",
    "train.augment",
    "train.optimizer",
    "train.ema_decay",
    "train.best_by",
)
_FILLED_IN = ("decode.split_above", "decode.split_sentences", "decode.needs_tag")  # by training, where they are null
_INHERITED = ("model.", "decode.", "data.source_lang", "data.target_lang")
_NOT_INHERITED = (
    "model.dropout",
    "model.attention_dropout",
    "model.activation_dropout",
    "model.custom",
    "model.custom_fields",
    "decode.plain_eval",
    *_FILLED_IN,
)
_REMEDY = "to resume it, or give the run a new folder."


class Settled(NamedTuple):
    config: Config
    parent: SavedModel | None  # to start from, in a new run with `train.init_from`
    earlier: RunRecord | None  # of the start before, in a resumed run
    factory: ModelFactory
    loss: UsersLoss | None

    def make_model(self, vocab_size: int) -> Transformer:
        return self.factory(self.config.model, vocab_size)


def settle(
    config: Config, run: RunFolder | None = None, factory: ModelFactory = Transformer, loss: UsersLoss | None = None
) -> Settled:
    """Refuses settings that `run`, if it has a checkpoint, cannot be resumed with."""
    earlier = run.read() if run and run.has_checkpoint else None
    parent = None
    if earlier:
        config = _as_begun(config, earlier)
    if name := config.train.init_from:
        if earlier:  # so the original need not exist any more
            config = _inherit(config, earlier.config, name)
        elif config.tokenizer.model:
            raise UserError("train.init_from brings its own tokenizer. Set tokenizer.model=null.")
        else:
            parent = read_any(name, factory=factory)
            config = _inherit(config, parent.config, name)
            if config.train.shrink_decoder:
                parent = _with_decoder_layers(parent, config.model.decoder_layers)
    config = under_a_budget(config, earlier.config if earlier else None)
    model = build_model(factory, config.model, 1, "the run")
    config = with_own_runtime(with_custom_parts(config, model), model)
    if run and earlier:
        _check_changes(run, earlier.config, config)
    return Settled(config, parent, earlier, factory, loss)


def check_same_data(run: RunFolder, earlier: RunRecord, fingerprints: dict[str, Any]) -> None:
    for key, fingerprint in fingerprints.items():
        if fingerprint != earlier.fingerprints.get(key):
            raise UserError(f"{run.path} was trained with other data: {key} changed. Give the original {_REMEDY}")


def _as_begun(config: Config, earlier: RunRecord) -> Config:
    """Presets and defaults change from release to release. Where the user leaves a setting to them, the run keeps the
    value that it has. Naming another preset, or no longer giving a key, is the user's own change."""
    now, before = sources_of(config), earlier.sources
    old, new = as_flat_dict(earlier.config), as_flat_dict(config)
    kept = {key: old[key] for key in _FILLED_IN if new[key] is None}
    if before is None or before.presets == now.presets:
        chosen = now.given | before.given if before else now.given
        for key in new:
            if key not in chosen and not key.startswith(_PER_START) and old[key] != new[key]:
                kept[key] = old[key]
                is_inherited = config.train.init_from and key.startswith(_INHERITED)
                is_planned = earlier.config.train.minutes and key in PLANNED_KEYS
                is_fitted = earlier.config.train.fit and key in FITTED_KEYS
                if key not in _FILLED_IN and not (is_inherited or is_planned or is_fitted):
                    log.info("keeping %s=%s, as the run had it", key, as_typed(old[key]))
    return with_values(config, kept)


def _inherit(config: Config, parent: Config, name: str) -> Config:
    """A setting that neither the user nor a preset has chosen takes the parent's value."""
    ours, theirs, defaults = as_flat_dict(config), as_flat_dict(parent), as_flat_dict(Config())
    given = sources_of(config).given
    values: dict[str, Any] = {"data.max_length": min(config.data.max_length, parent.model.position_limit)}
    for key in ours:
        if not key.startswith(_INHERITED) or key in _NOT_INHERITED:
            continue
        if key == "model.decoder_layers" and config.train.shrink_decoder:
            values[key] = min(ours[key], theirs[key])
        elif key not in given and (ours[key] == defaults[key] or _gives_way_to_a_parent(config, key)):
            values[key] = theirs[key]
        elif key.startswith("model.") and ours[key] != theirs[key]:
            raise UserError(
                f"{name} has {key}={theirs[key]}, not {ours[key]}. Use the finetune preset, which sets none."
            )
    return with_values(config, values)


def _gives_way_to_a_parent(config: Config, key: str) -> bool:
    """Whether the preset's value is only meant for a run that starts from nothing."""
    return (config.train.fit and key in FITTED_KEYS) or (config.train.shrink_decoder and key.startswith("model."))


def _with_decoder_layers(parent: SavedModel, count: int) -> SavedModel:
    """Keeps the first layer, the last, and others evenly between them (Shleifer and Rush, 2020)."""
    decoder = dict(parent.params["decoder"])
    layers = [decoder.pop(f"layers_{index}") for index in range(parent.config.model.decoder_layers)]
    kept = np.linspace(0, len(layers) - 1, count).round().astype(int)
    decoder |= {f"layers_{place}": layers[index] for place, index in enumerate(kept)}
    return dataclasses.replace(parent, params=parent.params | {"decoder": decoder})


def _check_changes(run: RunFolder, before: Config, config: Config) -> None:
    old, new = as_flat_dict(before), as_flat_dict(config)
    if change := changed_field(before.model.custom_fields, config.model.custom_fields or ()):
        raise UserError(f"{run.path} was trained with {change[0]}, not {change[1]}. Set it back {_REMEDY}")
    changed = [key for key in new if not key.startswith((*LOCAL_KEYS, "model.custom_fields")) and old[key] != new[key]]
    for key in changed:
        if key.startswith(_FIXED):
            was, now = as_typed(old[key]), as_typed(new[key])
            raise UserError(f"{run.path} was trained with {key}={was}, not {now}. Set it back {_REMEDY}")
    for key in changed:
        if key != "train.steps" or config.train.minutes is None:
            log.info("%s changes from %s to %s", key, as_typed(old[key]), as_typed(new[key]))
    if "train.steps" in changed and config.train.schedule == "linear":
        log.warning("the linear schedule ends at train.steps, so the learning rate jumps to the new line")
