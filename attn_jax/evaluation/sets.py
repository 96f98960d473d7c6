"""Chooses and reads the sentences that a model is evaluated on."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from attn_jax.config.loading import override, with_values
from attn_jax.config.schema import Config, CorpusConfig, DataConfig, TaskConfig
from attn_jax.config.templates import BARE_PROMPT, Filled, parse_prompt
from attn_jax.corpus.filling import filled_rows
from attn_jax.corpus.formats import is_a_table, read_columns, rows_as_written
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.corpus.holding_out import set_names
from attn_jax.corpus.index import Pair, keys_among, open_corpora, read_pairs
from attn_jax.corpus.origins import Split, check_reading_options, specs
from attn_jax.corpus.own_settings import (
    OWN_KEYS,
    is_same_direction,
    own_direction,
    stated_direction,
    states_its_task,
    task_of,
)
from attn_jax.errors import UserError
from attn_jax.files.paths import Name, as_path, exists
from attn_jax.storage.model_files import model_path
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.trained_on import count_trained_on, past_of, read_trained_on
from attn_jax.text.archives import one_file
from attn_jax.text.directions import language_tags, with_tags
from attn_jax.text.framing import matching
from attn_jax.text.languages import is_well_known, shortest_code
from attn_jax.translation.translator import Translator

log = logging.getLogger(__name__)

_DATA_KEYS = tuple(f"data.{key}" for key in ("test", "valid", "dir", "cache_dir", "encoding", *OWN_KEYS))


class EvaluationSet(NamedTuple):
    name: str
    files: list[Path]
    sources: list[str]
    references: list[list[str]]  # one list of lines for each reference translation
    data: DataConfig  # the settings that give its languages


class _Part(NamedTuple):
    name: str
    files: list[Path]
    pairs: list[Pair]
    spec: CorpusConfig  # the corpus that the pairs come from
    task: TaskConfig | None = None


def evaluation_sets(
    translator: Translator, *overrides: str, split: Literal["test", "valid"] = "test", **files: Any
) -> dict[str, tuple[Translator, EvaluationSet]]:
    """Reads the set of each task that has one, by the task's name, with a translator that is set to that task.

    There is only one set if the model has one task, if the user has chosen one, or if the set says nothing of tasks.
    """
    run, config = _stored_settings(translator)
    data = override(config, overrides, allowed=_DATA_KEYS).data
    corpora, tasks = specs(data, split), translator.config.data.tasks or ()
    is_the_runs = replace(data, dir=config.data.dir, cache_dir=config.data.cache_dir) == config.data
    if len(tasks) > 1 and not (translator.is_chosen or files.get("source")):
        wanted = [task_of(spec, data) for spec in corpora] or [
            task for name, task in set_names(split, data).items() if run.read_held_out(name)
        ]
        if (is_the_runs or any(map(states_its_task, corpora))) and wanted and all(wanted):
            chosen = {task.name: translator.for_task(task) for task in tasks if task in wanted}
            return {name: (x, evaluation_set(x, *overrides, split=split, **files)) for name, x in chosen.items()}
    return {"": (translator, evaluation_set(translator, *overrides, split=split, **files))}


def evaluation_set(
    translator: Translator,
    *overrides: str,
    split: Literal["test", "valid"] = "test",
    source: Name | None = None,
    references: Sequence[Name] = (),
    encoding: str | None = None,
    columns: tuple[str | None, str | None] = (None, None),
) -> EvaluationSet:
    """Reads a test set from the given files, or else from the run that `translator` was loaded from, in the direction
    that `translator` is set to.

    `overrides` are `data.*` settings, such as "data.test=FILE". `columns` names the source and target columns.
    """
    if bool(source) != bool(references):
        raise UserError("--source and --reference go together. Give both, or neither to use the run's own data.")
    if any(columns) and not source:
        raise UserError("--source-column and --target-column are for --source and --reference. Give those too.")
    (run, config), asked = _stored_settings(translator), translator.config.data
    its_task = {f"data.{key}": getattr(asked, key) for key in (*OWN_KEYS, "is_translation")}
    data = override(with_values(config, its_task), overrides, allowed=_DATA_KEYS).data
    data = replace(data, is_translation=False) if data.prompt or data.answer else data
    has_other_templates = (data.prompt, data.answer) != (asked.prompt, asked.answer)
    for key, before, now in zip(("source", "target"), own_direction(asked), own_direction(data), strict=True):
        if is_well_known(before) and is_well_known(now) and shortest_code(before) != shortest_code(now):
            raise UserError(
                f"data.{key}_lang={now} would leave the model's {before} as it is. Give --{key}-lang {now}."
            )
    if source:
        files = [one_file(path) for path in (source, *references)]
        sides = Side("source", data.source_lang, columns[0]), Side("target", data.target_lang, columns[1])
        request = Request((sides[0], *[sides[1]] * len(references)), encoding, keeps_line_breaks=data.keeps_line_breaks)
        answer = data.answer if has_other_templates or any(map(is_a_table, files[1:])) else None  # or it is whole
        templates = [data.prompt, *[answer] * len(references)]
        sources, *wanted = read_columns(files, request, partial(filled_rows, rows_as_written, texts=templates))
        return EvaluationSet(" and ".join(map(str, files[:2])), [file.path for file in files], sources, wanted, data)

    def stored() -> DataConfig:
        return replace(data, **{key: getattr(config.data, key) for key in (*OWN_KEYS, "is_translation")})

    if specs(data, split) != specs(config.data, split):  # the caller's own
        data = replace(data, encoding=encoding or data.encoding)
        check_reading_options(data, split)
        is_mixed = len(data.tasks or ()) > 1 and any(map(states_its_task, specs(data, split)))
        parts = _parts_of_its_task(translator, _read_parts(stored(), run, split)) if is_mixed else []
        parts = parts or _read_parts(data, run, split)
    elif own_direction(data) != own_direction(asked) or has_other_templates:  # other spellings, or other columns
        parts = _read_parts(data, run, split)
    elif not (config.data.tasks and (parts := _parts_of_its_task(translator, _read_parts(stored(), run, split)))):
        parts = _parts_in_direction(translator, stored() if all(own_direction(config.data)) else data, run, split)
    if not parts:
        raise UserError(f"this model has no data.{split}. Give --source and --reference, or data.{split}=FILE.")
    sources, targets = map(list, zip(*(pair for part in parts for pair in part.pairs), strict=True))
    paths = [path for part in parts for path in part.files]
    if data.prompt and (has_other_templates or data.prompt not in [part.task and part.task.prompt for part in parts]):
        sources = in_own_template(sources, data.prompt)
    return EvaluationSet("; ".join(part.name for part in parts), paths, sources, [targets], data)


def set_for(translator: Translator, test: EvaluationSet) -> Translator:
    """Gives a translator the template of a set that was read with another."""
    is_its_own = test.data.prompt == translator.config.data.prompt
    return translator if is_its_own else translator.for_task(prompt=test.data.prompt)


def in_own_template(sources: Sequence[str], prompt: str | None) -> list[str]:
    """Puts the columns of prompts into a model's own template, if it has one that they can fill."""
    template = parse_prompt(prompt or BARE_PROMPT)

    def refilled(source: str) -> str:
        if not (prompt and isinstance(source, Filled)) or source.template.words == template.words:
            return source
        if source.values.keys() >= set(template.columns):
            return template.fill(source.values)
        if len(source.values) == len(template.columns) == 1:
            return template.around(*source.values.values())
        raise UserError(f"this set lacks the columns of the template {prompt!r:.200}. Give --source and --reference.")

    return list(map(refilled, sources))


