"""Translates CommonMark and GitHub's Markdown. The blocks stay where they are, and the text in each is replaced."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import regex
import yaml
from markdown_it import MarkdownIt
from markdown_it.token import Token

from attn_jax.errors import UserError
from attn_jax.translation.documents import catalogues, html
from attn_jax.translation.documents.job import DEEPEST, Edit, Job, edited
from attn_jax.translation.documents.units import Piece, Unit
from attn_jax.translation.sentences.spans import Use

_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*(?:\r\n?|\n)(?=[\w#\"'\[])(.*?)^(?:\1|\.\.\.)[ \t]*\r?$", re.DOTALL | re.MULTILINE
)
_PROSE_IN_FRONT_MATTER = ("title", "subtitle", "description", "summary", "excerpt")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_BREAK = re.compile(r"[ \t]*\\?\n[ \t]*")
# What common extensions add: a task's box, an alert, a footnote, a heading's id, a fence of colons, and mathematics.
_EXTENSION = re.compile(
    r"(^\[[ xX]\](?= )|^\[!\w+\]|^:::+ ?\w*|^(?:!!!|\?\?\?).*|\[\^[^\s\[\]]+\]:?"
    r"|\{[#.:][^{}]*\}$)|(\$(?=\S)[^$]*[^\s$]\$(?!\d))"
)
_OPENS_A_LINE = re.compile(r":::|\[\^[^\s\[\]]+\]:")
_TITLE = re.compile(r"""(?<=\s)(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\((?:[^()\\]|\\.)*+\))(?=\s*\)?\s*$)""")
_SPECIAL = re.compile(r"[\\`*~\[\]<]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|!$")
# Matches where a backslash must go, so that a line does not start a list, heading, quotation or fence.
_STARTS_A_BLOCK = regex.compile(r"^\s*\K(?=[-+*](?: |$)|[#>]|---|===|```|~~~)|^\s*\d+\K(?=[.)] )")


def rewritten(source: str, job: Job) -> str:
    edits, body_start = [], 0
    if front := _FRONT_MATTER.match(source):
        body_start = front.end()
        if front[1] == "---":
            with suppress(yaml.YAMLError, UserError):  # front matter that is not YAML is left alone
                edits = list(catalogues.yaml_edits(front[2], job, front.start(2), _PROSE_IN_FRONT_MATTER))
    lines = [line.span() for line in _LINE.finditer(source, body_start)]
    references: dict[str, Any] = {}
    tokens = _parser("blocks").parse(source[body_start:], references)

    done = 0  # in a table's row, where the last cell ended
    for index, token in enumerate(tokens):
        if not token.map:
            continue
        start, end = lines[token.map[0]][0], lines[token.map[1] - 1][1]
        job.check_depth(token.level + 4, start)  # the parser gives up in silence a little deeper
        if token.type == "definition":
            edits.append(Edit(start, end, _with_title(source[start:end], token.meta["title"], job, job.place(start))))
        elif token.type == "html_block" and token.level == 0:
            edits.append(Edit(start, end, html.rewritten(source[start:end], job, start)))
        elif token.type == "inline" and token.content and not token.content.startswith("$$"):
            is_cell = tokens[index - 1].type in ("th_open", "td_open")
            places = _cell_offsets(token, source, max(start, done), end) if is_cell else _offsets(token, source, lines)
            if places:
                done = places[-1]
                text = _Inline(token.content, source, places, references, job, is_cell=is_cell).written()
                edits.append(Edit(places[0], places[-1], text))
    return edited(source, edits)


def _offsets(token: Token, source: str, lines: list[tuple[int, int]]) -> list[int]:
    """Returns the offset in `source` of each character of a block's text, which lacks line prefixes, and of its end."""
    places: list[int] = []
    for number, line in enumerate(token.content.split("\n"), token.map[0] if token.map else 0):
        text = line.lstrip(" \t")
        start, end = lines[number]
        if (at := source.rfind(text, start, start + len(source[start:end].rstrip("\r\n")))) < 0:
            return []
        places += [at] * (len(line) - len(text)) + list(range(at, at + len(text) + 1))
    return places


