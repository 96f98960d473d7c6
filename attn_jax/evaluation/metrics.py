"""The metrics other than BLEU. An entry in `METRICS` gives `eval` and `score` a new `--metric`.

The libraries are imported late, so that the command line's help can list the names without them.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

_TURKIC_CASE = "I\u0130", "\u0131i"  # the capitals without and with a dot, and their small letters


class Texts(NamedTuple):
    """The input of a metric, in Unicode NFC. A hypothesis without a reference is blank."""

    hypotheses: list[str]
    references: list[list[str]]  # a list of lines for each reference translation
    language: str = ""
    normalised: str = ""  # what a signature of sacreBLEU's ends in, if NFC changed any text
    is_english: bool = True  # unless another language is named


class Metric(NamedTuple):
    name: str  # after `--metric`, where one name may stand for several scores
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


def _rouge(key: str, texts: Texts) -> np.ndarray:
    """Returns each line's F1 against its nearest reference, and whether it has one.

    The library's own tokenizer drops every letter outside ASCII. Ours splits English as that does, and any script too.
    """
    from rouge_score.rouge_scorer import RougeScorer

    from attn_jax.text.appearance import words_of
    from attn_jax.text.languages import shortest_code

    small = str.maketrans(*_TURKIC_CASE) if shortest_code(texts.language) in ("tr", "az") else {}

    def tokenize(text: str) -> list[str]:
        return [_stem(word) if texts.is_english else word for word in words_of(text.translate(small).casefold())]

    scorer = RougeScorer([key], tokenizer=SimpleNamespace(tokenize=tokenize))
    lines = zip(texts.hypotheses, *texts.references, strict=True)
    return np.array(
        [(scorer.score_multi(wanted, ours)[key].fmeasure, bool(wanted[0].strip())) for ours, *wanted in lines]
    )


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer().stem(word) if len(word) > 3 and word.isascii() else word


def _rouge_metric(key: str, label: str) -> Metric:
    def measure(texts: Texts) -> tuple[float, str]:
        stemming = "with" if texts.is_english else "no"
        return percentage(_rouge(key, texts)), f"mean F1 by rouge-score, {stemming} stemming"

    return Metric("rouge", key, label, measure, partial(_rouge, key))


def percentage(fractions: np.ndarray) -> float:
    return 100 * float(fractions[:, 0].sum() / fractions[:, 1].sum())


def _percentage_metric(
    name: str, key: str, label: str, fractions: Callable[[Texts], np.ndarray], meaning: str
) -> Metric:
    return Metric(name, key, label, lambda texts: (percentage(fractions(texts)), meaning), fractions)


_PAPER_BLEU = partial(_tokenised_bleu, _paper_tokenizer, "Moses-tokenised, compounds split")
_MULTI30K_BLEU = partial(_tokenised_bleu, as_for_multi30k, "lowercased, Moses-tokenised")
METRICS = [
    Metric("chrf", "chrf", "chrF2", _chrf),
    Metric("chrf++", "chrf++", "chrF2++", partial(_chrf, word_order=2)),
    Metric("paper", "paper_bleu", "paper BLEU", _PAPER_BLEU),
    Metric("lowercased", "lowercased_bleu", "lc BLEU", _MULTI30K_BLEU),
    *(_rouge_metric(f"rouge{size}", f"ROUGE-{size}") for size in "12L"),
    _percentage_metric("exact", "exact_match", "exact match", _exact_matches, "percent of the lines"),
    _percentage_metric("cer", "cer", "CER", _edit_distances, "edits for each 100 characters of the reference"),
]


def rouge_in_words(scores: Mapping[str, float]) -> str:
    """Returns the ROUGE scores among `scores`, if any, to be appended to a line of the log."""
    return "".join(f"  {x.label} {scores[x.key]:.2f}" for x in METRICS if x.name == "rouge" and x.key in scores)
