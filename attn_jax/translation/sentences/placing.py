"""Puts a sentence's placeholders, terms and tags into its translation, whatever the model has made of it."""

import enum
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import regex

from attn_jax.text.languages import UNSPACED_LETTERS
from attn_jax.translation.sentences.alignment import Word, best_stretch, place_before
from attn_jax.translation.sentences.numbers import changed_numbers
from attn_jax.translation.sentences.spans import UNNUMBERED, Kind, Span
from attn_jax.translation.sentences.words import WORD, ModelInput

_FORCED_WEIGHT = 1000.0  # more than any attention
_MAX_DEPTH = 32  # tags below this keep their order, and are not placed as pairs
_MAKES_MARKUP = regex.compile(r"[<>{}\[\]%$@#&`\\_\p{ExtPict}\p{Regional_Indicator}\p{Co}\u20e3\u2669-\u266c]")
_UNSPACED = regex.compile(f"[{UNSPACED_LETTERS}]")
_MIN_ATTENTION = 0.2  # the share of its attention at which a word is taken for the model's form of a span


class Guard(enum.IntEnum):
    """How strictly a translation is cleaned, if the model wrote markup of its own or ran its words into a span."""

    NONE = 0
    SIGNS = 1  # those that make markup are left out of its words
    SPACES = 2  # and the words are set apart


class Mark(NamedTuple):
    place: int  # the word that it stands before
    text: str
    opens: bool  # so it follows the space before that word


@dataclass
class _Element:
    """A pair of tags with what they enclose, or a lone mark."""

    opening: Span
    closing: Span | None = None
    children: list["_Element"] = field(default_factory=list)


class Placed(NamedTuple):
    words: list[Word]
    marks: list[Mark]  # in the order that they are written
    wraps: dict[int, str]  # by the word whose space they replace

    def text(self, guard: Guard = Guard.NONE) -> str:
        marks: dict[int, list[Mark]] = {}
        for mark in self.marks:
            marks.setdefault(mark.place, []).append(mark)
        parts = []
        for place, word in enumerate([*self.words, Word("", "", np.zeros(0))]):
            text, space = word.text, word.space
            if guard and not word.span:
                text = _MAKES_MARKUP.sub("", text)
            if guard == Guard.SPACES:
                space = "" if text in ".,!?" else " "
            space = self.wraps.get(place, space)
            for mark in marks.get(place, []):
                if mark.opens:
                    parts.append(space)
                    space = ""
                parts.append(mark.text)
            parts += [space, text]
        return "".join(parts).strip(" ")


def count_missing(source: ModelInput, words: list[Word]) -> int:
    """Counts the spans that cannot be found by their text: it is absent or, for a stand-in, occurs too often."""
    wanted, count = Counter((span.kind, span.expected) for span in source.spans if span.kind != Kind.MARK), 0
    for (kind, text), times in wanted.items():
        lacking = times - len(_occurrences(text, words, kind))
        count += abs(lacking) if kind == Kind.KEPT else max(0, lacking)
    return count


def with_lost_numbers(source: ModelInput, translation: str) -> ModelInput:
    """Returns `source` with an added span for each number or code that `translation` lacks."""
    taken = [span for span in source.spans if span.kind != Kind.MARK]
    lost = [
        Span(start, end, Kind.NUMBER, source.text[start:end])
        for start, end in changed_numbers(source.text, translation).lost
        if not any(start < span.end and span.start < end for span in taken)
    ]
    return source._replace(spans=sorted(source.spans + lost, key=lambda span: span.start))


def place_spans(source: ModelInput, words: list[Word]) -> Placed:
    """Puts the spans of `source` into its translation. `words` must be linked if a span is a mark, or is missing."""
    placer = _Placer(source, words)
    placer.put_words()
    if source.in_capitals:
        for word in words:
            word.text = word.text if word.span and word.span.kind == Kind.KEPT else word.text.upper()
    return Placed(words, placer.all_marks(_mark_tree(source)), _wraps(source, words))


def _wraps(source: ModelInput, words: list[Word]) -> dict[int, str]:
    """Breaks the lines in the source's proportions, preferably after punctuation. Spare breaks go to the end."""
    starts, found = [0, *accumulate(len(word.space + word.text) for word in words)], dict[int, str]()
    free = [at for at in range(1, len(words)) if words[at].space or _UNSPACED.match(words[at].text)]
    for done, wrap in enumerate(source.wraps, 1):
        ideal, allowed = (
            starts[-1] * wrap.start / len(source.text),
            free[: max(1, len(free) - len(source.wraps) + done)],
        )
        distances = {at: abs(starts[at] - ideal) - 8 * (words[at - 1].text in ",;:.!?\u3001\uff0c") for at in allowed}
        place = min(distances, key=distances.__getitem__, default=len(words))
        found[place], free = found.get(place, "") + wrap.text, [at for at in free if at > place]
    return found


