"""Translates SRT, WebVTT and ASS. Speech is joined into sentences, translated, and spread over its lines again."""

import html
import re
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import regex

from attn_jax.errors import UserError
from attn_jax.text.languages import UNSPACED_LETTERS
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.units import Unit, joined

_TIME = r"(?:\d+:)?\d+:\d+(?:[.,]\d+)?"
_TIMING = re.compile(rf"\s*({_TIME})\s*-->\s*({_TIME})")
_TAG = r"<[/A-Za-z\d][^<>]*>|\{[^{}]*\}"
_UNSPOKEN = rf"(?:{_TAG}|[\s\p{{Cf}}]|&lrm;|&rlm;)*+"
_TURN = r"[-\u2013\u2014\u266a\u266b>]|&gt;|\p{Lu}[\p{Lu}\d .']{1,24}:(?=\s)"  # a dash, a note, or a speaker
_LEAD = regex.compile(rf"(?P<turn>(?:{_UNSPOKEN}(?:{_TURN}))*+){_UNSPOKEN}")
_TRAIL = regex.compile(rf"(?r)(?:{_TAG}|[\s\u266a\u266b])*")
_ENDS_A_SENTENCE = regex.compile(r"[\p{STerm}\u2026][\p{Pf}\p{Pi}\"']*$|[)\]]$")
_CUT = regex.compile(rf" +|(?<=[{UNSPACED_LETTERS}\u3001\u3002\uff0c])(?=[{UNSPACED_LETTERS}])")
_ASS_LINE = re.compile(r"(?:\{[^{}]*+\}|\\(?![Nn])|(?<!\\)[Nn]|[^\\Nn])++")  # up to a \N or \n
_LONGEST_PAUSE, _MOST_LINES = 2.0, 8  # within one sentence; the pause is in seconds


class _Cue(NamedTuple):
    start: float  # in seconds
    end: float
    lines: list[tuple[int, int]]
    voice: str = ""


class _Line(NamedTuple):
    """The spoken part of a cue's line, without the tags, dashes and speaker's name around it."""

    start: int
    end: int
    cue: _Cue
    starts_anew: bool
    has_tags: bool  # among its words


def rewritten_srt(source: str, job: Job) -> str:
    return _rewritten(source, job, _cues(source), str, str)


def rewritten_vtt(source: str, job: Job) -> str:
    return _rewritten(source, job, _cues(source), html.unescape, lambda text: html.escape(text, quote=False))


def rewritten_ass(source: str, job: Job) -> str:
    return _rewritten(
        source, job, _dialogues(source), lambda raw: raw.replace("\\h", " "), lambda text: re.sub(r"[{}\\]", "", text)
    )


def _rewritten(source: str, job: Job, cues: list[_Cue], read: Callable[[str], str], write: Callable[[str], str]) -> str:
    if not cues and source.strip() and not source.startswith(("WEBVTT", "[Script Info]")):
        raise UserError(f"{job.name} has no cues with times. Check the file, or give --format lines.")
    edits = []
    for group in _groups([line for cue in cues for line in _lines(source, cue)], source):
        unit = Unit()
        for line in group:
            _add(unit, " " * bool(unit.pieces) + source[line.start : line.end], read)
        if (pieces := unit.translated(job, job.place(group[0].start))) is None:
            continue
        # Spaces in tags are hidden, so that no cut falls there.
        text = "".join(joined([x], write) if x.use is None else x.raw.replace(" ", "\0") for x in pieces)
        parts = [part.replace("\0", " ") for part in _distribute(text, [line.end - line.start for line in group])]
        for at, line in enumerate(group):
            if at < len(parts) or line.cue is not group[at - 1].cue:  # with too few words, the last stay on show
                edits.append(Edit(line.start, line.end, parts[min(at, len(parts) - 1)]))
            else:
                between = source[group[at - 1].end : line.start]
                edits.append(Edit(group[at - 1].end, line.end, "".join(re.findall(_TAG, between))))
    return edited(source, edits)


def _cues(source: str) -> list[_Cue]:
    """Parses SRT or WebVTT. A cue is the lines after a pair of times, up to a blank line or the next cue's number."""
    lines = list(re.finditer(r"([^\r\n]*)(?:\r\n?|\n|$)", source))
    cues: list[_Cue] = []
    is_in_a_cue = False
    for line, following in pairwise([*lines, lines[-1]]):
        if times := _TIMING.match(line[1]):
            cues.append(_Cue(_seconds(times[1]), _seconds(times[2]), []))
            is_in_a_cue = True
        elif not line[1].strip() or (line[1].strip().isdecimal() and _TIMING.match(following[1])):
            is_in_a_cue = False
        elif is_in_a_cue:
            cues[-1].lines.append(line.span(1))
    return cues


