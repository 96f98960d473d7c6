"""Lists the file formats. `Document` takes a file of any of them from bytes to texts and back."""

import codecs
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from attn_jax.corpus.formats.po import stated_charset
from attn_jax.errors import UserError
from attn_jax.translation.documents import (
    catalogues,
    checks,
    docx,
    html,
    markdown,
    po,
    strings,
    subtitles,
    tables,
    xliff,
)
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.sentences.joints import with_wraps
from attn_jax.translation.sentences.spans import line_breaks, stretches_between

MOST_BYTES = 2**26
_SIGNS = '\n\r\t<=[{"*_~|`&\\$:,;'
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
    outline: Callable[[Any, Job], Outline]
    most_marks: int = 2_000_000  # none for an archive, which is no text
    adds: bool = False  # whether translations or plural forms go beside what the file has
    declared_encoding: Callable[[bytes], str | None] = lambda _: None
    unwritable: str = "strict"  # what becomes of a character that the file's encoding lacks


def _declared_in_markup(start: bytes) -> str | None:
    found = re.search(
        rb"""<(?:\?xml[^>]*encoding|meta[^>]*charset)\s*=\s*["']?(?!utf-?16)([\w-]+)""", start, re.IGNORECASE
    )
    return found[1].decode() if found else None


def _rewritten_text(source: str, job: Job) -> str:
    ends = [x for x in with_wraps(line_breaks(source), source, job.source_lang or "") if x.kind.name == "BREAK"]
    texts = stretches_between(ends, len(source))
    return edited(source, [Edit(a, b, job.translate(source[a:b], job.place(a))) for a, b in texts if a < b])


def _outline_of_text(source: str, _: Job) -> Outline:
    return [(source.count("\n"), source.count("\r")), *source.splitlines()]


def _catalogue(suffixes: tuple[str, ...], read: catalogues.Reader) -> Kind:
    return Kind(suffixes, partial(catalogues.rewritten, read), partial(catalogues.outline, read), 1_000_000, adds=True)


_MARKUP: dict[str, Any] = {"declared_encoding": _declared_in_markup, "unwritable": "xmlcharrefreplace"}
KINDS = {
    "markdown": Kind((".md", ".markdown"), markdown.rewritten, markdown.outline, 250_000),
    "html": Kind((".html", ".htm", ".xhtml"), html.rewritten, html.outline, 500_000, **_MARKUP),
    "srt": Kind((".srt",), subtitles.SRT.rewritten, subtitles.SRT.outline, 1_000_000),
    "vtt": Kind((".vtt",), subtitles.VTT.rewritten, subtitles.VTT.outline, 1_000_000),
    "ass": Kind((".ass", ".ssa"), subtitles.ASS.rewritten, subtitles.ASS.outline, 1_000_000),
    "po": Kind((".po", ".pot"), po.rewritten, po.outline, declared_encoding=stated_charset),
    "xliff": Kind((".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), xliff.rewritten, xliff.outline, **_MARKUP),
    "json": _catalogue((".json", ".arb"), strings.in_json),
    "yaml": _catalogue((".yml", ".yaml"), strings.in_yaml),
    "csv": Kind((".csv",), tables.rewritten_csv, tables.outline_of_csv),
    "tsv": Kind(
        (".tsv", ".tab"), partial(tables.rewritten_csv, is_tsv=True), partial(tables.outline_of_csv, is_tsv=True)
    ),
    "xlsx": Kind((".xlsx",), tables.rewritten_xlsx, tables.outline_of_xlsx, 0),
    "docx": Kind((".docx",), docx.rewritten, docx.outline, 0),
    "text": Kind((".txt",), _rewritten_text, _outline_of_text, 1_000_000),
}
# Line by line, these would lose their syntax.
_TO_EXTRACT = {
    ".mdx": "If it has no JSX, give --format markdown",
    **dict.fromkeys(
        (".php", ".erb", ".ejs", ".jinja", ".j2", ".twig", ".liquid", ".hbs", ".vue", ".svg"),
        "If it is markup with templates, give --format html",
    ),
    **dict.fromkeys(
        (".rst", ".adoc", ".asciidoc", ".tex", ".ipynb", ".qmd", ".rmd"),
        "Convert it to Markdown, as with pandoc, or its text to .po",
    ),
    **dict.fromkeys(
        (".properties", ".strings", ".stringsdict", ".xcstrings", ".resx", ".ftl", ".ini", ".toml", ".jsx", ".tsx"),
        "Export its text as .xliff, .po or .json",
    ),
}
TO_SAVE_AS = {
    **dict.fromkeys((".doc", ".odt", ".rtf", ".pdf", ".pages", ".pptx", ".epub"), ".docx or .txt"),
    **dict.fromkeys((".xls", ".ods", ".numbers"), ".xlsx or .csv"),
}


def kind_of(name: str, suffix: str) -> str | None:
    if suffix in TO_SAVE_AS:
        raise UserError(f"{name} is a kind of file that cannot be translated. Save it as {TO_SAVE_AS[suffix]}.")
    return next((kind for kind in KINDS if suffix in KINDS[kind].suffixes), None)


def refuse_if_not_kept_whole(name: str, suffix: str) -> None:
    if suffix in _TO_EXTRACT:
        raise UserError(f"{name} is a kind of file whose syntax would be lost. {_TO_EXTRACT[suffix]}.")


class Document:
    """A file to translate. `places` maps each distinct text to where it first stands. A damaged file is refused."""

    def __init__(self, content: bytes | str, kind: str, job: Job, encoding: str | None = None) -> None:
        """Reads the file in the encoding of its byte-order mark, else in the one it declares, else in `encoding`."""
        if len(content) > MOST_BYTES:
            raise UserError(
                f"{job.name} is over {MOST_BYTES >> 20} MiB. Split it, or give --format lines for plain text."
            )
        self._kind, self._mark, self._source = KINDS[kind], b"", content
        if self._kind.most_marks and isinstance(content, bytes):
            self._mark = next((mark for mark in _MARKS if content.startswith(mark)), b"")
            encoding = _MARKS.get(self._mark) or self._kind.declared_encoding(content[: 2**14]) or encoding or "utf-8"
            job = replace(job, encoding=encoding)
            self._source = _decoded(content[len(self._mark) :], job)
        if isinstance(self._source, str):
            marks = sum(map(self._source.count, _SIGNS)) + len(self._source) // 100
            job.check_size(marks, self._kind.most_marks, "lines and signs of markup")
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
        structure, words = checks.read(self._kind.outline(self._source, self._job))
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
        for text in checks.left_over(seen, words, [*job.translations.values(), *job.looked_up, *reasons]):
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
