"""The readers of TSV, CSV and Excel workbooks, both for corpora and for tables that are translated."""

import csv
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from typing import IO, Any

from attn_jax.corpus.formats.columns import SAMPLE_ROWS, TITLE_ROWS, Cells, table_rows, usual_width
from attn_jax.corpus.formats.sides import Request, Row, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, check_member, open_bytes
from attn_jax.text.reading import file_lines

FORMULA = re.compile(r"\s*[=+@-](?![\d.,]+$)")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_MAX_SHEET_BYTES = 2**30  # a workbook's strings are held in memory


def read_tsv(file: File, request: Request) -> Iterator[Row]:
    lines, delimiter = file_lines(file, request.encoding), request.delimiter or "\t"
    quoting = {"quotes_are_text": request.tsv_quotes_are_text, "may_span_lines": request.keeps_line_breaks}
    rows = tsv_rows(lines, delimiter, file, marks_split_rows=True, **quoting)
    yield from table_rows(rows, file, request)


def read_csv(file: File, request: Request) -> Iterator[Row]:
    def has_header(rows: list[list[str]]) -> bool:
        top = [cells for cells in rows if len(cells) > 1][:TITLE_ROWS]
        return any(all(any(fit(cell, side) for cell in cells) for side in request.sides) for cells in top)

    lines = file_lines(file, request.encoding, newline="")
    sample = list(islice(lines, SAMPLE_ROWS))
    in_file = take_stated_delimiter(sample)
    stated = request.delimiter or in_file
    delimiter, *rivals = [stated] if stated else likely_delimiters(sample, has_header)
    if rivals:
        raise UserError(
            f"{file}: {delimiter!r} and {rivals[0]!r} could each separate its columns. "
            "Add a header, or choose with --delimiter, or in settings with {path: FILE, delimiter: ';'}."
        )
    yield from table_rows(csv_rows(chain(sample, lines), delimiter, file), file, request)


def read_xlsx(file: File, request: Request) -> Iterator[Row]:
    with opened_sheets(file) as sheets:
        yield from table_rows(sheet_rows(_choose_sheet(sheets, file, request)), file, request)


@contextmanager
def opened_sheets(file: File) -> Iterator[dict[str, Any]]:
    """Opens a workbook's sheets by title. Damage shows while the block reads them."""
    with open_bytes(file, seekable=True) as stream:
        for member in zipfile.ZipFile(stream).infolist():
            check_member(member, file, _MAX_SHEET_BYTES)
        try:
            yield worksheets(stream)
        except UserError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, SyntaxError):
            raise UserError(f"{file} is not a whole Excel workbook. Save it again as .xlsx.") from None


def tsv_rows(
    lines: Iterable[str],
    delimiter: str,
    name: object,
    *,
    quotes_are_text: bool = False,
    marks_split_rows: bool = False,
    may_span_lines: bool = False,
) -> Iterator[tuple[int, Any]]:
    """Yields each row's first line number and cells. Quote marks are text, unless a spreadsheet has quoted the file."""
    lines = iter(lines)
    first_lines = list(islice(lines, SAMPLE_ROWS))
    rows: Iterator[Any] = (line.rstrip("\r\n").split(delimiter) for line in chain(first_lines, lines))
    sample = list(islice(rows, len(first_lines)))
    if (_is_quoted(sample) or (may_span_lines and _spans_lines(first_lines, delimiter))) and not quotes_are_text:
        return csv_rows(chain(first_lines, lines), delimiter, name)
    rows = chain(sample, rows) if quotes_are_text else map(_unquote_cells, chain(sample, rows))
    return enumerate(_mark_split_rows(rows, usual_width(sample)) if marks_split_rows else rows, 1)


def csv_rows(lines: Iterable[str], delimiter: str, name: object) -> Iterator[tuple[int, Any]]:
    """Yields each row's first line number and cells. A quoted cell may span lines."""
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{name}, line {number:,}: {error}. A cell that starts with a quote mark must end with one, with "" for '
            "those inside. If quote marks are text, save it with tabs as .tsv and, for a corpus, set "
            "data.tsv_quotes_are_text=true."
        ) from None


def has_bare_quotes(cells: Iterable[str], line: str) -> bool:
    """Returns whether a line between tabs starts a cell with a quote mark that is text."""
    return any(cell.startswith('"') and cell in line.rstrip("\r\n").split("\t") for cell in cells)