def _cell_offsets(token: Token, source: str, start: int, end: int) -> list[int]:
    """Returns the offsets of a table cell's text, which has | where the file has \\|."""
    if (at := source.find(token.content.replace("|", "\\|"), start, end)) < 0:
        return []
    return list(accumulate((1 + (character == "|") for character in token.content), initial=at))


@functools.cache
def _parser(level: str) -> MarkdownIt:
    """Returns the _parser for "blocks" or for "inline" text. Its tokens lack offsets, so four rules record theirs."""
    made = MarkdownIt("commonmark", {"maxNesting": DEEPEST if level == "blocks" else 20, "inline_definitions": True})
    made.enable(["table", "strikethrough"]).disable(["inline", "text_join"] if level == "blocks" else [])
    for name, rule in zip(made.inline.ruler.get_active_rules(), made.inline.ruler.getRules(""), strict=True):
        if name in ("link", "image", "backticks", "autolink"):
            made.inline.ruler.at(name, functools.partial(_record_end, rule))
    return made


def _record_end(rule: Callable[..., bool], state: Any, silent: bool) -> bool:
    before, matches = len(state.tokens), rule(state, silent)
    if len(state.tokens) > before:
        state.tokens[-1].meta["end"] = state.pos
    return matches


@dataclass
class _Inline:
    content: str
    source: str
    places: list[int]  # of each character of `content` in `source`
    references: dict[str, Any]
    job: Job
    is_cell: bool = False
    _unit: Unit = field(default_factory=Unit)

    def written(self) -> str:
        """Returns the translation, with the least escaping that still parses to the source's markup."""
        tokens = self._parsed(self.content)
        self._add(tokens)
        original = self.source[self.places[0] : self.places[-1]]
        pieces = self._unit.translated(self.job, self._place)
        if pieces is None:
            return self._unit.raw
        for spaced, escape in ((pieces, str), (pieces, _escaped), (_spaced(pieces), _escaped)):
            text = "".join(self._written(spaced, escape)).strip(" ")
            if _markup_of(self._parsed(text)) == _markup_of(tokens):
                return text
        self.job.doubt(self._place, original, "it is not translated, since its emphasis or links would have been lost")
        return original

    @property
    def _place(self) -> str:
        return self.job.place(self.places[0])

    def _written(self, pieces: list[Piece], escape: Callable[[str], str]) -> Iterator[str]:
        starts_a_line = True
        for piece in pieces:
            if piece.use is not None:
                yield piece.moved or piece.raw
            elif self.is_cell:
                yield escape(piece.text).replace("|", "\\|")
            else:
                yield _STARTS_A_BLOCK.sub(r"\\", escape(piece.text)) if starts_a_line else escape(piece.text)
            starts_a_line = piece.use == Use.BREAK

    def _parsed(self, text: str) -> list[Token]:
        return _parser("inline").inline.parse(re.sub("\r\n?", "\n", text), _parser("inline"), self.references, [])

    def _raw(self, start: int, end: int) -> str:
        return self.source[self.places[start] : self.places[end]]

    def _add(self, tokens: list[Token]) -> None:
        unit, copied_until = self._unit, ""  # an HTML element of code, or an address in angle brackets
        links: list[tuple[Token, int]] = []
        for token, start, end in self._with_offsets(tokens):
            raw = self._raw(start, end)
            tag = html.events(token.content)[0]._replace(raw=raw) if token.type == "html_inline" else None
            if copied_until or token.markup == "autolink" or (tag and tag.kind == "start" and tag.tag in html.CODE):
                unit.word(raw)
                name = tag.tag if tag else token.markup if token.markup == "autolink" else ""
                copied_until = "" if name == copied_until else copied_until or name
            elif tag:
                html.add_inline(unit, tag._replace(raw=html.with_attributes(tag, self.job, self._place)))
            elif token.type == "text":
                self._add_text(start, end)
            elif token.type == "hardbreak" or (token.type == "softbreak" and not self._only_wraps(end)):
                unit.line_break(raw)
            elif token.type in ("text_special", "softbreak"):
                unit.prose(token.content or " ", raw)
            elif token.type == "image":
                unit.lone(self._image(token, start, end))
            elif token.type == "link_open":
                links.append((token, end))
                if str(token.attrs["href"]).startswith("#") and self.job.translations:
                    reason = f"the heading of {token.attrs['href']} may have another name now"
                    self.job.doubt(self._place, self.content, reason)
                unit.opens("link", raw, may_stand_alone=True)
            elif token.type == "link_close":
                opening, label_start = links.pop()
                raw = _with_title(raw, str(opening.attrs.get("title", "")), self.job, self._place)
                unit.closes("link", raw, _explicit_label(raw, self.content[label_start:start]))
            elif token.nesting:
                (unit.opens if token.nesting > 0 else unit.closes)(token.markup, raw)
            else:
                unit.word(raw)

    def _only_wraps(self, next_line: int) -> bool:
        """Returns whether a line break only wraps prose. One after a row of badges, or before a footnote, does not."""
        has_words = any(piece.use == Use.WORD or piece.text.strip() for piece in self._unit.pieces)
        return has_words and not _OPENS_A_LINE.match(self.content, next_line)

    def _with_offsets(self, tokens: list[Token]) -> Iterator[tuple[Token, int, int]]:
        at = 0
        for token in tokens:
            if "end" in token.meta:
                end = token.meta["end"]
            elif token.type.endswith("break"):
                end = found.end() if (found := _BREAK.match(self.content, at)) else at
            elif token.type == "link_open":
                end = at + 1
            else:
                end = at + len(token.content if token.type in ("text", "html_inline") else token.markup)
            end = min(end, len(self.content))
            yield token, at, end
            at = end

    def _add_text(self, start: int, end: int) -> None:
        for found in _EXTENSION.finditer(self.content, start, end):
            self._unit.prose(self.content[start : found.start()], self._raw(start, found.start()))
            (self._unit.lone if found[1] else self._unit.word)(self._raw(*found.span()))
            start = found.end()
        self._unit.prose(self.content[start:end], self._raw(start, end))

    def _image(self, token: Token, start: int, end: int) -> str:
        alt_end = start + 2 + len(token.content)
        places = self.places[start + 2 : alt_end + 1]
        alt = _Inline(token.content, self.source, places, self.references, self.job, self.is_cell).written()
        rest = _with_title(self._raw(alt_end, end), str(token.attrs.get("title", "")), self.job, self._place)
        is_changed = alt != self._raw(start + 2, alt_end)
        return f"![{alt}{(is_changed and _explicit_label(rest, token.content)) or rest}"