class _Placer:
    def __init__(self, source: ModelInput, words: list[Word]) -> None:
        self.source, self.words = source, words
        found = list(WORD.finditer(source.text))
        self._starts, self._ends = [word.start() for word in found], [word.end() for word in found]
        self._has_letters = [word[0][0].isalnum() for word in found]
        self._stray = _stray_numbers(source.text, words)

    def put_words(self) -> None:
        """Places the spans that stand for words. Those that the model copied go first, and so keep their places."""
        lacking = []
        for span in (span for span in self.source.spans if span.kind != Kind.MARK):
            sources = self._sources(span.start, span.end)
            if found := _occurrences(span.expected, self.words, span.kind):
                self._replace(max(found, key=lambda at: self.words[at.start].weights[sources].sum()), span)
            else:
                lacking.append(span)
        for span in lacking:
            if span.kind == Kind.NUMBER and (garbled := self._garbled_number(span)):
                ending = span.text.isdigit() and re.search(r"(?<=\d)[^\W\d]*$", self.words[garbled[-1]].text)  # 90er
                self._replace(garbled, span._replace(text=span.text + ending[0]) if ending else span)
            else:
                self._replace(self._stretch_for(span), span)

        # Arguments fill %s and {} in the order that they stand, so those cannot change places.
        starts = {word: word.span.start for word in self.words if word.span and word.span.kind == Kind.KEPT}
        places = [at for at, word in enumerate(self.words) if word in starts and UNNUMBERED.search(word.text)]
        in_order = sorted((self.words[at] for at in places), key=starts.__getitem__)
        for at, word, space in zip(places, in_order, [self.words[at].space for at in places], strict=True):
            self.words[at], word.space = word, space

    def all_marks(self, elements: list[_Element]) -> list[Mark]:
        """Places all marks. A tag whose partner is in another sentence divides this one, and no pair may cross it."""
        marks: list[Mark] = []
        low, first = 0, 0
        for index, element in enumerate(elements):
            if element.opening.pair is not None and element.closing is None:
                high = max(low, self._place_of(element))
                marks += [*self.marks(elements[first:index], low, high), _lone_mark(element, high)]
                low, first = high, index + 1
        return marks + self.marks(elements[first:], low, len(self.words))

    def marks(self, elements: list[_Element], low: int, high: int, whole: range | None = None) -> list[Mark]:
        """Places elements side by side among the words from `low` to `high`, which stand for the source's `whole`."""
        stretches: dict[int, tuple[int, int]] = {}
        free, sources = [(low, high)], [self._enclosed(element) for element in elements]
        pairs = [index for index in range(len(elements)) if sources[index]]
        for index in sorted(pairs, key=lambda index: -best_stretch(self.words, sources[index], low, high)[0]):
            if free := [(start, end) for start, end in free if start < end]:
                room = max(free, key=lambda room: self._stretch(sources[index], *room)[0])
                start, end = room if sources[index] == whole else self._stretch(sources[index], *room)[1:]
                stretches[index] = start, end
                free = [*(other for other in free if other != room), (room[0], start), (end, room[1])]

        enclosing, place = list(stretches.values()), low
        for index, element in enumerate(elements):  # the rest keep their order, and stay out of the pairs
            if index not in stretches:
                is_last = whole and bisect_left(self._starts, element.opening.start) >= whole.stop
                place = high if is_last else min(max(place, self._place_of(element)), high)
                place = next((end for start, end in enclosing if start < place < end), place)
                stretches[index] = place, place

        marks = []
        for index in sorted(stretches, key=lambda index: (stretches[index], index)):
            element, (start, end) = elements[index], stretches[index]
            if element.closing:
                marks.append(Mark(start, element.opening.text, opens=start < end))
                marks += self.marks(element.children, start, end, sources[index])
                marks.append(Mark(end, element.closing.text, opens=False))
            else:
                marks.append(_lone_mark(element, start))
        return marks

    def _place_of(self, element: _Element) -> int:
        return place_before(self.words, bisect_left(self._starts, element.opening.start), len(self._starts))

    def _sources(self, start: int, end: int) -> range:
        """Returns the indices of the source words that overlap this range of characters."""
        return range(bisect_right(self._ends, start), bisect_left(self._starts, end))

    def _enclosed(self, element: _Element) -> range:
        if element.closing is None or element.opening.start == element.closing.start:
            return range(0)
        return self._sources(element.opening.start, element.closing.start)

    def _stretch(self, sources: range, low: int, high: int) -> tuple[float, int, int]:
        score, start, end = best_stretch(self.words, sources, low, high)
        if not any(self._has_letters[: sources.start] + self._has_letters[sources.stop :]):  # all but the punctuation
            with_letters = [at for at in range(low, high) if self.words[at].text[0].isalnum()]
            start, end = min([start, *with_letters]), max([end, *(at + 1 for at in with_letters)])
        return score, start, end

    def _garbled_number(self, span: Span) -> range:
        """Returns the words of the wrong number that the model wrote for `span`, or an empty range."""
        sources = self._sources(span.start, span.end)

        def weight(number: list[Word]) -> float:
            return max(word.weights[sources].sum() for word in number)

        free = [number for number in self._stray if all(word in self.words for word in number)]
        if not free or weight(best := max(free, key=weight)) == 0:
            return range(0)
        return range(self.words.index(best[0]), self.words.index(best[-1]) + 1)

    def _stretch_for(self, span: Span) -> range:
        """Returns the words that the model wrote for `span`, or an empty range at a likely place if it wrote none."""
        sources, words = self._sources(span.start, span.end), self.words
        stray = {word for number in self._stray for word in number}
        is_wall = [word.span or (word not in stray and any(map(str.isdigit, word.text))) for word in words]
        walls = [-1, *(at for at in range(len(words)) if is_wall[at]), len(words)]
        rooms = [(before + 1, after) for before, after in pairwise(walls)]
        score, start, end = max(best_stretch(words, sources, *room) for room in rooms)
        while start < end and not words[start].text[0].isalnum():
            start += 1
        while start < end and not words[end - 1].text[0].isalnum():
            end -= 1
        if score > (0 if span.kind == Kind.TERM else _MIN_ATTENTION) and start < end:
            return range(start, end)
        place = place_before(words, sources.start, len(self._starts))
        return range(place, place)

    def _replace(self, stretch: range, span: Span) -> None:
        words, sources = self.words, self._sources(span.start, span.end)
        weights = np.zeros(len(self._starts))
        weights[sources] = _FORCED_WEIGHT
        space = words[stretch.start].space if stretch else " "
        if not stretch and stretch.start < len(words) and words[stretch.start].text[0].isalnum():
            words[stretch.start].space = words[stretch.start].space or " "
        for other in words:
            other.source = None if other.source in sources else other.source
        words[stretch.start : stretch.stop] = [Word(span.text, space, weights, min(sources, default=None), span=span)]


