"""Finds where a model came from and how it was trained, and writes that as a model card for the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from attn_jax.config.loading import as_flat_dict, as_typed
from attn_jax.config.schema import Config, TaskConfig
from attn_jax.config.templates import parse_template
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.errors import UserError
from attn_jax.files.manifests import read_manifest
from attn_jax.files.paths import Name, exists
from attn_jax.interop.hub import CARD, card_of, is_hub_name
from attn_jax.interop.opening import is_published
from attn_jax.storage.history import History
from attn_jax.storage.model_files import MANIFEST, MODEL_VERSION, model_path
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.trained_on import run_of
from attn_jax.text.directions import default_tag
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.text.truncation import prompt_limit

_RECIPE = (
    *("train.steps", "train.batch_tokens", "train.optimizer", "train.learning_rate", "train.schedule"),
    *("train.warmup_steps", "train.label_smoothing", "train.lora_rank", "train.freeze", "train.best_by"),
    *("model.dropout", "data.max_length", "seed"),
)
_HERITAGE = ("base_model", "license", "license_name", "license_link")
_LABELS = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L", "bleu": "BLEU", "exact_match": "exact match"}
_LABELS |= {"perplexity": "perplexity"}


def lineage_of(name: Name) -> dict[str, Any]:
    """Returns what a model that is made from `name` says of it: its name, its published ancestor, and the licence.

    Nothing is downloaded, and no path is kept, as a saved model may be handed on.
    """
    if is_hub_name(name):
        repository = str(name).partition("@")[0]
        return _heritage(_front_matter(card_of(str(name)))) | {"parent": repository, "base_model": repository}
    path = Path(str(name)).expanduser().resolve()
    facts = _front_matter(path / CARD) if is_published(name) else facts_of(name)
    return _heritage(facts) | {"parent": (path.parent if path.name == "model" else path).name}


def facts_of(name: Name, origin: str = "") -> dict[str, Any]:
    """Returns a model's lineage and, for a run's, its recipe and the scores of the step that `origin` names."""
    if is_published(name):
        return lineage_of(name)
    path = model_path(name)
    run = RunFolder(path) if exists(RunFolder(path).manifest) else run_of(path)
    if not exists(run.manifest):
        return read_manifest(path / MANIFEST, MODEL_VERSION, ()).get("card") or {}
    record = run.read()
    facts, settings = dict((record.parent or {}).get("lineage", {})), as_flat_dict(record.config)
    if not facts and (parent := record.config.train.init_from):  # earlier releases did not record it
        facts = {"parent": Path(parent).name}
        with suppress(UserError, OSError):
            facts = lineage_of((record.parent or {}).get("path", parent))
    facts["recipe"] = {key: settings[key] for key in _RECIPE if settings[key] is not None}
    validations = [x for x in History.read(str(run.path)).records if "valid_loss" in x] if exists(run.metrics) else []
    step = re.search(r"\(step ([\d,]+)", origin)  # an average was never validated
    wanted = {0: "The parent"} | ({int(step[1].replace(",", "")): "This model"} if step else {})
    return facts | {"scores": {wanted[int(x["step"])]: x for x in validations if x["step"] in wanted}}


def model_card(seq2seq: Seq2Seq[Tokenizer, Config], facts: dict[str, Any], search: dict[str, Any]) -> str:
    """Returns an export's README.md. `search` has its generation settings."""
    data, base = seq2seq.config.data, facts.get("base_model")
    if base and "license" not in facts and is_hub_name(base):  # an older download has no card
        facts = _heritage(_front_matter(card_of(base, may_fetch=True))) | facts
    own = TaskConfig(name="", source_lang=data.source_lang, target_lang=data.target_lang, prompt=data.prompt)
    tasks = data.tasks or (own,)
    languages = list(dict.fromkeys(x for task in tasks for x in (task.source_lang, task.target_lang) if x))
    head = _heritage(facts) | {"library_name": "transformers"}
    head |= {"language": languages} if languages else {}
    head |= {"tags": ["attn-jax", "translation" if data.is_translation else "text2text-generation"]}

    lines = ["---", yaml.safe_dump(head, sort_keys=False, allow_unicode=True).rstrip(), "---", "", "# Model card", ""]
    lines += [_provenance(facts, bool(seq2seq.tokenizer.originals)), "", "## Use", ""]
    lines += ["Load it with `AutoModelForSeq2SeqLM` and `AutoTokenizer`, or give its folder to `attn-jax`.", ""]
    for task in tasks:
        lines += _use(task, seq2seq)
    lines += ["## Settings", "", "Its search, as in `generation_config.json`:", "", *_fenced(_settings(search))]
    if recipe := facts.get("recipe"):
        lines += ["Its training:", "", *_fenced(_settings(recipe))]
    return "\n".join([*lines, *_scores(facts.get("scores") or {}, tasks)]).rstrip() + "\n"


