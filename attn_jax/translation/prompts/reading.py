"""Streams the records that prompts are made of: those of a table, a file's lines, or one whole text."""

import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, islice, pairwise, starmap
from typing import IO, Any, NamedTuple

from attn_jax.config.templates import Template
from attn_jax.corpus.formats import records, tables
from attn_jax.corpus.formats.columns import TITLE_ROWS
from attn_jax.corpus.formats.sides import Side, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.reading import decode_lines, decode_pieces
from attn_jax.translation.documents.kinds import kind_of

KINDS = {
    **{".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet"},
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".xlsx": "xlsx"},
}
TEXT_COLUMN = "text"  # of the records that a file without columns gives
_LONGEST_TEXT = 2**22  # characters
_NAME = re.compile(r"[\w-]{1,30}")
_STREAMED = ("text", "lines", "jsonl", "csv", "tsv")

Source = File | IO[bytes]
Row = tuple[int, list[str], str]  # its number, its cells, and its text in the file


class Record(NamedTuple):
    number: int  # of its line, its row or itself, from 1
    cells: dict[str, Any]
    raw: str = ""  # as a file of text has it
    width: int = 0  # the number of its cells, in a file with delimiters


class Table(NamedTuple):
    name: str
    kind: str
    records: Iterator[Record]
    head: Sequence[Record] = ()  # the rows up to the header, in a file with delimiters
    delimiter: str = ""
    sheet: str = ""
    columns: Sequence[str] = ()  # these two are known once it is `surveyed`
    quotes_are_text: bool = False

    @property
    def unit(self) -> str:
        return {"json": "record", "parquet": "record", "xlsx": "row"}.get(self.kind, "line")

    def place(self, number: int) -> str:
        return self.name if self.kind == "text" else f"{self.name}, {self.unit} {number:,}"


def open_table(source: Source, kind: str | None, encoding: str | None, templates: Sequence[Template]) -> Table:
    """Opens a file of this `kind`, or else of the one that its name says. Any other is one text, unless its first
    line is a record in JSON. `templates` are those that may be used."""
    name = str(source) if isinstance(source, File) else "standard input"
    if kind not in (None, *_STREAMED, *KINDS.values()):
        raise UserError(
            f"the format {kind} is not known. Choose from text, lines, {', '.join(dict.fromkeys(KINDS.values()))}."
        )
    if not isinstance(source, File):
        if kind not in (None, *_STREAMED):
            raise UserError(f"{kind} cannot be read from standard input. Give the file with --input.")
    elif not (kind := kind or KINDS.get(source.suffix)) and kind_of(name, source.suffix) == "docx":
        raise UserError(f"{name} is a Word file, which cannot be a prompt. Save it as .txt.")
    elif kind == "xlsx":
        return _sheet(source, templates)
    elif kind in ("json", "parquet"):
        found = records.json_records(source, encoding) if kind == "json" else records.parquet_records(source)
        return Table(name, kind, (_record(x, name, number) for number, x in enumerate(found, 1)))

    if kind in ("csv", "tsv"):
        lines = _decoded(source, decode_lines, name, encoding, "" if kind == "csv" else "\n")
        return _delimited(lines, name, kind, templates, looks_ahead=isinstance(source, File))
    lines = _decoded(source, decode_lines if kind in ("lines", "jsonl") else decode_pieces, name, encoding)
    if kind is None:
        lines = chain([first := next(lines, "")], lines)
        kind = "jsonl" if _is_a_record(first) else "text"
    if kind == "jsonl":
        numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        return Table(name, kind, (_record(records.parse_line(x, name, at), name, at, x) for at, x in numbered))
    texts = [_whole(lines, name)] if kind == "text" else lines
    return Table(name, kind, (Record(number, {TEXT_COLUMN: text}) for number, text in enumerate(texts, 1)))


def surveyed(table: Table, records: Iterable[Record]) -> Table:
    """Adds to a table what some or all of its records show."""
    names, quotes_are_text = dict[str, Any](), False
    for record in chain(table.head[-1:], records):
        names |= record.cells
        quotes_are_text |= table.delimiter == "\t" and tables.has_bare_quotes(record.cells.values(), record.raw)
    return table._replace(columns=list(names), quotes_are_text=quotes_are_text)


def column_named(column: str, names: Sequence[str]) -> str | None:
    """Finds a template's column among `names`, in any case. `source` is also `src`, or a table's only column."""
    if column in names:
        return column
    found = [name for name in names if fit(name, Side("source", None, None if column == "source" else column))]
    if column == "source" and len(names) == 1 and _NAME.fullmatch(names[0]):  # or else the table has no header
        found = list(names)
    return found[0] if len(found) == 1 else None


def can_fill(names: Sequence[str], template: Template) -> bool:
    return all(column_named(column, names) for column in template.columns)


def _decoded(source: Source, decode: Callable[..., Iterator[str]], *how: Any) -> Iterator[str]:
    with open_bytes(source) if isinstance(source, File) else nullcontext(source) as stream:
        yield from decode(stream, *how)


