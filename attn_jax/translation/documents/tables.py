"""Translates one column of a CSV, TSV or Excel table into a new column after the last."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import NamedTuple

from attn_jax.corpus.formats.columns import SAMPLE_ROWS, TITLE_ROWS
from attn_jax.corpus.formats.sides import Side, fit, is_column_name, some_names
from attn_jax.corpus.formats.tables import (
    FORMULA,
    csv_rows,
    has_bare_quotes,
    likely_delimiters,
    sheet_rows,
    take_stated_delimiter,
    tsv_rows,
    worksheets,
)
from attn_jax.errors import UserError
from attn_jax.translation.documents import office
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.xml_tree import Element, escaped, parsed


class _Column(NamedTuple):
    number: int  # from 0
    header_row: int  # -1 if there is none


def rewritten_csv(source: str, job: Job, *, is_tsv: bool = False) -> str:
    lines = io.StringIO(source, newline="\n" if is_tsv and "\n" in source else "").readlines()
    line_starts, bare_lines = [0, *accumulate(map(len, lines))], [line.rstrip("\r\n") for line in lines]
    stated = take_stated_delimiter(lines)
    delimiter = stated or ("\t" if is_tsv else _choose_delimiter(lines[:SAMPLE_ROWS], job))
    numbered = _read_rows(lines, delimiter, job, is_tsv=is_tsv)[1 if stated else 0 :]
    rows = [cells for _, cells in numbered]
    if not (column := _find_column(rows, job)):
        raise _missing_column_error(rows, job)

    quotes_are_text = delimiter == "\t" and any(has_bare_quotes(cells, lines[at - 1]) for at, cells in numbered)
    last_lines = [*(number - 2 for number, _ in numbered[1:]), len(lines) - 1]
    width, edits = max(map(len, rows)), []
    for cells, last, text in zip(rows, last_lines, _new_cells(rows, column, job, "row"), strict=True):
        if text is not None or len(cells) == width > 1:
            end, cell = line_starts[last] + len(bare_lines[last]), escape_cell(text or "", delimiter, quotes_are_text)
            edits.append(Edit(end, end, delimiter * (width - len(cells) + 1) + cell))
    return edited(source, edits)


def rewritten_tsv(source: str, job: Job) -> str:
    """Takes a file for CSV under the wrong name if it has no tabs, and most of its lines have commas or semicolons."""
    outside_quotes = re.sub('"[^"]*"', "x", source)
    has_commas = ["," in line or ";" in line for line in outside_quotes.splitlines() if line]
    return rewritten_csv(source, job, is_tsv="\t" in source or 2 * sum(has_commas) <= len(has_commas))


def rewritten_xlsx(content: bytes, job: Job) -> bytes:
    """Reads cells with openpyxl, but puts the new ones into the XML, as openpyxl would lose charts and pictures."""
    with office.opened(content, job, "Excel") as archive, warnings.catch_warnings(action="ignore"):
        changed, first_rows = {}, None
        for sheet in worksheets(io.BytesIO(content)).values():
            rows = [[cell or "" for cell in cells] for _, cells in sheet_rows(sheet)]
            first_rows = first_rows or rows
            if column := _find_column(rows, job):
                job.reads("", sheet.title)
                source = archive.read(sheet._worksheet_path).decode("utf-8-sig")
                texts = list(_new_cells(rows, column, job, f"{sheet.title}, row"))
                changed[sheet._worksheet_path] = append_column(source, texts, column.number + 1, job)
        if not changed:
            raise _missing_column_error(first_rows or [], job)
        return office.with_parts(archive, changed)


def _choose_delimiter(sample: list[str], job: Job) -> str:
    """Returns the likeliest delimiter. In a tie, one that follows a closing quote mark wins."""
    tied = likely_delimiters(sample, lambda rows: _find_column(rows, job) is not None)
    return max(tied, key=lambda delimiter: f'"{delimiter}' in "".join(sample))


def _read_rows(lines: list[str], delimiter: str, job: Job, *, is_tsv: bool) -> list[tuple[int, list[str]]]:
    """Reads rows as a corpus does, except those between tabs that a corpus would drop or refuse: a document needs all.

    A quoted cell may span lines if that leaves fewer short rows. Quote marks that make no sense are text.
    """
    if delimiter != "\t":
        return list(csv_rows(lines, delimiter, job.name))

    def count_short_rows(rows: list[tuple[int, list[str]]]) -> int:
        widths = [len(cells) for _, cells in rows if any(cells)]
        return len(widths) - widths.count(max(widths, default=0))

    readings = []
    for read in (tsv_rows, csv_rows) if is_tsv else (csv_rows,):
        with suppress(UserError):
            readings.append(list(read(lines, delimiter, job.name)))
    return min(readings or [list(tsv_rows(lines, delimiter, job.name, quotes_are_text=True))], key=count_short_rows)


def escape_cell(text: str, delimiter: str, quotes_are_text: bool) -> str:
    if FORMULA.match(text.lstrip('"') if quotes_are_text else text):
        text = f"'{text}"  # so that a spreadsheet takes it for text
    has_quote = not quotes_are_text and '"' in (text[:1] if delimiter == "\t" else text)
    return '"' + text.replace('"', '""') + '"' if has_quote or set(text) & {delimiter, "\r", "\n"} else text


def _find_column(rows: Sequence[list[str]], job: Job) -> _Column | None:
    """Finds the column to translate: `job.column`, or else the one whose header names the source language."""
    filled = list(islice(((at, cells) for at, cells in enumerate(rows) if any(cells)), TITLE_ROWS))
    if job.column and job.column.isdecimal():
        number = int(job.column) - 1
        for at, cells in (row for row in filled if 0 <= number < len(row[1]) and row[1][number]):
            is_title = sum(map(bool, cells)) == 1 and any(sum(map(bool, other)) > 1 for _, other in filled)
            if not is_title:
                return _Column(number, at if any(map(is_column_name, cells)) else at - 1)
        return None
    for at, cells in filled:
        fits = [fit(cell, Side("source", job.source_lang, job.column)) for cell in cells]
        if max(fits) > 1 and fits.count(max(fits)) == 1:
            return _Column(fits.index(max(fits)), at)
    return None


def _missing_column_error(rows: Sequence[list[str]], job: Job) -> UserError:
    first = max(rows[:TITLE_ROWS], key=lambda cells: sum(map(bool, cells)), default=[])
    found = some_names(first)
    return UserError(
        f"{job.name}: looked for the column {job.column or job.source_lang or 'source'}, but found {found}. "
        "Give its name or its number with --column. For a file that is no table, give --format lines."
    )


def _new_cells(rows: Sequence[list[str]], column: _Column, job: Job, row_name: str) -> Iterator[str | None]:
    """Yields the text of each row's new cell, or None for a row with nothing to translate."""
    for at, cells in enumerate(rows):
        if at < column.header_row or column.number >= len(cells) or not cells[column.number]:
            yield None
        elif at == column.header_row:
            name = job.target_lang or "translation"
            yield name if name.lower() not in (cell.strip().lower() for cell in cells) else f"{name} (machine)"
        else:
            yield job.translate(cells[column.number], f"{row_name} {at + 1}")


