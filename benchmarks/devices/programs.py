"""The programs that training and translation run, compiled for given devices with no weights or data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from attn_jax.batches.shapes import shapes_without_text
from attn_jax.config.schema import Config
from attn_jax.core.batch import Batch
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.devices.choice import choose_runtime
from attn_jax.training.compiled import for_training, make_update, state_shapes
from attn_jax.training.plan import sizing
from attn_jax.training.plan.settings import settle
from attn_jax.translation.engines.batching import tokens_for_beams
from attn_jax.translation.engines.jax_engine import search_of, usual_batch_tokens

_JAX_SHARE_OF_A_GPU = 0.75
_SOURCE_SLOTS = 32


def step(config: Config, devices: Sequence[Any], memory: float, *, long: bool = False) -> tuple[Any, str]:
    """The compiled update for the usual or the long shape of batch, and its set-up in words."""
    config, tokenizer = _settled(config)
    runtime, train = choose_runtime(config.runtime, config.model, devices, train=True), config.train
    model = Transformer(config.model, tokenizer.vocab_size)
    runtime = sizing.arranged(runtime, model, config, given_bytes=_JAX_SHARE_OF_A_GPU * memory)
    model = for_training(model, config, runtime)
    update, state = make_update(model, config, runtime), state_shapes(model, config, runtime)
    shape = shapes_without_text(config)[-long]
    count = train.micro_batches or sizing.fit_step(update, state, [shape], _JAX_SHARE_OF_A_GPU * memory)[0]
    rows = f"{shape.rows} rows of {shape.source} and {shape.target} in {count} micro-batch(es)"
    layout = ", sharded" * runtime.shards_state + ", in a loop" * runtime.loops_over_layers
    compiled = sizing.lowered_step(update, state, shape, count).compile()
    return compiled, f"{rows}, {runtime.precision}, {runtime.attention}{layout}"


def search(config: Config, devices: Sequence[Any], members: int) -> tuple[Any, str]:
    """The same for a full batch of short sentences, and an ensemble of so many `members`."""
    config, tokenizer = _settled(config)
    runtime = choose_runtime(config.runtime, config.model, devices)
    model = for_training(Transformer(config.model, tokenizer.vocab_size), config, runtime).clone(remat=False)
    shared = (Seq2Seq(model, param_shapes(model), tokenizer, config, print),) * members, np.zeros(0, np.int32)
    shared = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=runtime.replicated), shared)

    tokens = config.decode.batch_tokens or usual_batch_tokens(config.model, runtime)
    rows = max(1, tokens_for_beams(tokens, config.decode.beams_for(1)) // _SOURCE_SLOTS)
    batch = Batch.padded([[]] * len(devices) * rows, None, (_SOURCE_SLOTS, 0))
    placed = runtime.place((batch, np.zeros(len(batch.source), np.uint32)), abstract=True)
    setup = f"one token for {rows} sentences a device, beam {config.decode.beam_size}, {runtime.precision}"
    return runtime.over_rows(search_of(config.decode, 1)).compiled.lower(shared, placed).compile(), setup


class _Vocabulary(NamedTuple):
    """Stands for a tokenizer that has not been learned. A compiled search needs only its ids."""

    vocab_size: int
    eos_id: int = 1
    unk_id: int = 0
    pad_id: None = None
    forced_ids: Any = None
    encode: Any = None
    decode: Any = None

    @property
    def blank_ids(self) -> np.ndarray:
        return np.arange(self.vocab_size) < 3


def _settled(config: Config) -> tuple[Config, Any]:
    """With `train.init_from`, the architecture and the tokenizer are that model's."""
    config, parent, *_ = settle(config)
    return config, parent.seq2seq.tokenizer if parent else _Vocabulary(config.tokenizer.vocab_size)
