"""Writes records with their answers in a new column. All other columns stay."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from typing import Any

from attn_jax.corpus.formats.records import parquet_batches
from attn_jax.corpus.formats.tables import worksheets
from attn_jax.errors import UserError
from attn_jax.files.paths import Name
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.writing import open_output, write_bytes, write_chunks
from attn_jax.translation.documents import office
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.kinds import TO_SAVE_AS
from attn_jax.translation.documents.tables import append_column, escape_cell
from attn_jax.translation.prompts.reading import KINDS, Record, Table

Answered = Iterable[list[tuple[Record, str]]]  # in chunks


def output_kind(table: Table, output: Name | None) -> str:
    """The output's name tells its kind. Otherwise it is the input's, or JSON Lines if that is no stream of text."""
    suffix = File(Path(output)).suffix if output else ""
    if (kind := KINDS.get(suffix)) in ("parquet", "xlsx") and kind != table.kind:
        raise UserError(f"{output} can be written only from a {suffix} file. Name it .jsonl or .csv.")
    if suffix in (".docx", *TO_SAVE_AS):
        raise UserError(f"{output} is a kind of file that answers cannot be written to. Name it .txt, .jsonl or .csv.")
    if not kind and suffix == ".txt" and table.kind != "text":
        return "lines"
    return kind or ("jsonl" if table.kind in ("json", "parquet", "xlsx") else table.kind)


def new_column(names: Iterable[str]) -> str:
    taken = {name.casefold() for name in names}
    return next(name for name in chain(["output"], (f"output_{n}" for n in count(2))) if name not in taken)


def write_answers(answered: Answered, table: Table, source: Any, output: Name | None) -> None:
    kind, column = output_kind(table, output), new_column(table.columns)
    if kind == "parquet":
        _write_parquet(answered, source, output, column)
    elif kind == "xlsx":
        _write_workbook(answered, table, source, output, column)
    elif kind in ("csv", "tsv"):
        _write_delimited(answered, table, source, output, kind, [*table.columns, column])
    elif kind == "json":
        write_chunks(_as_an_array([_json(*one, column) for one in chunk] for chunk in answered), output)
    elif kind == "jsonl":
        write_chunks(([_json(*one, column) for one in chunk] for chunk in answered), output)
    else:
        texts = ([text if kind == "text" else " ".join(text.splitlines()) for _, text in x] for x in answered)
        write_chunks(texts, output)


def _json(record: Record, answer: str, column: str) -> str:
    """Adds the answer to a line of JSON as it stands, so that not even a number is written otherwise."""
    column = new_column(record.cells) if column in record.cells else column
    if record.raw and not record.width:
        start = record.raw.strip().removesuffix("}").rstrip()
    else:
        start = json.dumps(_without_nan(record.cells), ensure_ascii=False, default=str).removesuffix("}")
    return f"{start}{', ' * bool(record.cells)}{json.dumps({column: answer}, ensure_ascii=False)[1:]}"


def _without_nan(cells: dict[str, Any]) -> dict[str, Any]:
    return {name: None if value != value else value for name, value in cells.items()}


def _as_an_array(chunks: Iterable[list[str]]) -> Iterator[list[str]]:
    waiting = ["["]
    for chunk in chunks:
        *ready, last = [*waiting, *chunk]
        yield [line if line == "[" else f"{line}," for line in ready]
        waiting = [last]
    yield [*waiting, "]"]


def _write_delimited(
    answered: Answered, table: Table, source: Any, output: Name | None, kind: str, names: list[str]
) -> None:
    is_same_kind = kind == table.kind
    delimiter = table.delimiter if is_same_kind else "," if kind == "csv" else "\t"

    def cell(value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else value
        return escape_cell("" if text is None else str(text), delimiter, is_same_kind and table.quotes_are_text)

    def row(record: Record, answer: str) -> str:
        if not is_same_kind:
            if new := next((name for name in record.cells if name not in names[:-1]), None):
                raise UserError(
                    f"{table.place(record.number)}: the first record has no {new}. Write JSON Lines instead."
                )
            return delimiter.join(map(cell, [*map(_with_nested_numbers(record, table).get, names[:-1]), answer]))
        cells, ending = record.raw.rstrip("\r\n"), "\r" * table.head[-1].raw.endswith("\r\n")
        cells = cells.removesuffix(delimiter * max(0, record.width + 1 - len(names)))  # blank ones past the header
        return cells + delimiter * max(1, len(names) - record.width) + cell(answer) + ending

    if is_same_kind and table.head:
        head = [*(x.raw.removesuffix("\n") for x in table.head[:-1]), row(table.head[-1], names[-1])]
    else:
        head = [delimiter.join(map(cell, names))]
    if isinstance(source, File) and source.path.is_file():
        with open_bytes(source) as stream:  # Excel needs a byte-order mark to read UTF-8
            head[0] = "\ufeff" * stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)) + head[0]
    write_chunks(chain([head], ([row(*one) for one in chunk] for chunk in answered)), output)


def _with_nested_numbers(record: Record, table: Table) -> dict[str, Any]:
    """JSON Lines are read with their numbers as text, which would put those in a list or an object in quotes."""
    nested = [name for name, value in record.cells.items() if isinstance(value, dict | list)]
    parsed = json.loads(record.raw) if nested and table.kind == "jsonl" else record.cells
    return record.cells | {name: parsed[name] for name in nested}


def _write_parquet(answered: Answered, source: File, output: Name | None, column: str) -> None:
    import pyarrow.parquet

    answers = (answer for chunk in answered for _, answer in chunk)
    with ExitStack() as stack:
        schema = pyarrow.parquet.read_schema(stack.enter_context(open_bytes(source, seekable=True)))
        schema, file = schema.append(pyarrow.field(column, pyarrow.string())), stack.enter_context(open_output(output))
        writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
        for batch in parquet_batches(source):
            writer.write_batch(batch.append_column(column, [next(answers) for _ in range(len(batch))]))
        next(answers, None)  # lets the work end, and report


def _write_workbook(answered: Answered, table: Table, source: File, output: Name | None, column: str) -> None:
    with open_bytes(source) as stream:
        content, job = stream.read(), Job(table.name)
    with office.opened(content, job, "Excel") as archive:
        by_row = {x.number: column for x in table.head[-1:]} | {x.number: y for chunk in answered for x, y in chunk}
        texts = [by_row.get(number) for number in range(1, max(by_row, default=0) + 1)]
        part = worksheets(io.BytesIO(content))[table.sheet]._worksheet_path
        changed = {part: append_column(archive.read(part).decode("utf-8-sig"), texts, 1, job)} if texts else {}
        write_bytes(office.with_parts(archive, changed), output)
