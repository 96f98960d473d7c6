"""The programs that training and translation run, compiled for given devices with no weights or data."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from attn_jax.batches.packing import batch_shapes
from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import Transformer
from attn_jax.devices.choice import choose_runtime
from attn_jax.training.compiled import for_training, make_update, state_shapes
from attn_jax.training.plan import sizing
from attn_jax.training.plan.settings import settle
from attn_jax.translation.engines.jax_search import (
    Sources,
    Weights,
    compiled_search,
    search_batch_tokens,
    usual_batch_tokens,
)

_JAX_SHARE_OF_A_GPU = 0.75
_SOURCE_SLOTS = 32


def step(config: Config, devices: Sequence[Any], memory: float, *, long: bool = False) -> tuple[Any, str]:
    """The compiled update for the usual or the long shape of batch, and its set-up in words."""
    config, vocab_size, _ = _settled(config)
    runtime, train = choose_runtime(config.runtime, config.model, devices, train=True), config.train
    model = Transformer(config.model, vocab_size)
    runtime = sizing.sharded_if_needed(runtime, model, config, given_bytes=_JAX_SHARE_OF_A_GPU * memory)
    model = for_training(model, config, runtime)
    update, state = make_update(model, config, runtime), state_shapes(model, config, runtime)
    shape = batch_shapes(train.batch_tokens, train.row_length, config.data.max_length)[long]
    count = train.micro_batches or sizing.fit_step(update, state, [shape], _JAX_SHARE_OF_A_GPU * memory)[0]
    setup = f"{shape.rows} rows of {shape.length} in {count} micro-batch(es), {runtime.precision}, {runtime.attention}"
    return sizing.lowered_step(update, state, shape, count).compile(), setup + ", sharded" * runtime.shards_state


def search(config: Config, devices: Sequence[Any], members: int) -> tuple[Any, str]:
    """The same for a full batch of short sentences, and an ensemble of so many `members`."""
    config, vocab_size, bans_a_token = _settled(config)
    runtime = choose_runtime(config.runtime, config.model, devices)
    model = for_training(Transformer(config.model, vocab_size), config, runtime).clone(remat=False)
    mask = jax.ShapeDtypeStruct((vocab_size,), bool)
    weights = Weights((param_shapes(model),) * members, mask, mask if bans_a_token else None)
    weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=runtime.replicated), weights)

    rows = max(1, search_batch_tokens(config.decode, usual_batch_tokens(config.model, runtime)) // _SOURCE_SLOTS)
    lengths = np.zeros(len(devices) * rows, np.int32)
    sources = Sources(np.zeros((len(lengths), _SOURCE_SLOTS), np.int32), lengths, lengths.astype(np.uint32))
    function = compiled_search((model,) * members, runtime, config.decode, 1, 1)
    setup = f"one token for {rows} sentences a device, beam {config.decode.beam_size}, {runtime.precision}"
    return function.lower(weights, sources).compile(), setup


def _settled(config: Config) -> tuple[Config, int, bool]:
    """With `train.init_from`, the architecture and the vocabulary are that model's."""
    config, parent, *_ = settle(config)
    if parent is None:
        return config, config.tokenizer.vocab_size, False
    tokenizer = parent.saved.tokenizer
    return config, tokenizer.vocab_size, tokenizer.pad_id is not None
