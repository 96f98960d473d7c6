"""`attn-jax train`, and `info`, `prepare` and `corpus`, which show or prepare a run without training it."""

import json
import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import attn_jax
from attn_jax.cli import arguments as arg
from attn_jax.cli.commands.evaluate import print_evaluation
from attn_jax.cli.log import never_silent, never_wait_for_the_log
from attn_jax.cli.models import factory_named, loss_named
from attn_jax.cli.process import (
    before_the_first_update,
    keep_freed_memory,
    release_freed_memory,
    set_up_jax,
    split_the_cpu_to_train,
)
from attn_jax.cli.signals import stop_request, watch_signals
from attn_jax.errors import TRY_AGAIN, UserError, only_reporting
from attn_jax.files.cache import cache_root
from attn_jax.text.writing import shortened, visible, write_lines

if TYPE_CHECKING:
    from attn_jax.batches.training_data import TrainingData
    from attn_jax.config.schema import Config

log = logging.getLogger(__name__)

_FIRST_PAIRS, _BAR_WIDTH = 5, 28


def train(
    config: arg.ConfigName,
    overrides: arg.Overrides = None,
    run: Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/CONFIG.")] = None,
    factory: arg.Factory = None,
    loss: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your own loss.")] = None,
) -> None:
    """Train a model. The same command again resumes it."""
    began = time.monotonic()
    settings = _set_up_to_train(config, overrides)
    never_wait_for_the_log()
    with never_silent(), ExitStack() as stack:
        from attn_jax.cli.watchdog import watching_other_hosts
        from attn_jax.devices.cluster import join_cluster
        from attn_jax.devices.hosts import Hosts
        from attn_jax.evaluation.evaluate import final_test
        from attn_jax.training.plan.default_folder import RUNS
        from attn_jax.training.plan.own_parts import OwnParts
        from attn_jax.training.run import loop

        folder, minutes = run or str(RUNS / Path(config).stem), settings.cluster.timeout_minutes
        has_others = join_cluster(settings.cluster)
        note_progress = stack.enter_context(watching_other_hosts(minutes)) if has_others else lambda: None

        def test() -> None:
            with only_reporting("printing the test's scores"):
                if not stop_request.signal and (tested := final_test(folder, make)):
                    print_evaluation(folder, tested, examples=4)

        def before_each_update() -> None:
            before_the_first_update()
            note_progress()

        make = factory_named(factory)  # after joining, as its module may start JAX's back end
        finished = loop.train(
            settings,
            folder,
            should_stop=stop_request,
            on_progress=before_each_update,
            around_validation=release_freed_memory,
            factory=make,
            own=OwnParts(loss_named(loss)),
            began=began,
        )
        if finished:
            stop_request.release()
            Hosts().by_leader(test)
    if not finished:
        log.info("saved a checkpoint in %s; run the same command to go on", folder)
        raise typer.Exit(128 + stop_request.signal if stop_request.signal else TRY_AGAIN)


def _set_up_to_train(config: str, overrides: list[str] | None) -> "Config":
    keep_freed_memory()
    settings = attn_jax.load_config(config, *overrides or [])
    set_up_jax(settings.data.cache_dir)
    split_the_cpu_to_train(settings)
    watch_signals()
    return settings


def info(
    config: arg.ConfigName,
    overrides: arg.Overrides = None,
    devices: Annotated[int | None, typer.Option(metavar="N", min=1, help="In all. Default: those found here.")] = None,
    factory: arg.Factory = None,
) -> None:
    """Print a run's parameters, FLOPs, disk, memory and time, without training."""
    from attn_jax.progress import clock

    settings = _set_up_to_train(config, overrides)
    with never_silent():
        found = attn_jax.estimate(settings, model=factory_named(factory))
    train, tokens = found.config.train, f"{found.config.train.batch_tokens:,}"
    _print_row("parameters", f"{found.parameters:,}, with a vocabulary of {found.model.vocab_size:,}")
    sides = tokens if found.config.data.noise_density else f"{tokens} + {tokens}"
    _print_row("FLOPs an update", f"{found.flops / 1e12:,.3g} TFLOP for {sides} tokens")
    if train.minutes is None:
        _print_row("FLOPs in all", f"{found.flops * train.last_step:.2e} for {train.steps:,} updates")
    _print_row("disk for the run", f"at most {found.disk_bytes / 1e9:,.2f} GB, apart from the cache")

    needs = found.on_devices(devices)
    parts = "1 micro-batch" if needs.micro_batches == 1 else f"{needs.micro_batches} micro-batches"
    amount = "more than it has" if math.isinf(needs.bytes) else f"about {needs.bytes / 1e9:,.2f} GB"
    if needs.update_bytes < needs.bytes:
        amount += f" at the peak, and {needs.update_bytes / 1e9:,.2f} for an update alone"
    _print_row("memory a device", f"{amount} ({needs.hardware}, {parts})")
    if needs.seconds:
        how = f"{needs.seconds:.3g} s an update, " + ("timed here" if needs.is_measured else "guessed from the FLOPs")
        if train.minutes is None:
            length = f"{'at most ' if train.patience else ''}about {clock(train.last_step * needs.seconds)}, plus"
        else:
            length = f"room for about {int(60 * train.minutes / needs.seconds):,} updates, less"
        _print_row("time", f"{length} start and validation ({how})")


