"""Takes a file of any kind from bytes to texts and back, and checks what comes of it."""

import codecs
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from attn_jax.errors import UserError
from attn_jax.translation.documents import checks
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.kinds import KINDS

MOST_BYTES = 2**26
_SIGNS = '\n\r\t<=[{"*_~|`&\\$:,;'
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class Document:
    """A file to translate. `places` maps each distinct text to where it first stands. A damaged file is refused."""

    def __init__(self, content: bytes | str, kind: str, job: Job, encoding: str | None = None) -> None:
        """Reads the file in the encoding of its byte-order mark, else in the one it declares, else in `encoding`."""
        if len(content) > MOST_BYTES:
            raise UserError(
                f"{job.name} is over {MOST_BYTES >> 20} MiB. Split it, or give --format lines for plain text."
            )
        self._kind, self._mark, self._source = KINDS[kind], b"", content
        if self._kind.most_signs and isinstance(content, bytes):
            self._mark = next((mark for mark in _MARKS if content.startswith(mark)), b"")
            encoding = _MARKS.get(self._mark) or self._kind.declared_encoding(content[: 2**14]) or encoding or "utf-8"
            job = replace(job, encoding=encoding)
            self._source = _decoded(content[len(self._mark) :], job)
        if isinstance(self._source, str):
            signs = sum(map(self._source.count, _SIGNS)) + len(self._source) // 40
            job.check_size(signs, self._kind.most_signs, "lines and signs of markup")
        self._job = job = replace(job, widths={})
        job.reads(self._source if isinstance(self._source, str) else "")
        first, job.has_limits = self._rewritten({})[1], False
        self.places, self.kept, self.doubts, self.looked_up = first.places, first.kept, first.doubts, first.looked_up

    def text_with(self, translations: Mapping[str, str]) -> str:
        return self._checked(translations)[0]

    def bytes_with(self, translations: Mapping[str, str]) -> bytes:
        """Returns the translated file in its own encoding or, if that lacks a letter of the translation, in UTF-8."""
        result, job = self._checked(translations)
        if isinstance(result, bytes):
            return result
        try:
            mark = self._mark if job.encoding == self._job.encoding else b""
            return mark + result.encode(job.encoding, self._kind.unwritable)
        except UnicodeError:
            return result.encode("utf-8-sig")

    def _checked(self, translations: Mapping[str, str]) -> tuple[Any, Job]:
        """Writes the file with each translation that changes nothing but text, and notes the `doubts`."""
        translations = {text: translations[text] for text in self.places if text in translations}
        structure, sources = checks.read(self._kind.outline(self._source, self._job))
        sound: list[Any] = []

        def is_sound(texts: list[str]) -> bool:
            result, job = self._rewritten({text: translations[text] for text in texts})
            with suppress(UserError):
                found, seen = checks.read(self._kind.outline(result, self._job))
                if found >= structure if self._kind.adds else found == structure:
                    sound[:] = result, job, seen
                    return True
            return False

        checks.try_in_halves([x for x, new in translations.items() if checks.has_same_markup(x, new)], is_sound)
        if not (sound or is_sound([])):
            raise UserError(f"{self._job.name} cannot be written again without harm. Save it as another kind of file.")
        result, job, seen = sound
        for text in (text for text in translations if text not in job.translations):
            job.doubt(self.places[text], text, "it is not translated, since that would have changed its markup")
        reasons = [text for _, text, _ in job.doubts + job.kept]
        for text in checks.left_over(seen, sources, [*job.translations.values(), *job.looked_up, *reasons]):
            at = self._source.find(text[:20]) if isinstance(self._source, str) else -1
            job.doubt(self._job.place(at) if at >= 0 else "the file", text, "it is not translated, and needs a person")
        self.doubts = job.doubts
        return result, job

    def _rewritten(self, translations: dict[str, str]) -> tuple[Any, Job]:
        job = replace(self._job, translations=translations, places={}, doubts=[], kept=[], looked_up=[])
        return self._kind.rewritten(self._source, job), job


def _decoded(content: bytes, job: Job) -> str:
    try:
        text = content.decode(job.encoding)
    except LookupError:
        raise UserError(f"{job.name}: {job.encoding} is not an encoding. Name one such as utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        text = content[: error.start].decode(job.encoding, "replace") + "\0"
    if "\0" in text:  # UTF-16 that is read as UTF-8 is full of them
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{job.name}, line {line:,}: not {job.encoding.upper()} text. "
            "Save it as UTF-8, or name its encoding with --encoding."
        )
    return text
