"""Which words of a translation stand for which words of its source.

Each source word is left out in turn. The target words that the model then finds less likely are those that it
accounts for. This needs nothing of a model but its scores, so it works for ensembles and for users' own layers.
"""

import os
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import regex

from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.sentences.words import WORD

_JOINT = regex.compile(r"(?<=\w)(?=[-.,:]\w)|(?<=\w[-.,:])(?=\w)")
_WEAKEST_LINK = 0.3  # in nats
_PULL_OF_THE_DIAGONAL = 0.3
_SHARE_OF_A_NOUN = 0.5


@dataclass(eq=False)
class Word:
    """Of a translation."""

    text: str
    space: str  # before it
    losses: np.ndarray  # how much log-probability it loses without each source word
    source: int | None = None  # the source word that it is linked to
    joined: bool = False  # to the word before, as the parts of T-Shirt and 3.5 are
    is_ours: bool = False  # a placeholder or a term, and not the model's own text

    @property
    def strength(self) -> float:
        return 0.0 if self.source is None else float(self.losses[self.source])


def with_each_word_left_out(text: str) -> list[str]:
    return [" ".join((text[: word.start()] + text[word.end() :]).split()) for word in WORD.finditer(text)]


def unlinked_words(translation: str, source_words: int) -> list[Word]:
    words, done = [], 0
    for word in WORD.finditer(translation):
        joined = bool(_JOINT.match(translation, word.start()))
        words.append(Word(word[0], translation[done : word.start()], np.zeros(source_words), joined=joined))
        done = word.end()
    return words


def linked_words(ids: list[int], log_probs: np.ndarray, tokenizer: Tokenizer) -> list[Word]:
    """`log_probs` are those of the tokens `ids`: first given the whole source, and then without each of its words."""
    translation = tokenizer.decode(ids)
    words = unlinked_words(translation, len(log_probs) - 1)
    # A token ends where the text up to it stops agreeing with the whole: a byte may be only part of a character.
    ends = [len(os.path.commonprefix([tokenizer.decode(ids[:count]), translation])) for count in range(len(ids) + 1)]  # noqa: RUF071
    token_losses = np.clip(np.nan_to_num(log_probs[0] - log_probs[1:]), 0, 100)
    source_places = np.linspace(0, 1, len(token_losses))
    for word, found in zip(words, WORD.finditer(translation), strict=True):
        own = [start < found.end() and end > found.start() for start, end in pairwise(ends)]
        distances = np.abs(source_places - found.start() / len(translation))
        word.losses = token_losses[:, own].sum(1) * (1 - _PULL_OF_THE_DIAGONAL * distances)

    # An article agrees with its noun, and coming first it takes much of the surprise that belongs to the noun.
    for word, following in pairwise(words):
        shared = following.losses.argmax()
        if _SHARE_OF_A_NOUN * word.losses[shared] < following.losses[shared] <= word.losses[shared]:
            word.losses[shared] = _SHARE_OF_A_NOUN * following.losses[shared]

    # The strongest links are made first, and a word has at most one.
    losses, taken = np.array([word.losses for word in words]), set()
    for flat in np.argsort(-losses, axis=None, kind="stable"):
        target, source = divmod(int(flat), len(token_losses))
        if losses[target, source] < _WEAKEST_LINK:
            break
        if words[target].source is None and source not in taken:
            words[target].source = source
            taken.add(source)
    return words


def best_stretch(words: list[Word], sources: range, low: int, high: int) -> tuple[float, int, int]:
    """The words from `low` to `high` that best stand for `sources`: how well, where they start and where they end."""
    best, total, start = (-np.inf, low, low), 0.0, low
    for at in range(low, high):
        if total <= 0:
            total, start = 0.0, at
        total += _gain(words[at], sources)
        if total > best[0]:
            best = (total, start, at + 1)
    if best[0] <= 0 and low < high:  # they have no link of their own, as when two words become one
        at = max(range(low, high), key=lambda at: words[at].losses[sources].max())
        best = (0.0, at, at + 1)
    merit, start, end = best
    while low < start < end and words[start].joined:
        start -= 1
    while start < end < high and words[end].joined:
        end += 1
    return merit, start, end


def place_before(words: list[Word], source: int, source_words: int) -> int:
    """Where something goes that stood before this source word: next to the nearest word that has a link."""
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
        return word.strength if word.source in sources else -word.strength
    belongs = len(sources) > 1 and word.losses.max() >= _WEAKEST_LINK and word.losses.argmax() in sources
    return 0.1 if belongs else -0.1
