"""Translates SRT, WebVTT and ASS. Speech is joined into sentences, translated, and spread over its lines again."""

import html
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import regex

from attn_jax.errors import UserError
from attn_jax.text.languages import runs_on
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.units import Unit, joined
from attn_jax.translation.sentences.spans import SPEAKER, Use
from attn_jax.translation.sentences.words import is_in_capitals

_TIME = r"(?:\d+:)?\d+:\d+(?:[.,]\d+)?"
_TIMING = re.compile(rf"\s*({_TIME})\s*-->\s*({_TIME})")
_BLANK_LINES = re.compile(r"(?:\r\n?+|\n){2,}")
_TAG = r"<[/A-Za-z\d][^<>]*>|\{[^{}]*\}"
_UNSPOKEN = rf"(?:{_TAG}|[\s\p{{Cf}}]|&lrm;|&rlm;)*+"
# A dash, a note, or a speaker.
_TURN = rf"[-\u2013\u2014\u266a\u266b>]|&gt;|\p{{Lu}}[\p{{Lu}}\d .']{{1,24}}:(?=\s)|{SPEAKER}(?= +\p{{L}})"
_LEAD = regex.compile(rf"(?P<turn>(?:{_UNSPOKEN}(?:{_TURN}) *)*+){_UNSPOKEN}")
_TRAIL = regex.compile(rf"(?r)(?:{_TAG}|[\s\u266a\u266b])*")
_ASS_EVENT = re.compile(r"(?i)(?<![^\r\n])[ \t]*+(?:Format *:([^\r\n]*?)\btext\b|Dialogue *:([^\r\n]*))")
_ASS_LINE = re.compile(r"(?:\{[^{}]*+\}|\\(?![Nn])|(?<!\\)[Nn]|[^\\Nn])++")  # up to a \N or \n
_ASS_STYLE = re.compile(r"\\(\d?[ca](?![a-z])|alpha|fn|fs|[ibus](?![a-z])|r)")
_LONGEST_PAUSE, _MOST_LINES = 2.0, 8  # within one sentence; the pause is in seconds


class _Cue(NamedTuple):
    start: float  # in seconds
    end: float
    lines: list[tuple[int, int]]
    voice: str = ""
    unread: str = ""  # a damaged line, in which the text cannot be told from the other fields


class _Line(NamedTuple):
    """The spoken part of a cue's line, without the tags, dashes and speaker's name around it."""

    start: int
    end: int
    cue: _Cue
    starts_anew: bool
    has_tags: bool  # among its words


class Format(NamedTuple):
    cues: Callable[[str], list[_Cue]]
    read: Callable[[str], str] = str
    write: Callable[[str], str] = str

    def rewritten(self, source: str, job: Job) -> str:
        if not (cues := self.cues(source)) and source.strip() and not source.startswith(("WEBVTT", "[Script Info]")):
            raise UserError(f"{job.name} has no cues with times. Check the file, or give --format lines.")
        edits = []
        for group in _groups([line for cue in cues for line in _lines(source, cue, job)], source, job):
            unit = _unit_of([source[line.start : line.end] for line in group], self.read)
            if (pieces := unit.translated(job, job.place(group[0].start))) is None:
                continue
            parts = [joined(list(x), self.write).strip() for _, x in groupby(pieces, lambda x: x.use == Use.WRAP)]
            parts = list(filter(None, parts))
            for at, line in enumerate(group):
                if at < len(parts) or line.cue is not group[at - 1].cue:  # with too few words, the last stay on show
                    edits.append(Edit(line.start, line.end, parts[min(at, len(parts) - 1)]))
                else:
                    between = source[group[at - 1].end : line.start]
                    edits.append(Edit(group[at - 1].end, line.end, "".join(re.findall(_TAG, between))))
        return edited(source, edits)

    def outline(self, source: str, _: Job) -> Outline:
        for number, cue in enumerate(self.cues(source)):
            text = " ".join(source[start:end] for start, end in cue.lines)
            yield number, cue.start, cue.end, cue.voice, *sorted(re.findall(_TAG, text))
            yield from (self.read(re.sub(_TAG, "", text)), self.read(re.sub(_TAG, " ", text)), cue.unread)
        for block in _BLANK_LINES.split(source) if self.cues is not _dialogues else ():
            if "-->" not in block and not block.startswith(("WEBVTT", "NOTE", "STYLE", "REGION")):
                yield block  # a player may show it


