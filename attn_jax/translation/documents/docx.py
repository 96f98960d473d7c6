"""Translates Word's DOCX. Each paragraph is a unit, in which a change of style or a link is a pair of tags."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from attn_jax.translation.documents import office
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.units import Unit
from attn_jax.translation.documents.xml_tree import Element, escaped, parsed
from attn_jax.translation.sentences.spans import Use

_PARTS_WITH_TEXT = re.compile(r"word/((?:document|header|footer|footnotes|endnotes|comments)\d*)\.xml")
_PARTS_SEEN = re.compile(rf"{_PARTS_WITH_TEXT.pattern}|word/(?:charts/chart|diagrams/data)\d*\.xml")
_DESCRIPTIONS, _COMPUTED = ("title", "descr"), "it is a formula, or a field that Word works out"
_SHOWN_ATTRIBUTES = {
    "docPr": _DESCRIPTIONS,
    "textpath": ["string"],
    "hyperlink": ["tooltip"],
    "listItem": ["displayText"],
}
_RUN_CONTAINERS = ("hyperlink", "ins", "moveTo", "smartTag", "customXml", "sdt", "sdtContent", "dir", "bdo")
_INVISIBLE = ("lang", "noProof", "hint")  # among a run's properties, and their attributes
_CODE_STYLE = re.compile(
    r"(?i)(?:source|html|inline)?code(?:block|char|listing|text)?\d*|.*(?:verbatim|preformatted).*"
)
_CODE_FONT = re.compile(r"Consolas|Courier|Menlo|Monaco|Lucida Console|.* (?:Mono|Code)\b")
_APART = ("p", "br", "cr", "tab", "fldChar", "fldSimple", "oMath", "drawing")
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


def outline(content: bytes, job: Job) -> Outline:
    """Also reads the text of charts, diagrams, watermarks, tooltips and lists of choices, which is not translated."""
    with office.opened(content, job, "Word") as archive:
        for name in filter(_PARTS_SEEN.fullmatch, archive.namelist()):
            yield from _outline_of(parsed(archive.read(name).decode("utf-8-sig"), job), name)


def _outline_of(element: Element, part: str) -> Outline:
    if element.name == "p":
        yield _shown(element)
        yield part, *sorted({_look(run) for run in element.outermost("r") if re.search(r"\w", _shown(run))} - {""})
    yield from (_value(element, x) or element.attrib.get(x, "") for x in _SHOWN_ATTRIBUTES.get(element.name, ()))
    if element.name not in ("r", "t", "rPr", "proofErr", *_AS_TEXT):
        yield part, element.tag, element.text.strip()
    for child in element if element.name != "rPr" else ():
        yield from _outline_of(child, part)


class _Part:
    def __init__(self, source: str, job: Job, name: str) -> None:
        self._source, self._job, self._name, self._numbers = source, job, name, count(1)
        self._root = parsed(source, job)
        self._w, self._place = self._root.prefix, name
        self._written: dict[Element, str] = {}
        in_code_fonts = sum(len(run.all_text()) for run in self._root.outermost("r") if _has_a_code_font(run))
        self._has_prose_fonts = 2 * in_code_fonts < len(self._root.all_text())

    def rewritten(self) -> str:
        return self._source[: self._root.start] + self._with_paragraphs(self._root) + self._source[self._root.end :]

    def _with_paragraphs(self, element: Element) -> str:
        """Returns the XML of `element` with its paragraphs translated. Those of a text box are inside a paragraph."""
        found = [x for x in element.outermost("p", "docPr") if x.name != "p" or (x.prefix == self._w and x.children)]
        edits = [Edit(x.start - element.start, x.end - element.start, self._paragraph(x)) for x in found]
        return edited(element.raw, edits)

    def _paragraph(self, paragraph: Element) -> str:
        if paragraph.name == "docPr":  # a picture's description
            given = {name: paragraph.attrib[name] for name in _DESCRIPTIONS if name in paragraph.attrib}
            found = {name: self._job.translate(text, f"{self._name}, a picture") for name, text in given.items()}
            inner = self._source[paragraph.inner_start : paragraph.inner_end]
            return f"{paragraph.start_tag(**found)}{inner}</{paragraph.tag}>"
        if paragraph not in self._written:
            self._written[paragraph] = self._translated(paragraph) or self._with_paragraphs(paragraph)
        return self._written[paragraph]

    def _translated(self, paragraph: Element) -> str | None:
        place, lengths = f"{self._name}, paragraph {next(self._numbers)}", Counter[str]()
        styles: dict[str, _Style] = {}
        for run in paragraph.outermost("r"):
            style = styles.setdefault((style := self._style(run)).look, style)
            lengths[style.look] += sum(len(child.text) for child in run.children if child.name == "t")
        self._place = place
        if not lengths.total() or (self._is_code(paragraph) and self._kept([paragraph], "it is code")):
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
            elif element.name == "r" and element.child("t") and self._is_code(element):
                unit.word(self._kept([element], "it is code"))
            elif element.name == "r":
                style = self._style(element)
                for child in (child for child in element.children if child.name != "rPr"):
                    if child.name == "t" or child.name in _AS_TEXT:
                        change_to(style)
                        unit.prose(_AS_TEXT.get(child.name, child.text))
                    else:
                        is_break = child.name in ("br", "cr", "tab", "ptab", "fldChar")
                        raw, is_plain = self._run(style, self._with_paragraphs(child)), not child.attrib
                        unit.line_break(raw, may_wrap=child.name == "br" and is_plain) if is_break else unit.lone(raw)
            elif element.name != "proofErr":  # which marks a slip in words that are about to go
                is_word = element.name in ("fldSimple", "oMath", "oMathPara")
                unit.word(self._kept([element], _COMPUTED)) if is_word else unit.lone(self._with_paragraphs(element))
        change_to(usual)

    def _add_container(self, unit: Unit, element: Element, usual: _Style) -> None:
        inner = element.child("sdtContent") or element
        if not (body := [child for child in inner.children if not child.name.endswith("Pr")]):
            unit.lone(element.raw)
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
            unit.closes(runs[0], runs[-1].raw)
        else:
            unit.word(self._kept(runs, _COMPUTED))

    def _kept(self, elements: list[Element], reason: str) -> str:
        self._job.keep(self._place, "".join(map(_shown, elements)), reason)
        return self._source[elements[0].start : elements[-1].end]

    def _style(self, run: Element) -> _Style:
        return _Style(_look(run), found.raw if (found := run.child("rPr")) else "")

    def _is_code(self, element: Element) -> bool:
        """Returns whether a paragraph or a run has a style for code, or a font for it in a document that has others."""
        found = element.child(f"{element.name}Pr") or ()
        has_the_style = any(x.name.endswith("Style") and _CODE_STYLE.fullmatch(_value(x, "val")) for x in found)
        return has_the_style or (self._has_prose_fonts and _has_a_code_font(element))

    def _run(self, style: _Style, content: str) -> str:
        return f"<{self._w}r>{style.properties}{content}</{self._w}r>"


def _look(run: Element) -> str:
    found = []
    for setting in run.child("rPr") or ():
        values = {name: x for name, x in setting.attrib.items() if name.rpartition(":")[2] not in _INVISIBLE}
        if setting.name not in _INVISIBLE and (values or setting.name != "rFonts"):
            found.append(f"{setting.name} {sorted(values.items())}")
    return " ".join(sorted(found))


def _has_a_code_font(run: Element) -> bool:
    return any(_CODE_FONT.match(_value(x, "ascii")) for x in run.child("rPr") or ())


def _value(element: Element, name: str) -> str:
    return element.attrib.get(element.prefix + name, "")


def _shown(element: Element) -> str:
    """Returns the text that a reader sees, with a space for anything else in a run."""
    if element.name == "t" or element.name in _AS_TEXT:
        return _AS_TEXT.get(element.name, element.text)
    inner = "".join(_shown(child) for child in element if not child.name.endswith(("Pr", "moveFrom")))
    return f" {inner} " if element.name in _APART else inner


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
    return _value(marks[0], "fldCharType") if len(marks) == 1 else ""
