"""Cuts a text into sentences to translate, and the gaps between them, which are copied."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import regex

from attn_jax.text.languages import sentence_ends, shortest_code
from attn_jax.translation.sentences.spans import Kind, Span, masked, stretches_between

_LETTER = regex.compile(r"[^\W\d_\0]")
_BULLETS = re.compile(r"\s*(?:(?:[-*#>=\u2013\u2014\u2022\u00b7]{1,6}|\d{1,3}[.)])\s+|-(?=[A-Z]))*")
_ORDINAL = re.compile(r"\d{1,3}\.\s+$")
_DOTTED_ORDINALS = re.compile("bs|cs|da|de|et|fi|hr|hu|is|lv|nb|nn|no|pl|sk|sl|sr|tr")
_IN_BRACKETS = re.compile(r"\[[^\[\]]+\]|\([^()]+\)")
_QUOTES = regex.compile(r"[\"\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d()]")
# Spans are masked, so that no cut falls inside one. NUL and SOH stand for a word.
_MASKS = {Kind.MARK: " ", Kind.WRAP: " ", Kind.BREAK: "\n", Kind.KEPT: "\0\1", Kind.TERM: "X\1"}


class Sentence(NamedTuple):
    text: str
    spans: list[Span]  # counted from the start of `text`


class Line(NamedTuple):
    sentences: list[Sentence]
    gaps: list[str]  # before each sentence, and after the last
    was_cut: bool  # whether something was too long for the model


class Splitter(NamedTuple):
    language: str
    by_sentence: bool  # or else only at line breaks, and where it must
    copy_wordless: bool
    fits: Callable[[Sentence], bool]

    def __call__(self, text: str, spans: list[Span], *, in_parts: bool = False) -> Line:
        """Splits `text` into sentences that fit the model. With `in_parts`, it cuts even a sentence that fits."""
        outline, starts = masked(text, ((x.start, x.end, _MASKS[x.kind]) for x in spans)), [x.start for x in spans]

        def spans_in(start: int, end: int) -> list[Span]:
            return spans[bisect_left(starts, start) : bisect_left(starts, end)]

        def sentence(start: int, end: int) -> Sentence:
            own = [x._replace(start=x.start - start, end=x.end - start) for x in spans_in(start, end)]
            return Sentence(text[start:end], own)

        def pieces(start: int, end: int) -> list[tuple[int, int]]:
            """Returns the start and end of each sentence in this range."""
            readable = outline[start:end].replace("\0", "X").replace("\1", "x")
            cuts = [start + at for at in sentence_ends(readable, self.language)]
            cuts = [at for at in cuts if not self._ordinal_before(outline, start, at)]
            return [trimmed(*piece) for piece in pairwise([start, *cuts, end])]

        def trimmed(low: int, high: int) -> tuple[int, int]:
            """Narrows a range to what the model should see, with the tags at its edges that pair up with inner ones."""
            start, end = self._strip(outline, low, high)
            inside = {span.pair for span in spans_in(start, end)} - {None}
            partners = [span for span in spans_in(low, high) if span.pair in inside]
            return (min(start, partners[0].start), max(end, partners[-1].end)) if partners else (start, end)

        lines = [line.span() for line in re.finditer("[^\n]+", outline)]
        waiting = [x for line in lines for x in (pieces(*line) if self.by_sentence else [trimmed(*line)])][::-1]
        stretches, was_cut = [], False
        while waiting:
            start, end = waiting.pop()
            parts = []
            if start < end and ((in_parts and not was_cut) or not self.fits(sentence(start, end))):
                was_cut, parts = True, pieces(start, end)
                if len(parts) == 1:
                    parts = [trimmed(*half) for half in _halves(outline, start, end)]
                waiting += parts[::-1]
            if start < end and not parts:
                stretches.append((start, end))

        gaps = [text[start:end] for start, end in stretches_between(stretches, len(text))]
        return Line([sentence(*stretch) for stretch in stretches], gaps, was_cut)

    def _strip(self, outline: str, start: int, end: int) -> tuple[int, int]:
        """Returns the range without the spaces, marks and bullets around it, or an empty one if nothing is left."""
        if self.copy_wordless:
            after = _BULLETS.match(outline, start, end).end()  # type: ignore[union-attr]
            start = ordinal.start() if (ordinal := self._ordinal_before(outline, start, after)) else after
        piece = outline[start:end]
        if not (_LETTER.search(piece) if self.copy_wordless else piece.strip(" \0\1\t")):
            return start, start
        start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        if self.copy_wordless and _IN_BRACKETS.fullmatch(outline, start, end):
            return self._replace(copy_wordless=False)._strip(outline, start + 1, end - 1)
        # A quotation or a bracket of several sentences leaves one half with each of the outer two.
        if self.by_sentence and len(_QUOTES.findall(outline, start, end)) == 1 and end - start > 1:
            start, end = start + bool(_QUOTES.match(outline[start])), end - bool(_QUOTES.match(outline[end - 1]))
        return start, end

    def _ordinal_before(self, outline: str, start: int, end: int) -> re.Match[str] | None:
        """Matches the ordinal that the range ends in, if no word precedes it, as in the German "3. Oktober"."""
        if not _DOTTED_ORDINALS.fullmatch(shortest_code(self.language)) or _LETTER.search(outline, start, end):
            return None
        return _ORDINAL.search(outline, start, end)


def _halves(outline: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Cuts a range near its middle: after a comma if there is one, else between words, and never inside a span."""
    piece = outline[start:end]
    first, last = len(piece) - len(piece.lstrip()) + 1, len(piece.rstrip())
    middle, third = (first + last) // 2, (last - first) // 3
    for pattern, margin in ((r"(?<=[,;:])\s|(?<=[\u3001\uff0c])", third), (r"\s", 0), ("[^\1]", 0)):
        if cuts := [found.start() for found in re.compile(pattern).finditer(piece, first + margin, last - margin)]:
            cut = start + min(cuts, key=lambda at: abs(at - middle))
            yield from ((start, cut), (cut, end))
            return
