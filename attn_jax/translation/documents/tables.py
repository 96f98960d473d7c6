"""Translates one column of a CSV, TSV or Excel table into a new column after the last."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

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
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.xml_tree import Element, escaped, parsed

_MOST_LINES, _MOST_CELLS, _LAST_COLUMN = 300_000, 3_000_000, 2**14  # blank cells count too


class _Column(NamedTuple):
    number: int  # from 0
    header_row: int  # -1 if there is none


def rewritten_csv(source: str, job: Job, *, is_tsv: bool = False) -> str:
    lines, delimiter, numbered = _read_rows(source, job, is_tsv)
    line_starts = [0, *accumulate(map(len, lines))]
    rows = [cells for _, cells in numbered]
    if not (column := _find_column(rows, job)):
        raise _missing_column_error(rows, job)

    quotes_are_text = delimiter == "\t" and any(has_bare_quotes(cells, lines[at - 1]) for at, cells in numbered)
    last_lines = [*(number - 2 for number, _ in numbered[1:]), len(lines) - 1]
    width, edits = max(map(len, rows)), []
    for cells, last, text in zip(rows, last_lines, _new_cells(rows, column, job, "row"), strict=True):
        if text is not None or len(cells) == width > 1:
            end = line_starts[last] + len(lines[last].rstrip("\r\n"))
            cell = escape_cell(text or "", delimiter, quotes_are_text)
            edits.append(Edit(end, end, delimiter * (width - len(cells) + 1) + cell))
    return edited(source, edits)


def outline_of_csv(source: str, job: Job, *, is_tsv: bool = False) -> Outline:
    return _outline([cells for _, cells in _read_rows(source, job, is_tsv)[2]], "", job)


def rewritten_xlsx(content: bytes, job: Job) -> bytes:
    """Reads cells with openpyxl, but puts the new ones into the XML, as openpyxl would lose charts and pictures."""
    with office.opened(content, job, "Excel") as archive:
        changed, first_rows = {}, None
        for sheet, rows in _sheets(content, job):
            first_rows = first_rows or rows
            if column := _find_column(rows, job):
                job.reads("", sheet.title)
                source = archive.read(sheet._worksheet_path).decode("utf-8-sig")
                texts = list(_new_cells(rows, column, job, f"{sheet.title}, row"))
                changed[sheet._worksheet_path] = append_column(source, texts, column.number + 1, job)
            elif any(map(any, rows)):
                job.keep(sheet.title, " ".join(next(filter(any, rows))), "the sheet has no column to translate")
        if not changed:
            raise _missing_column_error(first_rows or [], job)
        return office.with_parts(archive, changed)


def outline_of_xlsx(content: bytes, job: Job) -> Outline:
    with office.opened(content, job, "Excel"):
        return [part for sheet, rows in _sheets(content, job) for part in _outline(rows, sheet.title, job)]


def _outline(rows: list[list[str]], name: str, job: Job) -> Outline:
    """Yields the rows, as far as the source's columns go. New cells may change whether quote marks are read as text."""
    width = job.widths.setdefault(name, max((at for cells in rows for at, x in enumerate(cells, 1) if x), default=0))
    return (
        (name, at, *(x.replace('"', "") for x in cells[:width] if x)) for at, cells in enumerate(rows) if any(cells)
    )


def _sheets(content: bytes, job: Job) -> Iterator[tuple[Any, list[list[str]]]]:
    count = 0
    for sheet in worksheets(io.BytesIO(content)).values():
        rows = []
        with warnings.catch_warnings(action="ignore"):
            for _, cells in sheet_rows(sheet):
                job.check_size(count := count + len(cells) + 1, _MOST_CELLS, "cells")
                rows.append([cell or "" for cell in cells])
        yield sheet, rows


