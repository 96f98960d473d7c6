"""Finds the header and the columns of any table, and turns its rows into pairs."""

import functools
import logging
import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from attn_jax.corpus.formats.sides import (
    Request,
    Row,
    Side,
    cell_text,
    find_names,
    fit,
    how_to_name,
    is_column_name,
    is_heading,
    is_language,
    not_found,
)
from attn_jax.errors import UserError
from attn_jax.text import appearance, languages

Cells = list[str | None]  # None is a spreadsheet's error cell
SAMPLE_ROWS, TITLE_ROWS = 200, 20
_LONGEST_LANGUAGE = 40
_CODE = re.compile(r"[\W\d]+|[\w:/.#-]*(?:\d|\w[._/]\w|[a-z][A-Z])[\w:/.#-]*|\w+://\S+", re.ASCII)
_NAME = re.compile(r"[^\W\d][\w.-]{0,29}(?<!\.)")
_PROSE_OR_NUMBER = re.compile(r"[\W\d].*|.*[.!?\u3002\uff01\uff1f]\W?|(?:\S+\s+){4}.*", re.DOTALL)
_SHARE_UNLIKE_A_NAME = 0.7


class _Layout(NamedTuple):
    first_row: int  # of the sample
    header: list[str]
    columns: list[int]
    width: int | None  # a row with more cells has a stray separator, so its columns may have shifted
    coded: tuple[tuple[int, int], ...] = ()  # columns of language codes, each with the column of text that it is for


def table_rows(rows: Iterator[tuple[int, Cells]], file: object, request: Request) -> Iterator[Row]:
    rows = ((number, cells) for number, cells in rows if any(cell is None or cell.strip() for cell in cells))
    if not (sample := list(islice(rows, SAMPLE_ROWS))):
        return
    layout = _find_layout([[(cell or "").strip() for cell in cells] for _, cells in sample], str(file), request)
    for number, cells in chain(sample[layout.first_row :], rows):
        columns = _columns_by_codes(cells, layout.coded, request.sides) if layout.coded else layout.columns
        texts = [cells[column] if column is not None and column < len(cells) else "" for column in columns]
        if None in texts or (layout.width and any(cell and cell.strip() for cell in cells[layout.width :])):
            yield number, None
        elif cells != layout.header:  # files joined with `cat` repeat it
            yield number, tuple(cell_text(text or "", request.keeps_line_breaks) for text in texts)


def usual_width(rows: list[list[str]]) -> int:
    return statistics.mode(map(len, rows)) if rows else 0


def _find_layout(sample: list[list[str]], file: str, request: Request) -> _Layout:
    first = next((index for index, cells in enumerate(sample) if sum(map(bool, cells)) > 1), None)
    if first is None and len(request.sides) == 1 and request.sides[0].column:
        first = 0
    if first is None:
        raise _one_column_error(file)
    numbered = {side: int(side.column) - 1 for side in request.sides if side.column and side.column.isdecimal()}
    named = tuple(side for side in request.sides if side not in numbered)
    by_language = not request.header and all(side.language and not side.column for side in request.sides)
    if by_language and (coded := _language_code_columns(sample[first:])):
        if all(None in _columns_by_codes(cells, coded, request.sides) for cells in sample):
            raise not_found(file, [sample[first][code] for code, _ in coded], request.sides)
        numbers = " and ".join(str(text + 1) for _, text in coded)
        request.note(logging.INFO, f"no header; columns {numbers}, by their language codes")
        return _Layout(0, [], [], None, coded)
    at = None if request.header is False else _find_header_row(sample, first, named, request)

    if at is not None:
        header, width = sample[at], len(sample[at])
        found = dict(zip(named, find_names(tuple(header), named, file), strict=True))
        says_nothing = all(x is None for x in found.values()) and not any(map(is_column_name, header))
        if says_nothing and sum(map(bool, header)) == 2 and not any(side.column for side in named):
            found = _columns_by_position([header], width, named, set(numbered.values()), file)
    else:
        header, width = [], usual_width(sample[first:])
        if width == 1:
            raise _one_column_error(file)
        if any(side.column for side in named):
            raise not_found(file, sample[first], named)
        found = _columns_by_position(sample[first:], width, named, set(numbered.values()), file)
    columns = [column for side in request.sides if (column := (found | numbered)[side]) is not None]
    if len(set(columns)) < len(request.sides) or not all(0 <= column < max(map(len, sample)) for column in columns):
        may_be_a_pair = at is not None and not request.header
        hint = " If that row is a pair, add --no-header or header: false." if may_be_a_pair else ""
        raise not_found(file, header or sample[first], request.sides, hint)

    chosen = zip(request.sides, (header[at] if at < len(header) else at + 1 for at in columns), strict=True)
    names = (f"{side.role} from " * (not side.in_template) + f"column {name}" for side, name in chosen)
    unsure = f" of {width}. {how_to_name(*(side.role for side in named))}" if named and not header and width > 2 else ""
    request.note(logging.INFO, f"{'' if header else 'no header; '}{', '.join(names)}{unsure}")
    return _Layout(0 if at is None else at + 1, header, columns, None if numbered else width)


def _one_column_error(file: str) -> UserError:
    return UserError(
        f"{file} has one column. Give a file with both sides, or two text files with a side each. "
        "If commas or semicolons separate its columns, name it .csv."
    )


