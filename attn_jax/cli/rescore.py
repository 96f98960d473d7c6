"""`attn-jax rescore`"""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

import attn_jax
from attn_jax.cli.common import Checkpoint, Encoding, Ensemble, Model, Overrides, check_outputs, line_writer
from attn_jax.cli.process import set_up_jax
from attn_jax.data.formats import every_row, read_rows
from attn_jax.data.formats.opening import one_file
from attn_jax.data.formats.sides import Request, Side

_PAIRS_AT_ONCE = 8192


def rescore(
    model: Model,
    source: Annotated[Path, typer.Option(metavar="FILE", help="The sources, or one file with both sides.")],
    overrides: Overrides = None,
    target: Annotated[Path | None, typer.Option(metavar="FILE", help="Their translations.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
    ensemble: Ensemble = None,
    checkpoint: Checkpoint = None,
    encoding: Encoding = None,
) -> None:
    """Print each pair's score, log-probability and target tokens, for reranking or for filtering a corpus."""
    files = [one_file(path) for path in (source, target) if path]
    check_outputs([output], [file.path for file in files])
    set_up_jax()
    translator = attn_jax.load([model, *(ensemble or [])], *overrides or [], checkpoint=checkpoint)
    data, done = translator.config.data, 0
    request = Request((Side("source", data.source_lang), Side("target", data.target_lang)), encoding)
    pairs = every_row(read_rows(files, request), files[0])
    with line_writer(output) as write:
        while chunk := list(islice(pairs, _PAIRS_AT_ONCE)):
            sources, targets = zip(*chunk, strict=True)
            scores = translator.score(sources, targets, name=" and ".join(map(str, files)), first_line=done + 1)
            write(f"{found.score:.4f}\t{found.log_probability:.4f}\t{found.tokens}" for found in scores)
            done += len(chunk)