def _read_rows(source: str, job: Job, is_tsv: bool) -> tuple[list[str], str, list[tuple[int, list[str]]]]:
    """Returns the lines, the delimiter, and the rows as a corpus reads them. Quote marks that make no sense are text.

    Between tabs, a quoted cell may span lines if that leaves fewer short rows.
    A TSV file is taken for CSV under the wrong name if it has no tabs, and every line has a comma or a semicolon.
    """
    if is_tsv and "\t" not in source:
        is_tsv = not all("," in line or ";" in line for line in re.sub('"[^"]*"', "x", source).splitlines() if line)
    lines = io.StringIO(source, newline="\n" if is_tsv and "\n" in source else "").readlines()
    job.check_size(len(lines), _MOST_LINES, "lines")
    stated = take_stated_delimiter(unstated := lines.copy())
    tied = likely_delimiters(lines[:SAMPLE_ROWS], lambda rows: _find_column(rows, job) is not None)
    # In a tie, a delimiter that follows a closing quote mark wins.
    delimiter = stated or ("\t" if is_tsv else max(tied, key=lambda x: f'"{x}' in "".join(lines[:SAMPLE_ROWS])))
    if delimiter != "\t":
        return lines, delimiter, list(csv_rows(unstated, delimiter, job.name))[bool(stated) :]
    short_rows = dict[Any, int]()
    for read in (tsv_rows, csv_rows) if is_tsv else (csv_rows,):
        with suppress(UserError):
            short_rows[read] = _count_short_rows(read(unstated, delimiter, job.name))
    best = min(short_rows, key=short_rows.__getitem__, default=partial(tsv_rows, quotes_are_text=True))
    return lines, delimiter, list(best(unstated, delimiter, job.name))[bool(stated) :]


def _count_short_rows(rows: Iterable[tuple[int, list[str]]]) -> int:
    widths = [len(cells) for _, cells in rows if any(cells)]
    return len(widths) - widths.count(max(widths, default=0))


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
            text = cells[column.number]
            yield text if text in ("TRUE", "FALSE") else job.translate(text, f"{row_name} {at + 1}")


def append_column(source: str, texts: list[str | None], styled_like: int, job: Job) -> str:
    """Returns a sheet's XML with a new column. Its cells are strings, so none is a formula, and are in sight."""
    from openpyxl.utils import get_column_letter, range_boundaries

    sheet = parsed(source, job)
    rows = {number: (row, dict(_numbered(row.children))) for number, row in _numbered(sheet.outermost("row"))}
    new = 1 + max(number for _, cells in rows.values() for number, cell in cells.items() if cell.children)
    merged = [range_boundaries(x.attrib["ref"]) for x in sheet.outermost("mergeCell")]
    covered = [(low, high) for low, top, high, bottom in merged if any(texts[top - 1 : bottom])]
    hidden = [x.attrib for x in sheet.outermost("col") if x.attrib.get("hidden") in ("1", "true")]
    for low, high in sorted(covered + [(int(x["min"]), int(x["max"])) for x in hidden]):
        new = high + 1 if low <= new <= high else new
    if new > _LAST_COLUMN:
        raise UserError(f"{job.name}: all columns after the last are hidden or merged. Free one for the new text.")
    letter, x, edits = get_column_letter(new), sheet.prefix, []
    for number, text in enumerate(texts, 1):
        if text is not None:
            row, cells = rows[number]
            style = cells.get(styled_like, cells[min(cells)]).attrib.get("s", "0")
            string = f'<{x}is><{x}t xml:space="preserve">{escaped(text)}</{x}t></{x}is>'
            cell = f'<{x}c r="{letter}{number}" s="{int(style)}" t="inlineStr">{string}</{x}c>'
            at = max(other.end for its_number, other in cells.items() if its_number < new)
            edits.append(Edit(at, cells[new].end if new in cells else at, cell))  # in place of a blank one
            if "spans" in row.attrib:
                edits.append(Edit(row.start, row.inner_start, row.start_tag(spans=f"1:{max(new, *cells)}")))
    if size := sheet.child("dimension"):
        last = max(new, *(number for _, cells in rows.values() for number in cells))
        edits.append(Edit(size.start, size.end, f'<{x}dimension ref="A1:{get_column_letter(last)}{max(rows)}"/>'))
    return edited(source, edits)


def _numbered(elements: Iterable[Element]) -> Iterator[tuple[int, Element]]:
    """Numbers a sheet's rows or cells from 1. One that states no position follows the one before it."""
    from openpyxl.utils import column_index_from_string

    number = 0
    for element in elements:
        stated = element.attrib.get("r") or str(number + 1)
        number = int(stated) if stated.isdecimal() else column_index_from_string(stated.rstrip("0123456789"))
        yield number, element