def unguarded(cell: str) -> str:
    """Removes the mark that keeps a spreadsheet from taking a cell for a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell[1:].lstrip('"')) else cell


def take_stated_delimiter(lines: list[str]) -> str | None:
    """Returns the delimiter that a first line such as Excel's `sep=;` states, and blanks that line in `lines`."""
    if not (lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]))):
        return None
    lines[0] = "\n"
    return stated[1]


def likely_delimiters(sample: list[str], has_header: Callable[[list[list[str]]], bool]) -> list[str]:
    """Returns the delimiter that gives a header or, failing that, the most rows of one width. A tie gives several."""

    def merit(delimiter: str) -> tuple[bool, int]:
        try:
            rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return False, 0
        return has_header(rows), max(Counter(len(cells) for cells in rows if len(cells) > 1).values(), default=0)

    merits = {delimiter: merit(delimiter) for delimiter in ",;\t"}
    best = [delimiter for delimiter in merits if merits[delimiter] == max(merits.values())]
    return best if merits[best[0]][1] else best[:1]


def worksheets(stream: IO[bytes]) -> dict[str, Any]:
    """Opens a workbook for streaming, and returns its sheets by title."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no text
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    return {sheet.title: sheet for sheet in book.worksheets}


def sheet_rows(sheet: Any) -> Iterator[tuple[int, Cells]]:
    from openpyxl.utils.escape import unescape  # Excel writes a CR as _x000D_

    def text(cell: Any) -> str | None:
        if cell.data_type == "e":
            return None
        if cell.value is None:
            return ""
        return str(cell.value).upper() if cell.data_type == "b" else unescape(str(cell.value))

    sheet.reset_dimensions()  # some writers state too small a size, which would cut rows off
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield number, [text(cell) for cell in row]


def _is_quoted(rows: list[list[str]]) -> bool:
    """Returns whether all cells are in quotes, or most with quote marks inside are, and have them doubled."""
    cells = [cell for row in rows for cell in row if cell]
    quoted = [cell for cell in cells if _QUOTED_CELL.fullmatch(cell)]
    with_marks_inside = [cell for cell in cells if '"' in cell[1:-1]]
    are_doubled = 2 * sum('""' in cell[1:-1] for cell in quoted) > len(with_marks_inside)
    return are_doubled or len(quoted) == len(cells) > 2


def _spans_lines(lines: list[str], delimiter: str) -> bool:
    """Returns whether reading quoted cells across lines makes rows of one width out of lines of several."""
    try:
        rows = [row for row in csv.reader(lines, delimiter=delimiter) if row]
    except csv.Error:
        return False
    whole = rows[:-1] if len(lines) == SAMPLE_ROWS else rows  # the sample may end within a cell
    return len(set(map(len, whole))) == 1 < len({line.count(delimiter) for line in lines if line.strip()})


def _unquote_cells(row: list[str]) -> list[str]:
    """Unquotes cells with doubled quote marks, since the first that needed quoting may come after the sample."""
    return [x[1:-1].replace('""', '"') if '""' in x[1:-1] and _QUOTED_CELL.fullmatch(x) else x for x in row]


def _mark_split_rows(rows: Iterator[list[str]], width: int) -> Iterator[Any]:
    """Marks as malformed the rows that hold parts of one quoted cell with a line break: half a sentence each."""
    is_second_half = False
    for row, following in pairwise(chain(rows, [[""]])):
        is_split = width > 1 and len(row) + len(following) - 1 <= width
        is_first_half = is_split and row[-1].startswith('"') and row[-1].count('"') % 2 == 1
        is_open = is_first_half or (is_second_half and len(row) == 1 and not row[0].endswith('"'))
        yield [None] * width if is_first_half or is_second_half else row
        is_second_half = is_open and is_split


def _choose_sheet(sheets: dict[str, Any], file: File, request: Request) -> Any:
    if request.sheet:
        names = [name for name in sheets if name.casefold() == request.sheet.casefold()]
    else:  # notes on another sheet have one column
        names = [
            name
            for name, sheet in sheets.items()
            if any(sum(map(bool, cells)) > 1 for _, cells in islice(sheet_rows(sheet), SAMPLE_ROWS))
        ] or list(sheets)[:1]
    if len(names) != 1:
        raise UserError(
            f"{file} has the sheets {', '.join(sheets)}. Choose with --sheet, or with {{path: FILE, sheet: NAME}}."
        )
    return sheets[names[0]]