def _with_title(raw: str, title: str, job: Job, place: str) -> str:
    """Returns the end of a link, or a link's definition, with its title translated."""
    if not (title and (found := _TITLE.search(raw))) or (translation := job.translate(title, place)) == title:
        return raw
    quoted = re.sub(r'["\\|]', r"\\\g<0>", translation)
    return f'{raw[: found.start()]}"{quoted}"{raw[found.end() :]}'


def _explicit_label(closing: str, label: str) -> str | None:
    """Returns an explicit label for a link such as [text], whose text finds its address but is about to change."""
    return f"][{' '.join(label.split())}]" if closing in ("]", "][]") else None


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


def _spaced(pieces: list[Piece]) -> list[Piece]:
    """Moves and adds spaces, because emphasis needs a space or punctuation outside it, and no space inside."""
    pieces = [piece if piece.use is not None else Piece("", text=piece.text) for piece in pieces]
    spaced = pieces[:1]
    for before, after in pairwise(pieces):
        if before.use == Use.OPENS:
            after.text = after.text.lstrip()
        if after.use == Use.CLOSES:
            before.text = before.text.rstrip()
        is_outside = before.use != after.use and (before.use == Use.CLOSES or after.use == Use.OPENS)
        has_a_gap = before.text[-1:].isspace() or (after.use is None and not after.text[:1].isalnum())
        spaced += [Piece("", text=" "), after] if is_outside and not has_a_gap else [after]
    return spaced


def _markup_of(tokens: list[Token]) -> Counter[tuple[str, object]]:
    is_prose = ("text", "text_special", "softbreak")
    return Counter((x.type, x.attrs.get("href") or x.attrs.get("src")) for x in tokens if x.type not in is_prose)
