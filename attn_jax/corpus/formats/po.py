"""The reader of gettext's PO files. Each entry has its offsets, so that it can also be filled in place."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from attn_jax.corpus.formats.records import record_rows
from attn_jax.corpus.formats.sides import Request, Row, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.languages import shortest_code
from attn_jax.text.reading import file_lines

_STRINGS = r"""(?:\s*+"(?:[^"\\\r\n]++|\\.)*+")++"""
_COMMENTS = re.compile(r"(?:\s*+#[^\r\n]*+)*+\s*+")
_ENTRY = re.compile(
    rf"(?:msgctxt(?P<context>{_STRINGS})\s*+)?msgid(?P<id>{_STRINGS})\s*+(?:msgid_plural(?P<plural>{_STRINGS})\s*+)?"
    rf"(?P<forms>(?:\s*+msgstr(?:\s*\[\d+\])?{_STRINGS})++)"
)
_VALID_LINES = re.compile(r"""(?:(?:msg\w+(?:\[\d+\])?)? *"(?:[^"\\\n]|\\.)*+" *\r?\n){0,1000}""")
_ESCAPE = re.compile(r"(?:\\(?:[0-7]{1,3}|x[0-9A-Fa-f]{2}|[abfnrtv\"'\\]))+")


class Entry(NamedTuple):
    id: str
    plural: str | None
    forms: list[str]
    is_header: bool
    comments: tuple[int, int]  # the offsets of its own comments, after any obsolete entries
    flags: list[str]
    forms_at: tuple[int, int]
    line: int


def read_po(file: File, request: Request) -> Iterator[Row]:
    """Pairs a PO file's entries. Fuzzy ones count as untranslated, and plural forms pair only if they surely match."""
    with open_bytes(file) as stream:
        stated = stated_charset(stream.read(2**14))
    found = list(entries("".join(file_lines(file, stated or request.encoding)), file))

    translated = header_field(next((entry for entry in found if entry.is_header), None), "Language") or "target"
    # The file does not say which language it was translated from.
    may_be_original = (x for x in request.sides if x.role == "source" or shortest_code(x.language or "") == "en")
    original = next((side.language for side in may_be_original if not fit(translated, side)), None) or "source"

    def records() -> Iterator[tuple[int, dict[str, str]]]:
        for entry in (entry for entry in found if entry.id):
            sources = [entry.id] if entry.plural is None else [entry.id, entry.plural][-len(entry.forms) :]
            for source, target in zip(sources, entry.forms if len(entry.forms) <= 2 else entry.forms[:1], strict=False):
                yield entry.line, {original: source, translated: "" if "fuzzy" in entry.flags else target}

    return record_rows(records(), file, request)


def entries(source: str, name: object) -> Iterator[Entry]:
    at, line, counted = 0, 1, 0
    while (start := _COMMENTS.match(source, at).end()) < len(source):  # type: ignore[union-attr]
        line, counted = line + source.count("\n", counted, start), start
        if not (found := _ENTRY.match(source, start)):
            line += _VALID_LINES.match(source, start)[0].count("\n")  # type: ignore[index]
            raise UserError(f"{name}, line {line:,}: not a PO entry. Check it with msgfmt.")
        own_start = at + max((x.end() for x in re.finditer(r"(?m)^#~[^\r\n]*", source[at:start])), default=0)
        flags = [x.strip() for row in re.findall(r"(?m)^#,(.*)", source[own_start:start]) for x in row.split(",")]
        text, plural = _unquote(found["id"]), found["plural"] and _unquote(found["plural"])
        forms = list(map(_unquote, re.findall(_STRINGS, found["forms"])))
        is_header = not text and found["context"] is None
        yield Entry(text, plural, forms, is_header, (own_start, start), flags, found.span("forms"), line)
        at = found.end()


def header_field(header: Entry | None, name: str) -> str:
    found = re.search(rf"(?mi)^{name}:(.*)", header.forms[0]) if header else None
    return found[1].strip() if found else ""


def stated_charset(start: bytes) -> str | None:
    found = re.search(rb"Content-Type:[^\n]*charset=(?!CHARSET|ASCII)([\w-]+)", start, re.IGNORECASE)
    return found[1].decode() if found else None


def _unquote(strings: str) -> str:
    text = "".join(re.findall(r'''"((?:[^"\\]|\\.)*+)"''', strings))
    return _ESCAPE.sub(
        lambda found: codecs.decode(found[0], "unicode_escape").encode("latin-1", "replace").decode(errors="replace"),
        text,
    )
