"""Runs a `Seq2Seq`, or an ensemble, on all of a host's devices."""

import dataclasses
import functools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.batches.packing import Plan, Shape, plan_updates
from attn_jax.batches.shapes import batch_shapes
from attn_jax.batches.stream import fill
from attn_jax.batches.token_store import TokenPairs
from attn_jax.config.schema import Config, DecodeConfig
from attn_jax.core import generation
from attn_jax.core.batch import Batch
from attn_jax.core.decoding.config import SearchConfig
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.backends import CpuTraining
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.devices.choice import choose_runtime, with_own_runtime
from attn_jax.devices.cudnn_check import trusted_for_inference
from attn_jax.devices.runtime import Runtime
from attn_jax.translation.engines.batching import (
    Batching,
    are_documents,
    by_length,
    cache_growth,
    document_rows,
    power_of_two,
    scored_at_once,
    tokens_for_beams,
)
from attn_jax.translation.engines.engine import Hypothesis, Ids, Likelihoods

_MOST_COMPILED_AT_ONCE = 4
_WIDEST_SMALL_MODEL = 256
_PACKED_ROW, _ROW_OF_DOCUMENTS = 64, 512
_ROWS_IN_STEPS_OF = 4  # so that few shapes are compiled for documents
_FOR_ALIGNMENT, _FOR_STATES = Batching(512, shortest=64, is_always_full=True), Batching(2048)


