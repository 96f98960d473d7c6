"""Streams sentences from files as people have them. A file's suffix names its format.

A new format is a function `(File, Request) -> Iterator[Row]` in this folder, and a line in `_READERS`.
"""

import re
import unicodedata
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, zip_longest

from attn_jax.corpus.formats import markup, po, records, sgml, tables
from attn_jax.corpus.formats.sides import MissingColumnError, Request, Row, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.reading import plain_lines

_UNREADABLE_WORKBOOKS = (".xls", ".ods", ".numbers")
_TEXT_TABLES = (".tsv", ".tab", ".csv")
_TABLES = (*_TEXT_TABLES, ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")
_READERS: dict[str, Callable[[File, Request], Iterator[Row]]] = {
    ".tsv": tables.read_tsv,
    ".tab": tables.read_tsv,
    ".csv": tables.read_csv,
    ".xlsx": tables.read_xlsx,
    ".json": records.read_json,
    ".jsonl": records.read_json_lines,
    ".ndjson": records.read_json_lines,
    ".parquet": records.read_parquet,
    ".po": po.read_po,
    ".pot": po.read_po,
    **dict.fromkeys((".tmx", ".xml", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), markup.read_xml),
}


class UnusedOptionError(UserError):
    """A reading option was given for a file that has no use for it."""


def read_rows(files: Sequence[File], request: Request) -> Iterator[Row]:
    """Streams the sides that `request` asks for, in NFC, from one file that has them all or from one file each."""
    return (
        (number, texts and tuple([unicodedata.normalize("NFC", text) for text in texts]))
        for number, texts in rows_as_written(files, request)
    )


def rows_as_written(files: Sequence[File], request: Request) -> Iterator[Row]:
    for file in files:
        if file.suffix in _UNREADABLE_WORKBOOKS:
            raise UserError(f"{file} is a kind of workbook that cannot be read. Save it as .xlsx or .csv.")
    has_both_sides = files[0].suffix in _READERS and not sgml.is_sgml(files[0])
    if has_both_sides and len(set(files)) == 1 and [side.role for side in request.sides] == ["source", "target"]:
        files = files[:1]
    if len(files) == len(request.sides) and not (len(files) == 1 and is_a_table(files[0])):
        sgml.check_same_segments(files, request.encoding)
        requests = (request._replace(sides=(side,)) for side in request.sides)
        return zip_sides(files, [_read_side(file, one) for file, one in zip(files, requests, strict=True)])
    [file] = files
    if sgml.is_sgml(file):
        raise UserError(f"{file} is SGML, which holds one side. Give both files: {{source: FILE, target: FILE}}.")
    return _READERS.get(file.suffix, tables.read_tsv)(file, request)


def read_columns(
    files: list[File], request: Request, read: Callable[..., Iterator[Row]] = read_rows
) -> list[list[str]]:
    """Reads each side into memory as a list, which suits a test set."""
    check_options(files, request)
    rows = list(every_row(read(files, request), files[0]))
    if not rows:
        raise UserError(f"{files[0]} is empty. It should have one sentence a line.")
    return [list(column) for column in zip(*rows, strict=True)]


def read_outputs(file: File, request: Request) -> list[str]:
    """Reads a system's outputs, which in a table that `attn-jax generate` wrote are in its last new column."""
    [side] = request.sides
    for column in ("output_2", "output") if is_a_table(file) else ():
        with suppress(MissingColumnError):
            [texts] = read_columns([file], request._replace(sides=(side._replace(column=column),)), rows_as_written)
            return list(map(tables.unguarded, texts)) if file.suffix in (".csv", ".tsv", ".tab") else texts
    return read_columns([file], request, rows_as_written)[0]


def read_with_references(outputs: list[File], references: list[File], request: Request) -> list[list[str]]:
    """Reads files of outputs, and then their references as `request` asks for them. All must be equally long."""
    [side] = request.sides
    sgml.check_same_segments(outputs + references, request.encoding)
    columns = [read_outputs(file, request._replace(sides=(side._replace(column=None),))) for file in outputs]
    columns += [read_columns([file], request, rows_as_written)[0] for file in references]
    for _ in zip_sides(outputs + references, list(map(iter, columns))):
        pass
    return columns


def read_sentences(file: File, request: Request) -> Iterator[str]:
    """Streams text to translate: the source side of a corpus or a test set, or else the file's plain lines."""
    check_options([file], request)
    if file.suffix in _TEXT_TABLES and not request.sides[0].column:
        with closing(_read_lines(file, request.encoding)) as lines:
            header = re.split("[\t,;]", next(lines, "")[:2000])
        if len(header) < 2 or not any(fit(cell, request.sides[0]) for cell in header):
            return _read_lines(file, request.encoding)
    return (text for (text,) in every_row(rows_as_written([file], request), file))


def check_options(files: Sequence[File], request: Request) -> None:
    """Refuses a column, header, delimiter or sheet that applies to none of the files."""
    is_one_table = len(files) < len(request.sides)
    usable = [_usable_options(file, is_one_table) for file in files] or [set()]
    name = " and ".join(map(str, dict.fromkeys(files))) or "a data set"
    for side in request.sides:
        own = [x for x, other in zip(usable, request.sides, strict=False) if other == side or is_one_table]
        is_its_language = side.column and side.language and side.column.casefold() == side.language.casefold()
        if side.column and not is_its_language and not any("column" in options for options in own):
            raise UnusedOptionError(
                f"the {side.role} column {side.column} cannot be chosen in {name}: it is not read by columns. "
                "Leave that out, and choose the text by its language or its file."
            )
    for option in ("header", "delimiter", "sheet"):
        if getattr(request, option) and not any(option in options for options in usable):
            raise UnusedOptionError(
                f"there is no {option} in {name}. Leave out --{option}, or `{option}` in the settings."
            )


def _usable_options(file: File, is_one_table: bool) -> set[str]:
    if file.suffix in _TEXT_TABLES or (is_one_table and is_plain_side(file)):
        return {"column", "header", "delimiter"}
    if file.suffix in (".xlsx", *_UNREADABLE_WORKBOOKS):
        return {"column", "header", "sheet"}
    return set() if is_plain_side(file) or sgml.is_sgml(file) else {"column"}


def is_a_table(file: File) -> bool:
    """Returns whether a file's suffix says that it has columns, which a template can name."""
    return file.suffix in _TABLES


def is_plain_side(file: File) -> bool:
    return file.suffix not in _READERS


def every_row(rows: Iterator[Row], name: object) -> Iterator[tuple[str, ...]]:
    """Yields the texts of each row, and refuses a malformed one. It is for text that is never filtered."""
    for number, texts in rows:
        if texts is None:
            raise UserError(
                f"{name}, line {number:,}: has an error cell, a value that is not text, a control character, a broken "
                "cell or one too many. Correct it, since every line counts here."
            )
        yield texts


def _read_side(file: File, request: Request) -> Iterator[str]:
    if sgml.is_sgml(file):
        return (text for _, text in sgml.segments(file, request.encoding))
    if file.suffix in _READERS:
        return (text for (text,) in every_row(_READERS[file.suffix](file, request), file))
    return _read_lines(file, request.encoding)


def _read_lines(file: File, encoding: str | None) -> Generator[str, None, None]:
    with open_bytes(file) as stream:
        yield from plain_lines(stream, file, encoding)


def zip_sides(files: Sequence[File], sides: Sequence[Iterator[str]]) -> Iterator[Row]:
    """Pairs the lines of files that have one side each, and refuses files of unequal length."""
    for number, texts in enumerate(zip_longest(*sides), 1):
        if None in texts:
            rests = [() if text is None else chain([text], side) for text, side in zip(texts, sides, strict=True)]
            has_text = [[bool(line.strip()) for line in rest] for rest in rests]
            counts = [number - 1 + len(rest) for rest in has_text]
            at = next(index for index, count in enumerate(counts) if count != counts[0])
            remedy = "Each line needs its counterpart on the same line of the other file."
            if not any(map(any, has_text)):
                remedy = "The longer one ends in blank lines: delete them if they stand for no sentence."
            raise UserError(f"{files[0]} has {counts[0]:,} lines but {files[at]} has {counts[at]:,}. {remedy}")
        yield number, texts
