"""gettext's PO files."""

from collections.abc import Iterator

from attn_jax.corpus.formats.po_entries import entries, header_field, stated_charset
from attn_jax.corpus.formats.records import record_rows
from attn_jax.corpus.formats.sides import Request, Row, fit
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.languages import shortest_code
from attn_jax.text.reading import decode_lines


def read_po(file: File, request: Request) -> Iterator[Row]:
    """A fuzzy entry counts as untranslated. Of plural forms, only those that surely match are paired."""
    with open_bytes(file) as stream:
        stated = stated_charset(stream.read(2**14))
    with open_bytes(file) as stream:
        found = list(entries("".join(decode_lines(stream, file, stated or request.encoding)), file))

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
