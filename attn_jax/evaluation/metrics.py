"""The metrics other than BLEU. An entry in `METRICS` gives `eval` and `score` a new `--metric`.

The libraries are imported late, so that the command line's help can list the names without them.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np


class Texts(NamedTuple):
    """The input of a metric, in Unicode NFC. A hypothesis without a reference is blank."""

    hypotheses: list[str]
    references: list[list[str]]  # a list of lines for each reference translation
    language: str = ""
    normalised: str = ""  # what a signature of sacreBLEU's ends in, if NFC changed any text


class Metric(NamedTuple):
    key: str  # in the results
    label: str
    measure: Callable[[Texts], tuple[float, str]]  # the score, and how it was worked out
    # For a percentage: each line's part of the numerator and of the denominator. With that, `compare` can test it.
    fractions: Callable[[Texts], np.ndarray] | None = None


def _chrf(texts: Texts, word_order: int = 0) -> tuple[float, str]:
    from sacrebleu.metrics import CHRF

    chrf = CHRF(word_order=word_order)
    return chrf.corpus_score(texts.hypotheses, texts.references).score, f"{chrf.get_signature()}{texts.normalised}"


def _tokenised_bleu(splitter: Callable[[str], Callable[[str], str]], how: str, texts: Texts) -> tuple[float, str]:
    from sacrebleu.metrics import BLEU

    split = splitter(texts.language)
    found, *wanted = ([split(line) for line in lines] for lines in (texts.hypotheses, *texts.references))
    bleu = BLEU(tokenize="none", smooth_method="none", force=True).corpus_score(found, wanted)
    return bleu.score, f"{how}; not comparable with sacreBLEU"


def _paper_tokenizer(language: str) -> Callable[[str], str]:
    """Returns the tokenizer of tensor2tensor's get_ende_bleu.sh: ASCII punctuation, Moses, and split compounds."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    plain, tokenizer = MosesPunctNormalizer(language).replace_unicode_punct, MosesTokenizer(language)
    return lambda line: re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", tokenizer.tokenize(plain(line), return_str=True))


def as_for_multi30k(language: str) -> Callable[[str], str]:
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    normalizer, tokenizer = MosesPunctNormalizer(language), MosesTokenizer(language)
    return lambda line: tokenizer.tokenize(normalizer.normalize(line.lower()), return_str=True)


def _edit_distances(texts: Texts) -> np.ndarray:
    """Returns each line's edit distance to its nearest reference, and that reference's length. Lines are stripped."""
    from rapidfuzz.distance import Levenshtein

    lines = (map(str.strip, line) for line in zip(texts.hypotheses, *texts.references, strict=True))
    return np.array([min((Levenshtein.distance(ours, x), len(x)) for x in references) for ours, *references in lines])


def _exact_matches(texts: Texts) -> np.ndarray:
    edits, characters = _edit_distances(texts).T
    return np.stack([(edits == 0) & (characters > 0), characters > 0], axis=1).astype(int)


def percentage(fractions: np.ndarray) -> float:
    return 100 * float(fractions[:, 0].sum() / fractions[:, 1].sum())


def _percentage_metric(key: str, label: str, fractions: Callable[[Texts], np.ndarray], meaning: str) -> Metric:
    return Metric(key, label, lambda texts: (percentage(fractions(texts)), meaning), fractions)


_PAPER_BLEU = partial(_tokenised_bleu, _paper_tokenizer, "Moses-tokenised, compounds split")
_MULTI30K_BLEU = partial(_tokenised_bleu, as_for_multi30k, "lowercased, Moses-tokenised")
METRICS = {
    "chrf": Metric("chrf", "chrF2", _chrf),
    "chrf++": Metric("chrf++", "chrF2++", partial(_chrf, word_order=2)),
    "paper": Metric("paper_bleu", "paper BLEU", _PAPER_BLEU),
    "lowercased": Metric("lowercased_bleu", "lc BLEU", _MULTI30K_BLEU),
    "exact": _percentage_metric("exact_match", "exact match", _exact_matches, "percent of the lines"),
    "cer": _percentage_metric("cer", "CER", _edit_distances, "edits for each 100 characters of the reference"),
}
