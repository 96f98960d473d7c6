"""Settles a run's settings: what the user gave, over what the run began with or inherits from another model."""

import json
import logging
from typing import Any, NamedTuple

from attn_jax.config.loading import as_flat_dict, as_typed, sources_of, switch_off, with_values
from attn_jax.config.rules import ChosenBy, InFineTune, OnResume, Rules
from attn_jax.config.schema import RULES, Config, TrainConfig
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.corpus.mixing import with_shared_settings
from attn_jax.corpus.task import with_settings_for_the_task
from attn_jax.devices.choice import with_own_runtime
from attn_jax.errors import UserError
from attn_jax.storage.checkpoints import Bookmark
from attn_jax.storage.own_classes import VouchedFor, build_model, with_custom_parts
from attn_jax.storage.run_folder import RunFolder, RunRecord, whole_steps
from attn_jax.training.plan.budget import most_steps, under_a_budget
from attn_jax.training.plan.own_parts import NONE_OF_THEM, OwnParts, recorded_in, with_own_parts
from attn_jax.training.plan.parents import Parent, check_same_parent, read_parent, with_inherited

log = logging.getLogger(__name__)

_REMEDY = "to resume it, or give the run a new folder."


class Settled(NamedTuple):
    config: Config
    parent: Parent | None  # to start from, in a new run with `train.init_from`
    earlier: RunRecord | None  # of the start before, in a resumed run
    factory: ModelFactory
    own: OwnParts
    asked: dict[str, Any]  # see `as_asked`

    @property
    def most_steps(self) -> float:
        return most_steps(self.asked)


def settle(
    config: Config, run: RunFolder | None = None, factory: ModelFactory = Transformer, own: OwnParts = NONE_OF_THEM
) -> Settled:
    """Refuses settings that `run`, if it has a checkpoint, cannot be resumed with."""
    asked, parent = as_asked(config), None
    factory = VouchedFor(factory) if "model.custom" in asked else factory
    earlier, step = (run.read(), whole_steps(run.checkpoints)[-1]) if run and run.has_checkpoint else (None, 0)
    config = with_shared_settings(with_own_parts(config, own))
    if run and earlier:
        config = with_settings_for_the_task(_as_begun(config, earlier))
        check_same_parent(run, earlier, config, factory)
        if config.train.init_from:
            config = with_inherited(config, earlier.config)
    elif config.train.init_from:
        config, parent = read_parent(config, factory)
    elif config.train.lora_rank:
        raise UserError("train.lora_rank adapts a trained model. Name one in train.init_from.")
    config = _without_what_cannot_apply(under_a_budget(config, asked, earlier, step), parent, is_new=not earlier)
    model = build_model(factory, config, 1, "the run")
    config = with_own_runtime(with_custom_parts(config, model), model)
    if run and earlier:
        _check_same_code(run, earlier, config, factory)
        _check_changes(run, earlier.config, config)
    return Settled(config, parent, earlier, factory, own, asked)


def _without_what_cannot_apply(config: Config, parent: Parent | None, *, is_new: bool) -> Config:
    """Switches off the settings that cannot apply, as far as that is known before the text is read."""
    data = config.data
    if not (data.valid or data.holds_out):
        config = switch_off(config, "train.patience", None, "needs a validation set. Give data.valid")
    if is_new and not (data.test or data.holds_out):
        config = switch_off(config, "train.test_at_end", False, "needs a test set. Give data.test")
    if parent and parent.seq2seq.tokenizer.originals:
        obstacle = "would break up a published model's prefixes and tags. Start from another model"
        config = switch_off(config, "train.subword_dropout", 0, obstacle)
    return config


def as_asked(config: Config) -> dict[str, Any]:
    """Returns the settings that the user gave, in the form that JSON stores, before training changes any."""
    values = as_flat_dict(config)
    return json.loads(json.dumps({key: values[key] for key in sources_of(config).given}))


def check_it_is_trained_as_asked(run: RunFolder, earlier: RunRecord, config: Config, mark: Bookmark) -> None:
    """Refuses other training settings for a finished run, whose weights would not reflect them."""
    if not mark.is_over(config.train):
        return
    old, new = as_flat_dict(earlier.config), as_flat_dict(config)
    keys = [key for key, rules in RULES.items() if rules.on_resume is OnResume.WHILE_TRAINING]
    if "runtime.precision" in sources_of(config).given:
        keys.append("runtime.precision")
    for key in keys:
        ends_here = key == "train.steps" and new[key] == mark.step and not config.train.decays_to_zero
        if old[key] != new[key] and not ends_here:
            further = "train.steps" if mark.step >= config.train.last_step else "train.patience"
            raise UserError(
                f"{run.path} has been trained to step {mark.step:,} with {key}={as_typed(old[key])}, so "
                f"{as_typed(new[key])} would have no effect. Give the run a new folder, or raise {further} to go on."
            )


