"""What a run needs of memory, disk and time, and how many micro-batches make it fit."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from attn_jax.batches.packing import Shape
from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config
from attn_jax.core.batch import Batch
from attn_jax.core.model.inspection import custom_modules, param_shapes, training_flops
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.update.optimizer import Optimizer
from attn_jax.core.update.step import initial_state
from attn_jax.devices.runtime import Runtime, TrainingStep, matrix_rate
from attn_jax.errors import is_lack_of_memory
from attn_jax.training.compiled import built_on, state_shapes
from attn_jax.training.plan.own_parts import NONE_OF_THEM, OwnParts

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.85  # the rest is for batches, compiled programs and gaps between allocations
_GUESSED_SHARE_OF_PEAK = 0.5
_LONGEST_TIMED_UPDATE, _TIMED_UPDATES = 3.0, 5  # in seconds, by the guess

_WIDEST_FREE_LOOP = 128  # up to this `d_model`, a loop costs a CPU no time
_COST_OF_A_LOOP = 0.25  # as a share of a step's time
_USUAL_FLOPS_A_SECOND = {"cpu": 3e11, "float32": 5e12, "bfloat16": 1e14}
_SECONDS_TO_COMPILE_A_LAYER = {True: 0.3, False: 3.0}  # by whether it is for a CPU


class Memory(NamedTuple):
    """The bytes that a step needs on each device, by the compiler's account."""

    arguments: int
    scratch: float  # infinite if the compiler gave up for lack of memory

    @property
    def total(self) -> float:
        return self.arguments + self.scratch


def count_parameters(model: Transformer) -> int:
    return sum(array.size for array in jax.tree.leaves(param_shapes(model)))


def disk_bytes(config: Config, parameters: int) -> int:
    """Allows for two checkpoints, the best as of each, one being written, the snapshots and one more, and the model."""
    copies_in_a_checkpoint = 4 if config.train.ema_decay else 3  # with Adam's two moments; Muon needs a little less
    return 4 * parameters * (5 * copies_in_a_checkpoint + config.train.average_last + 2)


def arranged(
    runtime: Runtime, model: Transformer, config: Config, own: OwnParts = NONE_OF_THEM, given_bytes: float | None = None
) -> Runtime:
    """Decides whether the state is sharded, and whether the step loops over the layers."""
    runtime = _sharded_if_needed(runtime, model, config, own.optimizer, given_bytes)
    can_loop = not (runtime.shards_state or own.loss or custom_modules(model))
    return dataclasses.replace(
        runtime, loops_over_layers=can_loop and _is_sooner_done_in_a_loop(runtime, model, config)
    )


def _is_sooner_done_in_a_loop(runtime: Runtime, model: Transformer, config: Config) -> bool:
    """A loop saves time to compile for each layer, but is slower, as it copies activations or works them out twice.

    Nothing is timed, so every host and every start of a run decides alike.
    """
    train, sizes = config.train, model.config
    if runtime.on_cpu and (sizes.d_model <= _WIDEST_FREE_LOOP or config.runtime.remat):
        return True
    kind = "cpu" if runtime.on_cpu else runtime.precision
    flops = train.last_step * training_flops(sizes, model.vocab_size, train.batch_tokens, train.batch_tokens)
    seconds = 60 * train.minutes if train.minutes else flops / runtime.device_count / _USUAL_FLOPS_A_SECOND[kind]
    compiling = (sizes.encoder_layers + sizes.decoder_layers) * _SECONDS_TO_COMPILE_A_LAYER[runtime.on_cpu]
    return _COST_OF_A_LOOP * seconds < compiling


def _sharded_if_needed(
    runtime: Runtime, model: Transformer, config: Config, optimizer: Optimizer | None, given_bytes: float | None
) -> Runtime:
    """Decides `runtime.shard_state`. Beside the state, a device needs a gradient, and a copy of the weights in use."""
    if len(runtime.devices) == 1 or config.runtime.shard_state is False:
        return runtime
    sharded = dataclasses.replace(runtime, shards_state=True)
    state = state_shapes(model, config, sharded, optimizer)
    arrays = jax.tree.leaves((state, state.params, state.params, state.frozen))
    needed, room = sum(map(_bytes_of, arrays)), _USABLE_SHARE * (given_bytes or device_bytes(runtime))
    if not runtime.shards_state and needed <= room:
        return runtime
    why = "" if runtime.shards_state else f", as it would take {needed / 1e9:,.1f} GB of each"
    log.info("the state is sharded over %d devices%s", len(runtime.devices), why)
    if (whole := sum(_bytes_of(x) for x in arrays if x.sharding.is_fully_replicated) / needed) > 0.25:
        count = len(runtime.devices)
        log.warning("%.0f%% of it stays whole, as %d divides none of its sizes. Use 2, 4 or 8.", 100 * whole, count)
    return sharded