def _find_header_row(sample: list[list[str]], first: int, named: tuple[Side, ...], request: Request) -> int | None:
    """Returns the header's index, if any. One below `first`, the first row of several cells, must name both sides."""
    for index in range(first, min(len(sample), first + (TITLE_ROWS if len(named) == 2 else 1))):
        least = 1 if index == first and len(named) == 2 else 2
        fitting = [{at for at, cell in enumerate(sample[index]) if fit(cell, side) >= least} for side in named]
        if named and all(fitting) and len(set.union(*fitting)) >= len(named):
            return index
    cells = [cell for cell in sample[first] if cell]
    names_a_side = any(fit(cell, side) > 2 and len(cell) > 3 for cell in cells for side in named)
    if request.header or names_a_side or any(map(is_heading, cells)) or sum(map(is_language, cells)) > 1:
        return first
    stands_out = _looks_like_header(sample[first], sample[first + 1 :], any(side.language for side in named))
    return first if stands_out and request.reading_rules > 1 else None


def _looks_like_header(row: list[str], below: list[list[str]], has_languages: bool) -> bool:
    """Returns whether `row` has only single words, and one of them stands above a column of sentences or numbers.

    In a translation such a row may be a title, so there its words must also be in lower case, unlike that column.
    """
    if not all(_NAME.fullmatch(cell) and (cell[0].islower() or not has_languages) for cell in row if cell):
        return False

    def is_unlike_a_name(cell: str) -> bool:
        return bool(_PROSE_OR_NUMBER.fullmatch(cell[:200])) and not (has_languages and cell[0].islower())

    columns = (cells for at, cells in _filled_columns(below, len(row)).items() if row[at] and len(cells) > 1)
    return any(sum(map(is_unlike_a_name, cells)) >= _SHARE_UNLIKE_A_NAME * len(cells) for cells in columns)


def _language_code_columns(rows: list[list[str]]) -> tuple[tuple[int, int], ...]:
    """Matches columns of language codes with columns of text, as in Tatoeba's `eng  deu  Hello.  Hallo.`"""
    columns = _filled_columns(rows, usual_width(rows))
    codes = [at for at, cells in columns.items() if len(cells) == len(rows) and all(map(_names_a_language, cells))]
    if len(codes) != 2 or len(rows) < 2:
        return ()
    texts = [at for at, cells in columns.items() if at not in codes and _are_sentences(cells)]
    return tuple(zip(codes, texts, strict=False)) if len(texts) >= 2 else ()


def _names_a_language(cell: str) -> bool:
    return is_language_code(cell) or (len(cell) < _LONGEST_LANGUAGE and is_language(cell))


def is_language_code(cell: str) -> bool:
    return bool(re.fullmatch(r"[a-zA-Z]{2,3}(?:[-_]\w{2,4}){0,2}", cell)) and languages.is_known(cell)


def _columns_by_codes(
    cells: Sequence[str | None], coded: tuple[tuple[int, int], ...], sides: tuple[Side, ...]
) -> list[int | None]:
    """Returns each side's column by the row's language codes, or None if the row lacks that side's language."""
    codes = [(cells[at] or "").strip() if at < len(cells) else "" for at, _ in coded]
    return [_column_for_side(tuple(codes), tuple(text for _, text in coded), side) for side in sides]


@functools.lru_cache(maxsize=256)
def _column_for_side(codes: tuple[str, ...], columns: tuple[int, ...], side: Side) -> int | None:
    fits = [fit(code, side) for code in codes]
    if fits[0] == fits[1]:
        return columns[side.role == "target"] if fits[0] else None
    return columns[fits.index(max(fits))]


def _columns_by_position(
    rows: list[list[str]], width: int, sides: tuple[Side, ...], taken: set[int], file: str
) -> dict[Side, int | None]:
    """Takes the first two columns of sentences as source and target, and refuses if their text says otherwise."""
    columns = _filled_columns(rows, width)
    usable = [at for at, cells in columns.items() if at not in taken and (len(columns) == 2 or _are_sentences(cells))]
    places = [0 if taken or side.role == "source" else 1 for side in sides]
    found = {side: usable[place] if place < len(usable) else None for side, place in zip(sides, places, strict=True)}
    if len(usable) > 2:
        seen = {at: appearance.likely_language(columns[at]) for at in usable}
        for side, at in found.items():
            wanted = languages.shortest_code(side.language or "")
            if at is not None and seen[at] != wanted and wanted in (seen[other] for other in usable[len(sides) :]):
                reads = ", ".join(f"{at + 1} like {language or 'too little to tell'}" for at, language in seen.items())
                raise UserError(
                    f"{file} has no header that names the languages, and its columns read {reads}. "
                    + how_to_name(*(side.role for side in sides))
                )
    return found


def _filled_columns(rows: list[list[str]], width: int) -> dict[int, list[str]]:
    return {at: cells for at in range(width) if (cells := [row[at] for row in rows if row[at : at + 1] > [""]])}


def _are_sentences(cells: list[str]) -> bool:
    """Returns whether a column holds sentences, rather than numbers, dates, ids, keys, links or labels."""
    codes = sum(bool(_CODE.fullmatch(cell[:200])) and cell.isascii() for cell in cells)
    labels = all(" " not in cell for cell in cells) and len(cells) > 2 and len(set(cells)) <= max(1, len(cells) // 4)
    return 2 * codes <= len(cells) and not labels
