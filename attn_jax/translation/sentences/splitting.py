"""Cuts a text into sentences to translate, and the gaps between them, which are copied."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import regex

from attn_jax.text.languages import sentence_ends, shortest_code
from attn_jax.translation.sentences.spans import Kind, Span

_LETTER = regex.compile(r"[^\W\d_\0]")
_BULLETS = re.compile(r"\s*(?:(?:[-*#>=\u2013\u2014\u2022\u00b7]{1,6}|\d{1,3}[.)])\s+|-(?=[A-Z]))*")
_ORDINAL = re.compile(r"\d{1,3}\.\s+$")
_DOTTED_ORDINALS = (
    "bs",
    "cs",
    "da",
    "de",
    "et",
    "fi",
    "hr",
    "hu",
    "is",
    "lv",
    "nb",
    "nn",
    "no",
    "pl",
    "sk",
    "sl",
    "sr",
    "tr",
)
_IN_BRACKETS = re.compile(r"\[[^\[\]]+\]|\([^()]+\)")
_QUOTES = regex.compile(r"[\"\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d()]")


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
        """`in_parts` cuts even what fits."""
        outline, starts = _outline(text, spans), [span.start for span in spans]

        def sentence(start: int, end: int) -> Sentence:
            own = spans[bisect_left(starts, start) : bisect_left(starts, end)]
            return Sentence(text[start:end], [x._replace(start=x.start - start, end=x.end - start) for x in own])

        def pieces(start: int, end: int) -> list[tuple[int, int]]:
            """Trimmed to what the model should see."""
            cuts = [start + at for at in sentence_ends(_readable(outline[start:end]), self.language)]
            cuts = [at for at in cuts if not self._ordinal_before(outline, start, at)]
            return [trimmed(*piece) for piece in pairwise([start, *cuts, end])]

        def trimmed(start: int, end: int) -> tuple[int, int]:
            return _with_partners(*self._core(outline, start, end), start, end, spans, starts)

        stretches, was_cut = [], False
        for line in re.finditer("[^\n]+", outline):
            found = pieces(*line.span()) if self.by_sentence else [trimmed(*line.span())]
            waiting = found[::-1]
            while waiting:
                start, end = waiting.pop()
                if start == end:
                    continue
                if not (in_parts and not was_cut) and self.fits(sentence(start, end)):
                    stretches.append((start, end))
                    continue
                was_cut = True
                parts = pieces(start, end)
                if len(parts) == 1:
                    parts = [trimmed(*half) for half in _halves(outline, start, end)]
                if parts:
                    waiting += parts[::-1]
                else:
                    stretches.append((start, end))

        edges = [0, *(edge for stretch in stretches for edge in stretch), len(text)]
        gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        return Line([sentence(*stretch) for stretch in stretches], gaps, was_cut)

    def _core(self, outline: str, start: int, end: int) -> tuple[int, int]:
        """Without the spaces, marks and bullets around it. It is empty if there is nothing to translate."""
        if self.copy_wordless:
            after = _BULLETS.match(outline, start, end).end()  # type: ignore[union-attr]
            start = ordinal.start() if (ordinal := self._ordinal_before(outline, start, after)) else after
        piece = outline[start:end]
        if not (_LETTER.search(piece) if self.copy_wordless else piece.strip(" \0\1\t")):
            return start, start
        start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        if self.copy_wordless and _IN_BRACKETS.fullmatch(outline, start, end):
            return self._replace(copy_wordless=False)._core(outline, start + 1, end - 1)
        # A quotation or a bracket of several sentences leaves one half with each of the outer two.
        if self.by_sentence and len(_QUOTES.findall(outline, start, end)) == 1 and end - start > 1:
            start, end = start + bool(_QUOTES.match(outline[start])), end - bool(_QUOTES.match(outline[end - 1]))
        return start, end

    def _ordinal_before(self, outline: str, start: int, end: int) -> re.Match[str] | None:
        """If the text opens with one, as German does with "3. Oktober"."""
        if shortest_code(self.language) not in _DOTTED_ORDINALS or _LETTER.search(outline, start, end):
            return None
        return _ORDINAL.search(outline, start, end)


def _outline(text: str, spans: list[Span]) -> str:
    """As long as `text`, with spaces for marks, newlines for breaks, and NUL and SOH for what stands as a word."""
    parts, done = [], 0
    for span in spans:
        length = span.end - span.start
        filler = {
            Kind.MARK: " " * length,
            Kind.BREAK: "\n" * length,
            Kind.KEPT: "\0" + "\1" * (length - 1),
            Kind.TERM: "X" + "\1" * (length - 1),
        }
        parts += [text[done : span.start], filler[span.kind]]
        done = span.end
    return "".join([*parts, text[done:]])


def _readable(outline: str) -> str:
    return outline.replace("\0", "X").replace("\1", "x")


def _with_partners(start: int, end: int, low: int, high: int, spans: list[Span], starts: list[int]) -> tuple[int, int]:
    """Widens a sentence, within `low` and `high`, to the tags at its edges that pair up with tags inside it."""
    inside = {span.pair for span in spans[bisect_left(starts, start) : bisect_left(starts, end)]} - {None}
    for span in spans[bisect_left(starts, low) : bisect_left(starts, high)] if inside else ():
        if span.pair in inside:
            start, end = min(start, span.start), max(end, span.end)
    return start, end


def _halves(outline: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Cut near the middle: after a comma if there is one, else between words, and never inside a span."""
    piece = outline[start:end]
    first, last = len(piece) - len(piece.lstrip()) + 1, len(piece.rstrip())
    middle, third = (first + last) // 2, (last - first) // 3
    for pattern, margin in ((r"(?<=[,;:])\s|(?<=[\u3001\uff0c])", third), (r"\s", 0), ("[^\1]", 0)):
        if cuts := [found.start() for found in re.compile(pattern).finditer(piece, first + margin, last - margin)]:
            cut = start + min(cuts, key=lambda at: abs(at - middle))
            yield from ((start, cut), (cut, end))
            return