def append_column(source: str, texts: list[str | None], styled_like: int, job: Job) -> str:
    """Returns a sheet's XML with a new column. Its cells are strings, so none is taken for a formula."""
    from openpyxl.utils import get_column_letter

    sheet = parsed(source, job)
    rows = {number: (row, dict(_numbered(row.children))) for number, row in _numbered(sheet.outermost("row"))}
    new = 1 + max(number for _, cells in rows.values() for number, cell in cells.items() if cell.children)
    letter, x, edits = get_column_letter(new), sheet.prefix, []
    for number, text in enumerate(texts, 1):
        if text is not None:
            row, cells = rows[number]
            style = cells.get(styled_like, cells[min(cells)]).attributes.get("s", "0")
            string = f'<{x}is><{x}t xml:space="preserve">{escaped(text)}</{x}t></{x}is>'
            cell = f'<{x}c r="{letter}{number}" s="{int(style)}" t="inlineStr">{string}</{x}c>'
            at = max(other.end for its_number, other in cells.items() if its_number < new)
            edits.append(Edit(at, cells[new].end if new in cells else at, cell))  # in place of a blank one
            if "spans" in row.attributes:
                edits.append(Edit(row.start, row.inner_start, row.start_tag(source, spans=f"1:{max(new, *cells)}")))
    if size := sheet.child("dimension"):
        last = max(new, *(number for _, cells in rows.values() for number in cells))
        edits.append(Edit(size.start, size.end, f'<{x}dimension ref="A1:{get_column_letter(last)}{max(rows)}"/>'))
    return edited(source, edits)


def _numbered(elements: Iterable[Element]) -> Iterator[tuple[int, Element]]:
    """Numbers a sheet's rows or cells from 1. One that states no position follows the one before it."""
    from openpyxl.utils import column_index_from_string

    number = 0
    for element in elements:
        stated = element.attributes.get("r") or str(number + 1)
        number = int(stated) if stated.isdecimal() else column_index_from_string(stated.rstrip("0123456789"))
        yield number, element
