"""gettext's PO files."""

import re
from collections.abc import Iterator

from attn_jax.corpus.formats.records import record_rows
from attn_jax.corpus.formats.sides import Request, Row, fit
from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.languages import shortest_code
from attn_jax.text.reading import decode_lines

# Blank, a comment, or one quoted string after an optional keyword.
_WELL_FORMED = re.compile(r'|#.*|(?:msg\w+(?:\[\d+\])?\s*)?"(?:[^"\\]|\\.)*+"')


def read_po(file: File, request: Request) -> Iterator[Row]:
    """A fuzzy entry counts as untranslated. Of plural forms, only those that surely match are paired."""
    from babel.messages import pofile

    with open_bytes(file) as stream:
        stated = re.search(rb"charset=(?!CHARSET)([\w-]+)", stream.read(2**14))
    with open_bytes(file) as stream:
        lines = list(decode_lines(stream, file, request.encoding or (stated[1].decode() if stated else None)))
    for number, line in enumerate(lines, start=1):
        if not _WELL_FORMED.fullmatch(line.strip()):  # Babel would take a string's two ends for quotes, unseen
            raise UserError(f"{file}, line {number:,}: not a PO entry. Check it with msgfmt.")
    try:
        catalog = pofile.read_po(lines, ignore_obsolete=True, abort_invalid=True)
    except pofile.PoFileError as error:
        raise UserError(f"{file}, line {error.lineno + 1:,}: not a PO entry. Check it with msgfmt.") from None
    except (ValueError, IndexError, LookupError) as error:
        raise UserError(f"{file}: cannot read its header or an entry ({error}). Check it with msgfmt.") from None

    translated = catalog.locale_identifier or "target"
    # The file does not say which language it was translated from.
    may_be_original = (x for x in request.sides if x.role == "source" or shortest_code(x.language or "") == "en")
    original = next((side.language for side in may_be_original if not fit(translated, side)), None) or "source"

    def records() -> Iterator[tuple[int, dict[str, str]]]:
        for message in catalog:
            pairs = [(message.id, message.string)]
            if not isinstance(message.id, str):
                forms = list(message.string or [""])
                pairs = list(zip(message.id[-1:] if len(forms) == 1 else message.id, forms, strict=False))
                pairs = pairs if len(forms) <= 2 else pairs[:1]
            for source, target in pairs if message.id else ():
                yield (
                    message.lineno or 0,
                    {original: str(source), translated: "" if message.fuzzy else str(target or "")},
                )

    return record_rows(records(), file, request)
