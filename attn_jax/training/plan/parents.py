"""The model that a fine-tune starts from: its weights, the settings that it hands down, and which model it was."""

import dataclasses
import logging
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from attn_jax.config.loading import as_flat_dict, sources_of, with_values
from attn_jax.config.rules import ChosenBy, InFineTune, Rules
from attn_jax.config.schema import RULES, Config
from attn_jax.core.model.transformer import ModelFactory
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.core.update.optimizer import peak_rate
from attn_jax.corpus.holding_out import Past
from attn_jax.corpus.origins import specs
from attn_jax.corpus.own_settings import why_not_languages
from attn_jax.corpus.task import why_not_translation, with_task
from attn_jax.errors import TemporaryError, UserError
from attn_jax.files.paths import as_path, exists, resolved
from attn_jax.interop.hub import is_hub_name
from attn_jax.interop.model_card import lineage_of
from attn_jax.interop.opening import is_published, open_model
from attn_jax.interop.published import family_of
from attn_jax.storage.model_files import model_path
from attn_jax.storage.run_folder import RunFolder, RunRecord, stored_settings, whole_steps
from attn_jax.storage.saved_model import saved_at_step, weights_fingerprint, with_settings
from attn_jax.storage.trained_on import past_of
from attn_jax.text.directions import with_direction
from attn_jax.text.tokenizer import VOCABULARY
from attn_jax.text.truncation import prompt_limit

log = logging.getLogger(__name__)

_FASTER_WITH_LORA = 10  # an adapter's step changes its layer far less than a whole kernel's
_LONGEST_PROMPT = 8192  # that data.max_length can be
# As in `finetune`, since a published model soon overfits a little text.
_WATCHING_CLOSELY = {"train.valid_every": 100, "train.checkpoint_every": 100, "train.patience": 5}
# A model that `pretrain` made has all of its task to learn, so it gets the recipe of `small`.
_AFTER_PRETRAINING: dict[str, Any] = {
    **{"train.fit": True, "train.batch_tokens": 2048, "train.optimizer": "muon", "train.schedule": "linear"},
    **{"train.weight_decay": 0.1, "train.augment": 0.2, "train.ema_decay": 0.99, "train.patience": None},
    **{"train.valid_every": 1000, "train.checkpoint_every": 500},
}
_RATE_AFTER_PRETRAINING, _WIDTH_OF_THAT_RATE = 0.005, 128  # which gives a model of T5 Base's width about T5's rate


class Parent(NamedTuple):
    seq2seq: Seq2Seq
    identity: dict[str, Any]  # as `run.json` records it
    past: Past


def read_parent(config: Config, factory: ModelFactory) -> tuple[Config, Parent]:
    """Opens the parent of a new run, and returns it after the settings, which now have what they inherit."""
    if config.tokenizer.model:
        raise UserError("train.init_from brings its own tokenizer. Set tokenizer.model=null.")
    name = config.train.init_from or ""
    parent = _opened(name, factory)
    if config.tokenizer.type == "char" and not parent.tokenizer.has_only_characters:
        raise UserError(f"train.init_from brings its own tokenizer, and {name} has subwords. Leave out tokenizer.type.")
    if parent.tokenizer.framing.sources and not config.data.prompt:  # it is asked as it was in its own training
        with suppress(UserError):
            languages = config.data.source_lang, config.data.target_lang
            parent = with_settings(parent, with_direction(parent.config, parent.tokenizer, *languages))
    config = _with_its_task(_with_its_prompts(with_inherited(config, parent.config), parent.config), parent.config)
    config, identity = _suited_to(parent, config), _identity(name, parent) | {"lineage": lineage_of(name)}
    if config.train.shrink_decoder:
        parent = _with_decoder_layers(parent, config.model.decoder_layers)
    past = past_of(name)
    if config.data.holds_out and not (
        past.is_on_record or len(past.trained_on) or VOCABULARY in parent.tokenizer.files
    ):
        log.warning("%s does not record what it trained on, so held-out pairs may be among that. Its run does.", name)
    return config, Parent(parent, identity, past)


