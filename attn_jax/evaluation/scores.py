"""Scores translations by BLEU and the metrics in `metrics.py`, and tests whether differences are significant."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from attn_jax.config.schema import DataConfig
from attn_jax.errors import UserError
from attn_jax.evaluation.metrics import METRICS, Metric, Texts, percentage
from attn_jax.text import appearance, languages

log = logging.getLogger(__name__)

_LANGUAGE_TOKENIZERS = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}
_SAMPLES, _MAX_DRAWS = 1000, 10**7
_LENGTH_GROUPS = 4
FOR_ANY_TASK = ("exact", "cer")


class Scorer:
    """Scores against fixed references: one list of lines for each reference translation. All text is brought to NFC.

    Unless `tokenize` names one, BLEU's tokenizer follows the language or, failing that, the references' script. A task
    that is not translation has no language. A blank reference counts as none. ROUGE stems English words, unless
    `target_lang` or `written_in` names another language.
    """

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        target_lang: str,
        tokenize: str | None = None,
        *,
        are_summaries: bool = False,
        written_in: str = "",
    ) -> None:
        self.are_summaries, named = are_summaries, target_lang or written_in
        self._is_english = not languages.is_known(named) or languages.shortest_code(named) == "en"
        self._as_written = _fill_blank_references(references)
        self.references = list(map(_to_nfc, self._as_written))
        language = languages.shortest_code(target_lang)
        self._language = language = "zh" if language == "yue" else language  # Cantonese is split as Mandarin is
        if tokenize not in (None, *BLEU.TOKENIZERS):
            raise UserError(f"--tokenize should be one of {', '.join(BLEU.TOKENIZERS)}, but is {tokenize}.")
        self._tokenize = tokenize or _LANGUAGE_TOKENIZERS.get(language)
        is_unspaced = not self._tokenize and appearance.is_unspaced(self.references[0])
        self._tokenize = self._tokenize or ("char" if is_unspaced else "13a")
        try:  # `force` stops a warning that `warn_about` words better
            self.bleu_metric = BLEU(tokenize=self._tokenize, references=self.references, force=True)
        except RuntimeError:
            extra = self._tokenize[:2]
            raise UserError(
                f"BLEU for {extra} needs a word splitter: pip install 'sacrebleu[{extra}]'. "
                "To score a file without one, add --tokenize char."
            ) from None

    @property
    def bleu_can_tell(self) -> bool:
        """Returns whether BLEU is meaningful here. It is 0 or noise if few references have a 4-gram."""
        lengths = [len(self.bleu_metric.tokenizer(line).split()) for line in appearance.sample_of(self.references[0])]
        return 2 * sum(length >= 4 for length in lengths) >= len(lengths)

    @property
    def suits_bleu(self) -> bool:
        return bool(self._language) and self.bleu_can_tell

    def bleu(self, hypotheses: Sequence[str]) -> float:
        return self.bleu_metric.corpus_score(self.comparable(hypotheses), None).score

    def comparable(self, hypotheses: Sequence[str]) -> list[str]:
        """Normalises hypotheses to NFC, and blanks those without a reference so that they count for nothing."""
        pairs = zip(_to_nfc(hypotheses), self.references[0], strict=True)  # sacreBLEU would drop a surplus
        return [hypothesis if reference.strip() else "" for hypothesis, reference in pairs]

    def fractions(self, hypotheses: Sequence[str], names: Sequence[str] = FOR_ANY_TASK) -> dict[str, np.ndarray]:
        """Returns each line's numerator and denominator for the percentage metrics of these names, by their keys."""
        texts = Texts(self.comparable(hypotheses), self.references, self._language, is_english=self._is_english)
        return {metric.key: metric.fractions(texts) for metric in METRICS if metric.fractions and metric.name in names}

    def percentages(self, hypotheses: Sequence[str], names: Sequence[str] = FOR_ANY_TASK) -> dict[str, float]:
        return {key: percentage(parts) for key, parts in self.fractions(hypotheses, names).items()}

    def chosen(self, names: Sequence[str]) -> list[Metric]:
        """Returns the named metrics and chrF. It adds ROUGE for summaries, and others where BLEU is not meaningful."""
        known = dict.fromkeys(metric.name for metric in METRICS)
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"{unknown[0]} is not a metric. Give a list of some of {', '.join(known)}.")
        usual = ["chrf", *["rouge"] * self.are_summaries, *(() if self.suits_bleu else FOR_ANY_TASK)]
        return [metric for metric in METRICS if metric.name in (*usual, *names)]

    def warn_about(self, hypotheses: Sequence[str], name: str = "the translations") -> None:
        """Warns about an unknown language or preprocessed text, either of which makes the scores misleading."""
        if not self._language:
            return
        if not languages.is_known(self._language):
            guess = f" Did you mean {meant}?" if (meant := languages.spoken_in(self._language)) else ""
            log.warning("%s is no language's code, so BLEU's tokenizer is %s.%s", self._language, self._tokenize, guess)
        found = {
            name: appearance.preparation_of(hypotheses),
            "the references": appearance.preparation_of(self.references[0]),
        }
        is_meant = self._tokenize == "none" and set(found.values()) == {"tokenised"}
        for which, done in found.items():
            if done and not is_meant:
                log.warning("%s look %s, so the scores compare with no others. Give plain text.", which, done)

    def __call__(self, hypotheses: Sequence[str], also: Sequence[str] = ()) -> dict[str, Any]:
        """Returns each score, with a signature that says how it was computed."""
        self.warn_about(hypotheses)
        comparable = self.comparable(hypotheses)
        as_written = [line if counts else "" for counts, line in zip(comparable, hypotheses, strict=True)]
        hypotheses, normalised = comparable, ""
        if [hypotheses, *self.references] != list(map(list, (as_written, *self._as_written))):
            normalised = "|norm:nfc"  # so that equal signatures mean equal numbers
            theirs = BLEU(tokenize=self._tokenize, force=True).corpus_score(as_written, self._as_written).score
            log.info("some letters were brought to Unicode's NFC. sacreBLEU leaves them, and gives BLEU %.2f", theirs)
        scores = {"bleu": self.bleu(hypotheses), "signature": f"{self.bleu_metric.get_signature()}{normalised}"}
        texts = Texts(hypotheses, self.references, self._language, normalised, self._is_english)
        for metric in self.chosen(also):
            scores[metric.key], scores[f"{metric.key}_signature"] = metric.measure(texts)
        return scores