def _heritage(facts: dict[str, Any]) -> dict[str, Any]:
    """Returns what a model hands down to those that are made from it, by the keys of the hub's cards."""
    return {key: facts[key] for key in _HERITAGE if isinstance(facts.get(key), str)}


def _front_matter(card: Path | None) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        found = card and re.match(r"\s*---\s*\n(.*?)\n---", card.read_text("utf-8-sig"), re.DOTALL)
        if found and isinstance(head := yaml.safe_load(found[1]), dict):
            return head
    return {}


def _provenance(facts: dict[str, Any], has_published_ancestor: bool) -> str:
    if not (parent := facts.get("parent")):
        if has_published_ancestor:
            return "It was made with attn-jax from a published model, whose name and licence are not on record here."
        how = "trained from scratch with" if "recipe" in facts else "exported by"
        return f"It was {how} attn-jax, and names no licence."
    text = f"It is {'a fine-tune' if 'recipe' in facts else 'a copy'} of {_code(parent)}, made with attn-jax. "
    if (base := facts.get("base_model", parent)) != parent:
        text += f"That model comes from {_code(base)}. "
    licence = facts.get("license_name") or facts.get("license")
    text += f"The parent's licence is {_code(str(licence))}." if licence else "The parent's licence is not known here."
    return text + " The training text may have terms of its own." * ("recipe" in facts)


def _use(task: TaskConfig, seq2seq: Seq2Seq[Tokenizer, Config]) -> list[str]:
    config, tokenizer = seq2seq.config, seq2seq.tokenizer
    if task.prompt or config.data.is_translation is False:
        limit = f"Truncate a prompt to {prompt_limit(config):,} tokens."
        if not task.prompt:
            return [f"It takes each text as it stands. {limit}", ""]
        answer = ["It learned to answer with:", "", *_shown(task.answer)] if task.answer else []
        return [f"Fill in this template, where braces name a column. {limit}", "", *_shown(task.prompt), *answer]
    direction = f"To translate from {_code(task.source_lang or 'any')} into {_code(task.target_lang or 'any')}"
    frame = tokenizer.framing.frame(*map(config.data.model_code, (task.source_lang, task.target_lang)), plain=False)
    if frame and tokenizer.framing.language_ids:
        source, target = tokenizer.piece_names([*frame.source, *frame.target])
        return [f"{direction}, give the tokenizer {_code(source)}, and force {_code(target)} as the first token.", ""]
    prefix = (
        task.prefix or (frame and tokenizer.decode(frame.source)) or (not task.name and default_tag(tokenizer, config))
    )
    return [direction + (f", start each sentence with {_code(prefix)}." if prefix else ", give it a sentence."), ""]


def _scores(by_model: dict[str, dict[str, float]], tasks: tuple[TaskConfig, ...]) -> list[str]:
    if "This model" not in by_model:
        return ["## Scores", "", "No validation of these weights is on record."]
    endings = [f"/{task.name}" for task in tasks] if len(tasks) > 1 else [""]
    keys = [key for key in _LABELS if any(f"valid_{key}{x}" in by_model["This model"] for x in endings)]
    rows = [["Weights", *(_LABELS[key] for key in keys)], ["---"] * (1 + len(keys))]
    for ending in endings:
        for model, scores in by_model.items():
            values = [scores.get(f"valid_{key}{ending}") for key in keys]
            rows.append(
                [model + (ending and f", {_code(ending[1:])}"), *("" if x is None else f"{x:.2f}" for x in values)]
            )
    note = "These are from the validation set, which also picked the checkpoint, so they may flatter it."
    return ["## Scores", "", note, "", *(f"| {' | '.join(row)} |" for row in rows)]


def _settings(values: dict[str, Any]) -> str:
    return "\n".join(f"{key}={as_typed(value)}" for key, value in values.items() if not key.endswith(("_id", "_ids")))


def _shown(text: str) -> list[str]:
    """Shows a template as the model reads it, without escapes that only we would understand."""
    template = parse_template(text)
    return _fenced(template.fill({column: f"{{{column}}}" for column in template.columns}))


def _fenced(text: str) -> list[str]:
    return [f"{(fence := _longer_backticks(text, 3))}text", text, fence, ""]


def _code(text: str) -> str:
    space = " " * ("`" in text)
    return f"{(marks := _longer_backticks(text, 1))}{space}{' '.join(text.split())}{space}{marks}"


def _longer_backticks(text: str, fewest: int) -> str:
    """Returns a run of backticks that `text` cannot close, so that it stays text."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
