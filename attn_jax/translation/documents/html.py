"""Translates HTML. Each block's text is a unit, as is each title and alternative text. Tags keep their bytes."""

import html
import re
from collections.abc import Container, Iterator
from functools import partial
from html.parser import HTMLParser
from itertools import chain
from typing import NamedTuple

from attn_jax.translation.documents import messages, templates
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.units import Unit

_SEEN_IN_A_DRAWING = {"desc", "foreignobject", "text", "title"}
_BLOCKS = _SEEN_IN_A_DRAWING | {
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "colgroup", "dd", "details"),
    *("dialog", "dir", "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3"),
    *("h4", "h5", "h6", "head", "header", "hgroup", "hr", "html", "legend", "li", "main", "menu", "nav"),
    *("noscript", "ol", "optgroup", "option", "p", "pre", "section", "summary", "table", "tbody", "td", "tfoot"),
    *("th", "thead", "tr", "ul", "select", "datalist"),
}
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"}
_CODE = {"code", "kbd", "math", "pre", "samp", "textarea", "tt", "var"}
_UNSEEN = {"iframe", "noembed", "noframes", "rp", "rt", "script", "style", "svg", "xmp"}  # no word of a sentence
# A font draws an icon for its name, and a script draws a formula or a diagram.
_READ_BY_PROGRAMS = re.compile(
    r"-icon>| (?:(?:material|google)-(?:icons|symbols)\S*|(?:mermaid|math|katex|arithmatex)(?!\S))"
)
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
_READ_BY_PEOPLE = re.compile(
    r"alt|label|summary|abbr|hint|aria-(?:label|(?:role)?description|valuetext)|data-(?:[a-z]+-)?confirm"
    r"|(?:data-(?:[a-z]+-)?|aria-|mat)?(?:title|tooltip|placeholder)"
)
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
    is_translated: bool = True
    is_seen: bool = True
    has_attributes_translated: bool = True


def rewritten(source: str, job: Job, offset: int = 0) -> str:
    """Returns `source` translated. `offset` is where `source` starts in its file."""
    parts, unit, kept, place = [], Unit(), "", job.place(offset)
    for event, element in chain(_walk(source, job, offset), [(Event(0, "", "end", "body", {}), _Element(""))]):
        raw = event.raw
        if len(unit.pieces) < 2 and not unit.raw.strip() and event.tag not in _BLOCKS:
            place = job.place(offset + event.start + len(raw) - len(raw.lstrip()))
        if event.kind in ("start", "empty"):
            raw = with_attributes(event, job, job.place(offset + event.start), element.has_attributes_translated)
        if event.tag in _BLOCKS:
            as_a_message = (
                partial(messages.translated, job=job) if messages.CHOICE.search(unit.raw) else None
            )  # Angular's
            parts += [unit.written(job, place, _escaped, as_a_message), raw]
            job.keep(place, kept, "it is code, or is marked as not to be translated")
            unit, kept = Unit(), ""
        elif not element.is_seen:
            unit.lone(raw)
        elif not element.is_translated:
            unit.word(raw)
            kept += f"{html.unescape(raw)} " * (event.kind == "text")
        else:
            add_inline(unit, event._replace(raw=raw))
    return "".join(parts)


def outline(source: str, job: Job) -> Outline:
    block = 0
    yield from templates.outline(source, templates.hidden(source))
    for event, element in _walk(source, job, 0):
        block += event.tag in _BLOCKS
        if event.kind != "text":
            yield from outline_of_tag(event, block)
        elif not (element.is_translated and element.is_seen):
            yield block, event.raw
        if event.kind == "text" and element.tag not in _UNSEEN - {"svg"}:
            yield html.unescape(templates.hidden(event.raw))


def outline_of_tag(event: Event, block: int) -> Outline:
    names = _read_by_people(event)
    yield block, event.kind, event.tag, frozenset((name, name in names or x) for name, x in event.attributes.items())
    yield from (event.attributes[name] for name in names)


def _walk(source: str, job: Job, offset: int) -> Iterator[tuple[Event, _Element]]:
    """Yields each event with the element that it starts, ends or is in."""
    stack, found = [_Element("")], events(source)
    for index, event in enumerate(found):
        element, following = stack[-1], found[index + 1 : index + _MAX_MENTION_EVENTS]
        if event.kind in ("start", "empty"):
            _close_implied(stack, event.tag)
            element = _element(event, stack[-1], following)
            if event.kind == "start":
                stack.append(element)
                job.check_depth(len(stack), offset + event.start)
            if event.tag == "option" and following and following[0].kind == "text":  # a form sends its text
                event.attributes.setdefault("value", " ".join(html.unescape(following[0].raw).split()))
        elif event.kind == "end" and (depth := _depth_of(stack, {event.tag}, () if event.tag in _BLOCKS else _BLOCKS)):
            element, stack[depth:] = stack[depth], []
        yield event, element