def _whole(pieces: Iterator[str], name: str) -> str:
    text = io.StringIO()
    for piece in pieces:
        if text.tell() + text.write(piece) > _LONGEST_TEXT:
            raise UserError(
                f"{name} has over {_LONGEST_TEXT:,} characters, and would be one prompt. Give a part of it or, for a "
                "prompt on each line, --format lines."
            )
    return re.sub(r"\r\n?", "\n", text.getvalue())


def _is_a_record(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _fits(names: Sequence[str], templates: Sequence[Template]) -> bool:
    return any(can_fill(names, template) for template in templates)


def _is_header(cells: Sequence[str], templates: Sequence[Template]) -> bool:
    names = [cell.strip() for cell in cells]
    return any(names) and _fits(names, [x for x in templates if x.columns != ("source",) or len(names) > 1])


def _record(value: Any, name: str, number: int, raw: str = "") -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{name}, record {number:,}: expected named columns, as in {{"text": "..."}}.')
    return Record(number, value, raw)


def _delimited(
    lines: Iterator[str], name: str, kind: str, templates: Sequence[Template], *, looks_ahead: bool
) -> Table:
    """Keeps each row's own text beside its cells, so that it can be written again as it was."""
    top = list(islice(lines, TITLE_ROWS if looks_ahead else 1))  # a pipe may be waiting for an answer
    unwritten, stated = deque(top), tables.take_stated_delimiter(top)

    def merit(delimiter: str) -> tuple[bool, int]:
        rows = [[cell.strip(' "\r\n') for cell in line.split(delimiter)] for line in top if line.strip()]
        return any(len(row) > 1 and _fits(row, templates) for row in rows), len(rows[0]) if rows else 0

    def all_lines() -> Iterator[str]:
        yield from top
        for line in lines:
            unwritten.append(line)
            yield line

    def with_raw_text() -> Iterator[Row]:
        between_tabs = partial(tables.tsv_rows, marks_split_rows=True, may_span_lines=True)
        read: Any = between_tabs if kind == "tsv" and delimiter == "\t" else tables.csv_rows
        for (number, cells), (following, _) in pairwise(chain(read(all_lines(), delimiter, name), [(0, [""])])):
            if None in cells:
                raise UserError(
                    f"{name}, line {number:,}: a quoted cell spans lines, unlike those before. Save it as .csv."
                )
            count = following - number if following else len(unwritten)
            yield number, cells, "".join(unwritten.popleft() for _ in range(count))

    delimiter = stated or max("\t,;" if kind == "tsv" else ",;\t", key=merit)
    return _under_a_header(with_raw_text(), Table(name, kind, iter(()), delimiter=delimiter), templates)


def _sheet(file: File, templates: Sequence[Template]) -> Table:
    """Opens the sheet that has a template's columns."""

    def rows_of(sheet: Any) -> Iterator[Row]:
        return ((number, [cell or "" for cell in cells], "") for number, cells in tables.sheet_rows(sheet))

    def has_columns(sheet: Any) -> bool:
        return any(_is_header(cells, templates) for _, cells, _ in islice(rows_of(sheet), TITLE_ROWS))

    def rows() -> Iterator[Any]:
        with tables.opened_sheets(file) as sheets:
            title, *others = [title for title in sheets if has_columns(sheets[title])] or list(sheets)[:1]
            if others:
                raise UserError(
                    f"{file}: the sheets {title} and {others[0]} both have the template's columns. Save the one to "
                    "answer as a file of its own."
                )
            yield title
            yield from rows_of(sheets[title])

    found = rows()
    return _under_a_header(found, Table(str(file), "xlsx", iter(()), sheet=next(found)), templates)


def _under_a_header(rows: Iterable[Row], table: Table, templates: Sequence[Template]) -> Table:
    """The header is the first row that has a template's columns, or else the widest of the first rows."""
    rows, top = iter(rows), list[Row]()
    for row in islice(rows, TITLE_ROWS):
        top.append(row)
        if _is_header(row[1], templates):
            at = len(top) - 1
            break
    else:
        at = max(range(len(top)), key=lambda index: sum(map(bool, top[index][1])), default=-1)
    header: list[str] = []
    for number, cell in enumerate(top[at][1] if top else [], 1):
        header.append(cell.strip() if cell.strip() not in ("", *header) else f"column {number}")

    def record(number: int, cells: list[str], raw: str) -> Record:
        if table.delimiter and any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{table.place(number)}: it has more cells than the header. Put a cell in quotes if it holds "
                f"{table.delimiter!r}."
            )
        return Record(number, dict(zip(header, chain(cells, [""] * len(header)), strict=False)), raw, len(cells) or 1)

    head = [Record(number, dict.fromkeys(header, ""), raw, len(cells)) for number, cells, raw in top[: at + 1]]
    return table._replace(records=starmap(record, _of_the_table(chain(top[at + 1 :], rows), len(header))), head=head)


def _of_the_table(rows: Iterable[Row], width: int) -> Iterator[Row]:
    """Keeps the blank rows between others, so that answers stay beside their rows, but no mere empty lines."""
    blank: list[Row] = []
    for row in rows:
        if any(row[1]):
            yield from (*blank, row)
            blank.clear()
        elif (len(row[1]) or 1) >= width:
            blank.append(row)
