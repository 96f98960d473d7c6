"""CSV, TSV and Excel. One column is translated into a new one, after the last."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from attn_jax.corpus.formats.sides import Side, fit, is_heading, is_language
from attn_jax.corpus.formats.tables import sheet_rows
from attn_jax.errors import UserError
from attn_jax.translation.documents import office
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.documents.xml_tree import Element, escaped, parsed

_TITLE_ROWS = 20
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SEPARATOR_LINE = re.compile(r""""?sep=(.)"?[ \t]*(?:\r\n?|\n)""")
_FORMULA = re.compile(r"\s*[=+@-](?![\d.,]+$)")


class _Column(NamedTuple):
    number: int  # from 0
    header_row: int  # -1 if there is none


class _Record(NamedTuple):
    cells: list[str]
    end: int  # before its line break


def rewritten_csv(source: str, job: Job, delimiters: str = ",;\t") -> str:
    stated = _SEPARATOR_LINE.match(source)  # Excel's way to name it
    readings = {x: _records(source, stated.end() if stated else 0, x) for x in (stated[1] if stated else delimiters)}
    delimiter = max(readings, key=lambda delimiter: _merit(readings[delimiter][0], job))
    records, broken_at = readings[delimiter]
    if broken_at is not None:
        raise job.refusal(
            broken_at, 'a cell that starts with a quote mark must end with one, with "" for those inside.'
        )
    rows = [record.cells for record in records]
    if not (column := _column(rows, job)):
        raise _no_column(rows, job)

    width, edits = max(map(len, rows)), []
    for (cells, end), text in zip(records, _new_cells(rows, column, job, "row"), strict=True):
        if text is not None or len(cells) == width > 1:
            text = "'" + text if text and _FORMULA.match(text) else text or ""  # as a spreadsheet takes for text
            needs_quotes = re.search(f"[{re.escape(delimiter)}\r\n]", text) or (
                '"' in (text[:1] if delimiter == "\t" else text)
            )
            cell = '"' + text.replace('"', '""') + '"' if needs_quotes else text
            edits.append(Edit(end, end, delimiter * (width - len(cells) + 1) + cell))
    return edited(source, edits)


def rewritten_tsv(source: str, job: Job) -> str:
    return rewritten_csv(source, job, "\t" if "\t" in source else "\t,;")


def rewritten_xlsx(content: bytes, job: Job) -> bytes:
    """openpyxl reads the cells. It would lose charts and pictures in writing, so new cells are put into the XML."""
    import openpyxl

    with office.opened(content, job, "Excel") as archive, warnings.catch_warnings(action="ignore"):
        book: Any = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
        changed, first_rows = {}, None
        for sheet in book.worksheets:
            rows = [[cell or "" for cell in cells] for _, cells in sheet_rows(sheet)]
            first_rows = first_rows or rows
            if column := _column(rows, job):
                job.reads("", sheet.title)
                source = archive.read(sheet._worksheet_path).decode("utf-8-sig")
                texts = list(_new_cells(rows, column, job, f"{sheet.title}, row"))
                changed[sheet._worksheet_path] = _with_cells(source, texts, column.number + 1, job)
        if not changed:
            raise _no_column(first_rows or [], job)
        return office.with_parts(archive, changed)


def _records(source: str, start: int, delimiter: str) -> tuple[list[_Record], int | None]:
    """And where a broken cell is, if any. Between tabs, quote marks that make no sense are text."""
    lines = list(_LINE.finditer(source, start))
    ends = [line.start() + len(line[0].rstrip("\r\n")) for line in lines]
    reader, records, done = (
        csv.reader((line[0] for line in lines), delimiter=delimiter, strict=True, skipinitialspace=True),
        [],
        0,
    )
    try:
        for cells in reader:
            records.append(_Record(cells, ends[(done := reader.line_num) - 1]))
    except csv.Error:
        if delimiter != "\t":
            return records, lines[done].start()
        records = [_Record(source[line.start() : end].split("\t"), end) for line, end in zip(lines, ends, strict=True)]
    return records, None


def _merit(records: list[_Record], job: Job) -> tuple[bool, int]:
    """Of a delimiter: whether it brings out the column, and in how many rows it gives the commonest width."""
    rows = [record.cells for record in records[:200]]
    widths = [len(cells) for cells in rows if len(cells) > 1]
    return _column(rows, job) is not None, max(map(widths.count, widths), default=0)


def _column(rows: Sequence[list[str]], job: Job) -> _Column | None:
    """By `job.column`, or else by the source language's name in the header."""
    filled = list(islice(((at, cells) for at, cells in enumerate(rows) if any(cells)), _TITLE_ROWS))
    if job.column and job.column.isdecimal():
        number = int(job.column) - 1
        for at, cells in (row for row in filled if 0 <= number < len(row[1]) and row[1][number]):
            is_title = sum(map(bool, cells)) == 1 and any(sum(map(bool, other)) > 1 for _, other in filled)
            if not is_title:
                return _Column(number, at if any(is_heading(x) or is_language(x) for x in cells) else at - 1)
        return None
    for at, cells in filled:
        fits = [fit(cell, Side("source", job.source_lang, job.column)) for cell in cells]
        if max(fits) > 1 and fits.count(max(fits)) == 1:
            return _Column(fits.index(max(fits)), at)
    return None


def _no_column(rows: Sequence[list[str]], job: Job) -> UserError:
    first = max(rows[:_TITLE_ROWS], key=lambda cells: sum(map(bool, cells)), default=[])
    found = ", ".join(cell[:40] for cell in first[:20] if cell) or "nothing"
    return UserError(
        f"{job.name}: looked for the column {job.column or job.source_lang or 'source'}, but found {found}. "
        "Give its name or its number with --column. For a file that is no table, give --format lines."
    )


def _new_cells(rows: Sequence[list[str]], column: _Column, job: Job, row_name: str) -> Iterator[str | None]:
    """For each row, or None for one that has no such cell."""
    for at, cells in enumerate(rows):
        if at < column.header_row or column.number >= len(cells) or not cells[column.number]:
            yield None
        elif at == column.header_row:
            name = job.target_lang or "translation"
            yield name if name.lower() not in (cell.strip().lower() for cell in cells) else f"{name} (machine)"
        else:
            yield job.translate(cells[column.number], f"{row_name} {at + 1}")


def _with_cells(source: str, texts: list[str | None], styled_like: int, job: Job) -> str:
    """A sheet with a new column. Its cells are strings, whatever they start with."""
    from openpyxl.utils import get_column_letter

    sheet = parsed(source, job)
    rows = {number: (row, dict(_numbered(row.children))) for number, row in _numbered(list(sheet.outermost("row")))}
    new = 1 + max(number for _, cells in rows.values() for number, cell in cells.items() if cell.children)
    letter, x, edits = get_column_letter(new), sheet.prefix, []
    for number, text in enumerate(texts, 1):
        if text is not None:
            row, cells = rows[number]
            style = cells[styled_like].attributes.get("s", "0")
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


def _numbered(elements: list[Element]) -> Iterator[tuple[int, Any]]:
    """Rows or cells, from 1. One that states no place follows the last."""
    from openpyxl.utils import column_index_from_string

    number = 0
    for element in elements:
        stated = element.attributes.get("r", "")
        number = (
            int(stated)
            if stated.isdecimal()
            else column_index_from_string(stated.rstrip("0123456789"))
            if stated
            else number + 1
        )
        yield number, element
