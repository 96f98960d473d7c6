"""Settles a run's settings: what the user gave, over what the run began with or inherits from another model."""

import json
import logging
from typing import Any, NamedTuple

from attn_jax.config.loading import CORPUS_KEYS, as_flat_dict, as_typed, sources_of, with_values
from attn_jax.config.schema import RULES, Config
from attn_jax.data.task import WITHOUT_LANGUAGE_RULES, with_settings_for_the_task
from attn_jax.errors import UserError
from attn_jax.model.transformer import ModelFactory, Transformer
from attn_jax.storage.checkpoints import Bookmark
from attn_jax.storage.run_folder import RunFolder, RunRecord, whole_steps
from attn_jax.storage.saved_model import build_model, with_custom_parts, with_own_runtime
from attn_jax.training.budget import PLANNED_KEYS, most_steps, under_a_budget
from attn_jax.training.fitting import FITTED_KEYS
from attn_jax.training.losses import UsersLoss
from attn_jax.training.own_code import loss_identity, model_code
from attn_jax.training.parents import INHERITED, Parent, check_same_parent, read_parent, with_inherited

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
    "train.custom_loss",
    "decode.plain_eval",
)
# The weights, the place in the data or the best score would mean something else if one of these changed.
_FIXED = (
    "seed",
    "model.",
    "tokenizer.",
    "data.source_lang",
    "data.target_lang",
    "data.is_translation",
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
# These still have an effect on a run that has nothing left to train, or have none on its result.
_AFTER_TRAINING = (
    "train.final_weights",
    "train.average_last",
    "train.valid_beam_size",
    "train.test_at_end",
    "train.log_every",
    "train.checkpoint_every",
    "train.max_skipped",
    *_PER_START,
)
# By training, where they are null.
FILLED_IN = (
    "data.is_translation",
    "data.drop_wrong_language",
    "decode.split_above",
    "decode.split_sentences",
    "decode.needs_tag",
)
_BY_THE_TEXT = (*FILLED_IN, *WITHOUT_LANGUAGE_RULES, *(f"decode.{name}" for name in RULES), "decode.extra_length")
_REMEDY = "to resume it, or give the run a new folder."


class Settled(NamedTuple):
    config: Config
    parent: Parent | None  # to start from, in a new run with `train.init_from`
    earlier: RunRecord | None  # of the start before, in a resumed run
    factory: ModelFactory
    loss: UsersLoss | None
    asked: dict[str, Any]  # see `as_asked`
    most_steps: int  # beside a budget

    def make_model(self, vocab_size: int) -> Transformer:
        return self.factory(self.config.model, vocab_size)


def settle(
    config: Config, run: RunFolder | None = None, factory: ModelFactory = Transformer, loss: UsersLoss | None = None
) -> Settled:
    """Refuses settings that `run`, if it has a checkpoint, cannot be resumed with."""
    asked, most, parent = as_asked(config), most_steps(config), None
    earlier, step = (run.read(), whole_steps(run.checkpoints)[-1]) if run and run.has_checkpoint else (None, 0)
    if loss and not config.train.custom_loss:
        config = with_values(config, {"train.custom_loss": loss_identity(loss)})
    if config.train.custom_loss and not loss:
        raise UserError("train.custom_loss names a loss, but none is given. Pass it to attn_jax.train as loss=...")
    if run and earlier:
        config = with_settings_for_the_task(_as_begun(config, earlier))
        check_same_parent(run, earlier, config, factory)
        if config.train.init_from:
            config = with_inherited(config, earlier.config)
    elif config.train.init_from:
        config, parent = read_parent(config, factory)
    config = under_a_budget(config, earlier, step)
    is_vouched_for = "model.custom" in asked
    model = build_model(factory, config.model, 1, "the run", is_vouched_for=is_vouched_for)
    config = with_own_runtime(with_custom_parts(config, model), model)
    if run and earlier:
        _check_same_code(run, earlier, config, factory, is_vouched_for=is_vouched_for)
        _check_changes(run, earlier.config, config)
    return Settled(config, parent, earlier, factory, loss, asked, most)


def as_asked(config: Config) -> dict[str, Any]:
    """The settings that the user gave, as JSON has them, before training changes any."""
    values = as_flat_dict(config)
    return json.loads(json.dumps({key: values[key] for key in sorted(sources_of(config).given)}))


def check_it_is_trained_as_asked(run: RunFolder, earlier: RunRecord, config: Config, mark: Bookmark) -> None:
    """A run that has nothing left to train would hand its old weights to other settings."""
    if not mark.is_over(config.train):
        return
    old, new = as_flat_dict(earlier.config), as_flat_dict(config)
    keys = [key for key in new if key.startswith("train.") and not key.startswith(_AFTER_TRAINING)]
    keys += sources_of(config).given & {"runtime.precision"}
    for key in keys:
        ends_here = key == "train.steps" and new[key] == mark.step and config.train.schedule != "linear"
        if old[key] != new[key] and not ends_here:
            further = "train.steps" if mark.step >= config.train.steps else "train.patience"
            raise UserError(
                f"{run.path} has been trained to step {mark.step:,} with {key}={as_typed(old[key])}, so "
                f"{as_typed(new[key])} would have no effect. Give the run a new folder, or raise {further} to go on."
            )


def check_same_data(run: RunFolder, earlier: RunRecord, fingerprints: dict[str, Any]) -> None:
    for key, fingerprint in fingerprints.items():
        if fingerprint != earlier.fingerprints.get(key):
            raise UserError(f"{run.path} was trained with other data: {key} changed. Give the original {_REMEDY}")


def _as_begun(config: Config, earlier: RunRecord) -> Config:
    """Presets and defaults change from release to release. Where the user leaves a setting to them, the run keeps the
    value that it has. Naming another preset, or no longer giving a key, is the user's own change."""
    now, before = sources_of(config), earlier.sources
    old, new = as_flat_dict(earlier.config), as_flat_dict(config)
    kept = {key: old[key] for key in FILLED_IN if new[key] is None}
    if before is None or before.presets == now.presets:
        chosen = now.given | before.given if before else now.given
        for key in new:
            if key not in chosen and not key.startswith(_PER_START) and old[key] != new[key]:
                kept[key] = old[key]
                is_inherited = config.train.init_from and key.startswith(INHERITED)
                is_planned = earlier.config.train.minutes and key in PLANNED_KEYS
                is_fitted = earlier.config.train.fit and key in FITTED_KEYS
                if key not in _BY_THE_TEXT and not (is_inherited or is_planned or is_fitted):
                    log.info("keeping %s=%s, as the run had it", key, as_typed(old[key]))
    return with_values(config, kept)


def _check_same_code(
    run: RunFolder, earlier: RunRecord, config: Config, factory: ModelFactory, *, is_vouched_for: bool
) -> None:
    model = build_model(factory, earlier.config.model, 1, run.path, is_vouched_for=is_vouched_for)
    if earlier.model_code not in (None, model_code(model)) and not is_vouched_for:
        classes = earlier.config.model.custom
        raise UserError(
            f"{run.path} was trained with other code in {classes}. Restore it {_REMEDY} "
            f"If the change is meant, add model.custom={classes}."
        )
    before, now = earlier.config.train.custom_loss, config.train.custom_loss
    if before != now and earlier.asked is not None:  # earlier formats did not record the loss
        was, other = (f"the loss {name}" if name else "the paper's loss" for name in (before, now))
        anyway = f" If the change is meant, add train.custom_loss={before}." if before and now else ""
        raise UserError(f"{run.path} was trained with {was}, not {other}. Give the same `loss` {_REMEDY}{anyway}")


def _check_changes(run: RunFolder, before: Config, config: Config) -> None:
    old, new = as_flat_dict(before), as_flat_dict(config)
    unchecked = (*LOCAL_KEYS, "model.custom_fields", "train.custom_loss")
    changed = [key for key in new if not key.startswith(unchecked) and old[key] != new[key]]
    for key in changed:
        if key.startswith(_FIXED):
            was, now = as_typed(old[key]), as_typed(new[key])
            raise UserError(f"{run.path} was trained with {key}={was}, not {now}. Set it back {_REMEDY}")
    for key in changed:
        if key != "train.steps" or config.train.minutes is None:
            log.info("%s changes from %s to %s", key, as_typed(old[key]), as_typed(new[key]))
    if "train.steps" in changed and config.train.schedule == "linear":
        log.info("the linear schedule ends at train.steps, so the learning rate jumps to the new line")
