"""`attn-jax translate`"""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import attn_jax
from attn_jax.cli.common import Checkpoint, Model, Overrides, check_outputs, write_lines
from attn_jax.cli.process import search_two_batches_at_once, set_up_jax
from attn_jax.data.text import decode_lines, read_lines

log = logging.getLogger(__name__)


def translate(
    model: Model,
    overrides: Overrides = None,
    input_file: Annotated[Path | None, typer.Option("--input", metavar="FILE", help="Default: standard input.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    n_best: Annotated[
        int | None, typer.Option(metavar="N", help="N lines for each: its number, a score and the text, tab-separated.")
    ] = None,
    checkpoint: Checkpoint = None,
) -> None:
    """Translate text, one sentence a line."""
    check_outputs([output], [input_file])
    set_up_jax()
    search_two_batches_at_once()
    from attn_jax.devices import describe

    translator = attn_jax.load(model, *overrides or [], checkpoint=checkpoint)
    sources = list(read_lines(input_file) if input_file else decode_lines(sys.stdin.buffer, "standard input"))
    describe(translator.runtime)
    log.info("using %s", translator.origin)
    if n_best is None:
        write_lines(translator.translate(sources), output)
    else:
        ranked = enumerate(translator.n_best(sources, n_best), 1)
        write_lines((f"{number}\t{score:.4f}\t{text}" for number, best in ranked for text, score in best), output)
