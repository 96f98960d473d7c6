"""Markdown, as CommonMark and GitHub have it. The blocks stay where they are, and the text in each is replaced."""

import re
from typing import Any

from markdown_it.token import Token

from attn_jax.translation.documents import catalogues, html
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.markdown_inline import Inline, parser, with_title

_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*(?:\r\n?|\n)(?=[\w#\"'\[])(.*?)^(?:\1|\.\.\.)[ \t]*\r?$", re.DOTALL | re.MULTILINE
)
_PROSE_IN_FRONT_MATTER = ("title", "subtitle", "description", "summary", "excerpt")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")


def rewritten(source: str, job: Job) -> str:
    edits, body_start = [], 0
    if front := _FRONT_MATTER.match(source):
        body_start = front.end()
        if front[1] == "---":
            edits += catalogues.front_matter_edits(front[2], job, front.start(2), _PROSE_IN_FRONT_MATTER)
    lines = [line.span() for line in _LINE.finditer(source, body_start)]
    references: dict[str, Any] = {}
    tokens = parser("blocks").parse(source[body_start:], references)

    done = 0  # in a table's row, where the last cell ended
    for index, token in enumerate(tokens):
        if not token.map:
            continue
        start, end = lines[token.map[0]][0], lines[token.map[1] - 1][1]
        job.check_depth(token.level + 4, start)  # the parser gives up in silence a little deeper
        if token.type == "definition":
            edits.append(Edit(start, end, with_title(source[start:end], token.meta["title"], job, job.place(start))))
        elif token.type == "html_block" and token.level == 0:
            edits.append(Edit(start, end, html.rewritten(source[start:end], job, start)))
        elif token.type == "inline" and token.content and not token.content.startswith("$$"):
            is_cell = tokens[index - 1].type in ("th_open", "td_open")
            places = _in_a_row(token, source, max(start, done), end) if is_cell else _in_lines(token, source, lines)
            if places:
                done = places[-1]
                text = Inline(token.content, source, places, references, job, is_cell=is_cell).written()
                edits.append(Edit(places[0], places[-1], text))
    return edited(source, edits)


def _in_lines(token: Token, source: str, lines: list[tuple[int, int]]) -> list[int]:
    """For each character of a block's text, and for its end, the offset in `source`. It lacks the lines' prefixes."""
    places: list[int] = []
    for number, line in enumerate(token.content.split("\n"), token.map[0] if token.map else 0):
        text = line.lstrip(" \t")
        start, end = lines[number]
        if (at := source.rfind(text, start, start + len(source[start:end].rstrip("\r\n")))) < 0:
            return []
        places += [at] * (len(line) - len(text)) + list(range(at, at + len(text) + 1))
    return places


def _in_a_row(token: Token, source: str, start: int, end: int) -> list[int]:
    """The same for a cell, whose text has | where the file has \\|."""
    if (at := source.find(token.content.replace("|", "\\|"), start, end)) < 0:
        return []
    places = [at]
    for character in token.content:
        places.append(places[-1] + 1 + (character == "|"))
    return places
