"""Translates HTML. Each block's text is a unit, as is each title and alternative text. Tags keep their bytes."""

import html
import re
from collections.abc import Container
from html.parser import HTMLParser
from typing import NamedTuple

from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.units import Unit

_BLOCKS = {
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "colgroup", "dd", "details"),
    *("dialog", "dir", "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3"),
    *("h4", "h5", "h6", "head", "header", "hgroup", "hr", "html", "legend", "li", "main", "menu", "nav"),
    *("noscript", "ol", "optgroup", "option", "p", "pre", "section", "summary", "table", "tbody", "td", "tfoot"),
    *("th", "thead", "title", "tr", "ul"),
}
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"}
CODE = {"code", "kbd", "math", "pre", "samp", "svg", "textarea", "tt", "var"}
_UNSEEN = {"iframe", "noembed", "noframes", "rp", "rt", "script", "style", "xmp"}  # copied, and no word of the sentence
_MAY_STAND_ALONE = ("a", "button", "label")
# The elements that a start tag ends without an end tag, and those that it does not look beyond.
_SCOPE = {"button", "caption", "html", "object", "table", "td", "template", "th"}
_IMPLIED_ENDS = {
    "li": ({"li"}, _SCOPE | {"ul", "ol", "menu"}),
    **dict.fromkeys(("dt", "dd"), ({"dt", "dd"}, _SCOPE | {"dl"})),
    **dict.fromkeys(("td", "th"), ({"td", "th"}, {"table"})),
    "tr": ({"tr", "td", "th"}, {"table"}),
    **dict.fromkeys(("tbody", "tfoot"), ({"thead", "tbody", "tr", "td", "th"}, {"table"})),
    **dict.fromkeys(("option", "optgroup"), ({"option"}, {"select"})),
    **dict.fromkeys(("rt", "rp"), ({"rt", "rp"}, {"ruby"})),
    "a": ({"a"}, _BLOCKS),
    "body": ({"head"}, {"html"}),
}
_ATTRIBUTE = re.compile(r"""([^\s"'<>/=]++)\s*+=\s*+("[^"]*+"|'[^']*+'|[^\s>]++)""")
_READ_BY_PEOPLE = ("alt", "title", "placeholder", "aria-label", "aria-description", "label")
_DESCRIPTION = re.compile(r"(og:|twitter:)?(description|title|image:alt)", re.IGNORECASE)
_IS_NO_PROSE = re.compile(r"\s*([@#]|www\.|\w+://)\S+\s*")  # a mention, a hashtag or an address
_MAX_MENTION_EVENTS = 16


class Event(NamedTuple):
    start: int
    raw: str
    kind: str  # text, start, empty, end or other
    tag: str
    attributes: dict[str, str]


class _Element(NamedTuple):
    tag: str
    is_translated: bool
    is_seen: bool


def rewritten(source: str, job: Job, offset: int = 0) -> str:
    """Returns `source` translated. `offset` is where `source` starts in its file."""
    parts, unit, unit_start = [], Unit(), 0
    stack, found = [_Element("", is_translated=True, is_seen=True)], events(source)
    for index, event in enumerate(found):
        raw, element = event.raw, stack[-1]
        if event.kind in ("start", "empty"):
            _close_implied(stack, event.tag)
            element = _element(event, stack[-1], found[index + 1 : index + _MAX_MENTION_EVENTS])
            raw = with_attributes(event, job, job.place(offset + event.start)) if element.is_translated else raw
            if event.kind == "start":
                stack.append(element)
                job.check_depth(len(stack), offset + event.start)
        elif event.kind == "end" and (depth := _depth_of(stack, {event.tag}, () if event.tag in _BLOCKS else _BLOCKS)):
            element, stack[depth:] = stack[depth], []

        if event.tag in _BLOCKS:
            parts += [unit.written(job, job.place(offset + unit_start), _escaped), raw]
            unit, unit_start = Unit(), event.start + len(event.raw)
        elif not element.is_seen:
            unit.lone(raw)
        elif not element.is_translated:
            unit.word(raw)
        else:
            add_inline(unit, event._replace(raw=raw))
    return "".join([*parts, unit.written(job, job.place(offset + unit_start), _escaped)])


