"""What a look at some text shows: its language, and whether a tokeniser has been at it."""

import re
from collections.abc import Iterator, Sequence

import regex

from attn_jax.data.languages import UNSPACED_LETTERS, language_scores, shortest_code

SAMPLE_LINES = 200
_FEWEST_LETTERS = 60
_CLEAR_LEAD = 20.0  # in log-probability
_SUBWORDS = re.compile(r"\S@@ \S|(?:^| )\u2581\S|\S ##\w|\S\uffed | \uffed\S")
_TOKENISED = re.compile(r"\S [.,](?: |$)|&(?:quot|apos);| @-@ ")


def likely_language(lines: Sequence[str]) -> str | None:
    scores = _language_scores(lines)
    return max(scores, key=lambda language: scores[language]) if scores else None


def is_unspaced(lines: Sequence[str]) -> bool:
    """Whether much of it is in a script that puts no space between words."""
    text = "".join(sample_of(lines))
    return 3 * len(regex.findall(f"[{UNSPACED_LETTERS}]", text)) > len(regex.findall(r"\w", text))


def preparation_of(lines: Sequence[str]) -> str | None:
    """What has been done to the text, in words, unless it looks plain."""
    sample = [line[:2000] for line in sample_of(lines)]
    if 10 * sum(bool(_SUBWORDS.search(line)) for line in sample) > max(10, len(sample)):
        return "split into subwords"
    if 2 * sum(bool(_TOKENISED.search(line)) for line in sample) > max(2, len(sample)):
        return "tokenised"
    return None


def doubts_about(sides: Sequence[Sequence[str]], source_lang: str, target_lang: str, tokenized: bool) -> Iterator[str]:
    """Of the source and the target of a corpus, which may be `tokenized` on purpose."""
    codes = shortest_code(source_lang), shortest_code(target_lang)
    scores = [_language_scores(lines) for lines in sides]
    in_other = [_is_rather(own, other, than=code) for own, code, other in zip(scores, codes, codes[::-1], strict=True)]
    in_own = [_is_rather(own, code, than=other) for own, code, other in zip(scores, codes, codes[::-1], strict=True)]
    if any(in_other) and not any(in_own):
        role, language = ("source", target_lang) if in_other[0] else ("target", source_lang)
        yield f"its sides look swapped, as the {role} reads like {language}. Swap the files, or name the columns"
    for role, lines in zip(("source", "target"), sides, strict=True):
        done = preparation_of(lines)
        if done and not (tokenized and done == "tokenised"):
            otherwise = ", or set data.tokenized=true if a benchmark asks for this" if done == "tokenised" else ""
            yield f"its {role} looks {done}, and so will a model's. Give plain text{otherwise}"


def sample_of(lines: Sequence[str]) -> Sequence[str]:
    return lines[:: max(1, len(lines) // SAMPLE_LINES)]


def _is_rather(scores: dict[str, float], language: str, than: str) -> bool:
    """Whether `language` is the likeliest, and far ahead of `than`."""
    if language not in scores or scores[language] < max(scores.values()):
        return False
    return than not in scores or scores[language] - scores[than] > _CLEAR_LEAD


def _language_scores(lines: Sequence[str]) -> dict[str, float]:
    """Log-probabilities, or none if there is too little to go by."""
    text = " ".join(line[:200] for line in sample_of(lines))
    if sum(map(str.isalpha, text)) < _FEWEST_LETTERS:
        return {}
    return language_scores(text)
