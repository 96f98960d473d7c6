"""Packed batches: arrays from plans, and the endless, resumable stream of them that training reads."""

import abc
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count
from typing import NamedTuple, TypeVar

import numpy as np

from attn_jax.batches.augmentation import Augmenter, SubwordDropout
from attn_jax.batches.packing import WINDOW_PAIRS, Plan, Shape, plan_updates
from attn_jax.batches.shapes import Lengths, batch_shapes
from attn_jax.batches.token_store import Sentences, TokenPairs
from attn_jax.core.batch import Batch

T = TypeVar("T")


class Cursor(NamedTuple):
    """Where the stream stands. With the seed, this is all that a resume needs."""

    epoch: int = 0
    window: int = 0
    update: int = 0


class Share(NamedTuple):
    """Which rows of each update a host reads. Its rows are padded to a multiple of `parts`."""

    host: int = 0
    hosts: int = 1
    parts: int = 1

    def of(self, rows: int) -> slice:
        """Returns this host's part of so many rows. It may reach past their end."""
        own = -(-rows // (self.hosts * self.parts)) * self.parts
        return slice(self.host * own, (self.host + 1) * own)


WHOLE = Share()


class Stream(abc.ABC):
    """An endless series of batches, in these `shapes`, that can start at any cursor."""

    shapes: tuple[Shape, ...]

    def from_cursor(self, cursor: Cursor, share: Share = WHOLE) -> Iterator[tuple[Batch, Cursor]]:
        """Yields endless batches, each with the cursor that resumes after it."""
        return chain.from_iterable(self.epoch(max(cursor, Cursor(epoch)), share) for epoch in count(cursor.epoch))

    @abc.abstractmethod
    def epoch(self, cursor: Cursor, share: Share = WHOLE) -> Iterator[tuple[Batch, Cursor]]:
        """Yields the rest of the cursor's epoch."""


class BatchStream(Stream):
    """Batches of the pairs in `groups`, which are arrays of indices.

    An epoch holds each pair once or, given `weights`, as many pairs in all with each group's share by its weight. It
    is one shuffle of them all, cut into windows that are packed one at a time. Each shuffle has a seed of its own, so
    the stream can start anywhere without replaying what came before.
    """

    def __init__(
        self,
        pairs: TokenPairs,
        groups: Sequence[np.ndarray],
        *,
        weights: Sequence[float] | None = None,
        augment: Augmenter | None = None,
        subwords: SubwordDropout | None = None,
        eos_id: int,
        batch_tokens: int,
        row_length: int | Sequence[Lengths],
        seed: int,
    ) -> None:
        self._pairs, self._eos_id, self._seed = pairs, eos_id, seed
        self._augment, self._subwords = augment, subwords
        sizes = np.array([len(group) for group in groups])
        shares = sizes if weights is None else np.multiply(weights, sizes > 0)
        counts = sizes if weights is None else np.ceil(sizes.sum() * (shares / shares.sum())).astype(int)
        self._draws = [(group, count) for group, count in zip(groups, counts, strict=True) if count]
        self._windows = -(-counts.sum() // max(WINDOW_PAIRS, 2 * batch_tokens))
        source, target = (max(int(side.lengths[group].max()) for group, _ in self._draws) + 1 for side in pairs)
        self._longest = max(source, target) - 1
        if augment or subwords:  # which may lengthen either side up to that
            source = target = self._longest + 1
        self.shapes = batch_shapes(batch_tokens, row_length, (source, target))

    def epoch(self, cursor: Cursor, share: Share = WHOLE) -> Iterator[tuple[Batch, Cursor]]:
        epoch, first_window, first_update = cursor
        windows = np.array_split(self._shuffled(self._rng(epoch, 0)), self._windows)
        for window in range(first_window, len(windows)):
            pairs, indices, rng = self._pairs, windows[window], self._rng(epoch, 1 + window)
            if self._augment:
                room = min(self.shapes[-1].source, self.shapes[-1].target) - 1
                pairs, indices = self._augment(pairs, indices, room, rng), np.arange(len(indices))
            if self._subwords:
                pairs = TokenPairs(*(self._subwords(side, indices, self._longest, rng) for side in pairs))
                indices = np.arange(len(indices))
            source, target = (side.lengths[indices] + 1 for side in pairs)
            plans = plan_updates(indices, source, target, self.shapes, rng)
            for update in range(first_update if window == first_window else 0, len(plans)):
                plan = _own_rows(plans[update], share)
                yield fill(plan, pairs, self._eos_id), Cursor(epoch, window, update + 1)

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        parts = []
        for group, wanted in self._draws:
            repeats, rest = divmod(wanted, len(group))
            parts += [group] * repeats + ([rng.choice(group, rest, replace=False)] if rest else [])
        indices = np.concatenate(parts)
        rng.shuffle(indices)
        return indices

    def _rng(self, epoch: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, epoch, purpose])


def _own_rows(plan: Plan, share: Share) -> Plan:
    own = share.of(plan.shape.rows)
    return Plan(plan.shape._replace(rows=own.stop - own.start), plan.rows.take(own))


def fill(plan: Plan, pairs: TokenPairs, eos_id: int) -> Batch:
    """Writes a plan's sentences into rows, each followed by EOS."""
    indices, counts = plan.rows.indices, plan.rows.counts
    row, row_first = np.repeat(np.arange(len(counts)), counts), np.repeat(plan.rows.firsts, counts)
    segment = np.arange(len(indices)) - row_first + 1

    def fill_side(side: Sentences, length: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = side.lengths[indices] + 1
        before = np.cumsum(sizes) - sizes
        starts = row * length + before - before[row_first]
        # A running sum of the steps up at each start and down after each end.
        steps = np.zeros(plan.shape.rows * length + 1, np.int32)
        steps[starts] = segment
        steps[starts + sizes] -= segment
        segments = np.cumsum(steps[:-1], dtype=np.int32)

        tokens, is_word, ends = np.zeros_like(segments), segments > 0, starts + sizes - 1
        tokens[ends], is_word[ends] = eos_id, False
        tokens[is_word] = side.tokens(indices)
        return tokens.reshape(-1, length), segments.reshape(-1, length)

    (source, source_segments), (target, target_segments) = map(fill_side, pairs, plan.shape[1:])
    return Batch(source, target, source_segments, target_segments)


def prefetch(items: Iterator[T], ahead: int = 64) -> Generator[T, None, None]:
    """Draws from an endless iterator in another thread, so that packing and transfer overlap with the step.

    At 5 ms an update, the default covers the planning of a window and the shuffle of an epoch.
    """
    thread = ThreadPoolExecutor(1, "prefetch")
    try:
        futures = deque(thread.submit(items.__next__) for _ in range(ahead))
        while True:
            futures.append(thread.submit(items.__next__))
            yield futures.popleft().result()
    finally:
        thread.shutdown(cancel_futures=True)