def add_inline(unit: Unit, event: Event) -> None:
    if event.kind == "text":
        before, text, after = re.fullmatch(r"(\s*+)((?:\s*+\S++)*+)(\s*)", event.raw, re.ASCII).groups()  # type: ignore[union-attr]
        for raw in filter(None, (before, text, after)):  # a line break in HTML ends no sentence
            unit.prose(re.sub(r"[ \t\n\r\f]+", " ", html.unescape(raw)), raw)
    elif event.tag == "br" or event.tag in _BLOCKS:
        unit.line_break(event.raw)
    elif event.kind == "start":
        unit.opens(event.tag, event.raw, may_stand_alone=event.tag in _MAY_STAND_ALONE)
    elif event.kind == "end":
        unit.closes(event.tag, event.raw)
    else:
        unit.lone(event.raw)


def with_attributes(event: Event, job: Job, place: str) -> str:
    """Returns a start tag with the attributes that people read, such as alt, translated."""
    names, given = list(_READ_BY_PEOPLE), event.attributes
    if event.tag == "meta" and _DESCRIPTION.fullmatch(given.get("name") or given.get("property", "")):
        names.append("content")
    if event.tag == "input" and given.get("type") in ("button", "reset", "submit") and "name" not in given:
        names.append("value")  # with a name, it is sent to a program

    def translated(found: re.Match[str]) -> str:
        quote = found[2][0] if found[2][0] in "\"'" else ""
        text = " ".join(html.unescape(found[2].strip(quote)).split())
        if found[1].lower() not in names or (translation := job.translate(text, place)) == text:
            return found[0]
        quote = quote or '"'
        return f"{found[1]}={quote}{_escaped(translation).replace(quote, html.escape(quote))}{quote}"

    return _ATTRIBUTE.sub(translated, event.raw) if any(name in given for name in names) else event.raw


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)


def _element(event: Event, parent: _Element, following: list[Event]) -> _Element:
    wish = event.attributes.get("translate", "inherit").lower()
    is_copied = event.tag in CODE or wish == "no" or "notranslate" in event.attributes.get("class", "").split()
    if event.tag == "a" and (ends := [at for at, x in enumerate(following) if (x.kind, x.tag) == ("end", "a")]):
        is_copied |= bool(_IS_NO_PROSE.fullmatch("".join(x.raw for x in following[: ends[0]] if x.kind == "text")))
    is_seen = parent.is_seen and event.tag not in _UNSEEN
    return _Element(event.tag, is_seen and (wish in ("", "yes") or (parent.is_translated and not is_copied)), is_seen)


def _close_implied(stack: list[_Element], tag: str) -> None:
    rules = [({"p"}, _SCOPE)] if tag in _BLOCKS else []
    for ended, scope in [*rules, *([_IMPLIED_ENDS[tag]] if tag in _IMPLIED_ENDS else [])]:
        while depth := _depth_of(stack, ended, scope):
            del stack[depth:]


def _depth_of(stack: list[_Element], tags: Container[str], scope: Container[str]) -> int:
    """Returns the depth of the innermost element among `tags`, or 0 if an element of `scope` is further in."""
    for depth in reversed(range(len(stack))):
        if stack[depth].tag in tags:
            return depth
        if stack[depth].tag in scope:
            break
    return 0


def events(source: str) -> list[Event]:
    """Splits `source` into tags and texts. Their `raw` strings, joined, are `source` again."""
    parser = _Tokenizer(source)
    parser.feed(source)
    # What is left is text, or a tag that never ends. In some Pythons, `close` takes quadratic time over that.
    is_text = not parser.cdata_elem and not re.match("<[A-Za-z/!?]", parser.rawdata)
    parser.note("text" if is_text else "other")
    ends = [*(event.start for event in parser.found[1:]), len(source)]
    return [x._replace(raw=source[x.start : end]) for x, end in zip(parser.found, ends, strict=True) if end > x.start]


class _Tokenizer(HTMLParser):
    CDATA_CONTENT_ELEMENTS = ("iframe", "noembed", "noframes", "script", "style", "textarea", "title", "xmp")  # type: ignore[misc]

    def __init__(self, source: str) -> None:
        super().__init__()
        self._line_starts = [0, *(newline.end() for newline in re.finditer("\n", source))]
        self.found = [Event(0, "", "other", "", {})]

    def note(self, kind: str, tag: str = "", attributes: list[tuple[str, str | None]] | None = None) -> None:
        (line, column), values = self.getpos(), {name: value or "" for name, value in attributes or ()}
        if not kind == self.found[-1].kind == "text":  # adjacent texts are one event
            self.found.append(Event(self._line_starts[line - 1] + column, "", kind, tag, values))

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
        """Reads <![CDATA[ and <![if ...]> as comments, as a browser does."""
        return self.parse_bogus_comment(start, bool(report))
