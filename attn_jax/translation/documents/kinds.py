"""Lists the file formats, and the kinds of file that are refused."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from attn_jax.corpus.formats.po import stated_charset
from attn_jax.errors import UserError
from attn_jax.translation.documents import catalogues, docx, html, markdown, po, strings, subtitles, tables, xliff
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited
from attn_jax.translation.sentences import spans
from attn_jax.translation.sentences.joints import with_wraps


class Kind(NamedTuple):
    suffixes: tuple[str, ...]
    rewritten: Callable[[Any, Job], Any]
    outline: Callable[[Any, Job], Outline]
    most_signs: int = 2_000_000  # line ends and signs of markup; an archive has 0
    adds: bool = False  # whether translations or plural forms go beside what the file has
    declared_encoding: Callable[[bytes], str | None] = lambda _: None
    unwritable: str = "strict"  # what becomes of a character that the file's encoding lacks


def _declared_in_markup(start: bytes) -> str | None:
    found = re.search(
        rb"""<(?:\?xml[^>]*encoding|meta[^>]*charset)\s*=\s*["']?(?!utf-?16)([\w-]+)""", start, re.IGNORECASE
    )
    return found[1].decode() if found else None


def _rewritten_text(source: str, job: Job) -> str:
    ends = [
        x for x in with_wraps(spans.line_breaks(source), source, job.source_lang or "") if x.kind == spans.Kind.BREAK
    ]
    texts = spans.stretches_between(ends, len(source))
    return edited(source, [Edit(a, b, job.translate(source[a:b], job.place(a))) for a, b in texts if a < b])


def _outline_of_text(source: str, _: Job) -> Outline:
    return [(source.count("\n"), source.count("\r")), *source.splitlines()]


def _catalogue(suffixes: tuple[str, ...], read: catalogues.Reader, most_signs: int) -> Kind:
    return Kind(suffixes, partial(catalogues.rewritten, read), partial(catalogues.outline, read), most_signs, adds=True)


_MARKUP: dict[str, Any] = {"declared_encoding": _declared_in_markup, "unwritable": "xmlcharrefreplace"}
KINDS = {
    "markdown": Kind((".md", ".markdown"), markdown.rewritten, markdown.outline, 250_000),
    "html": Kind((".html", ".htm", ".xhtml"), html.rewritten, html.outline, 400_000, **_MARKUP),
    "srt": Kind((".srt",), subtitles.SRT.rewritten, subtitles.SRT.outline, 800_000),
    "vtt": Kind((".vtt",), subtitles.VTT.rewritten, subtitles.VTT.outline, 800_000),
    "ass": Kind((".ass", ".ssa"), subtitles.ASS.rewritten, subtitles.ASS.outline, 800_000),
    "po": Kind((".po", ".pot"), po.rewritten, po.outline, declared_encoding=stated_charset),
    "xliff": Kind((".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), xliff.rewritten, xliff.outline, **_MARKUP),
    "json": _catalogue((".json", ".arb"), strings.in_json, 800_000),
    "yaml": _catalogue((".yml", ".yaml"), strings.in_yaml, 400_000),
    "csv": Kind((".csv",), tables.rewritten_csv, tables.outline_of_csv),
    "tsv": Kind(
        (".tsv", ".tab"), partial(tables.rewritten_csv, is_tsv=True), partial(tables.outline_of_csv, is_tsv=True)
    ),
    "xlsx": Kind((".xlsx",), tables.rewritten_xlsx, tables.outline_of_xlsx, 0),
    "docx": Kind((".docx",), docx.rewritten, docx.outline, 0),
    "text": Kind((".txt",), _rewritten_text, _outline_of_text, 400_000),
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
