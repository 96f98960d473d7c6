"""How likely a model finds the reference translations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from attn_jax.data.batches import Batch, fill
from attn_jax.data.store import TokenPairs
from attn_jax.devices import Runtime, explaining_lack_of_memory, sum_over_devices
from attn_jax.model.transformer import Params, Transformer
from attn_jax.ops.loss import Loss
from attn_jax.translation.scoring import plan_batches
from attn_jax.translation.translator import Translator


class Likelihood(NamedTuple):
    """Per target token, EOS included."""

    loss: float  # with the label smoothing that was asked for
    perplexity: float  # always without

    @classmethod
    def of(cls, total: Loss) -> "Likelihood":
        return cls(total.smoothed / total.tokens, math.exp(min(total.nll / total.tokens, 700)))  # e^710 overflows


def perplexity(translator: Translator, sources: Sequence[str], targets: Sequence[str], name: str) -> float:
    _, log_probabilities, tokens = np.sum(translator.score(sources, targets, name=name), axis=0)
    return Likelihood.of(Loss(math.nan, -log_probabilities, tokens)).perplexity


def summed_loss(translator: Translator, pairs: TokenPairs, indices: np.ndarray, *, smoothing: float = 0.0) -> Loss:
    devices = len(translator.runtime.devices)
    plans = plan_batches(pairs, indices, devices, translator.batch_tokens)
    loss, eos_id = _compiled_loss(translator.model, translator.runtime, smoothing), translator.tokenizer.eos_id
    with explaining_lack_of_memory("Lower decode.batch_tokens."):
        sums = jax.device_get([loss(translator.params, fill(plan, pairs, eos_id).split(devices)) for plan in plans])
    return Loss(*np.array([(0, 0, 0), *sums], np.float64).sum(0).tolist())


@functools.lru_cache(maxsize=32)
def _compiled_loss(model: Transformer, runtime: Runtime, smoothing: float) -> Callable[[Params, Batch], Loss]:
    def on_device(params: Params, batch: Batch) -> Loss:
        loss: Any = model.apply(
            {"params": params}, *batch, smoothing=smoothing, chunk_tokens=runtime.loss_chunk_tokens, method="loss"
        )
        return sum_over_devices(loss)

    return runtime.parallel(on_device, summed=True)
