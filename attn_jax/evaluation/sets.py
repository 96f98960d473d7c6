"""Which sentences a model is scored on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from attn_jax.config.loading import override, with_values
from attn_jax.config.schema import DataConfig
from attn_jax.corpus.formats import read_columns
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.corpus.index import keys_among, open_corpora, read_pairs
from attn_jax.corpus.origins import check_reading_options, specs
from attn_jax.errors import UserError
from attn_jax.files.paths import Name, as_path, exists
from attn_jax.storage.model_files import model_path
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.trained_on import count_trained_on, past_of, read_trained_on
from attn_jax.text.archives import one_file
from attn_jax.translation.translator import Translator

log = logging.getLogger(__name__)

_DATA_KEYS = tuple(f"data.{x}" for x in ("test", "valid", "dir", "cache_dir", "encoding", "source_lang", "target_lang"))


class EvaluationSet(NamedTuple):
    name: str
    files: list[Path]
    sources: list[str]
    references: list[list[str]]  # one list of lines for each reference translation
    data: DataConfig  # whose languages it is in


def evaluation_set(
    translator: Translator,
    *overrides: str,
    split: Literal["test", "valid"] = "test",
    source: Name | None = None,
    references: Sequence[Name] = (),
    encoding: str | None = None,
    columns: tuple[str | None, str | None] = (None, None),
) -> EvaluationSet:
    """The `sources` and `references` in these files, or else those of the run that `translator` was loaded from.

    `overrides` are `data.*` settings, such as "data.test=FILE". `columns` names those of the source and the target.
    """
    if bool(source) != bool(references):
        raise UserError("--source and --reference go together. Give both, or neither to use the run's own data.")
    if any(columns) and not source:
        raise UserError("--source-column and --target-column are for --source and --reference. Give those too.")
    run = RunFolder(as_path(translator.paths[0]))  # a saved model names no data, but its run folder does
    config, own = run.read().config if exists(run.manifest) else translator.config, translator.config.data
    config = with_values(config, {"data.source_lang": own.source_lang, "data.target_lang": own.target_lang})
    data = override(config, overrides, allowed=_DATA_KEYS).data
    if source:
        files = [one_file(path) for path in (source, *references)]
        sides = Side("source", data.source_lang, columns[0]), Side("target", data.target_lang, columns[1])
        request = Request((sides[0], *[sides[1]] * len(references)), encoding)
        sources, *wanted = read_columns(files, request, as_written=True)
        return EvaluationSet(" and ".join(map(str, files[:2])), [file.path for file in files], sources, wanted, data)

    if specs(data, split) != specs(config.data, split):  # the run's own sets are read as in its training
        data = replace(data, encoding=encoding or data.encoding)
        check_reading_options(data, split)
    if corpora := open_corpora(data, split):
        name, pairs = "; ".join(corpus.name for corpus in corpora), read_pairs(corpora, as_written=True)
        paths = [file.path for corpus in corpora for file in corpus.origin.files]
    elif pairs := run.read_held_out(split):
        name = f"the {split} set held out in {run.path}"
        paths = [file for file in run.held_out_files(split, data) if isinstance(file, Path)]
    else:
        raise UserError(f"this model has no data.{split}. Give --source and --reference, or data.{split}=FILE.")
    return EvaluationSet(name, paths, [source for source, _ in pairs], [[target for _, target in pairs]], data)


def check_unseen(models: Sequence[Name], test: EvaluationSet, *, is_alone: bool = False) -> None:
    """Refuses a set that one of the models has trained on. A model that `is_alone` may well be scored on its training
    text, and then the log says so."""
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
