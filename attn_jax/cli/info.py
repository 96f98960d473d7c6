"""`attn-jax info`"""

import dataclasses
from typing import Annotated

import typer

from attn_jax.cli.common import ConfigName, Overrides, write_lines


def info(
    config: ConfigName,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(metavar="N", min=1, help="In all. Default: those found here.")] = None,
) -> None:
    """Print a run's parameters, FLOPs, memory and disk, without reading data or training."""
    from attn_jax.config.loading import load_config

    settings = load_config(config, *overrides or [])
    from attn_jax.devices import choose_runtime
    from attn_jax.model.flops import training_flops
    from attn_jax.training import sizing
    from attn_jax.training.fine_tuning import starting_point
    from attn_jax.training.preparation import own_tokenizer

    settings, parent = starting_point(settings, None)
    tokenizer = parent.tokenizer if parent else own_tokenizer(settings)
    vocab_size = tokenizer.vocab_size if tokenizer else settings.tokenizer.vocab_size
    runtime, train = choose_runtime(settings.runtime, settings.model, train=True), settings.train
    devices, row = devices or len(runtime.devices), max(train.row_length, settings.data.max_length)
    runtime = dataclasses.replace(runtime, devices=runtime.devices[:devices])

    parameters = sizing.count_parameters(settings, vocab_size)
    flops = training_flops(settings.model, vocab_size, train.batch_tokens, train.batch_tokens)
    parts = sizing.micro_batches(settings, runtime, vocab_size, devices, row)
    memory = sizing.device_bytes(
        settings, runtime, vocab_size, parameters, -(-train.batch_tokens // (devices * parts)), row
    )
    hardware = (
        f"{devices} x {runtime.devices[0].device_kind}, {runtime.precision}, {parts} micro-batch{'es' * (parts > 1)}"
    )
    rows = {
        "parameters": f"{parameters:,}, with a vocabulary of {vocab_size:,}",
        "FLOPs an update": f"{flops / 1e12:,.3g} TFLOP for {train.batch_tokens:,} + {train.batch_tokens:,} tokens",
        "FLOPs in all": f"{flops * train.steps:.2e} for {train.steps:,} updates",
        "memory a device": f"about {memory / 1e9:,.2f} GB ({hardware})",
        "disk for the run": f"at most {sizing.disk_bytes(settings, parameters) / 1e9:,.2f} GB, apart from the cache",
    }
    write_lines((f"{name:<18}{value}" for name, value in rows.items()), None)