def scorer_for(
    data: DataConfig, sources: Sequence[str], references: Sequence[Sequence[str]], tokenize: str | None = None
) -> Scorer:
    """Returns the scorer for a run's data. A model of pre-tokenised text is scored on those tokens."""
    language = "" if data.is_translation is False else data.target_lang or ""
    are_summaries = data.is_translation is False and appearance.are_summaries(sources, references[0])
    tokenize = tokenize or ("none" if data.tokenized else None)
    return Scorer(references, language, tokenize, are_summaries=are_summaries, written_in=data.target_lang or "")


def bootstrap_samples(sentences: int) -> int:
    """Returns the number of resamples, which falls beyond 10,000 sentences as sacreBLEU holds all in memory."""
    return max(40, min(_SAMPLES, _MAX_DRAWS // sentences))


def paired_bootstrap(
    scorer: Scorer, systems: Mapping[str, Sequence[str]], names: Sequence[str] = ("bleu", "chrf")
) -> list[dict[str, Any]]:
    """Tests each system against the first (Koehn, 2004). An interval is half the width of the 95% interval."""
    metrics = {name: scorer.bleu_metric if name == "bleu" else CHRF(references=scorer.references) for name in names}
    systems = {name: scorer.comparable(lines) for name, lines in systems.items()}
    _, table = PairedTest(
        list(systems.items()), metrics, None, test_type="bs", n_samples=bootstrap_samples(len(scorer.references[0]))
    )()
    rows: list[dict[str, Any]] = [{"system": name} for name in table.pop("System")]
    for name, results in zip(names, table.values(), strict=True):
        for row, result in zip(rows, results, strict=True):
            row |= {name: result.score, f"{name}_interval": float(result.ci), f"{name}_p": result.p_value}  # type: ignore
            if row is not rows[0] and row[name] == rows[0][name]:  # sacreBLEU calls no difference at all significant
                row[f"{name}_p"] = 1.0
    return rows


def paired_bootstrap_of_fractions(
    scorer: Scorer, systems: Mapping[str, Sequence[str]], names: Sequence[str] = FOR_ANY_TASK
) -> list[dict[str, Any]]:
    """Runs a paired bootstrap for the percentage metrics of these names, which sacreBLEU lacks."""
    count = len(scorer.references[0])
    draws = np.random.default_rng(0).integers(count, size=(bootstrap_samples(count), count))
    rows: list[dict[str, Any]] = []
    baseline: dict[str, np.ndarray] = {}
    for lines in systems.values():
        fractions = scorer.fractions(lines, names)
        row: dict[str, Any] = {name: percentage(parts) for name, parts in fractions.items()}
        for name, parts in fractions.items():
            samples = 100 * parts[draws, 0].sum(1) / np.maximum(1, parts[draws, 1].sum(1))
            low, high = np.quantile(samples, [0.025, 0.975])
            row |= {f"{name}_interval": float(high - low) / 2, f"{name}_p": None}
            if rows:  # how often chance alone, around the samples' mean, gives so large a difference
                differences = samples - baseline[name]
                as_large = np.abs(differences - differences.mean()) >= abs(row[name] - rows[0][name])
                row[f"{name}_p"] = float(as_large.sum() + 1) / (len(draws) + 1)
            baseline.setdefault(name, samples)
        rows.append(row)
    return rows


def bleu_by_length(scorer: Scorer, sources: Sequence[str], hypotheses: Sequence[str]) -> list[dict[str, Any]]:
    """Returns BLEU for each quartile of source length, in words or, for a script without spaces, in characters."""
    unit, lengths = "words", np.array([len(source.split()) for source in sources])
    if sum(map(len, sources)) > 15 * lengths.sum():
        unit, lengths = "characters", np.array(list(map(len, sources)))
    edges = np.quantile(lengths, np.arange(1, _LENGTH_GROUPS) / _LENGTH_GROUPS)
    groups, rows, comparable = np.searchsorted(edges, lengths), [], scorer.comparable(hypotheses)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group).tolist()
        found, *wanted = ([lines[index] for index in members] for lines in (comparable, *scorer.references))
        rows.append(
            {
                "from": int(lengths[members].min()),
                "to": int(lengths[members].max()),
                "unit": unit,
                "sentences": len(members),
                "bleu": scorer.bleu_metric.corpus_score(found, wanted).score,
            }
        )
    return rows


def largest_differences(
    scorer: Scorer, first: Sequence[str], second: Sequence[str], count: int
) -> list[tuple[int, float]]:
    """Returns the sentences whose chrF differs most, as (index, second - first). Sentence BLEU is too noisy."""
    chrf = CHRF()
    gains = [
        (index, chrf.sentence_score(b, wanted).score - chrf.sentence_score(a, wanted).score)
        for index, (a, b, *wanted) in enumerate(zip(first, second, *scorer.references, strict=True))
        if a != b
    ]
    return sorted(gains, key=lambda gain: -abs(gain[1]))[:count]


def _fill_blank_references(references: Sequence[Sequence[str]]) -> list[list[str]]:
    """Replaces a blank reference with another of the same line, since a repeated reference changes no score."""
    by_line = [[text for text in line if text.strip()] for line in zip(*references, strict=True)]
    if not any(by_line):
        raise UserError("all references are blank. Give the right answer to each source, on its line.")
    if blanks := sum(len(references) - len(texts) for texts in by_line):
        left_out = f", so {by_line.count([]):,} of {len(by_line):,} lines are not scored" if [] in by_line else ""
        log.info("blank references: %s. Each counts as none%s", f"{blanks:,}", left_out)
    return [
        [text if text.strip() else (others or [""])[0] for text, others in zip(lines, by_line, strict=True)]
        for lines in references
    ]


def _to_nfc(lines: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", line) for line in lines]
