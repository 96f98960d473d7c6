"""Puts a sentence's placeholders, terms and tags into its translation, whatever the model has made of it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from attn_jax.translation.sentences.alignment import Word, best_stretch, place_before
from attn_jax.translation.sentences.spans import Kind, Span, protected_texts
from attn_jax.translation.sentences.words import WORD, Shown

_SURE = 1000.0  # more than any word loses
_DEEPEST = 32  # tags below this keep their order, and are not placed as pairs
_UNNUMBERED = re.compile(r"%(?!\d+\$|[(<{%])[-+#'.*\d]*[A-Za-z@]|\{(?:[:!][^{}]*)?\}")
_MAKES_MARKUP = re.compile(r"[<>{}\[\]%$@#&`\\_]")


class Mark(NamedTuple):
    place: int  # the word that it stands before
    text: str
    opens: bool  # so it follows the space before that word


@dataclass
class _Element:
    """A pair of tags with what they enclose, or a lone mark."""

    opening: Span
    space: str
    closing: Span | None = None
    children: list["_Element"] = field(default_factory=list)


class Placed(NamedTuple):
    words: list[Word]
    marks: list[Mark]  # in the order that they are written

    def text(self, *, guarded: bool = False) -> str:
        """`guarded` sets words apart, and drops those of the model's that could be markup or become part of some."""
        marks: dict[int, list[Mark]] = {}
        for mark in self.marks:
            marks.setdefault(mark.place, []).append(mark)
        parts = []
        for place, word in enumerate([*self.words, Word("", "", np.zeros(0))]):
            text, space = word.text, word.space
            if guarded and text:
                is_risky = not word.is_ours and (_MAKES_MARKUP.search(text) or protected_texts(text))
                text, space = "" if is_risky else text, "" if text in ".,!?" or is_risky else " "
            for mark in marks.get(place, []):
                if mark.opens:
                    parts.append(space)
                    space = ""
                parts.append(mark.text)
            parts += [space, text]
        return "".join(parts).strip()


def missing(source: Shown, words: list[Word]) -> int:
    """How many stand-ins and terms the translation lacks."""
    free, count = list(words), 0
    for span, expected in zip(source.spans, source.expected, strict=True):
        if span.kind != Kind.MARK:
            found = next(_occurrences(expected, free), None)
            free = free if found is None else free[: found.start] + free[found.stop :]
            count += found is None
    return count


def placed(source: Shown, words: list[Word]) -> Placed:
    """`words` are the translation of `source`. They need links if it has marks, or if anything is `missing`."""
    placer = _Placer(source, words)
    placer.put_words()
    if source.in_capitals:
        for word in words:
            word.text = word.text if word in placer.kept else word.text.upper()
    return Placed(words, placer.marks(_elements(source), 0, len(words)))


