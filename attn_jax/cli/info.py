"""`attn-jax info`"""

import dataclasses
import logging
import math
from typing import TYPE_CHECKING, Annotated

import typer

from attn_jax.cli.common import ConfigName, Overrides, write_lines
from attn_jax.cli.factories import Factory, factory_named
from attn_jax.cli.process import never_silent, set_up_jax, split_the_cpu_to_train

if TYPE_CHECKING:
    from attn_jax.config.schema import Config, TrainConfig
    from attn_jax.model.transformer import Transformer
    from attn_jax.training.timing import Pace

log = logging.getLogger(__name__)


def info(
    config: ConfigName,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(metavar="N", min=1, help="In all. Default: those found here.")] = None,
    factory: Factory = None,
) -> None:
    """Print a run's parameters, FLOPs, disk, memory and time, without training."""
    from attn_jax.config.loading import load_config

    settings = load_config(config, *overrides or [])
    set_up_jax(settings.data.cache_dir)
    split_the_cpu_to_train(settings)
    from attn_jax.data.preparation import own_tokenizer, prepare
    from attn_jax.devices.accelerators import start_back_ends
    from attn_jax.devices.choice import choose_runtime
    from attn_jax.model.inspection import training_flops
    from attn_jax.training import fitting, sizing
    from attn_jax.training.settling import settle

    start_back_ends()
    settled = settle(settings, factory=factory_named(factory))
    if fitting.wants_fit(settled.config) and settings.data.train:
        with never_silent():
            runtime = choose_runtime(settings.runtime, settings.model, train=True)
            facts = fitting.facts_of(prepare(settled.config), runtime, settled.most_steps)
        settled = settled._replace(config=fitting.fitted(settled.config, facts))
    elif fitting.wants_fit(settled.config):
        log.warning("train.fit chooses the sizes by the corpus. Set data.train to see those, and not the preset's.")
    settings, parent = settled.config, settled.parent
    tokenizer = parent.saved.tokenizer if parent else own_tokenizer(settings)
    vocab_size, train = tokenizer.vocab_size if tokenizer else settings.tokenizer.vocab_size, settings.train
    model = settled.make_model(vocab_size)
    parameters = sizing.count_parameters(model)
    flops = training_flops(settings.model, vocab_size, train.batch_tokens, train.batch_tokens)
    _show("parameters", f"{parameters:,}, with a vocabulary of {vocab_size:,}")
    _show("FLOPs an update", f"{flops / 1e12:,.3g} TFLOP for {train.batch_tokens:,} + {train.batch_tokens:,} tokens")
    if train.minutes is None:
        _show("FLOPs in all", f"{flops * train.steps:.2e} for {train.steps:,} updates")
    _show("disk for the run", f"at most {sizing.disk_bytes(settings, parameters) / 1e9:,.2f} GB, apart from the cache")
    _show_memory_and_time(settings, model, devices)


def _show(name: str, value: str) -> None:
    write_lines([f"{name:<18}{value}"], None)


def _show_memory_and_time(config: "Config", model: "Transformer", devices: int | None) -> None:
    """Compiles one device's share of the update, as a run would."""
    import jax

    from attn_jax.data.packing import Shape, batch_shapes
    from attn_jax.devices.choice import choose_runtime
    from attn_jax.training import sizing
    from attn_jax.training.step import for_training, make_update, state_shapes
    from attn_jax.training.timing import pace_of

    devices = devices or jax.local_device_count()
    runtime, train = choose_runtime(config.runtime, config.model, train=True), config.train
    runtime = dataclasses.replace(runtime, devices=runtime.devices[:devices])
    # Devices that are not here take their part of the rows away.
    share = len(runtime.devices) / devices
    shapes = batch_shapes(train.batch_tokens, train.row_length, config.data.max_length)
    own_shapes = [Shape(math.ceil(rows * share), length) for rows, length in shapes]

    log.info("compiling the update, to see what memory it needs")
    model = for_training(model, config, runtime)
    update, state = make_update(model, config, runtime), state_shapes(model, config, runtime)
    if count := train.micro_batches:
        memory = sizing.step_memory(update, state, own_shapes, count)
    else:
        count, memory = sizing.fit_step(update, state, own_shapes)
    parts = "1 micro-batch" if count == 1 else f"{count} micro-batches"
    hardware = f"{devices} x {runtime.devices[0].device_kind}, {runtime.precision}, {parts}"
    amount = "more than it has" if math.isinf(memory.total) else f"about {memory.total / 1e9:,.2f} GB"
    _show("memory a device", f"{amount} ({hardware})")
    if memory.total < sizing.device_bytes(runtime):
        _show("time", _time(train, pace_of(update, model, config, own_shapes[0], count)))


def _time(train: "TrainConfig", pace: "Pace") -> str:
    from attn_jax.progress import clock

    how = f"{pace.seconds:.3g} s an update, " + ("timed here" if pace.is_measured else "guessed from the FLOPs")
    if train.minutes is not None:
        return f"room for about {int(60 * train.minutes / pace.seconds):,} updates, less start and validation ({how})"
    most = "at most " if train.patience else ""
    return f"{most}about {clock(train.steps * pace.seconds)}, plus start and validation ({how})"
