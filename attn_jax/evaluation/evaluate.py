"""Evaluates a model: translates a test set, and scores the result."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from attn_jax.config.loading import with_decoding
from attn_jax.core.arguments import as_texts
from attn_jax.errors import UserError, only_reporting
from attn_jax.evaluation.scores import Scorer, bleu_by_length, paired_bootstrap, scorer_for
from attn_jax.evaluation.sets import EvaluationSet, check_unseen, evaluation_sets, set_for, with_language_tags
from attn_jax.files.paths import Name, as_path
from attn_jax.storage.run_folder import RunFolder
from attn_jax.translation.engines.engine import perplexity_of
from attn_jax.translation.loading import load
from attn_jax.translation.translator import Translator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """The result of an evaluation: sacreBLEU's BLEU with its signature, chrF, the perplexity of the first reference,
    and exact match and character error rate in percent."""

    bleu: float
    chrf: float
    perplexity: float
    signature: str
    translations: list[str] = field(repr=False)
    exact_match: float
    cer: float
    details: dict[str, Any] = field(repr=False)  # all that `attn-jax eval --json` writes


def evaluate(
    translator: Translator,
    sources: Iterable[str],
    references: Iterable[str] | Iterable[Iterable[str]],
    *,
    metrics: Sequence[str] = (),
    tokenize: str | None = None,
    **settings: Any,
) -> Scores:
    """Translates `sources` and scores the result, as `attn-jax eval` does. `settings` are as in `translate`.

    `references` has a line for each source, or is a list of such lists, one for each reference translation.
    `metrics` names further scores for `details`, as `--metric` does. Summaries get ROUGE there in any case. `settings`
    may also name a `task` or a `prompt`, as in `generate`.

        attn_jax.evaluate(translator, sources, references).bleu
    """
    translator = translator.towards(settings.pop("source_lang", None), settings.pop("target_lang", None))
    translator = translator.for_task(settings.pop("task", None), prompt=settings.pop("prompt", None))
    sources = as_texts(sources, "sources")
    test = EvaluationSet("the pairs", [], sources, _reference_sets(sources, references), translator.config.data)
    return evaluate_on(translator, test, metrics, tokenize, **settings)


def score(
    translations: Iterable[str],
    references: Iterable[str] | Iterable[Iterable[str]],
    target_lang: str = "",
    *,
    metrics: Sequence[str] = (),
    tokenize: str | None = None,
) -> dict[str, Any]:
    """Returns the scores of `attn-jax score`, by name. It needs no model. `references` are as in `evaluate`."""
    lines = as_texts(translations, "translations")
    return Scorer(_reference_sets(lines, references), target_lang, tokenize)(lines, metrics) | {"sentences": len(lines)}


def evaluate_on(
    translator: Translator,
    test: EvaluationSet,
    metrics: Sequence[str] = (),
    tokenize: str | None = None,
    **settings: Any,
) -> Scores:
    translator, scorer = set_for(translator, test), scorer_for(test.data, test.sources, test.references, tokenize)
    scorer.chosen(metrics)  # refuses a wrong name before the work
    check_unseen(translator.paths, test, is_alone=len(translator.paths) == 1)
    search = {name: value for name, value in settings.items() if name not in ("glossary", "plain_eval")}
    decode = with_decoding(translator.config, search).decode
    is_plain = decode.plain or settings.get("plain_eval", decode.plain_eval)
    sources = test.sources if is_plain else with_language_tags(translator, test.sources)  # as they are translated
    fit = translator.score(sources, scorer.references[0], name=test.name, **search)  # first, as it refuses a long line
    fit = [pair for pair, reference in zip(fit, scorer.references[0], strict=True) if reference.strip()]
    log.info("%s", translator.runtime)
    work = "answering %s prompts" if test.data.is_translation is False else "translating %s lines"
    log.info(f"{work}: %s", f"{len(test.sources):,}", test.name)
    found = translations_to_score(translator, test.sources, **settings)
    details: dict[str, Any] = scorer(found, metrics) | {
        "bleu_interval": paired_bootstrap(scorer, {"system": found}, ("bleu",))[0]["bleu_interval"],
        "bleu_by_length": bleu_by_length(scorer, test.sources, found),
        "perplexity": perplexity_of(-sum(x.log_probability for x in fit) / sum(x.tokens for x in fit)),
        "sentences": len(found),
        "model": f"{translator.origin}, {'sampled' if decode.sample else f'beam {decode.beam_size}'}",
    }
    named: dict[str, Any] = details | scorer.percentages(found)
    headline = {name: named[name] for name in ("bleu", "chrf", "perplexity", "signature", "exact_match", "cer")}
    return Scores(**headline, translations=found, details=details)


def final_test(folder: Name, factory: Any) -> dict[str, tuple[EvaluationSet, Scores]]:
    """Evaluates each task of a finished run, if `train.test_at_end` is set. A failure is only logged."""
    run = RunFolder(as_path(folder))
    with only_reporting("the test at the end, which `attn-jax eval` repeats,"):
        config = run.read().config
        if config.train.test_at_end and (config.data.test or run.read_held_out("test")):
            vouching = [f"model.custom={config.custom}"] if config.custom else []  # training has checked it
            translator = load(folder, *vouching, model=factory)
            return {name: (test, evaluate_on(own, test)) for name, (own, test) in evaluation_sets(translator).items()}
    return {}


def translations_to_score(translator: Translator, sources: list[str], **settings: Any) -> list[str]:
    """Translates as `translate` does or, under `decode.plain_eval`, with the bare model."""
    if settings.pop("plain_eval", translator.config.decode.plain_eval):
        settings = {"plain": True} | settings
    # No warnings: a weak model would get one on most lines, and its score says as much.
    found = [best.text for [best] in translator.n_best(sources, 1, first_line=None, **settings)]
    return found if translator.config.data.is_translation is False else [" ".join(x.splitlines()) for x in found]


def _reference_sets(texts: list[str], references: Any) -> list[list[str]]:
    """Returns a list of lines for each reference translation, whether the caller gave one or several."""
    given = references if isinstance(references, str) or not isinstance(references, Iterable) else list(references)
    if isinstance(given, list) and given and isinstance(given[0], Iterable) and not isinstance(given[0], str):
        sets = [as_texts(lines, f"references[{index}]") for index, lines in enumerate(given)]
    else:
        sets = [as_texts(given, "references")]
    for lines in sets:
        if len(lines) != len(texts) or not texts:
            raise UserError(
                f"there are {len(texts):,} sources and {len(lines):,} references. Give a list with one for each "
                "source, or a list of such lists."
            )
    return sets