def with_language_tags(translator: Translator, sources: Sequence[str]) -> list[str]:
    """Prefixes each source with the language tag that `translate` would give it, if any."""
    tagged = with_tags(sources, translator.tokenizer, translator.config)
    return [f"{tag} {text}" if tag else text for tag, text in tagged]


def _stored_settings(translator: Translator) -> tuple[RunFolder, Config]:
    """Only a run folder names its data. A model that came from no folder has no sets of its own."""
    run = RunFolder(as_path(translator.paths[0] if translator.paths else os.devnull))
    return run, run.read().config if exists(run.manifest) else translator.config


def _parts_of_its_task(translator: Translator, parts: list[_Part]) -> list[_Part]:
    asked = translator.config.data
    own = task_of(CorpusConfig(path="."), asked)
    if own is None and asked.prompt:  # another template, for the columns of the first
        own = next((part.task for part in parts if part.task and part.task.prompt), None)
    return [part for part in parts if own and part.task == own]


def _read_parts(data: DataConfig, run: RunFolder, split: Split) -> list[_Part]:
    """Reads the corpora of this split, or else the sets that the run held out."""
    parts = []
    for corpus in open_corpora(data, split):
        paths, pairs = [file.path for file in corpus.origin.files], read_pairs([corpus], as_written=True)
        parts.append(_Part(corpus.name, paths, pairs, corpus.spec, task_of(corpus.spec, data)))
    if parts or not exists(run.manifest):
        return parts
    stored = run.read().config.data
    for name, task in set_names(split, stored).items():
        if pairs := run.read_held_out(name):
            files = [file for file in run.held_out_files(name, stored) if isinstance(file, Path)]
            spec = next(spec for spec in specs(stored, "train") if task_of(spec, stored) == task)
            parts.append(_Part(f"the {split} set held out in {run.path}", files, pairs, spec, task))
    return parts