def with_inherited(config: Config, parent: Config) -> Config:
    """A setting that neither the user nor a preset has chosen takes the parent's value."""
    ours, theirs, defaults = as_flat_dict(config), as_flat_dict(parent), as_flat_dict(Config())
    given = sources_of(config).given
    values: dict[str, Any] = {"data.max_length": min(config.data.max_length, parent.model.position_limit)}
    for key, rules in RULES.items():
        if rules.in_fine_tune in (InFineTune.OWN, InFineTune.SUITED):
            continue
        if key == "model.decoder_layers" and config.train.shrink_decoder:
            values[key] = min(ours[key], theirs[key])
        elif key not in given and (ours[key] == defaults[key] or _gives_way_to_a_parent(config, rules)):
            values[key] = theirs[key]
        elif rules.in_fine_tune is InFineTune.PARENTS and ours[key] != theirs[key]:
            raise UserError(
                f"{config.train.init_from} has {key}={theirs[key]}, not {ours[key]}. "
                "Use the finetune preset, which sets none."
            )
    return with_values(config, values)


def check_same_parent(run: RunFolder, earlier: RunRecord, config: Config, factory: ModelFactory) -> None:
    """Refuses to resume with another parent. The same one may have moved, and need not exist any more."""
    before, now, recorded = earlier.config.train.init_from, config.train.init_from, earlier.parent
    if not (before and now):
        is_same = before == now
    else:
        has_same_name = _absolute(now) in (_absolute(before), recorded and recorded["path"])
        found = _identity_if_readable(now, factory) if recorded else None
        if recorded and found:
            # A run that is trained on does not spoil a fine-tune that is under way, but outdates a finished one.
            has_trained_on = found["began"] and found["began"] == recorded["began"] and not exists(run.model)
            is_same = found["weights"] == recorded["weights"] or bool(has_same_name and has_trained_on)
        else:
            is_same = has_same_name
    if not is_same:
        was = f"{before}: {recorded['origin']}" if recorded else before or "random weights"
        other = "the weights that are there now" if before == now else now or "random weights"
        raise UserError(f"{run.path} started from {was}, not from {other}. Give this run a new folder.")


def _opened(name: str, factory: ModelFactory) -> Seq2Seq:
    """Opens a parent with the user's classes only if it has them itself. The new model may have some anyway."""
    stored = None if is_published(name) else stored_settings(model_path(name))
    return open_model(name, factory=factory if stored and stored.custom else None)


def _suited_to(parent: Seq2Seq, config: Config) -> Config:
    """Suits the recipe to a published or a pretrained model, which a preset's could ruin. The user's values hold."""
    values: dict[str, Any] = {}
    if family := family_of(parent.tokenizer):
        values = {"model.dropout": parent.config.model.dropout, "train.optimizer": "adam", **family.TUNING}
        values |= _WATCHING_CLOSELY if config.data.noise_density else {}
    elif parent.config.data.noise_density:
        rate = _RATE_AFTER_PRETRAINING * min(1, _WIDTH_OF_THAT_RATE / parent.config.model.d_model) ** 1.5
        going_on = {
            "train.learning_rate": min(rate, peak_rate(config)),
            "data.max_length": parent.config.data.max_length,
        }
        values = going_on if config.data.noise_density else _AFTER_PRETRAINING | {"train.learning_rate": rate}
    # Fine-tuning makes a model sure of itself, and transformers' rules may then stop before the likeliest beam ends.
    if isinstance(config.decode.early_stopping, str):
        values["decode.early_stopping"] = True
    values["decode.cut_off"] = "last"
    if config.train.lora_rank:
        values["train.learning_rate"] = _FASTER_WITH_LORA * values.get("train.learning_rate", peak_rate(config))
    return with_values(config, {key: x for key, x in values.items() if key not in sources_of(config).given})


