"""Aligns the words of a translation with those of its source.

The alignment comes from the model's cross-attention, in a second pass over the finished translation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.sentences.spans import Span
from attn_jax.translation.sentences.words import WORD

_JOINT = regex.compile(r"(?<=\w)(?=[-.,:]\w)|(?<=\w[-.,:])(?=\w)")
_WEAKEST_LINK = 0.05  # a share of a word's attention
_EPSILON = 0.01


@dataclass(eq=False)
class Word:
    """A word of a translation, with its alignment to the source."""

    text: str
    space: str  # before it
    weights: np.ndarray  # its attention to each source word
    source: int | None = None  # the source word that it is linked to
    joined: bool = False  # to the word before, as the parts of T-Shirt and 3.5 are
    span: Span | None = None  # the placeholder or term that it is, if it is not the model's own text


def unlinked_words(translation: str, source_words: int) -> list[Word]:
    words, done = [], 0
    for word in WORD.finditer(translation):
        joined = bool(_JOINT.match(translation, word.start()))
        words.append(Word(word[0], translation[done : word.start()], np.zeros(source_words), joined=joined))
        done = word.end()
    return words


def linked_words(
    source: str, source_ids: list[int], translation: str, ids: list[int], attention: np.ndarray, tokenizer: Tokenizer
) -> list[Word]:
    """Returns the words of `translation`, which `ids` spell, linked to the source. `attention` is [ids, source_ids]."""
    sources = _overlaps(source, tokenizer.byte_counts(source_ids))
    targets = _overlaps(translation, tokenizer.byte_counts(ids))
    sources /= np.maximum(sources.sum(0), _EPSILON)
    targets /= np.maximum(targets.sum(1, keepdims=True), _EPSILON)
    weights = targets @ np.nan_to_num(attention) @ sources.T
    words = unlinked_words(translation, len(sources))
    for word, own in zip(words, weights, strict=True):
        word.weights = own

    # The strongest links are made first, and a word has at most one.
    taken = set()
    for flat in np.argsort(-weights, axis=None, kind="stable"):
        target, at = divmod(int(flat), len(sources))
        if weights[target, at] < _WEAKEST_LINK:
            break
        if words[target].source is None and at not in taken:
            words[target].source = at
            taken.add(at)
    return words


def _overlaps(text: str, token_bytes: Sequence[int]) -> np.ndarray:
    """Returns the bytes that [words, tokens] share. If the tokenizer changed the text, offsets are scaled to fit."""
    words = np.cumsum([0, *(len(word.encode()) for word in WORD.findall(text))])
    tokens = np.cumsum([0, *token_bytes]) * words[-1] / max(1, sum(token_bytes))
    return np.maximum(0, np.minimum(words[1:, None], tokens[1:]) - np.maximum(words[:-1, None], tokens[:-1]))


def best_stretch(words: list[Word], sources: range, low: int, high: int) -> tuple[float, int, int]:
    """Returns the score, start and end of the run of words in `low:high` that aligns best with `sources`."""
    best, total, start = (-np.inf, low, low), 0.0, low
    for at in range(low, high):
        if total <= 0:
            total, start = 0.0, at
        total += _gain(words[at], sources)
        if total > best[0]:
            best = (total, start, at + 1)
    if best[0] <= 0 and low < high:  # they have no link of their own, as when two words become one
        at = max(range(low, high), key=lambda at: words[at].weights[sources].max())
        best = (0.0, at, at + 1)
    score, start, end = best
    while low < start < end and words[start].joined:
        start -= 1
    while start < end < high and words[end].joined:
        end += 1
    return score, start, end


def place_before(words: list[Word], source: int, source_words: int) -> int:
    """Returns the target position for what stood before word `source`: next to the nearest linked word."""
    if source in (0, source_words):
        return len(words) if source else 0
    linked = {word.source: at for at, word in enumerate(words) if word.source is not None}
    nearest = min(linked, key=lambda other: abs(other - source + 0.4), default=None)
    place = len(words) * source // source_words if nearest is None else linked[nearest] + (nearest < source)
    while place < len(words) and words[place].joined:
        place += 1
    return place


def _gain(word: Word, sources: range) -> float:
    if word.source is not None:
        return float(word.weights[word.source]) * (1 if word.source in sources else -1)
    belongs = len(sources) > 1 and word.weights.max() >= _WEAKEST_LINK and word.weights.argmax() in sources
    return _EPSILON if belongs else -_EPSILON