def _parts_in_direction(translator: Translator, stored: DataConfig, run: RunFolder, split: Split) -> list[_Part]:
    """Reads the run's sets in the translator's direction: unchanged, with sides swapped, or from other columns."""
    parts, asked = _read_parts(stored, run, split), own_direction(translator.config.data)
    if stored.tasks and translator.config.data.prompt:  # which has no set of its own
        return []
    parts = [part for part in parts if not (part.task and part.task.prompt)]
    has_its_tag = matching(asked[1], language_tags(translator.config, translator.tokenizer))
    is_as_stored = is_same_direction(own_direction(stored), asked)
    if not parts or (is_as_stored and not (has_its_tag or stored.tasks)):
        return parts
    if found := [part for part in parts if is_same_direction(stated_direction(part.spec, stored), asked)]:
        return found
    if found := [part for part in parts if is_same_direction(stated_direction(part.spec, stored)[::-1], asked)]:
        return [_swap_sides(part, translator) for part in found]
    if is_as_stored and not stored.tasks:
        return parts

    corpora = specs(stored, split)
    if corpora and not any(spec.source for spec in corpora):  # a prefix, a data set or a table may have more languages
        choice: dict[str, Any] = {"source_column": asked[0], "target_column": asked[1], "tag": None, "reverse": False}
        choice |= {"source_lang": None, "target_lang": None}
        others: dict[str, Any] = {split: tuple(dict.fromkeys(replace(spec, **choice) for spec in corpora))}
        with suppress(UserError):
            return _read_parts(replace(stored, source_lang=asked[0], target_lang=asked[1], **others), run, split)
    raise UserError(
        f"{run.path} has no {split} set from {asked[0]} to {asked[1]}. "
        f"Give --source and --reference, or data.{split}=FILE."
    )


def _swap_sides(part: _Part, translator: Translator) -> _Part:
    sources = with_language_tags(translator, [target for _, target in part.pairs])
    targets = [source.removeprefix(translator.tokenizer.leading_tag(source) + " ") for source, _ in part.pairs]
    return part._replace(name=f"{part.name}, with its sides swapped", pairs=list(zip(sources, targets, strict=True)))


def check_unseen(models: Sequence[Name], test: EvaluationSet, *, is_alone: bool = False) -> None:
    """Refuses a test set that one of the models has trained on. With `is_alone` the overlap is only logged, since
    scoring a single model on its training text may be intended."""
    sources = [source for source in test.sources if source.strip()]
    for model in models:
        trained_on = read_trained_on(model_path(model)) if is_alone else past_of(model).trained_on
        if trained_on is None:
            continue
        count, total, is_spoilt = count_trained_on(keys_among(sources, trained_on), trained_on)
        message = f"{model} trained on {count:,} of the {total:,} sources in {test.name}"
        if is_spoilt and not is_alone:
            raise UserError(f"{message}. Give a set that none of the models has seen.")
        if count:
            log.log(logging.WARNING if is_spoilt else logging.INFO, "%s, which flatters its scores", message)
