"""Translates XLIFF 1.2 and 2. Units without a translation get one, marked for review, and all else stays."""

import re
from collections.abc import Iterator
from functools import partial

from attn_jax.corpus.formats import xliff
from attn_jax.errors import UserError
from attn_jax.text.languages import is_same_language
from attn_jax.translation.documents import messages
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.units import Unit, joined
from attn_jax.translation.documents.xml_tree import Element, escaped, parsed

_FOR_REVIEW_IN_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
_FOR_REVIEW_IN_2 = {"state": "translated", "subState": "mt:needs-review"}


def rewritten(source: str, job: Job) -> str:
    root, language = parsed(source, job), job.needed_target_lang()
    if root.name != "xliff":
        raise job.refusal(root.start, f"it starts with <{root.tag}>, and not <xliff>. Give an XLIFF file.")
    is_version_2, edits = root.attrib.get("version", "1").startswith("2"), []
    attribute = "trgLang" if is_version_2 else "target-language"
    for part in [root] if is_version_2 else root.outermost("file"):
        segments, stated = list(_segments(part)), part.attrib.get(attribute, "")
        if not is_same_language(stated, language):
            if stated and any(_is_translated(segment) for segment in segments):
                raise UserError(
                    f"{job.name} holds translations into {stated}, not {language}. Give --target-lang {stated}."
                )
            edits.append(Edit(part.start, part.inner_start, part.start_tag(**{attribute: language})))
        edits += [edit for x in segments for edit in _fill_target(x, source, job, is_version_2=is_version_2)]
    return edited(source, edits) if job.has_changed else source


def outline(source: str, job: Job) -> Outline:
    for number, (_, original, _, target) in enumerate(_segments(parsed(source, job))):
        yield number, original and original.raw
        if original and not (target and (target.text or target.children)):
            yield " ".join([original.text, *(child.tail for child in original.children)])


def _segments(parent: Element, translate: str = "yes") -> Iterator[xliff.Segment]:
    translate = parent.attrib.get("translate", translate)
    for child in parent.children:
        yield from (xliff.segments if child.name in xliff.UNITS else _segments)(child, translate)


def _is_translated(segment: xliff.Segment) -> bool:
    """Returns whether the target has text, other than the source, with which some tools start it."""
    element, source, _, target = segment
    if source is None or target is None or not target.all_text().strip():
        return False
    return xliff.is_begun(element, target) or source.all_text().strip() not in target.all_text()


def _fill_target(segment: xliff.Segment, source: str, job: Job, *, is_version_2: bool) -> Iterator[Edit]:
    element, original, target = segment.element, segment.seg_source or segment.source, segment.target
    if original is None or original.inner_start == original.inner_end:
        return
    keeps_space = is_version_2 or "preserve" in (x.attrib.get("xml:space") for x in (element, original))
    translated = partial(_translate_content, source=source, job=job, keeps_space=keeps_space)
    if _is_translated(segment):
        # A tool that cuts units into sentences may have left some of them empty.
        originals, marks = xliff.sentences(original), xliff.sentences(target)
        empty = {key: x for key, x in marks.items() if key and key in originals and not (x.children or x.text)}
        for key, mark in empty.items():
            yield Edit(mark.start, mark.end, f"{mark.start_tag()}{translated(originals[key])}</{mark.tag}>")
        if empty:
            yield Edit(target.start, target.inner_start, target.start_tag(**_FOR_REVIEW_IN_1))
        elif xliff.is_begun(element, target):
            job.keep(job.place(original.start), original.all_text(), "it has a translation")
        else:
            job.doubt(
                job.place(original.start), original.all_text(), "it is marked as new, but has a text, which stays"
            )
        return

    lacking, text = job.lacking, translated(original)
    if job.lacking > lacking:
        return
    state, name = {} if is_version_2 else _FOR_REVIEW_IN_1, f"{original.prefix}target"
    if is_version_2:
        yield Edit(element.start, element.inner_start, element.start_tag(**_FOR_REVIEW_IN_2))
    if target is not None:
        yield Edit(target.start, target.end, f"{target.start_tag(**state)}{text}</{name}>")
    else:
        before = source[element.inner_start : original.start]
        indent, attributes = before[len(before.rstrip()) :], "".join(f' {key}="{x}"' for key, x in state.items())
        yield Edit(original.end, original.end, f"{indent}<{name}{attributes}>{text}</{name}>")


def _translate_content(original: Element, *, source: str, job: Job, keeps_space: bool) -> str:
    unit = Unit()
    _add_content(unit, original, source, keeps_space)
    pieces = unit.translated(job, job.place(original.start), partial(messages.translated, job=job))
    return source[original.inner_start : original.inner_end] if pieces is None else joined(pieces, escaped)


def _add_content(unit: Unit, parent: Element, source: str, keeps_space: bool) -> None:
    def prose(text: str) -> None:
        text = text if keeps_space else re.sub(r"\n[ \t]+", " ", text)  # an indented line is only wrapped
        unit.prose(text, escaped(text))

    prose(parent.text)
    for child in parent.children:
        given, raw = child.attrib, child.raw
        name = given.get("startRef") or given.get("rid") or given.get("id", "")
        is_copied = given.get("translate") == "no" or given.get("mtype") == "protected"
        if child.name in ("g", "pc", "mrk") and not is_copied and child.inner_end < child.end:
            tags = source[child.start : child.inner_start], source[child.inner_end : child.end]
            unit.line_break(tags[0]) if given.get("mtype") == "seg" else unit.opens(child, tags[0])
            _add_content(unit, child, source, keeps_space)
            unit.line_break(tags[1]) if given.get("mtype") == "seg" else unit.closes(child, tags[1])
        elif child.name in (*xliff.OPENING_CODES, "sm") or name.startswith("START_"):  # the latter is Angular's
            unit.opens(re.sub(r"^START_(.*?)(_\d+)?$", r"\1", name), raw)
        elif child.name in (*xliff.CLOSING_CODES, "em") or name.startswith("CLOSE_"):
            unit.closes(name.removeprefix("CLOSE_"), raw)
        elif given.get("ctype") == "lb" or given.get("subType") == "xlf:lb":
            unit.line_break(raw)
        else:
            (unit.word if is_copied or child.name in ("x", "ph") else unit.lone)(raw)
        prose(child.tail)
