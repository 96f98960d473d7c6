"""TSV, CSV and Excel workbooks."""

import csv
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

from attn_jax.corpus.formats.columns import SAMPLE_ROWS, Cells, table_rows
from attn_jax.corpus.formats.sides import Request, Row, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, check_member, open_bytes
from attn_jax.text.reading import decode_lines

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_MAX_SHEET_BYTES = 2**30  # a workbook's strings are held in memory


def read_tsv(file: File, request: Request) -> Iterator[Row]:
    """A quote mark is text, unless the file is quoted as a spreadsheet does it."""
    delimiter = request.delimiter or "\t"
    with open_bytes(file) as stream:
        lines = decode_lines(stream, file, request.encoding)
        first_lines = list(islice(lines, SAMPLE_ROWS))
        rows: Iterator[Any] = (line.rstrip("\r\n").split(delimiter) for line in chain(first_lines, lines))
        sample = list(islice(rows, len(first_lines)))
        if _is_quoted(sample) and not request.tsv_quotes_are_text:
            yield from table_rows(_csv_rows(chain(first_lines, lines), delimiter, file), file, request)
            return
        width = Counter(map(len, sample)).most_common(1)[0][0] if sample else 0
        rows = chain(sample, rows) if request.tsv_quotes_are_text else map(_unquoted, chain(sample, rows))
        yield from table_rows(enumerate(_without_broken_cells(rows, width), 1), file, request)


def read_csv(file: File, request: Request) -> Iterator[Row]:
    with open_bytes(file) as stream:
        lines = decode_lines(stream, file, request.encoding, newline="")
        sample, delimiter = list(islice(lines, SAMPLE_ROWS)), request.delimiter
        if sample and (stated := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):  # Excel's way to name it
            sample[0], delimiter = "\n", delimiter or stated[1]
        rows = _csv_rows(chain(sample, lines), delimiter or _delimiter(sample, file, request), file)
        yield from table_rows(rows, file, request)


def read_xlsx(file: File, request: Request) -> Iterator[Row]:
    import openpyxl

    with open_bytes(file, seekable=True) as stream:
        for member in zipfile.ZipFile(stream).infolist():
            check_member(member, file, _MAX_SHEET_BYTES)
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no text
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            yield from table_rows(sheet_rows(_sheet(book, file, request)), file, request)
        except UserError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, SyntaxError):
            raise UserError(f"{file} is not a whole Excel workbook. Save it again as .xlsx.") from None


def _is_quoted(rows: list[list[str]]) -> bool:
    """Either all cells are in quotes, or those with quote marks inside are, and have them doubled."""
    cells = [cell for row in rows for cell in row if cell]
    quoted = [cell for cell in cells if _QUOTED_CELL.fullmatch(cell)]
    with_marks_inside = [cell for cell in cells if '"' in cell[1:-1]]
    are_doubled = 2 * sum('""' in cell[1:-1] for cell in quoted) > len(with_marks_inside)
    return are_doubled or len(quoted) == len(cells) > 2


def _unquoted(row: list[str]) -> list[str]:
    """The first cell that needed quoting may come late in a file. Its doubled quote marks give it away."""
    return [x[1:-1].replace('""', '"') if '""' in x[1:-1] and _QUOTED_CELL.fullmatch(x) else x for x in row]


def _without_broken_cells(rows: Iterator[list[str]], width: int) -> Iterator[Any]:
    """A spreadsheet quotes a cell that has a line break. Read as text, its row is two, with half a sentence each."""
    is_second_half = False
    for row, following in pairwise(chain(rows, [[""]])):
        is_split = width > 1 and len(row) + len(following) - 1 <= width
        is_first_half = is_split and row[-1].startswith('"') and row[-1].count('"') % 2 == 1
        is_open = is_first_half or (is_second_half and len(row) == 1 and not row[0].endswith('"'))
        yield [None] * width if is_first_half or is_second_half else row
        is_second_half = is_open and is_split


def _csv_rows(lines: Iterator[str], delimiter: str, file: File) -> Iterator[tuple[int, Cells]]:
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield number, list(cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{file}, line {number:,}: {error}. A cell that starts with a quote mark must end with one, with "" for '
            "those inside. If quote marks are text, save it with tabs as .tsv, and set data.tsv_quotes_are_text=true."
        ) from None


def _delimiter(sample: list[str], file: File, request: Request) -> str:
    """The one that gives a header or, failing that, the most rows of one width."""

    def merit(delimiter: str) -> tuple[bool, int]:
        try:
            rows = [cells for cells in csv.reader(sample, delimiter=delimiter, skipinitialspace=True) if len(cells) > 1]
        except csv.Error:
            return False, 0
        header = any(all(any(fit(cell, side) for cell in cells) for side in request.sides) for cells in rows[:20])
        return header, max(Counter(map(len, rows)).values(), default=0)

    merits = {delimiter: merit(delimiter) for delimiter in ",;\t"}
    best = [delimiter for delimiter in merits if merits[delimiter] == max(merits.values())]
    if len(best) > 1 and merits[best[0]][1]:
        raise UserError(
            f"{file}: {best[0]!r} and {best[1]!r} could each separate its columns. "
            "Add a header, or choose with --delimiter, or in settings with {path: FILE, delimiter: ';'}."
        )
    return best[0]


def _sheet(book: Any, file: File, request: Request) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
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
