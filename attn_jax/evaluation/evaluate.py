"""Evaluates a model: finds its test set, translates that, and scores the result."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from attn_jax.config.schema import DataConfig
from attn_jax.data.corpus import keys_among, open_corpora, read_pairs
from attn_jax.data.formats import read_columns
from attn_jax.data.formats.opening import one_file
from attn_jax.data.formats.sides import Request
from attn_jax.errors import UserError
from attn_jax.evaluation import Metric
from attn_jax.evaluation.scores import scorer_for
from attn_jax.evaluation.significance import bleu_by_length, bleu_interval
from attn_jax.handling.lines import as_texts
from attn_jax.storage.model_files import model_path
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.trained_on import count_trained_on, past_of, read_trained_on
from attn_jax.translation.pairs import perplexity_of
from attn_jax.translation.translator import Name, Translator, engine_of

log = logging.getLogger(__name__)


class EvaluationSet(NamedTuple):
    name: str
    files: list[Path]
    sources: list[str]
    references: list[list[str]]  # one list of lines for each reference translation


@dataclass(frozen=True)
class Scores:
    """sacreBLEU's BLEU, with its signature, and chrF; the perplexity of the first reference; and exact match and
    character error rate, in percent."""

    bleu: float
    chrf: float
    perplexity: float
    signature: str
    translations: list[str] = field(repr=False)
    exact_match: float
    cer: float


def evaluate(
    translator: Translator, sources: Iterable[str], references: Iterable[str] | Iterable[Iterable[str]], **settings: Any
) -> Scores:
    """Translates `sources` and scores the result, as `attn-jax eval` does. `settings` are as in `translate`.

    `references` has a line for each source, or is a list of such lists, one for each reference translation.

        attn_jax.evaluate(translator, sources, references).bleu
    """
    sources = as_texts(sources, "sources")
    given: Any = references if isinstance(references, str) or not isinstance(references, Iterable) else list(references)
    are_several = isinstance(given, list) and given and isinstance(given[0], Iterable) and not isinstance(given[0], str)
    if are_several:
        sets = [as_texts(lines, f"references[{index}]") for index, lines in enumerate(given)]
    else:
        sets = [as_texts(given, "references")]
    for lines in sets:
        if len(lines) != len(sources) or not sources:
            raise UserError(
                f"there are {len(sources):,} sources and {len(lines):,} references. Give a list with one for each "
                "source, or a list of such lists."
            )
    scorer = scorer_for(translator.config.data, sets)
    test = EvaluationSet("the pairs", [], sources, scorer.references)
    translations, perplexity = _translated(translator, test, settings)
    scores = scorer(translations, (Metric.EXACT, Metric.CER))
    return Scores(
        scores["bleu"],
        scores["chrf"],
        perplexity,
        scores["signature"],
        translations,
        scores["exact_match"],
        scores["cer"],
    )


def evaluate_fully(
    translator: Translator,
    test: EvaluationSet,
    data: DataConfig,
    also: Sequence[Metric] = (),
    tokenize: str | None = None,
    **settings: Any,
) -> tuple[list[str], dict[str, Any]]:
    """The translations, and all that `attn-jax eval` reports, by name."""
    scorer = scorer_for(data, test.references, tokenize)
    hypotheses, perplexity = _translated(translator, test._replace(references=scorer.references), settings)
    return hypotheses, {
        **scorer(hypotheses, also),
        "bleu_interval": bleu_interval(scorer, hypotheses),
        "bleu_by_length": bleu_by_length(scorer, test.sources, hypotheses),
        "perplexity": perplexity,
        "sentences": len(hypotheses),
    }


def translations_to_score(translator: Translator, sources: list[str], **settings: Any) -> list[str]:
    """What `translate` gives or, under `decode.plain_eval`, what the model alone makes of each line."""
    if settings.pop("plain_eval", translator.config.decode.plain_eval):
        settings = {"plain": True} | settings
    # No warnings: a weak model would get one on most lines, and its score says as much.
    return [" ".join(best.text.splitlines()) for [best] in translator.n_best(sources, 1, first_line=None, **settings)]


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


def _translated(translator: Translator, test: EvaluationSet, settings: dict[str, Any]) -> tuple[list[str], float]:
    """With the perplexity, which comes first, as it refuses a line that is too long."""
    check_unseen(translator.paths, test, is_alone=len(translator.paths) == 1)
    decoding = {name: value for name, value in settings.items() if name not in ("glossary", "plain_eval")}
    fit = translator.score(test.sources, test.references[0], name=test.name, **decoding)
    fit = [score for score, reference in zip(fit, test.references[0], strict=True) if reference.strip()]
    engine_of(translator).describe()
    log.info("translating %s lines: %s", f"{len(test.sources):,}", test.name)
    loss = -sum(x.log_probability for x in fit) / sum(x.tokens for x in fit)
    return translations_to_score(translator, test.sources, **settings), perplexity_of(loss)


def set_for_the_end(run: RunFolder) -> EvaluationSet | None:
    """What `train.test_at_end` asks to be scored, if anything."""
    config = run.read().config
    if config.train.test_at_end and (config.data.test or run.read_held_out("test")):
        return set_from_settings(config.data, "test", run)
    return None


def set_from_files(paths: list[Path], request: Request) -> EvaluationSet:
    """The sources' file, and then those of the references."""
    files = [one_file(path) for path in paths]
    sources, *references = read_columns(files, request, as_written=True)
    return EvaluationSet(" and ".join(map(str, files[:2])), [file.path for file in files], sources, references)


def set_from_settings(data: DataConfig, split: Literal["test", "valid"], run: RunFolder) -> EvaluationSet:
    """The set that `data` names, or else the one that `run` held out."""
    if corpora := open_corpora(data, split):
        name, pairs = "; ".join(corpus.name for corpus in corpora), read_pairs(corpora, as_written=True)
        files = [file.path for corpus in corpora for file in corpus.origin.files]
    elif pairs := run.read_held_out(split):
        name = f"the {split} set held out in {run.path}"
        files = [file for file in run.held_out_files(split, data) if isinstance(file, Path)]
    else:
        raise UserError(f"this model has no data.{split}. Give --source and --reference, or data.{split}=FILE.")
    return EvaluationSet(name, files, [source for source, _ in pairs], [[target for _, target in pairs]])