def check_same_data(run: RunFolder, earlier: RunRecord, fingerprints: dict[str, Any]) -> None:
    for key, fingerprint in fingerprints.items():
        if fingerprint != earlier.fingerprints.get(key):
            raise UserError(
                f"{run.path} was trained with other data: {key} changed. Give the original {_REMEDY} "
                f"There, train.init_from={run.path} carries its weights over."
            )


def _as_begun(config: Config, earlier: RunRecord) -> Config:
    """Keeps a run's stored value for each setting that the user leaves to a preset or a default, as those change from
    release to release. Naming another preset, or no longer giving a key, is the user's own change."""
    now, before = sources_of(config), earlier.sources
    old, new, defaults = as_flat_dict(earlier.config), as_flat_dict(config), as_flat_dict(Config())
    has_same_presets = before is None or before.presets == now.presets
    given = now.given + (before.given if before else ())
    kept = {}
    for key, rules in RULES.items():
        is_to_be_filled_in = ChosenBy.TEXT in rules.chosen_by and new[key] is None and defaults[key] is None
        is_left_to_a_preset = has_same_presets and key not in given
        if old[key] != new[key] and rules.on_resume.is_kept and (is_to_be_filled_in or is_left_to_a_preset):
            kept[key] = old[key]
            if not _may_have_chosen(earlier.config.train, rules):
                log.info("keeping %s=%s, as the run had it", key, as_typed(old[key]))
    return with_values(config, kept)


def _may_have_chosen(train: TrainConfig, rules: Rules) -> bool:
    """Returns whether such a run may have chosen this value itself, so that a difference is not worth logging."""
    is_at_work = {ChosenBy.TEXT: True, ChosenBy.BUDGET: train.minutes, ChosenBy.FIT: train.fit}
    is_inherited = bool(train.init_from) and rules.in_fine_tune is not InFineTune.OWN
    return is_inherited or any(is_at_work[chooser] for chooser in rules.chosen_by)


def _check_same_code(run: RunFolder, earlier: RunRecord, config: Config, factory: ModelFactory) -> None:
    build_model(factory, earlier.config, 1, run.path)  # which compares the classes' names and values
    if earlier.config.custom != config.custom:
        raise _cannot_change(run, "model.custom", earlier.config.custom, config.custom)
    # Another metric only has the checkpoints scored again.
    for part, before, now in zip(("loss", "optimizer"), recorded_in(earlier.config), recorded_in(config), strict=False):
        is_recorded = earlier.asked is not None or part != "loss"  # earlier formats did not record the loss
        if before != now and is_recorded:
            was, other = (f"the {part} {name}" if name else f"the paper's {part}" for name in (before, now))
            anyway = f" If the change is meant, add train.custom_{part}={before}." if before and now else ""
            raise UserError(f"{run.path} was trained with {was}, not {other}. Give the same `{part}` {_REMEDY}{anyway}")


def _check_changes(run: RunFolder, before: Config, config: Config) -> None:
    old, new = as_flat_dict(before), as_flat_dict(config)
    compared_elsewhere = OnResume.EACH_HOST, OnResume.OWN_CODE
    changed = [key for key in new if old[key] != new[key] and RULES[key].on_resume not in compared_elsewhere]
    for key in changed:
        if RULES[key].on_resume is OnResume.FIXED:
            raise _cannot_change(run, key, old[key], new[key])
    for key in changed:
        if key != "train.steps" or config.train.minutes is None:
            log.info("%s changes from %s to %s", key, as_typed(old[key]), as_typed(new[key]))
    if "train.steps" in changed and config.train.decays_to_zero:
        log.info("the %s schedule ends at train.steps, so the learning rate jumps", config.train.schedule)


def _cannot_change(run: RunFolder, key: str, was: Any, now: Any) -> UserError:
    return UserError(f"{run.path} was trained with {key}={as_typed(was)}, not {as_typed(now)}. Set it back {_REMEDY}")
