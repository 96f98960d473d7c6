"""Glossaries as they are saved: any table of pairs, and the files of OmegaT and DeepL."""

import csv

from attn_jax.corpus.formats import read_rows
from attn_jax.corpus.formats.columns import is_language_code, table_rows
from attn_jax.corpus.formats.sides import Request, Row, Side, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.reading import decode_lines

_WITH_TABS = (".tsv", ".tab", ".txt", ".utf8", "")


def read_terms(file: File, source_lang: str | None, target_lang: str | None, encoding: str | None) -> list[Row]:
    """`encoding` may be meant for the text to translate alone, so it counts only if the file is not UTF-8."""
    request = Request((Side("source", source_lang), Side("target", target_lang)))
    try:
        return _rows(file, request)
    except UserError:
        return _rows(file, request._replace(encoding=encoding))


def _rows(file: File, request: Request) -> list[Row]:
    if file.suffix not in (*_WITH_TABS, ".csv"):
        return list(read_rows([file], request))
    with open_bytes(file) as stream:
        lines = enumerate(decode_lines(stream, file, request.encoding), 1)
        rows = [
            (number, _cells(line, "," if file.suffix == ".csv" else "\t")) for number, line in lines if line.strip()
        ]

    if rows and all(len(cells) == 4 and all(map(is_language_code, cells[2:])) for _, cells in rows):  # DeepL's
        return [(number, tuple(cells[:2])) for number, cells in rows if all(map(_is_in, cells[2:], request.sides))]
    if file.suffix == ".csv":
        return list(read_rows([file], request))
    rows = [(number, cells) for number, cells in rows if len(cells) > 1 or not cells[0].startswith("#")]
    has_header = rows and all(any(fit(cell, side) for cell in rows[0][1]) for side in request.sides)
    has_ids = all(cells[0].isdecimal() for _, cells in rows)
    width = None if has_header or has_ids else 2  # OmegaT's third column is for comments
    return list(table_rows(((number, list(cells[:width])) for number, cells in rows), file, request))


def _cells(line: str, delimiter: str) -> list[str]:
    """A quote mark is text, unless it is round a whole cell."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return line.rstrip("\r\n").split(delimiter)


def _is_in(code: str, side: Side) -> bool:
    return not side.language or fit(code, side) > 0
