"""Translates Markdown. The blocks stay where they are, and the text in each is replaced."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise, product
from typing import Any

import regex
from markdown_it.token import Token

from attn_jax.errors import UserError
from attn_jax.translation.documents import catalogues, html, strings, templates
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited, newline_of
from attn_jax.translation.documents.markdown_syntax import parse_blocks, parse_inline
from attn_jax.translation.documents.units import Piece, Unit
from attn_jax.translation.sentences.spans import Use

_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*(?:\r\n?|\n)(?=\s*[\w#\"'\[])(.*?)(?<=[\r\n])(?:\1|\.\.\.)[ \t]*(?![^\r\n])", re.DOTALL
)
_PROSE_IN_FRONT_MATTER = re.compile(
    r"(?i)\w*(?:title|description|summary|excerpt|caption)|alt|lead|tagline|details|sidebar_label"
)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_BREAK = re.compile(r"[ \t]*\\?\n[ \t]*")
_TITLE = re.compile(r"""(?<=\s)(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\((?:[^()\\]|\\.)*+\))(?=\s*\)?\s*$)""")
_SPECIAL = re.compile(r"[\\`*~\[\]<$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|!$")
# Matches where a backslash must go, so that a line does not start a list, heading, quotation or fence.
_STARTS_A_BLOCK = regex.compile(r"^\s*\K(?=[-+*](?: |$)|[#>]|---|===|```|~~~)|^\s*\d+\K(?=[.)] )")
_STARTS_A_ROW = re.compile(r"\n *(?:\||\d+[.)] )")  # of another dialect's table or list
_HOLDS_MARKDOWN = re.compile(r"(?m)^[ \t]*(?:```|[-*] \w)")  # as MDX would read it
_PROSE = ("text", "text_special", "softbreak")


def rewritten(source: str, job: Job) -> str:
    front, body_start = _front_matter(source, job)
    body = _without_templates(source, body_start)
    lines, (tokens, references) = [line.span() for line in _LINE.finditer(body)], parse_blocks(body, job)
    prose = [string for string in front if _PROSE_IN_FRONT_MATTER.fullmatch(string.keys[-1])]
    job.keep(job.place(0), " ".join(x.text for x in front if x not in prose), "it is a setting in the front matter")
    edits, done = list(catalogues.edits(prose, source, job)), 0  # `done` is where a row's last cell ended
    for index, token in enumerate(tokens):
        if not token.map:
            continue
        start, end = lines[token.map[0]][0], lines[max(token.map[0], token.map[1] - 1)][1]
        job.check_depth(token.level + 4, start)  # the parser gives up in silence a little deeper
        if token.type in ("inline", "html_block"):
            templates.account_for(source, body, start, end, job)
        if token.type == "definition":
            edits.append(Edit(start, end, _with_title(source[start:end], token.meta["title"], job, job.place(start))))
        elif token.type == "html_block" and (places := _offsets(token.content.rstrip(), token, body, lines)):
            edits.append(Edit(places[0], places[-1], _html_block(source, places, start, job)))
        elif token.type == "inline":
            is_cell = tokens[index - 1].type in ("th_open", "td_open")
            in_cell = _cell_offsets(token, body, max(start, done), end) if is_cell else []
            if token.content and (places := in_cell if is_cell else _offsets(token.content, token, body, lines)):
                are_terms = any(x.type == "marker" and x.content.strip() == ":" for x in tokens[index + 2 : index + 3])
                text = _Inline(token.content, source, places, references, job, is_cell, are_terms).written()
                edits.append(Edit(places[0], done := places[-1], text))
        elif token.content:
            job.keep(job.place(start), source[start:end], "it is code")
    return edited(source, edits)


def outline(source: str, job: Job) -> Outline:
    front, body_start = _front_matter(source, job)
    tokens, references = parse_blocks(body := _without_templates(source, body_start), job)
    yield from templates.outline(source, body)
    yield from (part for string in front for part in (string.keys, string.text))
    for index, token in enumerate(tokens):
        if token.type == "html_block":
            yield from html.outline(token.content, job)
        elif token.type == "inline":
            yield from _outline_of_inline(parse_inline(token.content, references), index)
        else:
            yield index, token.type, token.info, token.content, token.meta.get("url")


def _outline_of_inline(tokens: list[Token], block: int) -> Outline:
    copied_until = ""
    for token in tokens:
        tag = html.events(token.content)[0] if token.type == "html_inline" else None
        is_copied, copied_until = _copying(token, tag, copied_until)
        if tag and not is_copied:
            yield from html.outline_of_tag(tag, block)
        elif token.type in _PROSE and not is_copied:
            yield token.content
        else:
            yield block, token.type, _address(token) or " ".join(token.content.split())
            yield str(token.attrs.get("title", ""))
            yield from _outline_of_inline(token.children or [], block)


def _copying(token: Token, tag: html.Event | None, until: str) -> tuple[bool, str]:
    """Returns whether a token is in an HTML element of code or an address in brackets, and what will end that."""
    name = tag.tag if tag else token.markup if token.markup == "autolink" else ""
    if until:
        return True, "" if name == until else until
    starts = name == "autolink" or bool(tag and tag.kind == "start" and html.is_copied(tag))
    return starts, name if starts else ""


def _front_matter(source: str, job: Job) -> tuple[list[strings.String], int]:
    """Returns its strings and its end. Front matter that cannot be parsed is left alone."""
    if not (front := _FRONT_MATTER.match(source)):
        return [], 0
    read = strings.in_yaml if front[1] == "---" else strings.in_toml
    try:
        found = list(read(_blank(source[: front.start(2)]) + front[2], job))
    except UserError:
        job.doubt(job.place(0), front[2], "the front matter is not translated, since it cannot be parsed")
        return [], front.end()
    return (found, front.end()) if all(string.keys for string in found) else ([], 0)  # or it is text between two rules


def _without_templates(source: str, start: int) -> str:
    return _blank(source[:start]) + templates.hidden(source[start:], templates.IN_MARKDOWN)


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


def _html_block(source: str, places: Sequence[int], line_start: int, job: Job) -> str:
    """Translates a block of HTML without the signs of the quotations that it is in."""
    raw, prefix = source[places[0] : places[-1]], re.sub(r"[^>\s]", " ", source[line_start : places[0]])
    if _HOLDS_MARKDOWN.search(raw) and not raw.startswith(("<!--", "<pre", "<script", "<style")):
        job.doubt(job.place(line_start), raw, "it is not translated. Put blank lines around the Markdown in its HTML")
        return raw
    newline = newline_of(raw)
    inner = raw.replace(newline + prefix, newline) if ">" in prefix else raw
    text = html.rewritten(inner, job, places[0])
    if first := re.match(r"<[^<>]*>(\s*[\r\n]\s*)", inner):  # most tags start a block only if they are alone on a line
        text = re.sub(r"(?<=>)\s*", first[1], text, count=1)
    return raw if text == inner else text.replace(newline, newline + prefix) if ">" in prefix else text


def _offsets(content: str, token: Token, source: str, lines: list[tuple[int, int]]) -> Sequence[int]:
    """Returns the offset in `source` of each character of a block's text, which lacks line prefixes, and of its end."""
    places = array("i")
    for number, line in enumerate(content.split("\n"), token.map[0] if token.map else 0):
        text = line.lstrip(" \t")
        start, end = lines[number]
        if (at := source.rfind(text, start, start + len(source[start:end].rstrip("\r\n")))) < 0:
            return []
        places.extend(chain([at] * (len(line) - len(text)), range(at, at + len(text) + 1)))
    return places