def _bytes_of(x: Any) -> int:
    return x.size * x.dtype.itemsize


def lowered_step(update: TrainingStep, state: Any, shape: Shape, micro_batches: int) -> Any:
    """Lowers `update` for batches of this shape. `state` may hold mere shapes, and is not used up."""
    own_rows: list[Any] = [[]] * math.ceil(shape.rows / update.runtime.hosts)
    return update.lower(state, Batch.padded(own_rows, own_rows, shape[1:]), micro_batches)


def step_memory(update: TrainingStep, state: Any, shapes: Sequence[Shape], micro_batches: int) -> Memory:
    """Returns the memory of the most demanding of `shapes`. The calls that follow reuse what this compiles."""
    with ThreadPoolExecutor(len(shapes)) as threads:  # XLA compiles one while Python traces the next
        compiling = [threads.submit(lowered_step(update, state, shape, micro_batches).compile) for shape in shapes]
    try:
        analyses = [one.result().memory_analysis() for one in compiling]
    except jax.errors.JaxRuntimeError as error:
        if not is_lack_of_memory(error):
            raise
        return Memory(0, math.inf)
    needs = [Memory(x.argument_size_in_bytes, x.temp_size_in_bytes) for x in analyses]
    return max(needs, key=lambda need: need.total)


def fewest_micro_batches(memory_of: Callable[[int], Memory], budget: float, most: int) -> tuple[int, Memory]:
    """Finds about the fewest micro-batches that fit `budget`, or else `most`. Each try compiles, so there are few."""
    count, need = 1, memory_of(1)
    while need.total > budget and count < most:
        room = budget - need.arguments
        if room <= 0:
            growth = float(most)
        elif math.isinf(need.scratch):
            growth = 2.0
        else:  # scratch shrinks a little less than in proportion, so this seldom goes too far
            growth = max(1.25, need.scratch / room)
        count = min(most, math.ceil(count * growth))
        need = memory_of(count)
    return count, need


def fit_step(
    update: TrainingStep, state: Any, shapes: Sequence[Shape], given_bytes: float | None = None
) -> tuple[int, Memory]:
    """Returns how many micro-batches each device should do an update in, and the memory that it then needs."""
    runtime = update.runtime
    budget = _USABLE_SHARE * (given_bytes or device_bytes(runtime))
    most = math.ceil(max(shape.rows for shape in shapes) / runtime.device_count)
    return fewest_micro_batches(lambda count: step_memory(update, state, shapes, count), budget, most)


def micro_batches_to_start(update: TrainingStep, state: Any, shapes: Sequence[Shape]) -> int:
    """Works like `fit_step`. But a CPU has few cores to compile with, and mostly memory to spare: if the usual shape
    shows that all will fit with ease, the others are left until they are met."""
    if update.runtime.on_cpu:
        usual, need = shapes[0], step_memory(update, state, shapes[:1], 1)
        growth = max(x.rows * x[side] / (usual.rows * usual[side]) for x in shapes for side in (1, 2))
        if need.arguments + 2 * growth * need.scratch <= _USABLE_SHARE * device_bytes(update.runtime):
            return 1
    return fit_step(update, state, shapes)[0]


def device_bytes(runtime: Runtime) -> float:
    if limit := (runtime.devices[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2 / len(runtime.devices)  # a CPU is shared


def pace_of(
    update: TrainingStep, model: Transformer, config: Config, shape: Shape, micro_batches: int
) -> tuple[float, bool]:
    """Returns the seconds of an update on random tokens, and whether they were measured. A slow one is estimated."""
    runtime, passes = update.runtime, 2 if config.train.r_drop else 1
    flops = passes * shape.rows * training_flops(config.model, model.vocab_size, shape.source, shape.target)
    guess = flops / (_GUESSED_SHARE_OF_PEAK * matrix_rate(runtime))
    if guess > _LONGEST_TIMED_UPDATE:
        return guess, False

    ids = [np.random.default_rng(0).integers(model.vocab_size, size=(shape.rows, x), dtype=np.int32) for x in shape[1:]]
    # Sentences of 8 tokens, as a model may have fewer learned positions than a row has slots.
    segments = [np.indices(x.shape, np.int32)[1] // 8 % (min(shape[1:]) // 8) + 1 for x in ids]
    batch = runtime.place(Batch(*ids, *segments), micro_batches)
    with_any_weights = with_values(config, {"train.init_from": None})
    state = built_on(runtime, partial(initial_state, model, with_any_weights))
    seconds = []
    for _ in range(1 + _TIMED_UPDATES):
        began = time.perf_counter()
        state, _metrics = jax.block_until_ready(update(state, batch))
        seconds.append(time.perf_counter() - began)
    return math.fsum(seconds[1:]) / _TIMED_UPDATES, True  # the first also sets things up
