"""`attn-jax info`"""

import math
from typing import Annotated

import typer

import attn_jax
from attn_jax.cli.arguments import ConfigName, Factory, Overrides
from attn_jax.cli.log import never_silent
from attn_jax.cli.models import factory_named
from attn_jax.cli.process import set_up_jax, split_the_cpu_to_train
from attn_jax.text.writing import write_lines


def info(
    config: ConfigName,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(metavar="N", min=1, help="In all. Default: those found here.")] = None,
    factory: Factory = None,
) -> None:
    """Print a run's parameters, FLOPs, disk, memory and time, without training."""
    from attn_jax.progress import clock

    settings = attn_jax.load_config(config, *overrides or [])
    set_up_jax(settings.data.cache_dir)
    split_the_cpu_to_train(settings)
    with never_silent():
        found = attn_jax.estimate(settings, model=factory_named(factory))
    train, tokens = found.config.train, f"{found.config.train.batch_tokens:,}"
    _show("parameters", f"{found.parameters:,}, with a vocabulary of {found.model.vocab_size:,}")
    _show("FLOPs an update", f"{found.flops / 1e12:,.3g} TFLOP for {tokens} + {tokens} tokens")
    if train.minutes is None:
        _show("FLOPs in all", f"{found.flops * train.last_step:.2e} for {train.steps:,} updates")
    _show("disk for the run", f"at most {found.disk_bytes / 1e9:,.2f} GB, apart from the cache")

    needs = found.on_devices(devices)
    parts = "1 micro-batch" if needs.micro_batches == 1 else f"{needs.micro_batches} micro-batches"
    amount = "more than it has" if math.isinf(needs.bytes) else f"about {needs.bytes / 1e9:,.2f} GB"
    _show("memory a device", f"{amount} ({needs.hardware}, {parts})")
    if needs.seconds:
        how = f"{needs.seconds:.3g} s an update, " + ("timed here" if needs.is_measured else "guessed from the FLOPs")
        if train.minutes is None:
            length = f"{'at most ' if train.patience else ''}about {clock(train.last_step * needs.seconds)}, plus"
        else:
            length = f"room for about {int(60 * train.minutes / needs.seconds):,} updates, less"
        _show("time", f"{length} start and validation ({how})")


def _show(name: str, value: str) -> None:
    write_lines([f"{name:<18}{value}"], None)
