"""Reads glossaries of terms that have one right translation, and finds those terms in a text."""

import csv
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from attn_jax.core.arguments import check_text
from attn_jax.corpus.formats import read_rows
from attn_jax.corpus.formats.columns import is_language_code, table_rows
from attn_jax.corpus.formats.sides import Request, Row, Side, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, one_file
from attn_jax.text.reading import file_lines
from attn_jax.translation.sentences.spans import Kind, Span, overlaid, stretches_between
from attn_jax.translation.sentences.words import WORD

_MOST_CHARACTERS = 200
_WITH_TABS = (".tsv", ".tab", ".txt", ".utf8", "")


class Glossary:
    """A table of terms, which match as whole words, the longest first. One in lower case matches in any case."""

    def __init__(self, entries: Iterable[tuple[str, str, str]]) -> None:
        """Takes entries of three strings: a location for error messages, a source term and its target term."""
        self._terms: dict[tuple[str, ...], str] = {}
        self._longest: dict[str, int] = {}  # the most words in a term that starts with this one
        for place, source, target in entries:
            words, target = _words(source), " ".join(unicodedata.normalize("NFC", target).split())
            if not (words and target):
                raise UserError(f"{place}: a term has an empty side. To keep a term as it is, write it on both.")
            if max(len(source), len(target)) > _MOST_CHARACTERS:
                raise UserError(f"{place}: a term has over {_MOST_CHARACTERS} characters. Give words or phrases.")
            if self._terms.setdefault(words, target) != target:
                raise UserError(f"{place}: {source!r} is {target!r}, but was {self._terms[words]!r} before. Keep one.")
            self._longest[words[0].lower()] = max(len(words), self._longest.get(words[0].lower(), 0))
        self._in_capitals = {tuple(map(str.upper, words)): target for words, target in self._terms.items()}

    @classmethod
    def of(
        cls, given: Any, source_lang: str | None, target_lang: str | None, encoding: str | None = None
    ) -> Self | None:
        """Builds a glossary from a mapping, or from the path of a table with two columns. None gives None."""
        if given is None or isinstance(given, cls):
            return given
        if isinstance(given, Mapping):
            for source, target in given.items():
                check_text(source, "a key of glossary")
                check_text(target, f"glossary[{source!r}]")
            return cls((f"glossary[{source!r:.60}]", source, target) for source, target in given.items())
        if not isinstance(given, str | os.PathLike):
            raise UserError(f"glossary should be a dict of terms or a file's path, but is {given!r:.60}.")
        file, entries = one_file(os.fspath(given)), []
        request = Request((Side("source", source_lang), Side("target", target_lang)))
        try:
            rows = _read_terms(file, request)
        except UserError:  # `encoding` may be meant for the text alone, so it counts only if the file is not UTF-8
            rows = _read_terms(file, request._replace(encoding=encoding))
        for line, texts in rows:
            if texts is None:
                raise UserError(f"{file}, line {line:,}: has a broken cell or one too many. Give a term on each side.")
            entries.append((f"{file}, line {line:,}", texts[0], texts[1]))
        if not entries:
            raise UserError(f"{file} has no terms. Give a source term and its target term on each line.")
        return cls(entries)

    def added_to(self, spans: list[Span], text: str) -> list[Span]:
        """Returns `spans` together with the spans of the terms that stand between them."""
        between = stretches_between(spans, len(text))
        terms = [term for start, end in between for term in self._terms_in(text, start, end)]
        return overlaid(spans, terms)

    def _terms_in(self, text: str, start: int, end: int) -> Iterator[Span]:
        found = list(WORD.finditer(text, start, end))
        words, at = [_normalise(word[0]) for word in found], 0
        while at < len(words):
            length = min(self._longest.get(words[at].lower(), 0), len(words) - at)
            while length and not (target := self._target(tuple(words[at : at + length]))):
                length -= 1
            if length and target:
                if at == 0 and target.islower() and words[0].istitle() and tuple(words[:length]) not in self._terms:
                    target = target[0].upper() + target[1:]  # the capital only opens the sentence
                yield Span(found[at].start(), found[at + length - 1].end(), Kind.TERM, target)
            at += length or 1

    def _target(self, words: tuple[str, ...]) -> str | None:
        return self._terms.get(words) or self._terms.get(tuple(map(str.lower, words))) or self._in_capitals.get(words)


def _words(term: str) -> tuple[str, ...]:
    return tuple(map(_normalise, WORD.findall(term)))


def _normalise(word: str) -> str:
    return unicodedata.normalize("NFC", word).replace("\u2019", "'")


def _read_terms(file: File, request: Request) -> list[Row]:
    """Reads any table of pairs, and the glossary files of OmegaT and DeepL."""
    if file.suffix not in (*_WITH_TABS, ".csv"):
        return list(read_rows([file], request))
    lines, delimiter = enumerate(file_lines(file, request.encoding), 1), "," if file.suffix == ".csv" else "\t"
    rows = [(number, _split_cells(line, delimiter)) for number, line in lines if line.strip()]

    if rows and all(len(cells) == 4 and all(map(is_language_code, cells[2:])) for _, cells in rows):  # DeepL's
        return [
            (number, tuple(cells[:2]))
            for number, cells in rows
            if all(map(_matches_language, cells[2:], request.sides))
        ]
    if file.suffix == ".csv":
        return list(read_rows([file], request))
    rows = [(number, cells) for number, cells in rows if len(cells) > 1 or not cells[0].startswith("#")]
    has_header = rows and all(any(fit(cell, side) for cell in rows[0][1]) for side in request.sides)
    has_ids = all(cells[0].isdecimal() for _, cells in rows)
    width = None if has_header or has_ids else 2  # OmegaT's third column is for comments
    return list(table_rows(((number, list(cells[:width])) for number, cells in rows), file, request))


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Splits a line into cells. A quote mark is text, unless it encloses a whole cell."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return line.rstrip("\r\n").split(delimiter)


def _matches_language(code: str, side: Side) -> bool:
    return not side.language or fit(code, side) > 0
