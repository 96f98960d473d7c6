"""Reads the columns that templates name, and fills the templates with them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from attn_jax.config.templates import Template, parse_template
from attn_jax.corpus.formats import every_row, is_a_table, is_plain_side, zip_sides
from attn_jax.corpus.formats.sides import MissingColumnError, Request, Row, Side, fit, some_names
from attn_jax.errors import UserError
from attn_jax.text.archives import File

Reader = Callable[[list[File], Request], Iterator[Row]]


def filled_rows(read: Reader, files: list[File], request: Request, texts: Sequence[str | None]) -> Iterator[Row]:
    """Works like `read`, but each side is made by its template in `texts`, if it has one."""
    if not any(texts):
        return read(files, request)
    templates = [parse_template(x or f"{{{side.role}}}") for x, side in zip(texts, request.sides, strict=True)]
    own_files = files if len(files) > 1 else [files[0] if files else None] * len(templates)
    # As a corpus's only file, one with an unknown suffix is read as TSV.
    are_tables = [bool(x and (is_a_table(x) or (len(files) == 1 and is_plain_side(x)))) for x in own_files]
    wanted = [_sides(*parts, request) for parts in zip(templates, request.sides, are_tables, strict=True)]
    sides = tuple(dict.fromkeys(chain.from_iterable(own.values() for own in wanted)))

    def rows_of(files: list[File], sides: tuple[Side, ...], which: Sequence[int]) -> Iterator[Row]:
        places = [{column: sides.index(side) for column, side in wanted[index].items()} for index in which]
        try:
            for number, cells in read(files, request._replace(sides=sides)):
                records = ({column: cells[at] for column, at in own.items()} for own in places) if cells else ()
                yield number, cells and tuple(templates[x].fill(y) for x, y in zip(which, records, strict=True))
        except MissingColumnError as error:
            absent = [x.column for x in sides if x.column and not any(fit(name, x) for name in error.names)]
            raise (missing_column(files[0], absent[0], error.names) if absent else error) from None

    if len(files) < 2 or (len(templates) == 2 and set(sides) == set(request.sides)):
        is_usual = set(sides) <= set(request.sides) and not (are_tables[0] and len(sides) == 1)
        return rows_of(files, request.sides if is_usual else sides, range(len(templates)))

    def texts_of(index: int) -> Iterator[str]:
        own = tuple(dict.fromkeys(wanted[index].values())) or (request.sides[index],)
        return (text for (text,) in every_row(rows_of([files[index]], own, [index]), files[index]))

    return zip_sides(files, [texts_of(index) for index in range(len(files))])


def missing_column(file: object, column: str, names: Sequence[str]) -> UserError:
    return UserError(
        f"{file} has no column {column!r:.60}. It has {some_names(names)}. Name one of those in the template, and "
        "write {{ and }} for braces that are text."
    )


def _sides(template: Template, side: Side, is_table: bool, request: Request) -> dict[str, Side]:
    """Finds what to read for each column. A template's only column is the side as usual, if that was named or the file
    has no columns. So are `{source}` and `{target}`."""
    usual = {x.role: x for x in request.sides} | {side.role: side}
    by_language = {} if is_table else {x.language: x for x in request.sides}
    found: dict[str, Side] = {}
    for column in template.columns:
        if known := (usual | by_language).get(column):
            found[column] = known
        elif len(template.columns) == 1 and (side.column or not is_table):
            found[column] = side
        elif is_table:
            found[column] = Side("source", None, column, in_template=True)
        else:
            raise UserError(
                f"the template {template.text!r:.200} names several columns, but its text is not in a table. Give a "
                "table, or use {source} and {target}."
            )
    return found
