"""The tags and texts of HTML, each with its place, as the standard library's tokenizer finds them."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from itertools import accumulate
from typing import Any, NamedTuple

_VOID = {
    *("area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track"),
    *("wbr",),
}


class Event(NamedTuple):
    start: int
    raw: str
    kind: str  # text, start, empty, end or other
    tag: str
    attributes: dict[str, str]


def events(source: str) -> list[Event]:
    """Their `raw` texts, end to end, are `source`."""
    parser = _Tokenizer()
    parser.feed(source)
    # What is left is text, or a tag that never ends. In some Pythons, `close` takes quadratic time over that.
    is_text = not parser.cdata_elem and not re.match("<[A-Za-z/!?]", parser.rawdata)
    parser.note("text" if is_text else "other")
    line_starts = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
    starts = [0, *(line_starts[line - 1] + column for (line, column), *_ in parser.found[1:]), len(source)]
    return list(_with_texts_joined(source, starts, parser.found))


def _with_texts_joined(source: str, starts: list[int], found: list[tuple[Any, ...]]) -> Iterator[Event]:
    start = 0
    for index, (_, kind, tag, attributes) in enumerate(found):
        end = starts[index + 1]
        if end > start and not (kind == "text" and found[index + 1 : index + 2] and found[index + 1][1] == "text"):
            yield Event(start, source[start:end], kind, tag, attributes)
            start = end


class _Tokenizer(HTMLParser):
    CDATA_CONTENT_ELEMENTS = ("iframe", "noembed", "noframes", "script", "style", "textarea", "title", "xmp")  # type: ignore[misc]

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Any, ...]] = []
        self.note("other")

    def note(self, kind: str, tag: str = "", attributes: list[tuple[str, str | None]] | None = None) -> None:
        self.found.append((self.getpos(), kind, tag, {name: value or "" for name, value in attributes or ()}))

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        self.note("empty" if tag in _VOID else "start", tag, attributes)

    def handle_startendtag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        self.note("empty", tag, attributes)

    def handle_endtag(self, tag: str) -> None:
        self.note("end", tag)

    def handle_data(self, _data: str) -> None:
        self.note("text")

    def handle_comment(self, _data: str) -> None:
        self.note("other")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def parse_marked_section(self, start: int, report: int = 1) -> int:
        """To a browser, <![CDATA[ and <![if ...]> are comments."""
        return self.parse_bogus_comment(start, bool(report))