def _cues(source: str) -> list[_Cue]:
    """Parses SRT or WebVTT. A cue is the lines after a pair of times, up to an empty line or the next cue's name."""
    lines = list(re.finditer(r"([^\r\n]*)(?:\r\n?|\n|$)", source))
    cues: list[_Cue] = []
    is_in_a_cue = was_blank = False
    for line, following in pairwise([*lines, lines[-1]]):
        text = line[1].strip()
        if times := _TIMING.match(text):
            cues.append(_Cue(_seconds(times[1]), _seconds(times[2]), []))
            is_in_a_cue = True
        elif not line[1] or ((text.isdecimal() or was_blank) and _TIMING.match(following[1])):
            is_in_a_cue = not line[1] and is_in_a_cue and not source.startswith("WEBVTT")  # SRT's text may go on
        elif is_in_a_cue:
            cues[-1].lines.append(line.span(1))
        was_blank = not text
    return cues


def _dialogues(source: str) -> list[_Cue]:
    """Parses ASS, where the text is the last field of a dialogue. Drawings are skipped."""
    names, cues = ["layer", "start", "end", "style", "name", "", "", "", "", "text"], []
    for line in _ASS_EVENT.finditer(source):
        if line[2] is None:
            names = [*(name.strip().lower() for name in line[1].split(",")[:-1]), "text"]
            continue
        fields = dict(zip(names, line[2].split(",", len(names) - 1), strict=False))
        if (text := fields.get("text")) is None:
            cues.append(_Cue(0, 0, [], unread=line[2]))
        elif text and not re.search(r"\\p[1-9]", text):
            lines = [x.span() for x in _ASS_LINE.finditer(source, line.end() - len(text), line.end())]
            voice = f"{fields.get('style')} {fields.get('name')}"
            cues.append(_Cue(_seconds(fields.get("start", "")), _seconds(fields.get("end", "")), lines, voice))
    return cues


def _seconds(time: str) -> float:
    parts = re.findall(r"\d+(?:\.\d+)?", time.replace(",", "."))
    return sum(float(part) * 60**at for at, part in enumerate(parts[:-4:-1]))


def _lines(source: str, cue: _Cue, job: Job) -> Iterator[_Line]:
    for start, end in cue.lines:
        lead: Any = _LEAD.match(source, start, end)
        first, last = lead.end(), _TRAIL.match(source, lead.end(), end).start()  # type: ignore[union-attr]
        job.keep(job.place(start), re.sub(rf"{_TAG}|&\w+;", "", lead["turn"]), "it is a speaker's name")
        starts_anew = bool(lead["turn"]) or "<v" in lead[0] or source[first : first + 1] in "[("
        if has_tags := bool(re.search(_TAG, source[first:last])):  # then those at its edges may pair up with them
            first, last = lead.end("turn") if lead["turn"] else start, end
        if first < last:
            yield _Line(first, last, cue, starts_anew, has_tags)


def _groups(lines: list[_Line], source: str, job: Job) -> list[list[_Line]]:
    """Groups the lines that one sentence runs through. A tag among the words must stay in its cue."""
    groups = [[line] for line in lines[:1]]
    for last, line in pairwise(lines):
        group = groups[-1]
        follows = -0.1 <= line.cue.start - last.cue.end <= _LONGEST_PAUSE and line.cue.voice == last.cue.voice
        may_join = line.cue is last.cue or (follows and not any(x.has_tags for x in (*group, line)))
        may_join &= not (line.has_tags and group[0].cue is not line.cue)
        may_join &= not (line.cue is last.cue and _BLANK_LINES.search(source, last.end, line.start))
        before, after = (re.sub(_TAG, "", source[x.start : x.end]).strip() for x in (last, line))
        is_a_sign = is_in_capitals(before) != is_in_capitals(after) and " " in before and " " in after
        has_ended = is_a_sign or before.endswith((")", "]")) or not runs_on(before, after, job.source_lang or "")
        if has_ended or line.starts_anew or not may_join or len(group) == _MOST_LINES:
            groups.append([])
        groups[-1].append(line)
    return groups


def _unit_of(lines: list[str], read: Callable[[str], str]) -> Unit:
    unit, styles = Unit(), list[object]()
    for line in lines:
        if unit.pieces:
            unit.wrap()
        for index, part in enumerate(re.split(f"({_TAG})", line)):
            if index % 2 == 0:
                unit.prose(read(part), part)
            elif tag := re.match(r"<(/?)([A-Za-z]+)", part):
                (unit.closes if tag[1] else unit.opens)(tag[2].lower(), part)
            elif not (names := frozenset(_ASS_STYLE.findall(part))):
                unit.lone(part)
            elif styles and names in (styles[-1], {"r"}):  # a style lasts until it is set again, or all are reset
                unit.closes(styles.pop(), part)
            else:
                styles.append(names)
                unit.opens(names, part)
    return unit


SRT, VTT = Format(_cues), Format(_cues, html.unescape, partial(html.escape, quote=False))
ASS = Format(_dialogues, lambda raw: raw.replace("\\h", " "), partial(re.sub, r"[{}\\]", ""))
