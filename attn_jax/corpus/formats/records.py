"""Reads JSON, JSON Lines and Parquet records, either flat or in Hugging Face's `translation` layout."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from attn_jax.core.arguments import SURROGATE
from attn_jax.corpus.formats.sides import (
    Request,
    Row,
    Side,
    cell_text,
    find_names,
    fit,
    has_region,
    is_column_name,
    not_found,
)
from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.reading import MAX_LINE, decode_pieces, file_lines

_MOST_RECORDS_WITHOUT_SIDES, _RECORDS_TO_LOOK_AHEAD, _MOST_NAMES = 100_000, 10_000, 1000
_MAX_TABLE = 2**28  # characters of a JSON object, which is held in memory
_BATCH_BYTES = 2**24
_TRANSLATION = ("translation", "translations")


def read_json_lines(file: File, request: Request) -> Iterator[Row]:
    lines = enumerate(file_lines(file, request.encoding, longest=request.longest), 1)
    return record_rows(((number, parse_line(x, file, number)) for number, x in lines if x.strip()), file, request)


def read_json(file: File, request: Request) -> Iterator[Row]:
    return record_rows(enumerate(json_records(file, request.encoding, request.longest), 1), file, request)


def read_parquet(file: File, request: Request) -> Iterator[Row]:
    return record_rows(enumerate(parquet_records(file), 1), file, request)


def parse_line(line: str, file: object, number: int) -> Any:
    """Parses a line of JSON Lines. Numbers stay as they are written."""
    try:
        return json.loads(line, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        raise UserError(
            f"{file}, line {number:,}: not one whole JSON record. "
            "Correct it or, if records span lines, name the file .json."
        ) from None


def json_records(file: File, encoding: str | None, longest: int = MAX_LINE) -> Iterator[Any]:
    """Reads an array of records, records one after another, or a table in one of pandas's layouts."""
    return chain.from_iterable(map(_table_records, _json_values(file, encoding, longest)))


def parquet_records(file: File) -> Iterator[Any]:
    return chain.from_iterable(batch.to_pylist(maps_as_pydicts="lossy") for batch in parquet_batches(file))


