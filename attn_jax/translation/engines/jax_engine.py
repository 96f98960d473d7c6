"""Runs a model, or an ensemble, in JAX: from token ids to token ids and log-probabilities."""

import dataclasses
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from attn_jax.batches.packing import Shape
from attn_jax.batches.token_store import TokenPairs
from attn_jax.config.schema import Config, DecodeConfig
from attn_jax.core.model.transformer import ModelFactory, Params, Transformer
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.cudnn_check import trusted_for_inference
from attn_jax.devices.runtime import OverRows, Runtime
from attn_jax.errors import UserError
from attn_jax.files.paths import Name
from attn_jax.interop.opening import open_model
from attn_jax.storage.saved_model import SavedModel, VouchedFor, with_own_runtime
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.engines import jax_attention, jax_scoring, jax_search
from attn_jax.translation.engines.batch_sizes import scored_at_once
from attn_jax.translation.pairs import Likelihoods
from attn_jax.translation.sentences.engine import Hypothesis, Ids

_MOST_COMPILED_AT_ONCE = 4


class JaxEngine:
    calls_at_once = 1  # that are worth making: one call already uses every device

    def __init__(self, saved: SavedModel, runtime: Runtime, others: Sequence[SavedModel] = ()) -> None:
        self.tokenizer, self.runtime = saved.tokenizer, runtime
        # With sharded weights the compiler shares the work out, and it cannot look into cuDNN's kernels.
        backend = "xla" if runtime.shards_state and runtime.attention == "cudnn" else runtime.attention
        models = [x.model.clone(**runtime.arithmetic_of(x.model), backend=backend) for x in (saved, *others)]
        self.model, self._other_models = models[0], tuple(models[1:])
        self._config = saved.config
        self.check_attention([1])
        self.params = runtime.store_to_read(saved.params)
        self._other_params = runtime.store_to_read(tuple(other.params for other in others))
        self.positions = min(member.config.model.position_limit for member in (saved, *others))
        self.batch_tokens = saved.config.decode.batch_tokens or jax_search.usual_batch_tokens(
            self.model.config, runtime
        )

    def in_jax(self, _wanted: str) -> Self:
        return self

    def unmatched_setting(self, _decode: DecodeConfig) -> str:
        return ""

    def check_attention(self, token_counts: Iterable[int]) -> None:
        """Tests cuDNN once on each length of row that sentences of so many tokens get, and gives it up if it fails."""
        if self.model.backend != "cudnn":
            return
        counts, models = set(token_counts), (self.model, *self._other_models)
        lengths = [shape.length for shape in jax_search.all_shapes(max(counts, default=1) - 1, 1)]
        lengths += map(jax_scoring.row_length_for, counts)
        self.runtime = trusted_for_inference(self.runtime, self._config, [x.config for x in models], lengths)
        if self.runtime.attention != "cudnn":
            first, *others = (model.clone(backend=self.runtime.attention) for model in models)
            self.model, self._other_models = first, tuple(others)

    def search(
        self, decode: DecodeConfig, n: int, sentences: list[Ids], names: list[str], forced: Sequence[int] = ()
    ) -> list[list[Hypothesis]]:
        """The `n` best of each sentence, or `n` draws, which follow from its name. Each begins with `forced`."""
        self.check_attention(len(ids) + 1 for ids in sentences)
        if not decode.sample:
            return self._search(decode, sentences, n, [0] * len(sentences), forced)
        seeds = [zlib.crc32(f"{decode.seed} {name} {draw}".encode()) for name in names for draw in range(n)]
        found = [one for [one] in self._search(decode, [ids for ids in sentences for _ in range(n)], 1, seeds, forced)]
        return [sorted(found[first : first + n], key=lambda one: -one.score) for first in range(0, len(found), n)]

    def attention(self, decode: DecodeConfig, sources: list[Ids], targets: list[Ids]) -> list[np.ndarray]:
        """Of each target's tokens to its source's. Of an ensemble, it is the first model's."""
        with_eos = [[*ids, self.tokenizer.eos_id] for ids in sources]
        self.check_attention(map(len, (*with_eos, *targets)))
        return jax_attention.cross_attention(self.model, self._members()[1][0], self.runtime, with_eos, targets)

    def likelihoods(self, pairs: TokenPairs, batch_tokens: int) -> Likelihoods:
        self.check_attention([1 + max(int(side.lengths.max(initial=0)) for side in pairs)])
        return jax_scoring.likelihoods(self._scored(pairs, batch_tokens), pairs)

    def warm_up(self, decode: DecodeConfig, longest: int, forced: Sequence[int]) -> None:
        """Runs each shape of the search, and of the attention by which tags are placed, for sources up to `longest`."""
        self.check_attention([longest + 1])
        search, weights = self._compiled(decode, 1, forced)

        def search_nothing(shape: Shape) -> None:
            rows = shape.rows * len(self.runtime.devices)
            tokens, lengths = np.zeros((rows, shape.length), np.int32), np.zeros(rows, np.int32)
            search.start(weights, jax_search.Sources(tokens, lengths, np.zeros(rows, np.uint32)))()

        longest_output = min(longest + 1 + decode.extra_length, decode.max_length or self.positions)
        row_lengths = {jax_scoring.row_length_for(tokens + 1) for tokens in range(max(longest, longest_output) + 1)}
        smallest, *others = jax_search.all_shapes(longest, jax_search.search_batch_tokens(decode, self.batch_tokens))
        # Alone, since pmap makes its cache at the first call: two threads would each make one, and one would be lost.
        search_nothing(smallest)
        with ThreadPoolExecutor(min(_MOST_COMPILED_AT_ONCE, os.cpu_count() or 1)) as threads:
            list(threads.map(search_nothing, others))
        for row_length in () if decode.plain else row_lengths:
            self.attention(decode, [[0]], [[0] * (min(row_length, self.positions) - 1)])

    def _members(self) -> tuple[tuple[Transformer, ...], tuple[Params, ...]]:
        return (self.model, *self._other_models), self.runtime.store((self.params, *self._other_params))

    def _scored(self, pairs: TokenPairs, batch_tokens: int) -> jax_scoring.Batches:
        batch_tokens = scored_at_once(batch_tokens, self.tokenizer.vocab_size, self.runtime.on_cpu)
        return jax_scoring.by_batch(*self._members(), self.runtime, pairs, self.tokenizer.eos_id, batch_tokens)

    def _compiled(self, decode: DecodeConfig, n: int, forced: Sequence[int]) -> tuple[OverRows, jax_search.Weights]:
        models, params = self._members()
        what_is_compiled = DecodeConfig(**{name: getattr(decode, name) for name in jax_search.SEARCH_SETTINGS})
        search = jax_search.compiled_search(models, self.runtime, what_is_compiled, self.tokenizer.eos_id, n)
        first_ids = np.array(forced, np.int32) if forced else None
        pad_id, unk_id = self.tokenizer.pad_id, self.tokenizer.unk_id
        banned_ids = [pad_id] * (pad_id is not None) + [unk_id] * decode.ban_unknown
        banned = np.isin(np.arange(self.tokenizer.vocab_size), np.array(banned_ids)) if banned_ids else None
        blank = self.tokenizer.blank_ids.copy()
        blank[unk_id] = False  # it stands for a letter
        arrays = self.runtime.replicate((blank, banned, first_ids))
        return search, jax_search.Weights(params, *arrays)

    def _search(
        self, decode: DecodeConfig, sentences: list[Ids], n: int, seeds: Sequence[int], forced: Sequence[int]
    ) -> list[list[Hypothesis]]:
        (search, weights), eos_id = self._compiled(decode, n, forced), self.tokenizer.eos_id
        batch_tokens = jax_search.search_batch_tokens(decode, self.batch_tokens, n)
        devices = len(self.runtime.devices)
        batches = jax_search.length_batches(sentences, seeds, eos_id=eos_id, batch_tokens=batch_tokens, devices=devices)
        # All are dispatched before any is read, so that the devices do not wait for the host.
        running = [(members, search.start(weights, sources)) for members, sources in batches]

        results: list[list[Hypothesis]] = [[] for _ in sentences]
        for members, wait in running:
            rows = zip(*wait(), strict=True)
            for index, row in zip(members, rows, strict=False):  # filler rows come last
                results[index] = [
                    Hypothesis(
                        [token for token in tokens[:length].tolist() if token != eos_id],
                        float(score),
                        eos_id in tokens[:length],
                    )
                    for tokens, length, score in zip(*row, strict=True)
                ]
        return results


def read_members(
    names: Sequence[Name],
    settled: Callable[[Config, Tokenizer], Config],
    checkpoint: str | int | None,
    factory: ModelFactory | None,
    is_vouched_for: bool,
) -> tuple[SavedModel, Runtime, list[SavedModel]]:
    """The first model, with the settings of the whole; a runtime that suits them all; and the other models."""
    make = VouchedFor(factory or Transformer) if is_vouched_for else factory or Transformer
    members = [open_model(name, checkpoint, make) for name in names]
    saved, *others = members
    for name, other in zip(names[1:], others, strict=True):
        if other.tokenizer.fingerprint != saved.tokenizer.fingerprint:
            raise UserError(
                f"{name} has another vocabulary than {names[0]}. Train an ensemble with one tokenizer.model."
            )
    config = with_own_runtime(settled(saved.config, saved.tokenizer), saved.model)
    runtimes = [choose_runtime(config.runtime, member.config.model) for member in members]
    runtime = runtimes[0] if len(set(runtimes)) == 1 else dataclasses.replace(runtimes[0], attention="plain")
    origin = f"an ensemble of {len(members)} models" if others else saved.origin
    return dataclasses.replace(saved, config=config, origin=origin), runtime, others