class JaxEngine:
    calls_at_once = 1  # one call already uses every device

    def __init__(self, members: Sequence[Seq2Seq], config: Config, runtime: Runtime | None = None) -> None:
        first, *others = members
        self.config, self.tokenizer = with_own_runtime(config, first.model), first.tokenizer.unframed
        self.origin = f"an ensemble of {len(members)} models" if others else first.origin
        if runtime is None:
            runtime, *theirs = dict.fromkeys(choose_runtime(self.config.runtime, x.model.config) for x in members)
            runtime = dataclasses.replace(runtime, attention="plain") if theirs else runtime
        # Without their directions and settings, the members share what is compiled with any model of their kind.
        self.members = tuple(
            x.replace(params=runtime.store_to_read(x.params), tokenizer=self.tokenizer, config=Config())
            for x in members
        )
        self._use(runtime)
        self.positions = min(member.model.config.position_limit for member in members)
        self.batch_tokens = config.decode.batch_tokens or usual_batch_tokens(first.model.config, runtime)
        self._check_attention([1])
        self._is_warm = False  # then it keeps to the shapes that it has compiled

    def in_jax(self, wanted: str) -> Self:
        return self

    def search(
        self, decode: DecodeConfig, n: int, sentences: list[Ids], names: list[str], forced: Sequence[int] = ()
    ) -> list[list[Hypothesis]]:
        if not decode.sample:
            return self._search(decode, sentences, n, [0] * len(sentences), forced)
        seeds = [zlib.crc32(f"{decode.seed} {name} {draw}".encode()) for name in names for draw in range(n)]
        found = [one for [one] in self._search(decode, [ids for ids in sentences for _ in range(n)], 1, seeds, forced)]
        return [sorted(found[first : first + n], key=lambda one: -one.score) for first in range(0, len(found), n)]

    def attention(self, decode: DecodeConfig, sources: list[Ids], targets: list[Ids]) -> list[np.ndarray]:
        sources = [[*ids, self.tokenizer.eos_id] for ids in sources]
        found = self._map(_alignment, _FOR_ALIGNMENT, sources, targets)
        return [x[: len(target), : len(source)] for x, source, target in zip(found, sources, targets, strict=True)]

    def likelihoods(self, pairs: TokenPairs, batch_tokens: int | None = None) -> Likelihoods:
        tokens = scored_at_once(batch_tokens or self.batch_tokens, self.tokenizer.vocab_size, self.runtime.on_cpu)
        sums = self._summed_over_targets(_token_scores, pairs, tokens, width=2)
        return Likelihoods(sums[:, 0], sums[:, 1], pairs.target.lengths + 1)

    def embed(self, sources: list[Ids]) -> np.ndarray:
        """Returns the mean of the encoder's output for each source, which must end in EOS."""
        pairs, width = TokenPairs.of(*[[ids[:-1] for ids in sources]] * 2), self.members[0].model.config.d_model
        sums = self._summed_over_targets(_encodings, pairs, self.batch_tokens, width=width)
        return sums / (pairs.source.lengths[:, None] + 1)

    def states(self, sources: list[Ids], targets: list[Ids] | None) -> list[dict[str, np.ndarray]]:
        """Returns each pair's `Seq2Seq.states`, with their padding."""
        return self._map(_states, _FOR_STATES, sources, targets)

    def warm_up(self, decode: DecodeConfig, longest: int, forced: Sequence[int]) -> None:
        batching = Batching(tokens_for_beams(decode.batch_tokens or self.batch_tokens, decode.beams_for(1)))
        (smallest, *others), self._is_warm = batching.shapes(longest + 1), True
        self._check_attention(shape.length for shape in (smallest, *others))
        search, weights = self.runtime.over_rows(search_of(decode, 1)), self._weights(np.array(forced, np.int32))

        def search_nothing(shape: tuple[int, int]) -> None:
            rows = shape[0] * len(self.runtime.devices)
            search.start(weights, (Batch.padded([[]] * rows, None, (shape[1], 0)), np.zeros(rows, np.uint32)))()

        # Alone, since pmap makes its cache at the first call: two threads would each make one, and one would be lost.
        search_nothing(smallest)
        with ThreadPoolExecutor(min(_MOST_COMPILED_AT_ONCE, os.cpu_count() or 1)) as threads:
            list(threads.map(search_nothing, others))
        longest_output = min(longest + 1 + decode.extra_length, decode.max_length or self.positions)
        for shape in () if decode.plain else _FOR_ALIGNMENT.shapes(max(longest, longest_output) + 1):
            self.attention(decode, [[0]], [[0] * (min(shape.length, self.positions) - 1)])

    def _search(
        self, decode: DecodeConfig, sentences: list[Ids], n: int, seeds: Sequence[int], forced: Sequence[int]
    ) -> list[list[Hypothesis]]:
        batching = Batching(tokens_for_beams(decode.batch_tokens or self.batch_tokens, decode.beams_for(n)))
        eos_id = self.tokenizer.eos_id

        def as_hypothesis(tokens: np.ndarray, length: int, score: float) -> Hypothesis:
            ids = tokens[:length].tolist()
            return Hypothesis([token for token in ids if token != eos_id], float(score), eos_id in ids)

        sources = [[*ids, eos_id] for ids in sentences]
        is_usual = len(self.members) == 1 and not (self.config.custom or self._is_warm)
        if is_usual and self.runtime.on_cpu and are_documents(decode, sentences):
            found = self._search_documents(decode, sources, n, seeds, np.array(forced, np.int32))
        else:
            found = self._map(search_of(decode, n), batching, sources, seeds=seeds, shared=[np.array(forced, np.int32)])
        return [list(map(as_hypothesis, *hypotheses)) for hypotheses in found]

    def _search_documents(
        self, decode: DecodeConfig, sources: list[Ids], n: int, seeds: Sequence[int], forced: np.ndarray
    ) -> list[Any]:
        """On a CPU, padding would be half of the encoder's work. So that reads packed rows, apart from the search."""
        devices, search = len(self.runtime.devices), self.runtime.over_rows(search_of(decode, n))
        results: dict[int, Any] = {}

        def rows_for(longest: int) -> int:
            rows = document_rows(len(sources), power_of_two(longest), decode.beams_for(n), devices)
            return devices * (rows + -rows % _ROWS_IN_STEPS_OF if rows > _ROWS_IN_STEPS_OF else rows)

        for indices in by_length(list(map(len, sources)), rows_for):
            own = [sources[index] for index in indices]
            rows, width = rows_for(len(own[0])), power_of_two(len(own[0]))
            memory = np.zeros((rows, width, self.members[0].model.config.d_model), np.float32)
            pairs = TokenPairs.of(*[[ids[:-1] for ids in own]] * 2)
            shape = Shape(devices, *[max(width, _ROW_OF_DOCUMENTS)] * 2)
            for packed, by_token in self._packed(_encodings_on_a_cpu, pairs, [shape]):
                ends = np.cumsum([len(own[row]) for row in packed])
                for row, states in zip(packed, np.split(by_token, ends[:-1]), strict=True):
                    memory[row, : len(states)] = states
            batch = Batch.padded(own + [[]] * (rows - len(own)), None, (width, 0))
            own_seeds = np.resize(np.array([seeds[index] for index in indices], np.uint32), rows)
            found = search.start(self._weights(forced), (batch, own_seeds, memory))()
            results |= dict(zip(indices, zip(*found, strict=True), strict=False))
        return [results[index] for index in range(len(sources))]

    def _summed_over_targets(
        self, function: Callable[..., Any], pairs: TokenPairs, batch_tokens: int, *, width: int
    ) -> np.ndarray:
        """`function(members, batch)` gives `width` numbers for each target token, and this returns each pair's sums."""
        (source, target), devices = (side.lengths + 1 for side in pairs), len(self.runtime.devices)
        longest = int(np.max([source, target], initial=_PACKED_ROW))
        longest = min(power_of_two(longest), math.ceil(longest / 1024) * 1024)  # so that few shapes are compiled
        self._check_attention([_PACKED_ROW, longest])
        shapes = batch_shapes(devices * max(_PACKED_ROW, batch_tokens), _PACKED_ROW, (longest, longest))
        sums = np.zeros((len(target), width))
        for indices, by_token in self._packed(function, pairs, shapes):
            sums[indices] = np.add.reduceat(by_token, np.cumsum(target[indices]) - target[indices], dtype=float)
        return sums

    def _packed(
        self, function: Callable[..., Any], pairs: TokenPairs, shapes: Sequence[Shape]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Packs the pairs into rows as training does. It yields each batch's indices, and what `function` gives for
        their target tokens."""
        (source, target), devices = (side.lengths + 1 for side in pairs), len(self.runtime.devices)
        for shape, rows in plan_updates(np.arange(len(target)), source, target, shapes, np.random.default_rng(0)):
            shape = shape._replace(rows=devices) if len(rows) <= devices else shape
            batch = fill(Plan(shape, rows), pairs, self.tokenizer.eos_id)
            found = self.runtime.over_rows(function).start(self._weights(), (batch,))()
            yield rows.indices, found[batch.target_segments != 0]

    def _map(
        self,
        function: Callable[..., Any],
        batching: Batching,
        sources: list[Ids],
        targets: list[Ids] | None = None,
        seeds: Sequence[int] = (),
        shared: Sequence[np.ndarray] = (),
    ) -> list[Any]:
        """Runs `function(members, *shared, batch, [seeds])` on padded batches, and returns each sentence's row."""
        lengths, devices = list(map(max, map(len, sources), map(len, targets or sources))), len(self.runtime.devices)
        shape_for = functools.partial(batching.shape, -(-len(sources) // devices))
        self._check_attention({shape_for(length).length for length in set(lengths)})
        weights, running, results = self._weights(*shared), [], dict[int, Any]()
        for indices in by_length(lengths, lambda longest: devices * shape_for(longest).rows):
            rows, width = shape_for(lengths[indices[0]])
            filler: list[Ids] = [[]] * (devices * rows - len(indices))
            own: Any = [[side[index] for index in indices] + filler if side else None for side in (sources, targets)]
            arrays: list[Any] = [Batch.padded(own[0], own[1], (width, width))]
            arrays += [np.resize(np.array([seeds[x] for x in indices], np.uint32), devices * rows)] if seeds else []
            running.append((indices, self.runtime.over_rows(function).start(weights, tuple(arrays))))
        for indices, wait in running:  # all are dispatched before any is read, so the devices do not wait for the host
            arrays, structure = jax.tree.flatten(wait())
            rows_found = (jax.tree.unflatten(structure, row) for row in zip(*arrays, strict=True))
            results |= dict(zip(indices, rows_found, strict=False))  # filler rows come last
        return [results[index] for index in range(len(sources))]

    def _weights(self, *shared: np.ndarray) -> tuple[Any, ...]:
        return self.runtime.store(self.members), *self.runtime.replicate(shared)

    def _use(self, runtime: Runtime) -> None:
        # With sharded weights the compiler shares the work out, and it cannot look into cuDNN's kernels.
        kernel = "xla" if runtime.shards_state and runtime.attention == "cudnn" else runtime.attention
        models = (x.model.clone(**runtime.arithmetic_of(x.model), backend=kernel) for x in self.members)
        self.members = tuple(x.replace(model=model) for x, model in zip(self.members, models, strict=True))
        self.runtime = runtime

    def _check_attention(self, row_lengths: Iterable[int]) -> None:
        """Tests cuDNN once on each length of row, and gives it up if it fails."""
        if self.members[0].model.backend == "cudnn":
            sizes = [member.model.config for member in self.members]
            self._use(trusted_for_inference(self.runtime, self.config, sizes, (max(32, x) for x in row_lengths)))


def usual_batch_tokens(model: ModelConfig, runtime: Runtime) -> int:
    """A CPU wants just enough rows for its products: they are then more alike in length, and end together.

    A model whose cache is larger than that of the paper's base model gets fewer, in powers of two.
    """
    growth = power_of_two(cache_growth(model))
    if not runtime.on_cpu:
        return 16_384 // growth
    return min(512 if model.d_model <= _WIDEST_SMALL_MODEL else 1024, 2048 // growth)


def search_of(decode: DecodeConfig, n_best: int) -> Callable[..., Any]:
    """Returns the function to compile. It is the same object for all settings that search alike."""
    names = [field.name for field in dataclasses.fields(SearchConfig) if field.name != "seed"]
    return _search_function(SearchConfig(**{name: getattr(decode, name) for name in names}), n_best)


@functools.lru_cache(maxsize=32)
def _search_function(config: SearchConfig, n_best: int) -> Callable[..., Any]:
    def search(members: Sequence[Seq2Seq], forced: Any, batch: Batch, seeds: Any, *memory: Any) -> Any:
        return generation.search(members, batch, config, n_best, jax.vmap(jax.random.key)(seeds), forced, *memory)

    return search


def _token_scores(members: Sequence[Seq2Seq], batch: Batch) -> Any:
    """Returns the two terms of `Likelihoods` for each target token."""
    log_probs = [jax.nn.log_softmax(member.logits(batch)) for member in members]
    chosen = [jnp.take_along_axis(x, batch.target[:, :, None], axis=-1)[:, :, 0] for x in log_probs]
    return jnp.stack([generation.mean_probability(x) for x in (chosen, [x.mean(-1) for x in log_probs])], axis=-1)


def _alignment(members: Sequence[Seq2Seq], batch: Batch) -> Any:
    """Returns the mean of one layer's cross-attention heads. Without sown weights, words keep their order."""
    if (cross := members[0].attention(batch).get("cross")) is not None:
        return cross[:, members[0].model.config.aligning_layer].astype(jnp.float32).mean(1)
    places = jnp.arange(batch.source.shape[1])
    stretch = batch.source_segments.sum(1) / (batch.target_segments.sum(1) + 1)
    return jnp.exp(-jnp.square(places - stretch[:, None, None] * places[:, None])) / 2


def _encodings(members: Sequence[Seq2Seq], batch: Batch) -> Any:
    first = members[0]
    output = first.model.apply({"params": first.params}, batch.source, batch.source_segments, method="encode")
    return output.astype(jnp.float32)


def _encodings_on_a_cpu(members: Sequence[Seq2Seq], batch: Batch) -> Any:
    """Takes training's kernels, which are up to a third faster on long rows."""
    model: Any = members[0].model
    return _encodings([members[0].replace(model=model.clone(backend=CpuTraining(model.backend, "float32")))], batch)


def _states(members: Sequence[Seq2Seq], batch: Batch) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), members[0].states(batch))
