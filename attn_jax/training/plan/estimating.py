"""What a run would need, found without training."""

import dataclasses
import logging
import math
from typing import NamedTuple

import jax

from attn_jax.batches.packing import Shape
from attn_jax.batches.shapes import shapes_without_text
from attn_jax.batches.training_data import own_tokenizer, prepare, prepare_either
from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import training_flops
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.devices.accelerators import start_back_ends
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.runtime import Runtime
from attn_jax.training.compiled import for_training, make_update, state_shapes
from attn_jax.training.plan import fitting, sizing
from attn_jax.training.plan.few_pairs import suited_to_few_pairs
from attn_jax.training.plan.settings import settle
from attn_jax.translation.engines.batching import document_rows, power_of_two, scored_at_once
from attn_jax.translation.engines.jax_engine import usual_batch_tokens

log = logging.getLogger(__name__)

_PROCESS_BYTES = 1.1e9  # Python, JAX and the compiled programs, as measured
# Of a step's scratch. Fitted between short runs, which hold no more than that, and long ones, which came to hold more.
_STRANDED_SHARE = 0.25


class Needs(NamedTuple):
    bytes: float  # at the peak: on each accelerator or, where a CPU trains, in the whole process
    micro_batches: int
    hardware: str
    seconds: float | None = None  # for an update, unless it does not fit
    is_measured: bool = False
    update_bytes: float = 0  # on each device, for the state and an update alone


class Estimate(NamedTuple):
    config: Config  # as the run would settle it
    model: Transformer
    parameters: int
    flops: float  # of an update
    disk_bytes: int
    shapes: tuple[Shape, ...]  # of the batches

    def on_devices(self, count: int | None = None) -> Needs:
        """Compiles one device's share of the update, as a run on so many devices would."""
        config, train, count = self.config, self.config.train, count or jax.local_device_count()
        runtime = choose_runtime(config.runtime, config.model, train=True)
        runtime = dataclasses.replace(
            runtime, devices=runtime.devices[:count], shards_state=runtime.shards_state and count > 1
        )
        runtime = sizing.arranged(runtime, self.model, config)
        share = len(runtime.devices) / count  # devices that are not here take their part of the rows away
        own_shapes = [shape._replace(rows=math.ceil(shape.rows * share)) for shape in self.shapes]

        log.info("compiling the update, to see what memory it needs")
        model = for_training(self.model, config, runtime)
        update, state = make_update(model, config, runtime), state_shapes(model, config, runtime)
        if parts := train.micro_batches:
            memory = sizing.step_memory(update, state, own_shapes, parts)
        else:
            parts, memory = sizing.fit_step(update, state, own_shapes)
        fits = memory.total < sizing.device_bytes(runtime)
        seconds, is_measured = sizing.pace_of(update, model, config, own_shapes[0], parts) if fits else (None, False)
        hardware = f"{count} x {runtime.devices[0].device_kind}, {runtime.precision}"
        searching = _validation_bytes(config, runtime, self.model.vocab_size, self.shapes[-1].source)
        peak = memory.arguments + max(memory.scratch, searching)
        if runtime.on_cpu and share == 1:  # where the process also holds a checkpoint's copy of the state
            saving = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state.trees()))
            peak = _PROCESS_BYTES + saving + count * (peak + _STRANDED_SHARE * memory.scratch)
        return Needs(peak, parts, hardware + ", sharded" * runtime.shards_state, seconds, is_measured, memory.total)


def _validation_bytes(config: Config, runtime: Runtime, vocab_size: int, longest: int) -> int:
    """Reckons with two copies of a search's cache or, for the loss, three of a batch's logits, on each device."""
    if not (config.data.valid or config.data.holds_out):
        return 0
    sizes, decode, width = config.model, config.decode, power_of_two(longest)
    beams, tokens = config.train.valid_beam_size or decode.beam_size, usual_batch_tokens(sizes, runtime)
    rows = max(1, (decode.batch_tokens or tokens) // width)
    has_prompts = decode.plain or any(task.prompt for task in config.data.tasks or ())
    if runtime.on_cpu and has_prompts and not decode.batch_tokens:
        rows = max(rows, document_rows(config.data.hold_out or 1000, width, beams, len(runtime.devices)))
    slots = rows * (width + beams * min(width + decode.extra_length, decode.max_length or width))
    cache = slots * sizes.decoder_layers * sizes.key_heads * (sizes.key_size + sizes.value_size)
    logits = vocab_size * scored_at_once(decode.batch_tokens or tokens, vocab_size, runtime.on_cpu)
    return max(2 * cache * runtime.dtype.itemsize, 3 * logits * 4)


def estimate(config: Config, *, model: ModelFactory = Transformer) -> Estimate:
    """Estimates a run as `attn-jax info` does: `parameters`, `flops`, `disk_bytes`, and `on_devices()` for the rest."""
    start_back_ends()
    settled = settle(config, factory=model)
    config, parent = settled.config, settled.parent
    if fitting.wants_fit(config, parent) and config.data.train:
        runtime = choose_runtime(config.runtime, config.model, train=True)
        text = prepare_either(config, parent and parent.seq2seq.tokenizer, parent and parent.past)
        config = fitting.fitted(config, fitting.facts_of(text, runtime, settled.most_steps))
    elif fitting.wants_fit(config, parent):
        log.warning("train.fit chooses the sizes by the corpus. Set data.train to see those, and not the preset's.")
    tokenizer = parent.seq2seq.tokenizer if parent else own_tokenizer(config)
    made = model(config.model, tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size)
    shapes, lengths = shapes_without_text(config), (1, 1)
    if config.data.noise_density:
        lengths = shapes[0].source, shapes[0].target
    elif config.data.train and (parent or config.train.row_length is None):
        data = prepare(config, tokenizer, parent and parent.past)
        config = suited_to_few_pairs(data)
        shapes = data.stream(config).shapes
        lengths = shapes[0].source, shapes[0].target
    parameters, tokens = sizing.count_parameters(made), config.train.batch_tokens
    flops = training_flops(config.model, made.vocab_size, *(tokens * length // max(lengths) for length in lengths))
    return Estimate(config, made, parameters, flops, sizing.disk_bytes(config, parameters), shapes)
