"""Chooses and reads the sentences that a model is evaluated on."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from attn_jax.config.loading import override, with_values
from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.corpus.directions import is_same_direction, own_direction, stated_direction
from attn_jax.corpus.formats import read_columns
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.corpus.index import Pair, keys_among, open_corpora, read_pairs
from attn_jax.corpus.origins import Split, check_reading_options, specs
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

_DATA_KEYS = tuple(f"data.{x}" for x in ("test", "valid", "dir", "cache_dir", "encoding", "source_lang", "target_lang"))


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
    # Only a run folder names its data. A model that came from no folder has no sets of its own.
    run = RunFolder(as_path(translator.paths[0] if translator.paths else os.devnull))
    config, asked = run.read().config if exists(run.manifest) else translator.config, translator.config.data
    directed = with_values(config, {"data.source_lang": asked.source_lang, "data.target_lang": asked.target_lang})
    data = override(directed, overrides, allowed=_DATA_KEYS).data
    for key, before, now in zip(("source", "target"), own_direction(asked), own_direction(data), strict=True):
        if is_well_known(before) and is_well_known(now) and shortest_code(before) != shortest_code(now):
            raise UserError(
                f"data.{key}_lang={now} would leave the model's {before} as it is. Give --{key}-lang {now}."
            )
    if source:
        files = [one_file(path) for path in (source, *references)]
        sides = Side("source", data.source_lang, columns[0]), Side("target", data.target_lang, columns[1])
        request = Request((sides[0], *[sides[1]] * len(references)), encoding)
        sources, *wanted = read_columns(files, request, as_written=True)
        return EvaluationSet(" and ".join(map(str, files[:2])), [file.path for file in files], sources, wanted, data)

    if specs(data, split) != specs(config.data, split):  # the caller's own
        data = replace(data, encoding=encoding or data.encoding)
        check_reading_options(data, split)
        parts = _read_parts(data, run, split)
    elif own_direction(data) != own_direction(asked):  # the same languages, as other files spell them
        parts = _read_parts(data, run, split)
    else:
        stored = replace(data, source_lang=config.data.source_lang, target_lang=config.data.target_lang)
        parts = _parts_in_direction(translator, stored if all(own_direction(stored)) else data, run, split)
    if not parts:
        raise UserError(f"this model has no data.{split}. Give --source and --reference, or data.{split}=FILE.")
    sources, targets = map(list, zip(*(pair for part in parts for pair in part.pairs), strict=True))
    paths = [path for part in parts for path in part.files]
    return EvaluationSet("; ".join(part.name for part in parts), paths, sources, [targets], data)


def with_language_tags(translator: Translator, sources: Sequence[str]) -> list[str]:
    """Prefixes each source with the language tag that `translate` would give it, if any."""
    tagged = with_tags(sources, translator.tokenizer, translator.config)
    return [f"{tag} {text}" if tag else text for tag, text in tagged]


def _read_parts(data: DataConfig, run: RunFolder, split: Split) -> list[_Part]:
    """Reads the corpora of this split, or else the set that the run held out of its first corpus."""
    parts = [
        _Part(x.name, [file.path for file in x.origin.files], read_pairs([x], as_written=True), x.spec)
        for x in open_corpora(data, split)
    ]
    if not parts and (pairs := run.read_held_out(split)):
        files = [file for file in run.held_out_files(split, data) if isinstance(file, Path)]
        parts = [_Part(f"the {split} set held out in {run.path}", files, pairs, specs(data, "train")[0])]
    return parts


def _parts_in_direction(translator: Translator, stored: DataConfig, run: RunFolder, split: Split) -> list[_Part]:
    """Reads the run's sets in the translator's direction: unchanged, with sides swapped, or from other columns."""
    parts, asked = _read_parts(stored, run, split), own_direction(translator.config.data)
    has_its_tag = matching(asked[1], language_tags(translator.config, translator.tokenizer))
    is_as_stored = is_same_direction(own_direction(stored), asked)
    if not parts or (is_as_stored and not has_its_tag):
        return parts
    if found := [part for part in parts if is_same_direction(stated_direction(part.spec, stored), asked)]:
        return found
    if found := [part for part in parts if is_same_direction(stated_direction(part.spec, stored)[::-1], asked)]:
        return [_swap_sides(part, translator) for part in found]
    if is_as_stored:
        return parts

    corpora = specs(stored, split)
    if corpora and not any(spec.source for spec in corpora):  # a prefix, a data set or a table may have more languages
        choice: dict[str, Any] = {"source_column": asked[0], "target_column": asked[1], "tag": None, "reverse": False}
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