def add_inline(unit: Unit, event: Event) -> None:
    if event.kind == "text":
        templates.add_text(unit, event.raw, _add_prose)
    elif event.tag == "br" or event.tag in _BLOCKS:
        unit.line_break(event.raw, may_wrap=event.tag == "br")
    elif event.kind == "start":
        unit.opens(event.tag, event.raw, may_stand_alone=event.tag in _MAY_STAND_ALONE)
    elif event.kind == "end":
        unit.closes(event.tag, event.raw)
    else:
        unit.lone(event.raw)


def _add_prose(unit: Unit, text: str) -> None:
    parts = re.fullmatch(r"(\s*+)((?:\s*+\S++)*+)(\s*)", text, re.ASCII).groups()  # type: ignore[union-attr]
    for raw in filter(None, parts):  # a line break in HTML ends no sentence
        unit.prose(re.sub(r"[ \t\n\r\f]+", " ", html.unescape(raw)), raw)


def with_attributes(event: Event, job: Job, place: str, is_translated: bool = True) -> str:
    """Returns a start tag with the attributes that people read, such as alt, translated."""
    names, sent, edits = _read_by_people(event), event.attributes.get("value", ""), []
    found = list(_ATTRIBUTE.finditer(templates.hidden(event.raw))) if names or sent else []
    for attribute in (attribute for attribute in found if attribute[1].lower() in names):
        quote = attribute[2][0] if attribute[2][0] in "\"'" else '"'
        raw = event.raw[attribute.start(2) : attribute.end(2)].removeprefix(quote).removesuffix(quote)
        templates.add_text(unit := Unit(), raw, _add_prose)
        if not is_translated or (attribute[1].lower() == "value" and "name" in event.attributes):
            job.keep(place, html.unescape(raw), "a form sends it, or it is marked as not to be translated")
        elif (text := unit.written(job, place, partial(_escaped, quote=quote))) != raw:
            edits.append(Edit(*attribute.span(2), quote + text + quote))
    is_implied = event.tag == "option" and all(attribute[1].lower() != "value" for attribute in found)
    if is_implied and job.translations.get(sent, sent) != sent:
        edits.append(Edit(len("<option"), len("<option"), f' value="{html.escape(sent)}"'))
    return edited(event.raw, edits)


def _read_by_people(event: Event) -> list[str]:
    names, given = list(filter(_READ_BY_PEOPLE.fullmatch, event.attributes)), event.attributes
    if event.tag == "meta" and _DESCRIPTION.fullmatch(given.get("name") or given.get("property", "")):
        names.append("content")
    if event.tag == "input" and given.get("type") in ("button", "reset", "submit"):
        names.append("value")
    return [name for name in names if name in given]


def is_copied(event: Event) -> bool:
    element = _element(event, _Element(""), [])
    return not (element.is_translated and element.is_seen)


def _escaped(text: str, quote: str = "<") -> str:
    return html.escape(text, quote=False).replace(quote, html.escape(quote))


def _element(event: Event, parent: _Element, following: list[Event]) -> _Element:
    wish, classes = event.attributes.get("translate", "inherit").lower(), event.attributes.get("class", "")
    is_wanted = wish in ("", "yes") or (parent.is_translated and wish != "no" and "notranslate" not in classes.split())
    is_code = event.tag in _CODE or bool(_READ_BY_PROGRAMS.search(f"<{event.tag}> {classes}"))
    if event.tag == "a" and (ends := [at for at, x in enumerate(following) if (x.kind, x.tag) == ("end", "a")]):
        is_code |= bool(_IS_NO_PROSE.fullmatch("".join(x.raw for x in following[: ends[0]] if x.kind == "text")))
    is_seen = event.tag in _SEEN_IN_A_DRAWING or (parent.is_seen and event.tag not in _UNSEEN)
    return _Element(event.tag, is_wanted and (wish in ("", "yes") or not is_code), is_seen, is_wanted)


def _close_implied(stack: list[_Element], tag: str) -> None:
    rules = [({"p"}, _SCOPE)] if tag in _BLOCKS and tag not in _SEEN_IN_A_DRAWING else []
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
    parser = _Tokenizer(without_templates := templates.hidden(source))
    parser.feed(without_templates)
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
