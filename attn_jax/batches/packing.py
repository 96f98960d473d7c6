"""Packs pairs into rows, and rows into updates. Only lengths matter here, never tokens.

Attention is quadratic in a row's length, so rows are short. Pairs that do not fit get updates of another shape, with
fewer and longer rows.
"""

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from attn_jax.batches.token_store import spans

WINDOW_PAIRS = 2**16  # are packed at a time
_ROWS_BETWEEN_PAUSES = 32


class Shape(NamedTuple):
    rows: int
    source: int  # slots in a row
    target: int


class Rows:
    """The indices of pairs, grouped into rows."""

    def __init__(self, indices: np.ndarray, counts: np.ndarray) -> None:
        self.indices, self.counts = indices, counts  # all rows' pairs end to end, and how many each row has
        self.firsts = np.cumsum(counts) - counts

    def __len__(self) -> int:
        return len(self.counts)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.indices[spans(self.firsts[rows], self.counts[rows])], self.counts[rows])


class Plan(NamedTuple):
    """The pairs of one update. There may be fewer rows than the shape has room for."""

    shape: Shape
    rows: Rows


def plan_updates(
    indices: np.ndarray, source: np.ndarray, target: np.ndarray, shapes: Sequence[Shape], rng: np.random.Generator
) -> list[Plan]:
    """Places each of `indices` once, in updates of random order. `source` and `target` are their lengths with EOS.

    Each of `shapes` has rows at least as long as the one before it, and the last holds any pair.
    """
    plans, left = [], np.arange(len(indices))
    for long, shorter in pairwise(reversed(shapes)):
        pool = _Pool(left, source[left], target[left], shorter)
        while pool.has_oversized():  # shorter pairs fill these up, so that no update rests on a sentence or two
            plans.append(Plan(long, pool.take_rows(long, most=long.rows)))
        left = left[~np.isin(left, np.concatenate([left[:0], *(plan.rows.indices for plan in plans)]))]
    usual = shapes[0]
    rows = _Pool(left, source[left], target[left], usual).take_rows(usual, most=len(indices))
    order, updates = rng.permutation(len(rows)), -(-len(rows) // usual.rows)
    for first in range(updates):  # dealt round, so that none is small
        plans.append(Plan(usual, rows.take(order[first::updates])))
    plans = [Plan(shape, Rows(indices[rows.indices], rows.counts)) for shape, rows in plans]
    return [plans[index] for index in rng.permutation(len(plans))]


@dataclass(slots=True, eq=False)
class _Bucket:
    """The pairs that share both lengths. Those from `next` to `end` in the pool's order are not yet placed."""

    longer: int
    shorter: int
    next: int
    end: int


class _BucketIndex:
    """The buckets whose longer side is the same side, looked up by the length of that side."""

    def __init__(self, buckets: list[_Bucket]) -> None:
        self._buckets: dict[int, list[_Bucket]] = defaultdict(list)
        for bucket in reversed(buckets):  # so each list ends with its most lopsided bucket
            self._buckets[bucket.longer].append(bucket)
        self.sizes = sorted(self._buckets)

    def take(self, long_room: int, short_room: int, is_first: bool) -> _Bucket | None:
        """Removes the pair that best fills the remaining room, and returns its bucket."""
        sizes, place = self.sizes, bisect_right(self.sizes, long_room) - 1
        # If nothing would fit the gap that the longest leaves, two pairs of half the size may do better.
        if place > 0 and not is_first and 0 < long_room - sizes[place] < sizes[0] <= long_room // 2:
            place = bisect_right(sizes, long_room // 2) - 1
        while place >= 0:
            buckets = self._buckets[sizes[place]]
            bucket = buckets[-1]
            if bucket.shorter <= short_room:
                bucket.next += 1
                if bucket.next == bucket.end:
                    buckets.pop()
                    if not buckets:
                        del sizes[place]
                return bucket
            place -= 1
        return None


class _Pool:
    """Packs by best-fit decreasing on both sides at once. Each pick is longer on the side that has more room.

    Lengths are scaled so that the two sides of a row of `unit` are equally long.
    """

    def __init__(self, indices: np.ndarray, source: np.ndarray, target: np.ndarray, unit: Shape) -> None:
        self._side = math.lcm(unit.source, unit.target)
        self._scales = self._side // unit.source, self._side // unit.target
        source, target = source.astype(np.int64) * self._scales[0], target.astype(np.int64) * self._scales[1]
        longer, shorter = np.maximum(source, target), np.minimum(source, target)
        shape = (2, longer.max(initial=0) + 1, longer.max(initial=0) + 1)
        codes = np.ravel_multi_index((source <= target, longer, shorter), shape)
        # By bucket, and within a bucket from the last pair to the first. Resuming a run depends on this order.
        order = len(codes) - 1 - np.argsort(codes[::-1], kind="stable")
        self._indices = indices[order]
        distinct, starts, counts = np.unique(codes[order], return_index=True, return_counts=True)
        buckets: list[list[_Bucket]] = [[], []]
        for side, *fields in np.transpose([*np.unravel_index(distinct, shape), starts, starts + counts]).tolist():
            buckets[side].append(_Bucket(*fields))
        self._by_side = [_BucketIndex(own) for own in buckets]

    def has_oversized(self) -> bool:
        """Returns whether a pair is left that no row of `unit` would hold."""
        return max(self._by_side[0].sizes[-1:] + self._by_side[1].sizes[-1:], default=0) > self._side

    def take_rows(self, shape: Shape, most: int) -> Rows:
        """Takes up to `most` rows. A row repeats until a bucket runs out, so only the first of a run is computed."""
        places: list[int] = []  # in the pool's order, of each pair of those first rows
        strides: list[int] = []  # from there to its match in the run's next row
        widths: list[int] = []
        runs: list[int] = []
        while most and (row := self._take_row(shape)):
            buckets = [bucket for bucket, _ in row]
            uses = [buckets.count(bucket) for bucket in buckets]
            spare = [(bucket.end - bucket.next - 1) // used for bucket, used in zip(buckets, uses, strict=True)]
            repeats = max(0, min(most - 1, *spare))
            for bucket, place in row:
                bucket.next += repeats
                places.append(place)
            strides += uses
            widths.append(len(row))
            runs.append(1 + repeats)
            most -= 1 + repeats
            if len(runs) % _ROWS_BETWEEN_PAUSES == 0:
                time.sleep(0)  # or the thread that feeds the devices would wait 5 ms for each turn in Python

        first_rows = Rows(np.arange(len(places)), np.array(widths, np.int64))
        like = first_rows.take(np.repeat(np.arange(len(runs)), runs))
        number_in_run = np.repeat(spans(np.zeros(len(runs), np.int64), np.array(runs, np.int64)), like.counts)
        chosen = np.array(places, np.int64)[like.indices] + number_in_run * np.array(strides, np.int64)[like.indices]
        return Rows(self._indices[chosen], like.counts)

    def _take_row(self, shape: Shape) -> list[tuple[_Bucket, int]]:
        """Fills one row, and returns each pair's bucket and its position in the pool's order."""
        row: list[tuple[_Bucket, int]] = []
        by_side, room = self._by_side, [shape.source * self._scales[0], shape.target * self._scales[1]]
        side = int(by_side[0].sizes[-1:] <= by_side[1].sizes[-1:])
        while True:
            if not (bucket := by_side[side].take(room[side], room[1 - side], not row)):
                side = 1 - side
                if not (bucket := by_side[side].take(room[side], room[1 - side], not row)):
                    return row
            row.append((bucket, bucket.next - 1))
            room[side] -= bucket.longer
            room[1 - side] -= bucket.shorter
            side = int(room[0] <= room[1])