def _with_its_prompts(config: Config, parent: Config) -> Config:
    """Hands down how the parent is asked: its prefixes, its template if it has one, and the length of its prompts."""
    ours, theirs, given = config.data, parent.data, sources_of(config).given
    tasks = list(map(dataclasses.asdict, theirs.tasks or ()))
    if not tasks and theirs.is_translation and theirs.target_lang:
        tasks = [{"name": "parent", "source_lang": theirs.source_lang, "target_lang": theirs.target_lang}]
    values: dict[str, Any] = {"data.tasks": tasks or None}
    has_a_prompt = "data.prompt" in given or any(spec.prompt for spec in specs(ours, "train"))
    has_its_languages = (ours.source_lang, ours.target_lang) == (theirs.source_lang, theirs.target_lang)
    if theirs.prompt and len(tasks) <= 1 and has_its_languages and not (has_a_prompt or ours.is_translation):
        values["data.prompt"] = theirs.prompt
        values["data.answer"] = ours.answer or (None if "data.answer" in given else theirs.answer)
    is_prompts = ours.is_translation is False or has_a_prompt or "data.prompt" in values or why_not_translation(ours)
    if is_prompts and "data.max_length" not in given:
        values["data.max_length"] = min(prompt_limit(parent), _LONGEST_PROMPT)
    return with_values(config, values)


def _with_its_task(config: Config, parent: Config) -> Config:
    """Inherits whether the task is translation, along with the parent's languages. Only if those are two human
    languages does the new text decide."""
    ours, theirs = config.data, parent.data
    has_its_languages = (ours.source_lang, ours.target_lang) == (theirs.source_lang, theirs.target_lang)
    if ours.is_translation is not None or not has_its_languages or ours.prompt or ours.answer:
        return config
    if theirs.is_translation is False:
        return with_task(config, f"{config.train.init_from} does not translate")
    values = {"data.is_translation": True} if theirs.is_translation and why_not_languages(theirs) else {}
    if parent.decode.plain and "decode.plain" not in sources_of(config).given:
        values["decode.plain"] = True
    return with_values(config, values)


def _identity_if_readable(name: str, factory: ModelFactory) -> dict[str, Any] | None:
    try:
        return _identity(name, _opened(name, factory))
    except TemporaryError:
        raise
    except UserError:
        return None


def _identity(name: str, parent: Seq2Seq) -> dict[str, Any]:
    """Identifies a parent. `step` is how far its run had come, and `began` tells that run from a later one there."""
    identity = {"path": _absolute(name), "weights": weights_fingerprint(parent.params), "origin": parent.origin}
    if is_published(name):
        return identity | {"step": None, "began": None}
    run = RunFolder(path := model_path(name))
    is_run = exists(run.manifest)
    return identity | {
        "step": max(whole_steps(run.checkpoints), default=None) if is_run else saved_at_step(path),
        "began": run.read().starts[0]["time"] if is_run else None,
    }


def _absolute(name: str) -> str:
    return name if is_hub_name(name) else str(resolved(as_path(name)))


def _gives_way_to_a_parent(config: Config, rules: Rules) -> bool:
    """Returns whether the preset's value is only meant for a run that starts from nothing."""
    is_fitted = config.train.fit and ChosenBy.FIT in rules.chosen_by
    takes_any_parent = config.train.shrink_decoder or bool(config.data.noise_density)
    return is_fitted or (takes_any_parent and rules.in_fine_tune is InFineTune.PARENTS)


def _with_decoder_layers(parent: Seq2Seq, count: int) -> Seq2Seq:
    """Keeps the first layer, the last, and others evenly between them (Shleifer and Rush, 2020)."""
    decoder = dict(parent.params["decoder"])
    layers = [decoder.pop(f"layers_{index}") for index in range(parent.config.model.decoder_layers)]
    kept = np.linspace(0, len(layers) - 1, count).round().astype(int)
    decoder |= {f"layers_{place}": layers[index] for place, index in enumerate(kept)}
    return parent.replace(params=parent.params | {"decoder": decoder})