def _print_row(name: str, value: str) -> None:
    write_lines([f"{name:<18}{value}"], None)


def prepare(config: arg.ConfigName, overrides: arg.Overrides = None, factory: arg.Factory = None) -> None:
    """Do a run's data work ahead of it: download, check, learn the tokenizer and tokenise."""
    settings = attn_jax.load_config(config, *overrides or [])
    with never_silent():
        attn_jax.prepare_run(settings, model=factory_named(factory) if factory else None).log_report()
    log.info("the data is ready in %s", cache_root(settings.data.cache_dir))


def corpus(
    words: Annotated[list[str] | None, typer.Argument(metavar="FILE [FILE] [KEY=VALUE]...", show_default=False)] = None,
    source_lang: Annotated[str | None, typer.Option(metavar="CODE")] = None,
    target_lang: Annotated[str | None, typer.Option(metavar="CODE")] = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Print every pair that passes cleaning, as JSON Lines.")
    ] = False,
    config: Annotated[str, typer.Option(metavar="NAME", help="The preset or file whose settings apply.")] = "small",
    encoding: arg.Encoding = None,
    source_column: arg.Column = None,
    target_column: arg.Column = None,
    header: Annotated[bool | None, typer.Option(help="Whether a table's first row names its columns.")] = None,
    delimiter: Annotated[str | None, typer.Option(metavar="CHARACTER", help="Between a table's columns.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")] = None,
) -> None:
    """Show what training would read from a corpus, and what it would drop."""
    from attn_jax.config.loading import with_values

    files, overrides = arg.split_settings(words or [])
    settings = attn_jax.load_config(config, *overrides)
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
    if settings.data.noise_density:
        raise UserError("this command shows pairs. To check plain text, run attn-jax prepare pretrain data.train=TEXT.")
    data: Any = attn_jax.prepare_run(settings)
    if pairs:
        data.log_report()
    write_lines(starmap(_json_line, data.clean_pairs()) if pairs else map(visible, _corpus_summary(data)), None)


def _json_line(source: str, target: str) -> str:
    """Returns a pair as JSON, escaping characters that some readers take for line ends, or a terminal for commands."""
    text = json.dumps({"source": source, "target": target}, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _corpus_summary(data: "TrainingData") -> Iterator[str]:
    yield from (f"warning: {line}" if level > logging.INFO else line for level, line in data.report())
    kept = data.text.kept
    for source, target in islice(data.text.pairs(kept), _FIRST_PAIRS):
        yield from ("", f"source  {shortened(source)}", f"target  {shortened(target)}")

    lengths = [side.lengths[kept] for side in data.tokens]
    edges = [
        edge for edge in (1, 5, 10, 15, 20, 30, 40, 60, 80, 120, 160, 256, 512, 1024, 2048) if edge <= np.max(lengths)
    ]
    edges.append(int(np.max(lengths)) + 1)
    counts = np.array([np.histogram(side, edges)[0] for side in lengths])
    yield from ("", f"{'tokens':<12}{'source':>11}{'':<{_BAR_WIDTH + 1}}{'target':>11}")
    for low, high, row in zip(edges, edges[1:], counts.T, strict=False):
        bars = (f"{count:>11,} {'#' * int(np.ceil(_BAR_WIDTH * count / counts.max())):<{_BAR_WIDTH}}" for count in row)
        yield f"{f'{low} to {high - 1}':<12}{''.join(bars)}".rstrip()
