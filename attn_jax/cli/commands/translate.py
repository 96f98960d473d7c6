"""`attn-jax translate`, `rescore` and `attention`, which put a model to work on text"""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import attn_jax
from attn_jax.cli.arguments import (
    Checkpoint,
    Column,
    Encoding,
    Ensemble,
    Factory,
    GlossaryFile,
    Language,
    Model,
    Overrides,
)
from attn_jax.cli.models import open_translator
from attn_jax.text.archives import one_file
from attn_jax.text.writing import check_outputs, write_lines

log = logging.getLogger(__name__)


def translate(
    model: Model,
    overrides: Overrides = None,
    input_file: Annotated[Path | None, typer.Option("--input", metavar="FILE", help="Default: standard input.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="KIND", help="Such as markdown, po or lines. Default: by the name."),
    ] = None,
    column: Column = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="List what a person should check, as JSONL.")
    ] = None,
    n_best: Annotated[
        int | None, typer.Option(metavar="N", help="N lines for each: its number, a score and the text, tab-separated.")
    ] = None,
    ensemble: Ensemble = None,
    source_lang: Language = None,
    target_lang: Language = None,
    checkpoint: Checkpoint = None,
    encoding: Encoding = None,
    factory: Factory = None,
    glossary: GlossaryFile = None,
) -> None:
    """Translate lines of text, or a file into the same kind of file."""
    check_outputs([output, report], [one_file(input_file).path if input_file else Path("/dev/stdin"), glossary])
    words = ["runtime.engine=auto", *(overrides or [])]
    translator = open_translator([model, *(ensemble or [])], words, checkpoint, factory, (source_lang, target_lang))
    # Detached, or Python would try to close it at exit while the reading thread holds its lock.
    source = input_file or sys.stdin.detach()  # type: ignore[union-attr]
    translator.translate_file(
        source,
        output,
        n_best=n_best,
        encoding=encoding,
        glossary=glossary,
        format=file_format,
        column=column,
        report=report,
    )


def rescore(
    model: Model,
    source: Annotated[Path, typer.Option(metavar="FILE", help="The sources, or one file with both sides.")],
    overrides: Overrides = None,
    target: Annotated[Path | None, typer.Option(metavar="FILE", help="Their translations.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    ensemble: Ensemble = None,
    source_lang: Language = None,
    target_lang: Language = None,
    checkpoint: Checkpoint = None,
    encoding: Encoding = None,
    factory: Factory = None,
) -> None:
    """Print each pair's score, log-probability and target tokens, for reranking or for filtering a corpus."""
    check_outputs([output], [one_file(path).path for path in (source, target) if path])
    translator = open_translator(
        [model, *(ensemble or [])], overrides or [], checkpoint, factory, (source_lang, target_lang), searches=False
    )
    translator.score_file(source, target, output, encoding=encoding)


def attention(
    model: Model,
    source: Annotated[str, typer.Option(metavar="TEXT", help="One sentence.")],
    overrides: Overrides = None,
    target: Annotated[str | None, typer.Option(metavar="TEXT", help="Default: the model's translation.")] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("attention.html"),
    source_lang: Language = None,
    target_lang: Language = None,
    checkpoint: Checkpoint = None,
    factory: Factory = None,
) -> None:
    """Save what a model attends to in a sentence pair, as one HTML file that needs no network."""
    check_outputs([output], [])
    translator = open_translator(
        [model], overrides or [], checkpoint, factory, (source_lang, target_lang), searches=False
    )
    write_lines([attn_jax.attention_maps(translator, source, target).html().removesuffix("\n")], output)
    log.info("saved the attention of %s as %s", translator.origin, output)
