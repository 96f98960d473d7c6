"""Inspects a sample of text for its language, and for signs that it has been tokenised."""

import re
from collections.abc import Sequence

import regex

from attn_jax.text.languages import UNSPACED_LETTERS, language_scores

SAMPLE_LINES = 200
_FEWEST_LETTERS = 60
_LETTERS_TO_BE_SURE = 300
_SURE_SHARE = 0.75  # of the lines
_SHORTEST_IDENTIFIABLE_LINE = 30
_WORD = regex.compile(
    rf"(?V1)[[{UNSPACED_LETTERS}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_LETTERS}]]+"
)
_SUBWORDS = re.compile(r"\S@@ \S|(?:^| )\u2581\S|\S ##\w|\S\uffed | \uffed\S")
_TOKENISED = re.compile(r"\S [.,](?: |$)|&(?:quot|apos);| @-@ ")


def likely_language(lines: Sequence[str]) -> str | None:
    text = " ".join(line[:200] for line in sample_of(lines))
    if sum(map(str.isalpha, text)) < _FEWEST_LETTERS:
        return None
    scores = language_scores(text)
    return max(scores, key=lambda language: scores[language])


def sure_language(lines: Sequence[str]) -> str | None:
    """Returns the likely language, or None if there is little text or many lines are in another."""
    sample = [line[:200] for line in sample_of(lines)]
    if sum(map(str.isalpha, "".join(sample))) < _LETTERS_TO_BE_SURE:
        return None
    language = likely_language(sample)
    each = [language_scores(line) for line in sample if len(line) >= _SHORTEST_IDENTIFIABLE_LINE]
    agreeing = sum(scores[language or ""] == max(scores.values()) for scores in each)
    return language if agreeing >= _SURE_SHARE * len(each) else None


def is_unspaced(lines: Sequence[str]) -> bool:
    """Returns whether much of the text is in a script that puts no space between words."""
    text = "".join(sample_of(lines))
    return 3 * len(regex.findall(f"[{UNSPACED_LETTERS}]", text)) > len(regex.findall(r"\w", text))


def preparation_of(lines: Sequence[str]) -> str | None:
    """Returns "split into subwords" or "tokenised" if the text looks so, and None if it looks plain."""
    sample = [line[:2000] for line in sample_of(lines)]
    if 10 * sum(bool(_SUBWORDS.search(line)) for line in sample) > max(10, len(sample)):
        return "split into subwords"
    if 2 * sum(bool(_TOKENISED.search(line)) for line in sample) > max(2, len(sample)):
        return "tokenised"
    return None


def is_made_of_words(lines: Sequence[str]) -> bool:
    """Returns whether most of the text is letters, rather than digits and signs."""
    text = "".join(line[:200] for line in lines)
    return 2 * len(regex.findall(r"[\p{L}\p{M}]", text)) >= len(regex.findall(r"\S", text))


def are_summaries(sources: Sequence[str], answers: Sequence[str]) -> bool:
    """Returns whether most answers are several words long, and much shorter than their sources."""
    pairs = list(zip(sample_of(sources), sample_of(answers), strict=True))
    are_shorter = (len(words_of(answer)) >= 4 and len(source) >= 2 * len(answer) for source, answer in pairs)
    return 2 * sum(are_shorter) > len(pairs) and is_made_of_words(sample_of(answers))


def words_of(text: str) -> list[str]:
    """Splits a text into runs of letters and digits. In a script without spaces, each letter stands alone."""
    return _WORD.findall(text)


def sample_of(lines: Sequence[str]) -> Sequence[str]:
    return lines[:: max(1, len(lines) // SAMPLE_LINES)]
