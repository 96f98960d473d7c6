"""Defines a reader's request and rows, and decides which column, key or language tag holds which side."""

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attn_jax.errors import UserError
from attn_jax.text import languages
from attn_jax.text.languages import Role
from attn_jax.text.reading import MAX_LINE
from attn_jax.text.tokenizer import one_line

# A row's line (or record) number, and its text for each side asked for. None: the row is malformed.
Row = tuple[int, tuple[str, ...] | None]

_ROLE_NAMES = {"source": ("source", "src"), "target": ("target", "tgt", "trg", "reference", "ref")}
_FILLER = {"text", "sentence", "sentences", "segment", "translation", "original"}  # as in `text_en`
_ABOUT_THE_TEXT = re.compile("id|key|notes?|comments?|context|status|length|lang|language")
_LONGEST_NAME = 100


class Side(NamedTuple):
    role: Role
    language: str | None
    column: str | None = None  # as the user named it
    in_template: bool = False  # then its role means nothing, as both sides' templates may name one column


class Request(NamedTuple):
    sides: tuple[Side, ...]
    encoding: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    sheet: str | None = None
    note: Callable[[int, str], object] = lambda *_: None  # logs, at a given level, what the reader chose or doubts
    tsv_quotes_are_text: bool = False  # even in a file that a spreadsheet has quoted
    reading_rules: int = 2  # see the setting `data.reading_rules`
    keeps_line_breaks: bool = False
    longest: int = MAX_LINE  # characters in a record of JSON or Parquet


class MissingColumnError(UserError):
    """A table lacks a side. `names` are the columns that it has."""

    names: Sequence[str] = ()


def cell_text(text: str, keeps_line_breaks: bool) -> str:
    return text.replace("\r\n", "\n").strip() if keeps_line_breaks else one_line(text)


@functools.lru_cache(maxsize=1024)
def find_names(names: tuple[str, ...], sides: tuple[Side, ...], file: str) -> tuple[int | None, ...]:
    """Returns, for each side, the index of the name that fits it best, or None. A tie is refused."""
    found: list[int | None] = []
    for side in sides:
        fits = [fit(name, side) for name in names]
        most = max(fits, default=0)
        best = [index for index, value in enumerate(fits) if value == most > 0]
        if len(best) > 1:
            rivals = " and ".join(names[index] for index in best)
            raise UserError(f"{file}: {rivals} could each be the {side.role}. {how_to_name(side.role)}")
        found.append(best[0] if best else None)
    if len(found) == 2 and found[0] is not None and found[0] == found[1]:
        raise not_found(file, names, sides)
    return tuple(found)


def fit(name: str, side: Side) -> int:
    """Scores how well a name fits a side: 4 for the exact name or language tag, 3 for the language in another region
    or spelling, 2 for the role, 1 for the language with a word or two more, as in `English string`, and else 0."""
    if side.column:
        return 4 * (_casefold(name).split() == _casefold(side.column).split())
    words = [word for word in _words(name) if word not in _FILLER]
    bare = [word for word in words if word not in _ROLE_NAMES[side.role]]
    if not (side.language and bare):
        return 2 * (bool(words) and not bare)
    wanted = _words(side.language)
    if bare == wanted:
        return 4
    spellings = languages.spellings(languages.primary_language(side.language))
    others = [word for word in bare if word not in spellings]
    if len(others) == len(bare) or re.search(r"[!?]|\.\s*$", name):
        return 0
    if (variety := languages.variety(side.language, others)) is not None:
        asked = languages.variety(side.language, wanted[1:]) if len(wanted) > 1 else None
        if asked and others:  # zh-TW may be zh-Hant, but never zh-CN
            return 4 if variety == asked else 3 * (variety.script == asked.script)
        return 3
    is_about_it = any(_ABOUT_THE_TEXT.fullmatch(word) or languages.is_name(word) for word in others)
    return int(len(others) <= 2 and not is_about_it)


def has_region(name: str) -> bool:
    """Returns whether a language tag has a region or a script after its language."""
    return len(_words(name)) > 1


def is_language(name: str) -> bool:
    """Returns whether `name` names a language, as `fr`, `pt-BR`, `French` and `Französisch (Kanada)` do."""
    first, *rest = [word for word in _words(name) if word not in _FILLER] or [""]
    is_code = languages.is_code(first) and not re.search(r"[.!?]", name)
    return (is_code or languages.is_name(first)) and languages.variety("en", rest) is not None


def is_role(name: str) -> bool:
    """Returns whether `name` names a side of a pair, as `src` and `target` do."""
    return any(name.lower() in names for names in _ROLE_NAMES.values())


def is_heading(name: str) -> bool:
    """Returns whether `name` is a usual column heading, such as `id` or `source text`."""
    known = {"id", "notes", "input", "output", *_FILLER, *_ROLE_NAMES["source"], *_ROLE_NAMES["target"]}
    words = _words(name)
    return bool(words) and known.issuperset(words) and not re.search(r"[.!?]", name)


def is_column_name(name: str) -> bool:
    return is_heading(name) or is_language(name)


def not_found(file: object, names: Sequence[str], sides: tuple[Side, ...], hint: str = "") -> UserError:
    wanted = " and ".join(side.column or side.language or side.role for side in sides)
    remedy = how_to_name(*dict.fromkeys(side.role for side in sides)) + hint
    error = MissingColumnError(f"{file}: looked for {wanted}, but found {some_names(names)}. {remedy}")
    error.names = names
    return error


def some_names(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:20] if name) or "nothing"


def how_to_name(*roles: str) -> str:
    options, keys = " and ".join(f"--{role}-column" for role in roles), ", ".join(f"{r}_column: NAME" for r in roles)
    return f"Choose with {options}, or in settings with {{path: FILE, {keys}}}."


def _casefold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[\s_\-.,:/()\[\]\"]+", _casefold(name[:_LONGEST_NAME])) if word]
