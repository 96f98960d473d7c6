"""Packed batches: arrays from plans, and the endless, resumable stream of them that training reads."""

from collections.abc import Iterator
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from attn_jax.data.packing import Plan, Shape, batch_shapes, plan_updates
from attn_jax.data.store import Sentences, TokenPairs, spans

_WINDOW_PAIRS = 2**16


class Batch(NamedTuple):
    """Int32 arrays of [..., rows, length], in the order that the model takes them. Segment 0 is padding."""

    source: Any
    target: Any
    source_segments: Any
    target_segments: Any

    def split(self, *parts: int) -> "Batch":
        """Cuts the rows into leading axes of these sizes, such as devices and micro-batches, adding empty rows."""
        rows, length = self.source.shape
        padding = [(0, -rows % int(np.prod(parts))), (0, 0)]
        return Batch(*(np.pad(array, padding).reshape(*parts, -1, length) for array in self))


class Cursor(NamedTuple):
    """Where the stream stands. With the seed, this is all that a resume needs."""

    epoch: int = 0
    window: int = 0
    update: int = 0


class BatchStream:
    """Every pair of `indices` once an epoch.

    An epoch is one shuffle of them all, cut into windows that are packed one at a time. Each shuffle has a seed of
    its own, so the stream can start anywhere without replaying what came before.
    """

    def __init__(
        self, pairs: TokenPairs, indices: np.ndarray, *, eos_id: int, batch_tokens: int, row_length: int, seed: int
    ) -> None:
        self._pairs, self._indices, self._eos_id, self._seed = pairs, indices, eos_id, seed
        self._windows = -(-len(indices) // max(_WINDOW_PAIRS, 2 * batch_tokens))
        longest = max(int(side.lengths[indices].max()) for side in pairs) + 1
        self.shapes: tuple[Shape, Shape] = batch_shapes(batch_tokens, row_length, longest)

    def from_cursor(self, cursor: Cursor) -> Iterator[tuple[Batch, Cursor]]:
        """Endless batches, each with the cursor that resumes after it."""
        return chain.from_iterable(self.epoch(max(cursor, Cursor(epoch))) for epoch in count(cursor.epoch))

    def epoch(self, cursor: Cursor) -> Iterator[tuple[Batch, Cursor]]:
        """The rest of the cursor's epoch."""
        epoch, first_window, first_update = cursor
        windows = np.array_split(self._rng(epoch, 0).permutation(self._indices), self._windows)
        for window in range(first_window, len(windows)):
            indices = windows[window]
            source, target = (side.lengths[indices] + 1 for side in self._pairs)
            plans = plan_updates(indices, source, target, self.shapes, self._rng(epoch, 1 + window))
            for update in range(first_update if window == first_window else 0, len(plans)):
                yield fill(plans[update], self._pairs, self._eos_id), Cursor(epoch, window, update + 1)

    def _rng(self, epoch: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, epoch, purpose])


def fill(plan: Plan, pairs: TokenPairs, eos_id: int) -> Batch:
    """Writes a plan's sentences into rows, each followed by EOS."""
    indices = np.fromiter(chain.from_iterable(plan.rows), np.int64)
    counts = np.array([len(row) for row in plan.rows])
    row = np.repeat(np.arange(len(counts)), counts)
    row_first = (np.cumsum(counts) - counts)[row]  # for each sentence, the first of its row

    def fill_side(side: Sentences) -> tuple[np.ndarray, np.ndarray]:
        sizes = side.lengths[indices] + 1
        before = np.cumsum(sizes) - sizes
        starts = row * plan.shape.length + before - before[row_first]
        tokens, segments = np.zeros((2, *plan.shape), np.int32)
        tokens.put(spans(starts, sizes - 1), side.tokens(indices))
        tokens.put(starts + sizes - 1, eos_id)
        segments.put(spans(starts, sizes), np.repeat(np.arange(len(indices)) - row_first + 1, sizes))
        return tokens, segments

    (source, source_segments), (target, target_segments) = fill_side(pairs.source), fill_side(pairs.target)
    return Batch(source, target, source_segments, target_segments)
