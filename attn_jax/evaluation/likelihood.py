"""How likely a model finds the reference translations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from attn_jax.config.schema import ModelConfig
from attn_jax.data.batches import Batch, fill
from attn_jax.data.packing import batch_shapes, plan_updates
from attn_jax.data.store import Sentences, TokenPairs
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.devices import Runtime, sum_over_devices
from attn_jax.errors import UserError
from attn_jax.model.transformer import Params, Transformer
from attn_jax.ops.loss import Loss
from attn_jax.translation.translator import Translator

_ROW_LENGTH = 64


class Likelihood(NamedTuple):
    """Per target token, EOS included."""

    loss: float  # with the label smoothing that was asked for
    perplexity: float  # always without


def encode_pairs(
    sources: Sequence[str], targets: Sequence[str], tokenizer: Tokenizer, model: ModelConfig, name: str
) -> TokenPairs:
    """Every pair counts, so one that the model cannot take is refused rather than left out."""
    pairs = TokenPairs(Sentences.of(tokenizer.encode(sources)), Sentences.of(tokenizer.encode(targets)))
    lengths = np.maximum(pairs.source.lengths, pairs.target.lengths) + 1
    if lengths.max() > model.position_limit:
        raise UserError(
            f"{name}, line {lengths.argmax() + 1:,}: {lengths.max():,} tokens are more than the model's "
            f"{model.position_limit:,} positions. Split the line into sentences."
        )
    return pairs


def likelihood(translator: Translator, pairs: TokenPairs, *, smoothing: float = 0.0) -> Likelihood:
    devices = len(translator.runtime.devices)
    source, target = (side.lengths + 1 for side in pairs)
    longest = int(max(source.max(), target.max()))
    shapes = batch_shapes(devices * max(_ROW_LENGTH, translator.batch_tokens), _ROW_LENGTH, longest)
    plans = plan_updates(np.arange(len(source)), source, target, shapes, np.random.default_rng(0))

    summed_loss = _compiled_loss(translator.model, translator.runtime, smoothing)
    sums = [
        summed_loss(translator.params, fill(plan, pairs, translator.tokenizer.eos_id).split(devices)) for plan in plans
    ]
    total = Loss(*np.array(jax.device_get(sums), np.float64).sum(0).tolist())
    return Likelihood(total.smoothed / total.tokens, math.exp(min(total.nll / total.tokens, 700)))  # e^710 overflows


@functools.lru_cache(maxsize=32)
def _compiled_loss(model: Transformer, runtime: Runtime, smoothing: float) -> Callable[[Params, Batch], Loss]:
    def summed_loss(params: Params, batch: Batch) -> Loss:
        loss = model.apply(
            {"params": params}, *batch, smoothing=smoothing, chunk_tokens=runtime.loss_chunk_tokens, method="loss"
        )
        return sum_over_devices(Loss(*loss))

    return runtime.parallel(summed_loss, summed=True)