def _lone_mark(element: _Element, place: int) -> Mark:
    text, space = element.opening.text, element.opening.expected
    opens = element.opening.opens or (bool(space) and text[0] in "<[{" and text[1:2] != "/")
    return Mark(place, text if opens else space + text, opens)


def _occurrences(text: str, words: list[Word], kind: Kind) -> list[range]:
    """Finds `text` in the model's words. A term matches in any case, but the stand-in Tom is not the Swedish tom."""
    spelled = str.casefold if kind == Kind.TERM else str
    wanted = WORD.findall(spelled(text))
    written = [None if word.span else spelled(word.text) for word in words]
    size = len(wanted)
    return [range(at, at + size) for at in range(len(words)) if wanted and written[at : at + size] == wanted]


def _stray_numbers(source: str, words: list[Word]) -> list[list[Word]]:
    """Returns the words of each number that the model wrote and the source does not have."""
    ends = list(accumulate(len(word.space + word.text) for word in words))
    text, found = "".join(word.space + word.text for word in words), []
    for start, end in changed_numbers(source, text).stray:
        own = words[bisect_right(ends, start) : bisect_left(ends, end) + 1]
        if sum(map(str.isdigit, text[start:end])) == sum(x.isdigit() for word in own for x in word.text):
            found.append(own)  # or else they hold another number too
    return found


def _mark_tree(source: ModelInput) -> list[_Element]:
    """Returns the marks as a tree. A tag whose partner is in another sentence counts as a lone mark."""
    marks = [span for span in source.spans if span.kind == Kind.MARK]
    last = {span.pair: index for index, span in enumerate(marks)}
    root: list[_Element] = []
    unclosed: list[_Element] = []
    for index, span in enumerate(marks):
        if unclosed and span.pair == unclosed[-1].opening.pair:
            unclosed.pop().closing = span
            continue
        (unclosed[-1].children if unclosed else root).append(element := _Element(span))
        if span.pair is not None and last[span.pair] > index and len(unclosed) < _MAX_DEPTH:
            unclosed.append(element)
    return root
