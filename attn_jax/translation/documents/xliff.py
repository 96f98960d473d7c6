"""XLIFF 1.2 and 2. Units without a translation get one, marked for review, and all else stays."""

import re
from collections.abc import Iterator
from functools import partial

from attn_jax.errors import UserError
from attn_jax.text.languages import standard_code
from attn_jax.translation.documents import messages
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.units import Unit, joined
from attn_jax.translation.documents.xml_tree import Element, escaped, parsed

_UNTRANSLATED = ("new", "needs-translation", "initial")
_FOR_REVIEW_IN_1 = {"state": "needs-review-translation", "state_qualifier": "mt-suggestion"}
_FOR_REVIEW_IN_2 = {"state": "translated", "subState": "mt:needs-review"}


def rewritten(source: str, job: Job) -> str:
    root, language = parsed(source, job), job.needed_target_lang()
    if root.name != "xliff":
        raise job.refusal(root.start, f"it starts with <{root.tag}>, and not <xliff>. Give an XLIFF file.")
    is_version_2, edits = root.attributes.get("version", "1").startswith("2"), []
    attribute = "trgLang" if is_version_2 else "target-language"
    for part in [root] if is_version_2 else root.outermost("file"):
        segments, stated = list(_segments(part)), part.attributes.get(attribute, "")
        if standard_code(stated)[0] != standard_code(language)[0]:
            if stated and any(_is_translated(segment) for segment in segments):
                raise UserError(
                    f"{job.name} holds translations into {stated}, not {language}. Give --target-lang {stated}."
                )
            edits.append(Edit(part.start, part.inner_start, part.start_tag(source, **{attribute: language})))
        edits += [edit for segment in segments for edit in _filled(segment, source, job, is_version_2=is_version_2)]
    return edited(source, edits) if job.has_changed else source


def _segments(parent: Element) -> Iterator[Element]:
    for child in parent.children:
        if child.attributes.get("translate") != "no":
            yield from [child] if child.name in ("trans-unit", "segment") else _segments(child)


def _is_translated(segment: Element) -> bool:
    """Some tools start each target as a copy of its source."""
    source, target = segment.child("source"), segment.child("target")
    if source is None or target is None or not target.all_text().strip():
        return False
    is_new = target.attributes.get("state", segment.attributes.get("state")) in _UNTRANSLATED
    return not (is_new and target.all_text() == source.all_text())


def _filled(segment: Element, source: str, job: Job, *, is_version_2: bool) -> Iterator[Edit]:
    original, target = segment.child("seg-source") or segment.child("source"), segment.child("target")
    if original is None or original.inner_start == original.inner_end:
        return
    keeps_space = is_version_2 or "preserve" in (x.attributes.get("xml:space") for x in (segment, original))
    translated = partial(_translated, source=source, job=job, keeps_space=keeps_space)
    if target is not None and _is_translated(segment):
        # A tool that cuts units into sentences may have left some of them empty.
        sentences = {mark.attributes.get("mid"): mark for mark in original.outermost("mrk")}
        empty = [
            x
            for x in target.outermost("mrk")
            if not (x.children or x.text) and x.attributes.get("mid") in sentences.keys() - {None}
        ]
        for mark in empty:
            yield Edit(
                mark.start,
                mark.end,
                f"{mark.start_tag(source)}{translated(sentences[mark.attributes['mid']])}</{mark.tag}>",
            )
        if empty:
            yield Edit(target.start, target.inner_start, target.start_tag(source, **_FOR_REVIEW_IN_1))
        return

    state, name = {} if is_version_2 else _FOR_REVIEW_IN_1, f"{original.prefix}target"
    if is_version_2:
        yield Edit(segment.start, segment.inner_start, segment.start_tag(source, **_FOR_REVIEW_IN_2))
    if target is not None:
        yield Edit(target.start, target.end, f"{target.start_tag(source, **state)}{translated(original)}</{name}>")
    else:
        before = source[segment.inner_start : original.start]
        start_tag = Element(name, {}, 0, len(name) + 2).start_tag(f"<{name}>", **state)
        yield Edit(
            original.end, original.end, f"{before[len(before.rstrip()) :]}{start_tag}{translated(original)}</{name}>"
        )


def _translated(original: Element, *, source: str, job: Job, keeps_space: bool) -> str:
    unit = Unit()
    _add(unit, original, source, keeps_space)
    pieces = unit.translated(job, job.place(original.start), partial(messages.translated, job=job))
    return source[original.inner_start : original.inner_end] if pieces is None else joined(pieces, escaped)


def _add(unit: Unit, parent: Element, source: str, keeps_space: bool) -> None:
    def prose(text: str) -> None:
        text = text if keeps_space else re.sub(r"\n[ \t]+", " ", text)  # an indented line is only wrapped
        unit.prose(text, escaped(text))

    prose(parent.text)
    for child in parent.children:
        given, raw = child.attributes, child.raw(source)
        name = given.get("startRef") or given.get("rid") or given.get("id", "")
        is_copied = given.get("translate") == "no" or given.get("mtype") == "protected"
        if child.name in ("g", "pc", "mrk") and not is_copied and child.inner_end < child.end:
            tags = source[child.start : child.inner_start], source[child.inner_end : child.end]
            unit.line_break(tags[0]) if given.get("mtype") == "seg" else unit.opens(child, tags[0])
            _add(unit, child, source, keeps_space)
            unit.line_break(tags[1]) if given.get("mtype") == "seg" else unit.closes(child, tags[1])
        elif child.name in ("bx", "bpt", "sc", "sm") or name.startswith("START_"):  # the latter is Angular's
            unit.opens(re.sub(r"^START_(.*?)(_\d+)?$", r"\1", name), raw)
        elif child.name in ("ex", "ept", "ec", "em") or name.startswith("CLOSE_"):
            unit.closes(name.removeprefix("CLOSE_"), raw)
        elif given.get("ctype") == "lb" or given.get("subType") == "xlf:lb":
            unit.line_break(raw)
        else:
            (unit.word if is_copied or child.name in ("x", "ph") else unit.lone)(raw)
        prose(child.tail)
