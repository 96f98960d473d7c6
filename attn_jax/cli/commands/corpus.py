"""`attn-jax corpus` and `attn-jax prepare`, which do a run's data work without training"""

import json
import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import attn_jax
from attn_jax.cli.arguments import Column, ConfigName, Encoding, Factory, Overrides, is_setting
from attn_jax.cli.log import never_silent
from attn_jax.cli.models import factory_named
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root
from attn_jax.text.writing import visible, write_lines

if TYPE_CHECKING:
    from attn_jax.batches.training_data import TrainingData

_FIRST_PAIRS, _BAR_WIDTH = 5, 28
log = logging.getLogger(__name__)


def corpus(
    words: Annotated[list[str] | None, typer.Argument(metavar="FILE [FILE] [KEY=VALUE]...", show_default=False)] = None,
    source_lang: Annotated[str | None, typer.Option(metavar="CODE")] = None,
    target_lang: Annotated[str | None, typer.Option(metavar="CODE")] = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Print every pair that passes cleaning, as JSON Lines.")
    ] = False,
    config: Annotated[str, typer.Option(metavar="NAME", help="The preset or file whose settings apply.")] = "small",
    encoding: Encoding = None,
    source_column: Column = None,
    target_column: Column = None,
    header: Annotated[bool | None, typer.Option(help="Whether a table's first row names its columns.")] = None,
    delimiter: Annotated[str | None, typer.Option(metavar="CHARACTER", help="Between a table's columns.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")] = None,
) -> None:
    """Show what training would read from a corpus, and what it would drop."""
    from attn_jax.config.loading import with_values

    overrides = [word for word in words or [] if is_setting(word)]
    files, settings = [word for word in words or [] if word not in overrides], attn_jax.load_config(config, *overrides)
    if len(files) > 2 or not (files or settings.data.train):
        raise UserError("give one file with both sides, a prefix, or the source's file and the target's.")
    where: dict[str, Any] = dict(zip(("path",) if len(files) == 1 else ("source", "target"), files, strict=False))
    how = {"source_column": source_column, "target_column": target_column}
    options = how | {"header": header, "delimiter": delimiter, "sheet": sheet}
    if not files and (key := next((key for key, value in options.items() if value is not None), None)):
        raise UserError(f"--{key.replace('_', '-')} needs a FILE. Give one, or set {key} in data.train's long form.")
    spec = where and where | options
    given = {"source_lang": source_lang, "target_lang": target_lang, "encoding": encoding, "train": spec}
    settings = with_values(settings, {f"data.{key}": value for key, value in given.items() if value})
    data = attn_jax.prepare_run(settings)
    if not pairs:
        write_lines(map(visible, _summary(data)), None)
        return
    data.log_report()
    write_lines((_one_line_json({"source": source, "target": target}) for source, target in data.clean_pairs()), None)


def _one_line_json(record: dict[str, str]) -> str:
    """Escapes the characters that some readers take for line ends, or a terminal for commands."""
    return re.sub(
        "[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(record, ensure_ascii=False)
    )


def _summary(data: "TrainingData") -> Iterator[str]:
    yield from (f"warning: {line}" if level > logging.INFO else line for level, line in data.report())
    kept = data.text.kept
    for source, target in islice(data.text.pairs(kept), _FIRST_PAIRS):
        yield from ("", f"source  {source}", f"target  {target}")

    lengths = [side.lengths[kept] for side in data.tokens]
    edges = [edge for edge in (1, 5, 10, 15, 20, 30, 40, 60, 80, 120, 160, 256) if edge <= np.max(lengths)]
    edges.append(int(np.max(lengths)) + 1)
    counts = np.array([np.histogram(side, edges)[0] for side in lengths])
    yield from ("", f"{'tokens':<12}{'source':>11}{'':<{_BAR_WIDTH + 1}}{'target':>11}")
    for low, high, row in zip(edges, edges[1:], counts.T, strict=False):
        bars = (f"{count:>11,} {'#' * int(np.ceil(_BAR_WIDTH * count / counts.max())):<{_BAR_WIDTH}}" for count in row)
        yield f"{f'{low} to {high - 1}':<12}{''.join(bars)}".rstrip()


def prepare(config: ConfigName, overrides: Overrides = None, factory: Factory = None) -> None:
    """Do a run's data work ahead of it: download, check, learn the tokenizer and tokenise."""
    settings = attn_jax.load_config(config, *overrides or [])
    with never_silent():
        attn_jax.prepare_run(settings, model=factory_named(factory) if factory else None).log_report()
    log.info("the data is ready in %s", cache_root(settings.data.cache_dir))
