"""Whether a score, or a difference between two, is more than the luck of the test set; and where it comes from."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import CHRF
from sacrebleu.significance import PairedTest

from attn_jax.evaluation.metrics import percentage
from attn_jax.evaluation.scores import Scorer

_SAMPLES, _MOST_DRAWS = 1000, 10**7
_LENGTH_GROUPS = 4


def bootstrap_samples(sentences: int) -> int:
    """Fewer beyond 10,000 sentences, since sacreBLEU holds all samples in memory."""
    return max(40, min(_SAMPLES, _MOST_DRAWS // sentences))


def paired_bootstrap(
    scorer: Scorer, systems: Mapping[str, Sequence[str]], names: Sequence[str] = ("bleu", "chrf")
) -> list[dict[str, Any]]:
    """Koehn's (2004) test of each system against the first. An interval is half the width of the 95% one."""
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


def paired_bootstrap_of_fractions(scorer: Scorer, systems: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
    """The same test, of exact match and character error rate."""
    count = len(scorer.references[0])
    draws = np.random.default_rng(0).integers(count, size=(bootstrap_samples(count), count))
    rows: list[dict[str, Any]] = []
    baseline: dict[str, np.ndarray] = {}
    for lines in systems.values():
        fractions = scorer.fractions(lines)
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
    """In about equal groups, by the sources' words or, in a script without spaces, their characters."""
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
    """Indices of sentences, with the second's chrF less the first's. BLEU says little of a single sentence."""
    chrf = CHRF()
    gains = [
        (index, chrf.sentence_score(b, wanted).score - chrf.sentence_score(a, wanted).score)
        for index, (a, b, *wanted) in enumerate(zip(first, second, *scorer.references, strict=True))
        if a != b
    ]
    return sorted(gains, key=lambda gain: -abs(gain[1]))[:count]