def _dialogues(source: str) -> list[_Cue]:
    """Parses ASS, where the text is the last field of a dialogue. Drawings are skipped."""
    names, cues = ["layer", "start", "end", "style", "name", "", "", "", "", "text"], []
    for line in re.finditer(r"(?<![^\r\n])(Format|Dialogue):([^\r\n]*)", source):
        if line[1] == "Format":
            names = [*(name.strip().lower() for name in line[2].split(",")[:-1]), "text"]
            continue
        fields = dict(zip(names, line[2].split(",", len(names) - 1), strict=False))
        if (text := fields.get("text")) and not re.search(r"\\p[1-9]", text):
            lines = [x.span() for x in _ASS_LINE.finditer(source, line.end() - len(text), line.end())]
            voice = f"{fields.get('style')} {fields.get('name')}"
            cues.append(_Cue(_seconds(fields.get("start", "")), _seconds(fields.get("end", "")), lines, voice))
    return cues


def _seconds(time: str) -> float:
    parts = re.findall(r"\d+(?:\.\d+)?", time.replace(",", "."))
    return sum(float(part) * 60**at for at, part in enumerate(parts[:-4:-1]))


def _lines(source: str, cue: _Cue) -> Iterator[_Line]:
    for start, end in cue.lines:
        lead: Any = _LEAD.match(source, start, end)
        first, last = lead.end(), _TRAIL.match(source, lead.end(), end).start()  # type: ignore[union-attr]
        starts_anew = bool(lead["turn"]) or "<v" in lead[0] or source[first : first + 1] in "[("
        if has_tags := bool(re.search(_TAG, source[first:last])):  # then those at its edges may pair up with them
            first, last = lead.end("turn") if lead["turn"] else start, end
        if first < last:
            yield _Line(first, last, cue, starts_anew, has_tags)


def _groups(lines: list[_Line], source: str) -> list[list[_Line]]:
    """Groups the lines that one sentence runs through. A tag among the words must stay in its cue."""
    groups = [[line] for line in lines[:1]]
    for last, line in pairwise(lines):
        group = groups[-1]
        follows = -0.1 <= line.cue.start - last.cue.end <= _LONGEST_PAUSE and line.cue.voice == last.cue.voice
        may_join = line.cue is last.cue or (follows and not any(x.has_tags for x in (*group, line)))
        may_join &= not (line.has_tags and group[0].cue is not line.cue)
        has_ended = _ENDS_A_SENTENCE.search(re.sub(_TAG, "", source[last.start : last.end]).rstrip())
        if has_ended or line.starts_anew or not may_join or len(group) == _MOST_LINES:
            groups.append([])
        groups[-1].append(line)
    return groups


def _add(unit: Unit, raw: str, read: Callable[[str], str]) -> None:
    for index, part in enumerate(re.split(f"({_TAG})", raw)):
        if index % 2 == 0:
            unit.prose(read(part), part)
        elif tag := re.match(r"<(/?)([A-Za-z]+)|\{\\([ibus])([01])\}", part):
            (unit.closes if tag[1] or tag[4] == "0" else unit.opens)((tag[2] or tag[3]).lower(), part)
        else:
            unit.lone(part)


def _distribute(text: str, lengths: list[int]) -> list[str]:
    """Cuts `text` in proportion to `lengths`, preferably after punctuation. Too few words give fewer parts."""
    text = re.sub(" +", " ", text).strip()
    cuts, parts, start = list(_CUT.finditer(text)), [], 0
    for done, share in enumerate(list(accumulate(lengths))[:-1], 1):
        if not cuts:
            break
        ideal, still_needed = len(text) * share / sum(lengths), len(lengths) - 1 - done
        allowed = cuts[: max(1, len(cuts) - still_needed)]
        cut = min(
            allowed, key=lambda cut: abs(cut.start() - ideal) - 8 * (text[cut.start() - 1] in ",;:.!?\u3001\uff0c")
        )
        parts.append(text[start : cut.start()])
        start, cuts = cut.end(), cuts[cuts.index(cut) + 1 :]
    return [*parts, text[start:]]
