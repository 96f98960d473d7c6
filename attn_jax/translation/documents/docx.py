"""Translates Word's DOCX. Each paragraph is a unit, in which a change of style or a link is a pair of tags."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from attn_jax.translation.documents import office
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.units import Unit
from attn_jax.translation.documents.xml_tree import Element, escaped, parsed
from attn_jax.translation.sentences.spans import Use

_PARTS_WITH_TEXT = re.compile(r"word/((?:document|header|footer|footnotes|endnotes|comments)\d*)\.xml")
_RUN_CONTAINERS = ("hyperlink", "ins", "moveTo", "smartTag", "customXml", "sdt", "sdtContent", "dir", "bdo")
_INVISIBLE_PROPERTIES = re.compile(r"<\w+:(?:lang|noProof)\b[^>]*/>|<\w+:rFonts \w+:hint=\S+/>|</?\w+:rPr/?>")
_AS_TEXT = {"noBreakHyphen": "\u2011", "softHyphen": "", "lastRenderedPageBreak": ""}


class _Style(NamedTuple):
    look: str  # equal for runs that look the same
    properties: str


def rewritten(content: bytes, job: Job) -> bytes:
    with office.opened(content, job, "Word") as archive:
        names, changed = filter(None, map(_PARTS_WITH_TEXT.fullmatch, archive.namelist())), {}
        for name in names:
            job.reads("", name[1])
            source = archive.read(name[0]).decode("utf-8-sig")
            changed[name[0]] = _Part(source, job, name[1]).rewritten()
        if not any(name.startswith("word/document") for name in changed):
            raise KeyError
        return office.with_parts(archive, changed) if job.has_changed else content


class _Part:
    def __init__(self, source: str, job: Job, name: str) -> None:
        self._source, self._job, self._name, self._numbers = source, job, name, count(1)
        self._root = parsed(source, job)
        self._w = self._root.prefix
        self._written: dict[Element, str] = {}

    def rewritten(self) -> str:
        return self._source[: self._root.start] + self._with_paragraphs(self._root) + self._source[self._root.end :]

    def _with_paragraphs(self, element: Element) -> str:
        """Returns the XML of `element` with its paragraphs translated. Those of a text box are inside a paragraph."""
        found = [x for x in element.outermost("p") if x.prefix == self._w]
        edits = [Edit(x.start - element.start, x.end - element.start, self._paragraph(x)) for x in found]
        return edited(element.raw(self._source), edits)

    def _paragraph(self, paragraph: Element) -> str:
        if paragraph not in self._written:
            self._written[paragraph] = self._translated(paragraph) or self._with_paragraphs(paragraph)
        return self._written[paragraph]

    def _translated(self, paragraph: Element) -> str | None:
        place, lengths = f"{self._name}, paragraph {next(self._numbers)}", Counter[str]()
        styles: dict[str, _Style] = {}
        for run in paragraph.outermost("r"):
            style = styles.setdefault((style := self._style(run)).look, style)
            lengths[style.look] += sum(len(child.text) for child in run.children if child.name == "t")
        if not lengths.total():
            return None
        usual, unit = styles[lengths.most_common(1)[0][0]], Unit()
        body = [child for child in paragraph.children if child.name != "pPr"]
        self._add(unit, body, usual)
        if (pieces := unit.translated(self._job, place)) is None:
            return None

        parts, styles_open = [self._source[paragraph.start : body[0].start]], [usual]
        for piece in pieces:
            if isinstance(piece.name, _Style):
                styles_open = [*styles_open, piece.name] if piece.use == Use.OPENS else styles_open[:-1] or [usual]
            elif piece.text:
                text = f'<{self._w}t xml:space="preserve">{escaped(piece.text)}</{self._w}t>'
                parts.append(self._run(styles_open[-1], text))
            else:
                parts.append(piece.raw)
        return "".join([*parts, self._source[paragraph.inner_end : paragraph.end]])

    def _add(self, unit: Unit, elements: list[Element], usual: _Style) -> None:
        style_open = usual

        def change_to(style: _Style) -> None:
            nonlocal style_open
            if style.look != style_open.look:
                if style_open.look != usual.look:
                    unit.closes(style_open, "")
                if style.look != usual.look:
                    unit.opens(style, "")
                style_open = style

        for element, *field in _group_fields(elements):
            if field or element.name in _RUN_CONTAINERS:
                change_to(usual)
                self._add_field(unit, [element, *field], usual) if field else self._add_container(unit, element, usual)
            elif element.name == "r":
                style = self._style(element)
                for child in (child for child in element.children if child.name != "rPr"):
                    if child.name == "t" or child.name in _AS_TEXT:
                        change_to(style)
                        unit.prose(_AS_TEXT.get(child.name, child.text))
                    else:
                        is_break = child.name in ("br", "cr", "tab", "ptab", "fldChar")
                        (unit.line_break if is_break else unit.lone)(self._run(style, self._with_paragraphs(child)))
            elif element.name != "proofErr":  # which marks a slip in words that are about to go
                is_word = element.name in ("fldSimple", "oMath")
                (unit.word if is_word else unit.lone)(self._with_paragraphs(element))
        change_to(usual)

    def _add_container(self, unit: Unit, element: Element, usual: _Style) -> None:
        inner = element.child("sdtContent") or element
        if not (body := [child for child in inner.children if not child.name.endswith("Pr")]):
            unit.lone(element.raw(self._source))
            return
        unit.opens(element, self._source[element.start : body[0].start])
        self._add(unit, body, usual)
        unit.closes(element, self._source[body[-1].end : element.end])

    def _add_field(self, unit: Unit, runs: list[Element], usual: _Style) -> None:
        """Adds a field. Word computes the text of most, such as a page number, so only that of a link is translated."""
        middle = next((at for at, run in enumerate(runs) if _field_part(run) == "separate"), 0)
        if middle and "HYPERLINK" in "".join(run.all_text() for run in runs[:middle]):
            unit.opens(runs[0], self._source[runs[0].start : runs[middle].end])
            self._add(unit, runs[middle + 1 : -1], usual)
            unit.closes(runs[0], runs[-1].raw(self._source))
        else:
            unit.word(self._source[runs[0].start : runs[-1].end])

    def _style(self, run: Element) -> _Style:
        properties = found.raw(self._source) if (found := run.child("rPr")) else ""
        return _Style(_INVISIBLE_PROPERTIES.sub("", properties), properties)

    def _run(self, style: _Style, content: str) -> str:
        return f"<{self._w}r>{style.properties}{content}</{self._w}r>"


def _group_fields(elements: list[Element]) -> Iterator[list[Element]]:
    """Yields each element in a list of its own, but all the runs of a field in one list."""
    ends, begun = {}, []
    for at, element in enumerate(elements):
        if _field_part(element) == "begin":
            begun.append(at)
        elif _field_part(element) == "end" and begun:
            ends[begun.pop()] = at
    at = 0
    while at < len(elements):
        yield elements[at : ends.get(at, at) + 1]
        at = ends.get(at, at) + 1


def _field_part(run: Element) -> str:
    """Returns the part of a field that `run` marks: "begin", "separate", "end" or ""."""
    marks = [child for child in run.children if child.name == "fldChar"]
    return marks[0].attributes.get(f"{run.prefix}fldCharType", "") if len(marks) == 1 else ""
