"""`attn-jax translate`, `rescore` and `attention`, which put a model to work on text"""

import logging
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

import attn_jax
from attn_jax.cli.common import (
    Checkpoint,
    Encoding,
    Ensemble,
    GlossaryFile,
    Model,
    Overrides,
    check_outputs,
    line_writer,
    write_lines,
)
from attn_jax.cli.factories import Factory
from attn_jax.cli.opening import open_translator
from attn_jax.cli.process import visible
from attn_jax.cli.streaming import chunks
from attn_jax.data.formats import every_row, read_rows, read_sentences
from attn_jax.data.formats.lines import plain_lines
from attn_jax.data.formats.opening import one_file
from attn_jax.data.formats.sides import Request, Side

log = logging.getLogger(__name__)
_PAIRS_AT_ONCE = 8192


def translate(
    model: Model,
    overrides: Overrides = None,
    input_file: Annotated[Path | None, typer.Option("--input", metavar="FILE", help="Default: standard input.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    n_best: Annotated[
        int | None, typer.Option(metavar="N", help="N lines for each: its number, a score and the text, tab-separated.")
    ] = None,
    ensemble: Ensemble = None,
    checkpoint: Checkpoint = None,
    encoding: Encoding = None,
    factory: Factory = None,
    glossary: GlossaryFile = None,
) -> None:
    """Translate text: one line out for each line in."""
    file = one_file(input_file) if input_file else None
    check_outputs([output], [file.path if file else Path("/dev/stdin"), glossary])
    from attn_jax.handling.glossary import Glossary
    from attn_jax.translation.translator import engine_of

    translator = open_translator([model, *(ensemble or [])], overrides or [], checkpoint, factory)
    data, n, done = translator.config.data, 1 if n_best is None else n_best, 0
    terms = Glossary.of(glossary, data.source_lang, data.target_lang, encoding) if glossary else None
    translator.n_best([], n)  # refuses a wrong size before anyone types
    engine_of(translator).describe()
    log.info("using %s", translator.origin)
    if file:
        lines = read_sentences(file, Request((Side("source", data.source_lang),), encoding))
    else:  # detached, or Python would try to close it at exit while the reading thread holds its lock
        lines = plain_lines(sys.stdin.detach(), "standard input", encoding)  # type: ignore[union-attr]
    with line_writer(output) as write:
        for chunk in chunks(lines):
            ranked = translator.n_best(chunk, n, first_line=done + 1, glossary=terms)
            if n_best:
                numbered = enumerate(ranked, done + 1)
                write(f"{number}\t{score:.4f}\t{visible(text)}" for number, best in numbered for text, score in best)
            else:  # some readers would end a line at a CR or a U+2028
                write(" ".join(best.text.splitlines()) for [best] in ranked)
            done += len(chunk)


def rescore(
    model: Model,
    source: Annotated[Path, typer.Option(metavar="FILE", help="The sources, or one file with both sides.")],
    overrides: Overrides = None,
    target: Annotated[Path | None, typer.Option(metavar="FILE", help="Their translations.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    ensemble: Ensemble = None,
    checkpoint: Checkpoint = None,
    encoding: Encoding = None,
    factory: Factory = None,
) -> None:
    """Print each pair's score, log-probability and target tokens, for reranking or for filtering a corpus."""
    files = [one_file(path) for path in (source, target) if path]
    check_outputs([output], [file.path for file in files])
    translator = open_translator([model, *(ensemble or [])], overrides or [], checkpoint, factory, searches=False)
    data, done = translator.config.data, 0
    request = Request((Side("source", data.source_lang), Side("target", data.target_lang)), encoding)
    pairs = every_row(read_rows(files, request), files[0])
    with line_writer(output) as write:
        while chunk := list(islice(pairs, _PAIRS_AT_ONCE)):
            sources, targets = zip(*chunk, strict=True)
            scores = translator.score(sources, targets, name=" and ".join(map(str, files)), first_line=done + 1)
            write(f"{found.score:.4f}\t{found.log_probability:.4f}\t{found.tokens}" for found in scores)
            done += len(chunk)


def attention(
    model: Model,
    source: Annotated[str, typer.Option(metavar="TEXT", help="One sentence.")],
    overrides: Overrides = None,
    target: Annotated[str | None, typer.Option(metavar="TEXT", help="Default: the model's translation.")] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("attention.html"),
    checkpoint: Checkpoint = None,
    factory: Factory = None,
) -> None:
    """Save what a model attends to in a sentence pair, as one HTML file that needs no network."""
    check_outputs([output], [])
    translator = open_translator([model], overrides or [], checkpoint, factory, searches=False)
    write_lines([attn_jax.attention_maps(translator, source, target).html().removesuffix("\n")], output)
    log.info("saved the attention of %s as %s", translator.origin, output)