def parquet_batches(file: File) -> Iterator[Any]:
    import pyarrow.parquet

    with open_bytes(file, seekable=True) as stream:
        try:
            # Left to itself, it reads whole row groups ahead, and a file may be one of those.
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            size = sum(table.metadata.row_group(x).total_byte_size for x in range(table.num_row_groups))
            for batch in table.iter_batches(min(4096, 1 + _BATCH_BYTES * table.metadata.num_rows // max(1, size))):
                batch.validate(full=True)  # which finds text that is not UTF-8
                yield batch
        except (pyarrow.ArrowException, UnicodeError):
            raise UserError(f"{file} is not a whole Parquet file. Write or fetch it again.") from None


def record_rows(records: Iterable[tuple[int, Any]], file: object, request: Request) -> Iterator[Row]:
    """Turns records into rows. A record may lack a side, but a file in which none has both is refused."""
    records = ((number, flatten_record(record, file, number)) for number, record in records)
    has_regions = any(has_region(side.language or "") for side in request.sides)
    first = list(islice(records, _RECORDS_TO_LOOK_AHEAD * has_regions))
    names = {name: None for _, record in first for name in record}
    whole, passed_over = False, _other_regions(names, request.sides)
    for count, (number, record) in enumerate(chain(first, records)):
        if len(names) < _MOST_NAMES and not names.keys() >= record.keys():
            names |= dict.fromkeys(record)
            passed_over = _other_regions(names, request.sides)
        record = {name: text for name, text in record.items() if name not in passed_over} if passed_over else record
        if not whole:
            whole = None not in find_names(tuple(record), request.sides, str(file))
            if not whole and count >= _MOST_RECORDS_WITHOUT_SIDES:
                break
        texts = _record_texts(record, request, file)
        if texts and max(map(len, texts)) > request.longest:
            raise _too_long_error(file, number, request.longest)
        yield number, texts
    if names and not whole:
        raise not_found(file, list(names), request.sides)


def value_text(value: object, keeps_line_breaks: bool = True) -> str | None:
    """Returns a record's value as text, or None if it is none. Null and NaN are empty."""
    if not isinstance(value, str | int | float | None):
        return None
    text = "" if value is None or value != value else cell_text(str(value), keeps_line_breaks)
    return None if SURROGATE.search(text) else text


def _record_texts(record: Mapping[str, object], request: Request, file: object) -> tuple[str, ...] | None:
    """Returns a record's text for each side, or None if a value is not text. A missing side is empty."""
    values, places = list(record.values()), find_names(tuple(record), request.sides, str(file))
    texts: Any = tuple("" if at is None else value_text(values[at], request.keeps_line_breaks) for at in places)
    return None if None in texts else texts


def _other_regions(names: Iterable[str], sides: tuple[Side, ...]) -> set[str]:
    """Returns the regional variants to ignore: pt-PT stands in for pt-BR only in a file that has no pt-BR."""
    fits = [{name: fit(name, side) for name in names} for side in sides if has_region(side.language or "")]
    others = {name for own in fits if 4 in own.values() for name in own if own[name] == 3 and has_region(name)}
    return {name for name in others if all(fit(name, side) < 4 for side in sides)}


def _table_records(value: Any) -> Iterable[Any]:
    """Returns the records of a JSON value that is a whole table, or else the value as one record."""
    if not isinstance(value, dict) or not value or any(name.lower() in _TRANSLATION for name in value):
        return [value]
    if isinstance(rows := value.get("data"), list):
        if isinstance(names := value.get("columns"), list) and all(isinstance(row, list) for row in rows):
            return (dict(zip(map(str, names), row, strict=False)) for row in rows)
        return rows
    if all(isinstance(column, list) for column in value.values()) and len(set(map(len, value.values()))) == 1:
        return (dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True))
    if not all(isinstance(inner, dict) for inner in value.values()):
        return [value]
    if not any(map(is_column_name, islice(value, 50))) and (
        all(map(str.isdecimal, value)) or len(value) > max(map(len, value.values()))
    ):
        return value.values()  # by row
    index = dict.fromkeys(key for column in value.values() for key in column)
    return ({name: column.get(key) for name, column in value.items()} for key in index)


def flatten_record(record: Any, file: object, number: int) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f'{file}, record {number:,}: expected named texts, as in {{"en": "Hi", "de": "Hallo"}}.')
    for name in record:
        if name.lower() in _TRANSLATION and isinstance(inner := record[name], dict):
            if set(inner) == {"language", "translation"}:  # the layout for a varying set of languages
                return dict(zip(inner["language"], inner["translation"], strict=False))
            return inner
    return record


def _json_values(file: File, encoding: str | None, longest: int) -> Iterator[Any]:
    import ijson

    found, parser, prefix, count, pending = ijson.sendable_list(), None, "", 0, 0
    with open_bytes(file) as stream:
        try:
            for chunk in decode_pieces(stream, file, encoding):
                if parser is None and chunk.strip():
                    prefix = "item" if chunk.lstrip().startswith("[") else ""
                    parser = ijson.items_coro(found, prefix, multiple_values=True, use_float=True)
                if parser:
                    parser.send(chunk.encode())
                count, pending = count + len(found), 0 if found else pending + len(chunk)
                if pending > 4 * longest and (prefix or count):
                    raise _too_long_error(file, count + 1, longest)
                if pending > _MAX_TABLE:
                    raise UserError(f"{file} is one object of over {_MAX_TABLE:,} characters. Save it as JSON Lines.")
                yield from found
                found.clear()
            if parser:
                parser.close()
                yield from found
        except (ijson.JSONError, UnicodeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise UserError(f"{file}, record {count + len(found) + 1:,}: {reason}. Correct the JSON.") from None


def _too_long_error(file: object, number: int, longest: int) -> UserError:
    return UserError(f"{file}, record {number:,}: over {longest:,} characters. Split it into several records.")
