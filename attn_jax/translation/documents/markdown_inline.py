"""The text of one Markdown block, with its emphasis, links and code."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_inline
from markdown_it.token import Token

from attn_jax.translation.documents import html
from attn_jax.translation.documents.html_events import events
from attn_jax.translation.documents.job import DEEPEST, Job
from attn_jax.translation.documents.units import Piece, Unit
from attn_jax.translation.sentences.spans import Use

_BREAK = re.compile(r"[ \t]*\\?\n[ \t]*")
# What common extensions add: a task's box, an alert, a footnote, a heading's id, a fence of colons, and mathematics.
_EXTENSION = re.compile(
    r"(^\[[ xX]\](?= )|^\[!\w+\]|^:::+ ?\w*|^(?:!!!|\?\?\?).*|\[\^[^\s\[\]]+\]:?"
    r"|\{[#.:][^{}]*\}$)|(\$(?=\S)[^$]*[^\s$]\$(?!\d))"
)
_OPENS_A_LINE = re.compile(r":::|\[\^[^\s\[\]]+\]:")
_TITLE = re.compile(r"""(?<=\s)(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\((?:[^()\\]|\\.)*+\))(?=\s*\)?\s*$)""")
_SPECIAL = re.compile(r"[\\`*~\[\]<]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|!$")
_STARTS_A_BLOCK = regex.compile(
    r"^\s*\K(?=[-+*](?: |$)|[#>]|---|===|```|~~~)|^\s*\d+\K(?=[.)] )"
)  # where a backslash goes


@functools.cache
def parser(level: str) -> MarkdownIt:
    """Of "blocks" or of "inline" text. The library's tokens have no offsets, so four rules are made to note theirs."""
    made = MarkdownIt("commonmark", {"maxNesting": DEEPEST if level == "blocks" else 20, "inline_definitions": True})
    made.enable(["table", "strikethrough"]).disable(["inline", "text_join"] if level == "blocks" else [])
    rules = {
        "link": rules_inline.link,
        "image": rules_inline.image,
        "backticks": rules_inline.backtick,
        "autolink": rules_inline.autolink,
    }
    for name, rule in rules.items():
        made.inline.ruler.at(name, functools.partial(_noting_its_end, rule))
    return made


def _noting_its_end(rule: Callable[..., bool], state: Any, silent: bool) -> bool:
    before, matches = len(state.tokens), rule(state, silent)
    if len(state.tokens) > before:
        state.tokens[-1].meta["end"] = state.pos
    return matches


@dataclass
class Inline:
    content: str
    source: str
    places: list[int]  # of each character of `content` in `source`
    references: dict[str, Any]
    job: Job
    is_cell: bool = False
    _unit: Unit = field(default_factory=Unit)

    def written(self) -> str:
        """In the first way that parses to the same markup, which is the plainest."""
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
        return parser("inline").inline.parse(re.sub("\r\n?", "\n", text), parser("inline"), self.references, [])

    def _raw(self, start: int, end: int) -> str:
        return self.source[self.places[start] : self.places[end]]

    def _add(self, tokens: list[Token]) -> None:
        unit, copied_until = self._unit, ""  # an HTML element of code, or an address in angle brackets
        links: list[tuple[Token, int]] = []
        for token, start, end in self._placed(tokens):
            raw, tag = self._raw(start, end), events(token.content)[0] if token.type == "html_inline" else None
            if copied_until or token.markup == "autolink" or (tag and tag.kind == "start" and tag.tag in html.CODE):
                unit.word(raw)
                name = tag.tag if tag else token.markup if token.markup == "autolink" else ""
                copied_until = "" if name == copied_until else copied_until or name
            elif tag:
                html.add_inline(
                    unit, tag._replace(raw=html.with_attributes(tag._replace(raw=raw), self.job, self._place))
                )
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
                    self.job.doubt(
                        self._place, self.content, f"the heading of {token.attrs['href']} may have another name now"
                    )
                unit.opens("link", raw, may_stand_alone=True)
            elif token.type == "link_close":
                opening, label_start = links.pop()
                raw = with_title(raw, str(opening.attrs.get("title", "")), self.job, self._place)
                unit.closes("link", raw, _with_its_label(raw, self.content[label_start:start]))
            elif token.nesting:
                (unit.opens if token.nesting > 0 else unit.closes)(token.markup, raw)
            else:
                unit.word(raw)

    def _only_wraps(self, next_line: int) -> bool:
        """Whether a line break is within prose. One after a row of badges, or before a footnote's text, is not."""
        has_words = any(piece.use == Use.WORD or piece.text.strip() for piece in self._unit.pieces)
        return has_words and not _OPENS_A_LINE.match(self.content, next_line)

    def _placed(self, tokens: list[Token]) -> Iterator[tuple[Token, int, int]]:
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
        alt = Inline(token.content, self.source, places, self.references, self.job, self.is_cell).written()
        rest = with_title(self._raw(alt_end, end), str(token.attrs.get("title", "")), self.job, self._place)
        is_changed = alt != self._raw(start + 2, alt_end)
        return f"![{alt}{(is_changed and _with_its_label(rest, token.content)) or rest}"


def with_title(raw: str, title: str, job: Job, place: str) -> str:
    """The end of a link, or a link's definition, with its title translated."""
    if not (title and (found := _TITLE.search(raw))) or (translation := job.translate(title, place)) == title:
        return raw
    quoted = re.sub(r'["\\|]', r"\\\g<0>", translation)
    return f'{raw[: found.start()]}"{quoted}"{raw[found.end() :]}'


def _with_its_label(closing: str, label: str) -> str | None:
    """[text] finds its address by its text, which is about to change."""
    return f"][{' '.join(label.split())}]" if closing in ("]", "][]") else None


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


def _spaced(pieces: list[Piece]) -> list[Piece]:
    """Emphasis needs a space or punctuation outside it, and no space inside."""
    pieces = [piece if piece.use is not None else Piece("", text=piece.text) for piece in pieces]
    spaced = pieces[:1]
    for before, after in pairwise(pieces):
        if before.use == Use.OPENS:
            after.text = after.text.lstrip()
        if after.use == Use.CLOSES:
            before.text = before.text.rstrip()
        is_outside = (before.use == Use.CLOSES and after.use != Use.CLOSES) or (
            after.use == Use.OPENS and before.use != Use.OPENS
        )
        has_a_gap = before.text[-1:].isspace() or (after.use is None and not after.text[:1].isalnum())
        spaced += [Piece("", text=" "), after] if is_outside and not has_a_gap else [after]
    return spaced


def _markup_of(tokens: list[Token]) -> Counter[tuple[str, object]]:
    is_prose = ("text", "text_special", "softbreak")
    return Counter((x.type, x.attrs.get("href") or x.attrs.get("src")) for x in tokens if x.type not in is_prose)
