"""Tests whether systems, which are models or files of translations, differ by more than chance."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from attn_jax.corpus.formats import read_outputs, read_with_references
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.evaluation.evaluate import translations_to_score
from attn_jax.evaluation.metrics import METRICS
from attn_jax.evaluation.scores import (
    FOR_ANY_TASK,
    Scorer,
    bootstrap_samples,
    paired_bootstrap,
    paired_bootstrap_of_fractions,
    scorer_for,
)
from attn_jax.evaluation.sets import check_unseen, evaluation_set, in_own_template
from attn_jax.files.paths import Name, as_path, exists
from attn_jax.interop.hub import is_hub_name
from attn_jax.storage.run_folder import RunFolder, stored_settings
from attn_jax.text.archives import one_file
from attn_jax.text.directions import offered
from attn_jax.text.writing import check_outputs, write_json
from attn_jax.translation.loading import load
from attn_jax.translation.translator import Translator


class Comparison(NamedTuple):
    rows: list[dict[str, Any]]  # a system's scores, each with its `_interval` and its `_p` against the first
    labels: dict[str, str]  # each score's label, by its key
    translations: dict[str, list[str]]
    scorer: Scorer


def compare(
    systems: Sequence[Name],
    *,
    source: Name | None = None,
    references: Sequence[Name] = (),
    split: Literal["test", "valid"] = "test",
    source_lang: str | None = None,
    target_lang: str | None = None,
    task: str | None = None,
    target_column: str | None = None,
    metrics: Sequence[str] = (),
    tokenize: str | None = None,
    encoding: str | None = None,
    model: Any = None,
    json_file: Name | None = None,
) -> Comparison:
    """Compares systems as `attn-jax compare` does. The first is the baseline, and `rows` has each one's scores."""
    testable = dict.fromkeys(metric.name for metric in METRICS if metric.fractions)
    if refused := [name for name in metrics if name not in testable]:
        choices = "{}, {} or {}".format(*testable)
        raise UserError(f"compare does not offer --metric {refused[0]}. Choose {choices}, or use `attn-jax score`.")
    names = [str(as_path(name)) for name in systems]
    if len(set(names)) < max(2, len(names)):
        raise UserError("give two or more different files of translations, or runs. The first is the baseline.")
    models = [name for name in names if is_a_model(name)]
    files = {name: one_file(name) for name in names if name not in models}

    if not models:
        if not references:
            raise UserError("files of translations need --reference FILE. Give it, and their --target-lang if any.")
        found, wanted = list(files.values()), list(map(one_file, references))
        check_outputs([json_file], [file.path for file in found + wanted])
        columns = read_with_references(found, wanted, Request((Side("target", target_lang, target_column),), encoding))
        outputs = dict(zip(names, columns, strict=False))
        scorer = Scorer(columns[len(names) :], target_lang or "", tokenize)
    else:
        translators = _load_translators(models, model, source_lang=source_lang, target_lang=target_lang)
        runs = [name for name in models if exists(RunFolder(as_path(name)).manifest)]
        if not (source or references or runs):
            raise UserError("saved models name no test set. Give --source and --reference.")
        has_it = [name for name in models if task in [x.name for x in translators[name].config.data.tasks or ()]]
        translators |= {name: translators[name].for_task(task) for name in has_it or models}
        with_a_template = [name for name in models if translators[name].config.data.prompt]
        first, columns_named = translators[(runs or with_a_template or models)[0]], (None, target_column)
        test = evaluation_set(
            first, split=split, source=source, references=references, encoding=encoding, columns=columns_named
        )
        check_outputs([json_file], [*(file.path for file in files.values()), *test.files])
        check_unseen(models, test)
        data = dataclasses.replace(test.data, target_lang=target_lang or test.data.target_lang)
        scorer = scorer_for(data, test.sources, test.references, tokenize)
        request = Request((Side("target", data.target_lang),), encoding, keeps_line_breaks=data.keeps_line_breaks)
        texts = {name: read_outputs(file, request) for name, file in files.items()}
        for name, lines in texts.items():
            if len(lines) != (count := len(test.sources)):
                raise UserError(f"{name} has {len(lines):,} lines, but {test.name} has {count:,}. Translate that set.")
        for name, own in translators.items():  # one without a template gets the prompts of the first
            texts[name] = translations_to_score(own, in_own_template(test.sources, own.config.data.prompt))
        outputs = {name: texts[name] for name in names}

    for name, lines in outputs.items():
        scorer.warn_about(lines, f"the lines of {name}")
    rows, chosen = paired_bootstrap(scorer, outputs), scorer.chosen(metrics)
    if any(metric.fractions for metric in chosen):
        others = paired_bootstrap_of_fractions(scorer, outputs, [*FOR_ANY_TASK, *(metric.name for metric in chosen)])
        rows = [row | more for row, more in zip(rows, others, strict=True)]
    if json_file:
        write_json({"systems": rows, "samples": bootstrap_samples(len(scorer.references[0]))}, json_file)
    labels = {"bleu": "BLEU"} | {metric.key: metric.label for metric in chosen}
    if scorer.are_summaries:  # the others say little of those, and would not fit a screen
        labels = {metric.key: metric.label for metric in chosen if metric.name in ("rouge", *metrics)}
    return Comparison(rows, labels, outputs, scorer)


def is_a_model(name: Name) -> bool:
    return as_path(name).is_dir() or is_hub_name(name)


def _load_translators(names: list[str], factory: Any, **languages: Any) -> dict[str, Translator]:
    """Loads the models. Only custom ones get `factory`, so a changed model can be compared with the paper's."""
    stored = {name: stored_settings(as_path(name)) for name in names}
    custom = [name for name, config in stored.items() if config and config.custom]
    loaded = {name: load(name, model=factory if name in custom else None) for name in names}
    loaded = {name: x.towards(**languages) if offered(x.config, x.tokenizer) else x for name, x in loaded.items()}
    directions = {name: (x.config.data.source_lang, x.config.data.target_lang) for name, x in loaded.items()}
    for name, (source, target) in directions.items():
        if (source, target) != directions[names[0]]:
            raise UserError(f"{name} translates {source} to {target}, unlike {names[0]}. Give models of one direction.")
    return loaded