def _cell_offsets(token: Token, source: str, start: int, end: int) -> list[int]:
    """Returns the offsets of a table cell's text, which has | where the file has \\|."""
    if (at := source.find(token.content.replace("|", "\\|"), start, end)) < 0:
        return []
    return list(accumulate((1 + (character == "|") for character in token.content), initial=at))


@dataclass
class _Inline:
    content: str
    source: str
    places: Sequence[int]  # of each character of `content` in `source`
    references: dict[str, Any]
    job: Job
    is_cell: bool = False
    are_terms: bool = False  # of a definition, one to a line
    _unit: Unit = field(default_factory=Unit)

    def written(self) -> str:
        """Returns the translation, with the least escaping that still parses to the source's markup."""
        self._add(tokens := parse_inline(self.content, self.references))
        original, pieces = self._unit.raw, self._unit.translated(self.job, self._place)
        if pieces is None:
            return original
        # A sign is spelled as the author spelled it, since dialects differ on what needs a backslash.
        bare = {sign for token in tokens if token.type == "text" for sign in token.content} - set("[]*_")
        special = [x for x in tokens if x.type == "text_special" and len(x.content) == 1 and x.content not in bare]
        spelled = {ord(token.content): token.markup for token in special}
        escapes = (lambda text: text.translate(spelled)), _escaped
        for spaced, escape in product((pieces, _spaced(pieces)), escapes):
            text = "".join(self._written(spaced, escape)).strip(" ")
            if text.startswith("#") and not original.startswith("#"):  # MkDocs would take #12 for a heading
                text = f"&ZeroWidthSpace;{text}"
            if _markup_of(parse_inline(_without_templates(text, 0), self.references)) == _markup_of(tokens):
                return text
        self.job.doubt(self._place, self._unit.text, "it is not translated, since that would have changed its markup")
        return original

    @property
    def _place(self) -> str:
        return self.job.place(self.places[0])

    def _written(self, pieces: list[Piece], escape: Callable[[str], str]) -> Iterator[str]:
        starts_a_line = not _STARTS_A_BLOCK.match(self.content)  # or else a dialect needs that sign as it is
        for piece in pieces:
            if piece.use is not None:
                yield piece.moved or piece.raw
            elif self.is_cell:
                yield escape(piece.text).replace("|", "\\|")
            else:
                yield _STARTS_A_BLOCK.sub(r"\\", escape(piece.text)) if starts_a_line else escape(piece.text)
            starts_a_line = piece.use == Use.BREAK

    def _raw(self, start: int, end: int) -> str:
        return self.source[self.places[start] : self.places[end]]

    def _add(self, tokens: list[Token]) -> None:
        unit, copied_until = self._unit, ""
        links, has_rows = list[tuple[Token, int]](), self.are_terms or _STARTS_A_ROW.search(self.content)
        for token, start, end in self._with_offsets(tokens):
            raw = self._raw(start, end)
            tag = html.events(token.content)[0]._replace(raw=raw) if token.type == "html_inline" else None
            is_copied, copied_until = _copying(token, tag, copied_until)
            if is_copied:
                unit.word(raw)
            elif tag:
                html.add_inline(unit, tag._replace(raw=html.with_attributes(tag, self.job, self._place)))
            elif token.type == "attributes" and unit.pieces and (last := unit.pieces[-1]).use is not None:
                last.raw, last.moved = last.raw + raw, last.moved and last.moved + raw
            elif token.type in ("apart", "lone"):
                (unit.lone if token.type == "lone" else unit.line_break)(raw)
            elif token.type == "hardbreak" or (token.type == "softbreak" and (has_rows or not self._only_wraps(end))):
                unit.line_break(raw, may_wrap=token.type == "hardbreak")
            elif token.type in _PROSE:
                unit.prose(token.content or " " * bool(raw), raw)
            elif token.type == "image":
                unit.lone(self._image(token, start, end))
            elif token.type == "link_open":
                links.append((token, end))
                if str(token.attrs["href"]).startswith("#") and self.job.translations:
                    self.job.doubt(self._place, str(token.attrs["href"]), "a link's heading may have another name now")
                unit.opens("link", raw, may_stand_alone=True)
            elif token.type == "link_close":
                opening, label_start = links.pop()
                raw = _with_title(raw, str(opening.attrs.get("title", "")), self.job, self._place)
                unit.closes("link", raw, _explicit_label(raw, self.content[label_start:start]))
            elif token.type.endswith(("_open", "_close")):
                (unit.opens if token.type.endswith("_open") else unit.closes)(token.markup, raw)
            else:
                unit.word(raw)

    def _only_wraps(self, next_line: int) -> bool:
        """Returns whether a line break only wraps prose. One after a row of badges does not."""
        has_words = any(piece.use == Use.WORD or piece.text.strip() for piece in self._unit.pieces)
        is_before_a_statement = self.content.startswith("{\ue001", next_line)
        return has_words and self._unit.pieces[-1].use != Use.BREAK and not is_before_a_statement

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

    def _image(self, token: Token, start: int, end: int) -> str:
        alt_end = start + 2 + len(token.content)
        places = self.places[start + 2 : alt_end + 1]
        alt = _Inline(token.content, self.source, places, self.references, self.job, self.is_cell).written()
        rest = _with_title(self._raw(alt_end, end), str(token.attrs.get("title", "")), self.job, self._place)
        is_changed = alt != self._raw(start + 2, alt_end)
        return f"![{alt}{(is_changed and _explicit_label(rest, token.content)) or rest}"


def _explicit_label(closing: str, label: str) -> str | None:
    """Returns an explicit label for a link such as [text], whose text finds its address but is about to change."""
    return f"][{' '.join(label.split())}]" if closing in ("]", "][]") else None


def _with_title(raw: str, title: str, job: Job, place: str) -> str:
    """Returns the end of a link, or a link's definition, with its title translated."""
    if not (title and (found := _TITLE.search(raw))) or (translation := job.translate(title, place)) == title:
        return raw
    quoted = re.sub(r'["\\|]', r"\\\g<0>", translation)
    return f'{raw[: found.start()]}"{quoted}"{raw[found.end() :]}'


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
    return Counter((x.type, _address(x)) for x in tokens if x.type not in _PROSE)


def _address(token: Token) -> object:
    return token.attrs.get("href") or token.attrs.get("src")
