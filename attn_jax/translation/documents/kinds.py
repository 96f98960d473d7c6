"""Lists the file formats. `Document` takes a file of any of them from bytes to texts and back."""

import codecs
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from attn_jax.corpus.formats.po import stated_charset
from attn_jax.errors import UserError
from attn_jax.translation.documents import catalogues, docx, html, markdown, po, subtitles, tables, xliff
from attn_jax.translation.documents.job import Job

MOST_BYTES = 2**26
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class Kind(NamedTuple):
    suffixes: tuple[str, ...]
    rewritten: Callable[[Any, Job], Any]
    is_text: bool = True
    declared_encoding: Callable[[bytes], str | None] = lambda _: None
    unwritable: str = "strict"  # what becomes of a character that the file's encoding lacks


def _declared_in_markup(start: bytes) -> str | None:
    found = re.search(
        rb"""<(?:\?xml[^>]*encoding|meta[^>]*charset)\s*=\s*["']?(?!utf-?16)([\w-]+)""", start, re.IGNORECASE
    )
    return found[1].decode() if found else None


def _rewritten_text(source: str, job: Job) -> str:
    return re.sub(r"[^\r\n]+", lambda line: job.translate(line[0], job.place(line.start())), source)


_MARKUP: dict[str, Any] = {"declared_encoding": _declared_in_markup, "unwritable": "xmlcharrefreplace"}
KINDS = {
    "markdown": Kind((".md", ".markdown"), markdown.rewritten),
    "html": Kind((".html", ".htm", ".xhtml"), html.rewritten, **_MARKUP),
    "srt": Kind((".srt",), subtitles.rewritten_srt),
    "vtt": Kind((".vtt",), subtitles.rewritten_vtt),
    "ass": Kind((".ass", ".ssa"), subtitles.rewritten_ass),
    "po": Kind((".po", ".pot"), po.rewritten, declared_encoding=stated_charset),
    "xliff": Kind((".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), xliff.rewritten, **_MARKUP),
    "json": Kind((".json", ".arb"), catalogues.rewritten_json),
    "yaml": Kind((".yml", ".yaml"), catalogues.rewritten_yaml),
    "csv": Kind((".csv",), tables.rewritten_csv),
    "tsv": Kind((".tsv", ".tab"), tables.rewritten_tsv),
    "xlsx": Kind((".xlsx",), tables.rewritten_xlsx, is_text=False),
    "docx": Kind((".docx",), docx.rewritten, is_text=False),
    "text": Kind((".txt",), _rewritten_text),
}
TO_SAVE_AS = {
    **dict.fromkeys((".doc", ".odt", ".rtf", ".pdf", ".pages", ".pptx", ".epub"), ".docx or .txt"),
    **dict.fromkeys((".xls", ".ods", ".numbers"), ".xlsx or .csv"),
}


def kind_of(name: str, suffix: str) -> str | None:
    if suffix in TO_SAVE_AS:
        raise UserError(f"{name} is a kind of file that cannot be translated. Save it as {TO_SAVE_AS[suffix]}.")
    return next((kind for kind in KINDS if suffix in KINDS[kind].suffixes), None)


class Document:
    """A file to translate. `places` maps each distinct text to where it first stands. A damaged file is refused."""

    def __init__(self, content: bytes | str, kind: str, job: Job, encoding: str | None = None) -> None:
        """Reads the file in the encoding of its byte-order mark, else in the one it declares, else in `encoding`."""
        if len(content) > MOST_BYTES:
            raise UserError(
                f"{job.name} is over {MOST_BYTES >> 20} MiB. Split it, or give --format lines for plain text."
            )
        self._kind, self._mark, self._source = KINDS[kind], b"", content
        if self._kind.is_text and isinstance(content, bytes):
            self._mark = next((mark for mark in _MARKS if content.startswith(mark)), b"")
            encoding = _MARKS.get(self._mark) or self._kind.declared_encoding(content[: 2**14]) or encoding or "utf-8"
            job = replace(job, encoding=encoding)
            self._source = _decoded(content[len(self._mark) :], job)
        self._job = job
        first = self._rewritten({})[1]
        self.places, self.kept, self.doubts = first.places, first.kept, first.doubts

    def text_with(self, translations: Mapping[str, str]) -> str:
        return self._rewritten(translations)[0]

    def bytes_with(self, translations: Mapping[str, str]) -> bytes:
        """Returns the translated file in its own encoding or, if that lacks a letter of the translation, in UTF-8."""
        result, job = self._rewritten(translations)
        self.doubts = job.doubts
        if isinstance(result, bytes):
            return result
        try:
            mark = self._mark if job.encoding == self._job.encoding else b""
            return mark + result.encode(job.encoding, self._kind.unwritable)
        except UnicodeError:
            return result.encode("utf-8-sig")

    def _rewritten(self, translations: Mapping[str, str]) -> tuple[Any, Job]:
        job = replace(self._job, translations=dict(translations), places={}, doubts=[], kept=[])
        job.reads(self._source if isinstance(self._source, str) else "")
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