class _Placer:
    def __init__(self, source: Shown, words: list[Word]) -> None:
        self.source, self.words = source, words
        self.kept: dict[Word, Span] = {}
        found = list(WORD.finditer(source.text))
        self._starts, self._ends = [word.start() for word in found], [word.end() for word in found]
        self._has_letters = [word[0][0].isalnum() for word in found]

    def put_words(self) -> None:
        """First those that the model wrote as expected, so that the others do not take their places."""
        spans = zip(self.source.spans, self.source.expected, strict=True)
        wanted, lacking = [(span, expected) for span, expected in spans if span.kind != Kind.MARK], []
        for span, expected in wanted:
            sources = self._sources(span.start, span.end)
            found = list(_occurrences(expected, self.words))
            if found:
                self._replace(max(found, key=lambda at: self.words[at.start].losses[sources].sum()), span)
            else:
                lacking.append(span)
        for span in lacking:
            self._replace(self._stretch_for(span), span)
        for span, expected in wanted:
            while span.kind == Kind.KEPT and (again := next(_occurrences(expected, self.words), None)):
                del self.words[again.start : again.stop]

        # Arguments fill %s and {} in the order that they stand, so those cannot change places.
        places = [at for at, word in enumerate(self.words) if word in self.kept and _UNNUMBERED.search(word.text)]
        in_order = sorted((self.words[at] for at in places), key=lambda word: self.kept[word].start)
        for at, word, space in zip(places, in_order, [self.words[at].space for at in places], strict=True):
            self.words[at], word.space = word, space

    def marks(self, elements: list[_Element], low: int, high: int) -> list[Mark]:
        """Places elements side by side among the words from `low` to `high`, and their children inside them."""
        stretches: dict[int, tuple[int, int]] = {}
        free, sources = [(low, high)], [self._enclosed(element) for element in elements]
        pairs = [index for index in range(len(elements)) if sources[index]]
        for index in sorted(pairs, key=lambda index: -best_stretch(self.words, sources[index], low, high)[0]):
            if free := [(start, end) for start, end in free if start < end]:
                room = max(free, key=lambda room: self._stretch(sources[index], *room)[0])
                _, start, end = self._stretch(sources[index], *room)
                stretches[index] = start, end
                free = [*(other for other in free if other != room), (room[0], start), (end, room[1])]

        enclosing, place = list(stretches.values()), low
        for index, element in enumerate(elements):  # the rest keep their order, and stay out of the pairs
            if index not in stretches:
                source = bisect_left(self._starts, element.opening.start)
                place = min(max(place, place_before(self.words, source, len(self._starts))), high)
                place = next((end for start, end in enclosing if start < place < end), place)
                stretches[index] = place, place

        marks = []
        for index in sorted(stretches, key=lambda index: (stretches[index], index)):
            element, (start, end) = elements[index], stretches[index]
            if element.closing:
                marks.append(Mark(start, element.opening.text, opens=start < end))
                marks += self.marks(element.children, start, end)
                marks.append(Mark(end, element.closing.text, opens=False))
            else:
                text = element.opening.text
                opens = bool(element.space) and text[0] in "<[{" and text[1:2] != "/"
                marks.append(Mark(start, text if opens else element.space + text, opens))
        return marks

    def _sources(self, start: int, end: int) -> range:
        """The source words that this stretch of text touches."""
        return range(bisect_right(self._ends, start), bisect_left(self._starts, end))

    def _enclosed(self, element: _Element) -> range:
        if element.closing is None or element.opening.start == element.closing.start:
            return range(0)
        return self._sources(element.opening.start, element.closing.start)

    def _stretch(self, sources: range, low: int, high: int) -> tuple[float, int, int]:
        merit, start, end = best_stretch(self.words, sources, low, high)
        if not any(self._has_letters[: sources.start] + self._has_letters[sources.stop :]):  # all but the punctuation
            with_letters = [at for at in range(low, high) if self.words[at].text[0].isalnum()]
            start, end = min([start, *with_letters]), max([end, *(at + 1 for at in with_letters)])
        return merit, start, end

    def _stretch_for(self, span: Span) -> range:
        """What the model wrote for a span. It is empty, at a likely place, if the model left the span out."""
        sources, words = self._sources(span.start, span.end), self.words
        walls = [-1, *(at for at, word in enumerate(words) if word.is_ours), len(words)]
        rooms = [(before + 1, after) for before, after in pairwise(walls)]
        merit, start, end = max(best_stretch(words, sources, *room) for room in rooms)
        while start < end and not words[start].text[0].isalnum():
            start += 1
        while start < end and not words[end - 1].text[0].isalnum():
            end -= 1
        if merit > 0 and start < end:
            return range(start, end)
        place = place_before(words, sources.start, len(self._starts))
        return range(place, place)

    def _replace(self, stretch: range, span: Span) -> None:
        words, sources = self.words, self._sources(span.start, span.end)
        losses = np.zeros(len(self._starts))
        losses[sources] = _SURE
        space = words[stretch.start].space if stretch else " "
        if not stretch and stretch.start < len(words) and words[stretch.start].text[0].isalnum():
            words[stretch.start].space = words[stretch.start].space or " "
        for other in words:
            other.source = None if other.source in sources else other.source
        word = Word(span.text, space, losses, sources.start if sources else None, is_ours=True)
        words[stretch.start : stretch.stop] = [word]
        if span.kind == Kind.KEPT:
            self.kept[word] = span


def _occurrences(text: str, words: list[Word]) -> Iterator[range]:
    """Where the model wrote `text`, in any case."""
    wanted = WORD.findall(text.casefold())
    written = [None if word.is_ours else word.text.casefold() for word in words]
    return (range(at, at + len(wanted)) for at in range(len(words)) if written[at : at + len(wanted)] == wanted)


def _elements(source: Shown) -> list[_Element]:
    """The marks as a tree. A tag whose partner is in another sentence counts as a lone mark."""
    marks = [(span, space) for span, space in zip(source.spans, source.expected, strict=True) if span.kind == Kind.MARK]
    last = {span.pair: index for index, (span, _) in enumerate(marks)}
    root: list[_Element] = []
    unclosed: list[_Element] = []
    for index, (span, space) in enumerate(marks):
        if unclosed and span.pair == unclosed[-1].opening.pair:
            unclosed.pop().closing = span
            continue
        (unclosed[-1].children if unclosed else root).append(element := _Element(span, space))
        if span.pair is not None and last[span.pair] > index and len(unclosed) < _DEEPEST:
            unclosed.append(element)
    return root
