"""`attn-jax translate`, `generate`, `rescore`, `attention` and `serve`, which run a model on text."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import attn_jax
from attn_jax.cli import arguments as arg
from attn_jax.cli.log import never_wait_for_the_log
from attn_jax.cli.models import factory_named, open_translator, set_up_to_translate
from attn_jax.cli.process import shorten_pythons_pauses
from attn_jax.cli.signals import stop_request
from attn_jax.text.archives import one_file
from attn_jax.text.writing import check_outputs, write_lines

log = logging.getLogger(__name__)


def translate(
    model: arg.Model,
    overrides: arg.Overrides = None,
    input_file: arg.Input = None,
    output: arg.Output = None,
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="KIND", help="Such as markdown, po or lines. Default: by the name."),
    ] = None,
    column: arg.Column = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="List what a person should check, as JSONL.")
    ] = None,
    n_best: Annotated[
        int | None, typer.Option(metavar="N", help="N lines for each: its number, a score and the text, tab-separated.")
    ] = None,
    ensemble: arg.Ensemble = None,
    source_lang: arg.Language = None,
    target_lang: arg.Language = None,
    checkpoint: arg.Checkpoint = None,
    encoding: arg.Encoding = None,
    factory: arg.Factory = None,
    glossary: arg.GlossaryFile = None,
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


def generate(
    model: arg.Model,
    overrides: arg.Overrides = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEMPLATE", help="Such as 'Summarise: {text}'. Default: the model's own.")
    ] = None,
    input_file: arg.Input = None,
    output: arg.Output = None,
    task: arg.Task = None,
    file_format: Annotated[
        str | None, typer.Option("--format", metavar="KIND", help="Such as text, lines or csv. Default: by the name.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="List what was truncated or looks wrong, as JSONL.")
    ] = None,
    source_lang: arg.Language = None,
    target_lang: arg.Language = None,
    checkpoint: arg.Checkpoint = None,
    encoding: arg.Encoding = None,
    factory: arg.Factory = None,
) -> None:
    """Answer one whole text, or each record of a table through a template."""
    from attn_jax.translation.prompts.answering import check_file

    check_outputs([output, report], [one_file(input_file).path if input_file else Path("/dev/stdin")])
    if prompt is not None:  # before a model is downloaded
        check_file(input_file, prompt, format=file_format, encoding=encoding)
    words = ["runtime.engine=auto", *(overrides or [])]
    translator = open_translator(
        [model], words, checkpoint, factory, (source_lang, target_lang), may_need_jax=bool(task)
    )
    source = input_file or sys.stdin.detach()  # type: ignore[union-attr]
    translator.generate_file(
        source, output, prompt=prompt, task=task, format=file_format, encoding=encoding, report=report
    )


def rescore(
    model: arg.Model,
    source: Annotated[Path, typer.Option(metavar="FILE", help="The sources, or one file with both sides.")],
    overrides: arg.Overrides = None,
    target: Annotated[Path | None, typer.Option(metavar="FILE", help="Their translations.")] = None,
    output: arg.Output = None,
    ensemble: arg.Ensemble = None,
    source_lang: arg.Language = None,
    target_lang: arg.Language = None,
    checkpoint: arg.Checkpoint = None,
    encoding: arg.Encoding = None,
    factory: arg.Factory = None,
) -> None:
    """Print each pair's score, log-probability and target tokens, for reranking or for filtering a corpus."""
    check_outputs([output], [one_file(path).path for path in (source, target) if path])
    translator = open_translator(
        [model, *(ensemble or [])], overrides or [], checkpoint, factory, (source_lang, target_lang), searches=False
    )
    translator.score_file(source, target, output, encoding=encoding)


def attention(
    model: arg.Model,
    source: Annotated[str, typer.Option(metavar="TEXT", help="One sentence.")],
    overrides: arg.Overrides = None,
    target: Annotated[str | None, typer.Option(metavar="TEXT", help="Default: the model's translation.")] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("attention.html"),
    source_lang: arg.Language = None,
    target_lang: arg.Language = None,
    checkpoint: arg.Checkpoint = None,
    factory: arg.Factory = None,
) -> None:
    """Save what a model attends to in a sentence pair, as one HTML file that needs no network."""
    check_outputs([output], [])
    translator = open_translator(
        [model], overrides or [], checkpoint, factory, (source_lang, target_lang), searches=False
    )
    maps = attn_jax.attention_maps(translator, source, target)
    write_lines([maps.html().removesuffix("\n")], output)
    for note in maps.notes:
        log.warning("%s", note[0].lower() + note[1:])
    log.info("saved the attention of %s as %s", translator.origin, output)


def serve(
    words: Annotated[list[str], typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="One for each direction.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 5000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="ATTN_JAX_API_KEY", help="What clients must send as api_key.")
    ] = None,
    max_characters: Annotated[int, typer.Option(metavar="N", min=1, help="In a request; more get 413.")] = 50_000,
    max_queue: Annotated[int, typer.Option(metavar="N", min=1, help="Open requests a model; more get 429.")] = 256,
    max_file_mb: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Of an upload; more get 413.")] = 10,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="A site or extension that may call it from a browser, or *."),
    ] = None,
    checkpoint: arg.Checkpoint = None,
    factory: arg.Factory = None,
) -> None:
    """Serve translations over HTTP, by LibreTranslate's API, with a page to try them on."""

    def should_stop() -> bool:  # first asked once the server is warm; from then on, a signal lets open requests finish
        shorten_pythons_pauses()
        return stop_request()

    names, overrides = arg.split_settings(words)
    for name in names:
        set_up_to_translate([name], ["runtime.engine=auto", *overrides], factory)
    never_wait_for_the_log()
    limits = {"max_characters": max_characters, "max_queue": max_queue, "max_file_mb": max_file_mb}
    loading = {"checkpoint": checkpoint, "model": factory_named(factory) if factory else None}
    options: dict[str, Any] = {"host": host, "port": port, "api_key": api_key, **limits, **loading}
    attn_jax.serve(names, *overrides, allow_origins=allow_origin or (), should_stop=should_stop, **options)
