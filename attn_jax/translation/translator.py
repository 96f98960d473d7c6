"""The object that turns text into text."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from attn_jax.devices import Runtime
from attn_jax.errors import UserError
from attn_jax.model.transformer import Transformer
from attn_jax.storage.saved_model import SavedModel
from attn_jax.translation.batching import length_batches
from attn_jax.translation.search import Weights, compiled_search

log = logging.getLogger(__name__)

MAX_N_BEST = 256


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length penalty


class Translator:
    """A model with its tokenizer and search. `attn_jax.load` makes one.

    `model` is the Flax module and `params` its weights: `model.apply({"params": params}, source, target)`.
    """

    def __init__(self, saved: SavedModel, runtime: Runtime) -> None:
        self.config, self.tokenizer, self.origin, self.runtime = saved.config, saved.tokenizer, saved.origin, runtime
        self.model = Transformer(saved.config.model, saved.tokenizer.vocab_size, runtime.dtype, runtime.attention)
        self.params = runtime.replicate(saved.params)
        self.batch_tokens = self.config.decode.batch_tokens or (2048 if runtime.on_cpu else 16_384)
        self._blank = runtime.replicate(saved.tokenizer.blank_ids())

    def translate(self, texts: Sequence[str]) -> list[str]:
        """One line for each text, in order. Blank stays blank."""
        return [best.text for best, *_ in self.n_best(texts, 1)]

    def n_best(self, texts: Sequence[str], n: int) -> list[list[Translation]]:
        """The `n` best translations of each text, best first. The beam is widened to `n` if it is narrower."""
        if isinstance(texts, str):
            raise UserError("expected a list of sentences, but got one string. Pass [text].")
        if not 1 <= n <= MAX_N_BEST:
            raise UserError(f"the n-best size should be from 1 to {MAX_N_BEST}, but is {n}.")
        lines = [list(self._split(ids, number)) for number, ids in enumerate(self.tokenizer.encode(texts), 1)]
        found = iter(self._search([part for parts in lines for part in parts], n))
        return [_joined([next(found) for _ in parts], n) for parts in lines]

    def _split(self, ids: list[int], line_number: int) -> Iterator[list[int]]:
        """Parts that are no longer than training allowed, cut between words. A blank line has none."""
        limit = self.config.data.max_length - 1
        if len(ids) > limit:
            log.warning("line %d has %d tokens; translating it in parts of at most %d", line_number, len(ids), limit)
        while len(ids) > limit:
            cut = next((i for i in range(limit, 0, -1) if self.tokenizer.starts_word(ids[i])), limit)
            yield ids[:cut]
            ids = ids[cut:]
        if ids:
            yield ids

    def _search(self, sentences: list[list[int]], n: int) -> list[list[Translation]]:
        decode, eos_id, devices = self.config.decode, self.tokenizer.eos_id, len(self.runtime.devices)
        search = compiled_search(self.model, self.runtime, decode, eos_id, n)
        weights = self.runtime.replicate(Weights(self.params, self._blank))
        batches = length_batches(sentences, eos_id=eos_id, batch_tokens=self.batch_tokens, devices=devices)
        # All are dispatched before any is read, so that the devices do not wait for the host.
        running = [(members, search(weights, sources)) for members, sources in batches]

        results: list[list[Translation]] = [[] for _ in sentences]
        for members, hypotheses in running:
            rows = zip(*map(np.concatenate, jax.device_get(hypotheses)), strict=True)
            for index, row in zip(members, rows, strict=False):  # filler rows come last
                results[index] = [
                    Translation(self.tokenizer.decode(tokens[:length].tolist()), float(score))
                    for tokens, length, score in zip(*row, strict=True)
                ]
        return results


def _joined(parts: list[list[Translation]], n: int) -> list[Translation]:
    """A line's k-th translation is its parts' k-th, end to end."""
    return [
        Translation(" ".join(part[rank].text for part in parts), sum((part[rank].score for part in parts), 0.0))
        for rank in range(n)
    ]
