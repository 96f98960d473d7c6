"""Which pairs share a row, and which rows share an update. Only lengths matter here, never tokens.

Attention costs by the square of a row's length, so rows are short. The few pairs that do not fit get updates of a
second shape, with fewer and longer rows.
"""

import time
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attn_jax.batches.token_store import spans

_ROWS_BETWEEN_PAUSES = 32


class Shape(NamedTuple):
    rows: int
    length: int


class Rows:
    """Pairs, row by row."""

    def __init__(self, indices: np.ndarray, counts: np.ndarray) -> None:
        self.indices, self.counts = indices, counts  # all rows' pairs end to end, and how many each row has
        self.firsts = np.cumsum(counts) - counts

    def __len__(self) -> int:
        return len(self.counts)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.indices[spans(self.firsts[rows], self.counts[rows])], self.counts[rows])


class Plan(NamedTuple):
    """An update's pairs. There may be fewer rows than the shape has room for."""

    shape: Shape
    rows: Rows


def batch_shapes(batch_tokens: int, row_length: int, longest: int) -> tuple[Shape, Shape]:
    """The usual shape, and the one that holds a sentence of `longest` tokens. Lengths are multiples of 8."""
    usual = min(row_length, batch_tokens // 8 * 8)
    long = max(usual, -(-longest // 8) * 8)
    return Shape(batch_tokens // usual, usual), Shape(max(1, batch_tokens // long), long)


def plan_updates(
    indices: np.ndarray, source: np.ndarray, target: np.ndarray, shapes: tuple[Shape, Shape], rng: np.random.Generator
) -> list[Plan]:
    """Places each of `indices` once, in updates of random order. `source` and `target` are their lengths with EOS."""
    usual, long = shapes
    pool = _Pool(indices, source, target)
    plans = []
    while pool.longest() > usual.length:  # shorter pairs fill these up, so that no update rests on a sentence or two
        plans.append(Plan(long, pool.take_rows(long.length, most=long.rows)))
    rows = pool.take_rows(usual.length, most=len(indices))
    order, updates = rng.permutation(len(rows)), -(-len(rows) // usual.rows)
    for first in range(updates):  # dealt round, so that none is small
        plans.append(Plan(usual, rows.take(order[first::updates])))
    return [plans[index] for index in rng.permutation(len(plans))]


@dataclass(slots=True, eq=False)
class _Kind:
    """The pairs that have the same two lengths. Those from `next` to `end` in the pool's order are not yet placed."""

    longer: int
    shorter: int
    next: int
    end: int


class _Shelf:
    """Pairs that lean the same way, looked up by the length of their longer side."""

    def __init__(self, kinds: list[_Kind]) -> None:
        self._kinds: dict[int, list[_Kind]] = defaultdict(list)
        for kind in reversed(kinds):  # so each list ends with its most lopsided kind
            self._kinds[kind.longer].append(kind)
        self.sizes = sorted(self._kinds)

    def take(self, long_room: int, short_room: int, is_first: bool) -> _Kind | None:
        """Removes the pair that best fills the room, and returns its kind."""
        sizes, place = self.sizes, bisect_right(self.sizes, long_room) - 1
        # If nothing would fit the gap that the longest leaves, two pairs of half the size may do better.
        if place > 0 and not is_first and 0 < long_room - sizes[place] < sizes[0] <= long_room // 2:
            place = bisect_right(sizes, long_room // 2) - 1
        while place >= 0:
            kinds = self._kinds[sizes[place]]
            kind = kinds[-1]
            if kind.shorter <= short_room:
                kind.next += 1
                if kind.next == kind.end:
                    kinds.pop()
                    if not kinds:
                        del sizes[place]
                return kind
            place -= 1
        return None


class _Pool:
    """Best-fit decreasing on both sides at once: each pick leans to the side of the row that has more room."""

    def __init__(self, indices: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
        longer, shorter = np.maximum(source, target).astype(np.int64), np.minimum(source, target)
        shape = (2, longer.max(initial=0) + 1, longer.max(initial=0) + 1)
        codes = np.ravel_multi_index((source <= target, longer, shorter), shape)
        # By kind, and within a kind from the last pair to the first. Resuming a run depends on this order.
        order = np.argsort(codes * len(codes) - np.arange(len(codes)))
        self._indices = indices[order]
        distinct, starts, counts = np.unique(codes[order], return_index=True, return_counts=True)
        kinds: list[list[_Kind]] = [[], []]
        for side, *fields in np.transpose([*np.unravel_index(distinct, shape), starts, starts + counts]).tolist():
            kinds[side].append(_Kind(*fields))
        self._shelves = [_Shelf(own) for own in kinds]

    def longest(self) -> int:
        return max(self._shelves[0].sizes[-1:] + self._shelves[1].sizes[-1:], default=0)

    def take_rows(self, length: int, most: int) -> Rows:
        """A row is like the one before until some kind runs out, so only the first of each run is worked out."""
        places: list[int] = []  # in the pool's order, of each pair of those first rows
        strides: list[int] = []  # from there to its match in the run's next row
        widths: list[int] = []
        runs: list[int] = []
        while most and (row := self._take_row(length)):
            kinds = [kind for kind, _ in row]
            uses = [kinds.count(kind) for kind in kinds]
            spare = [(kind.end - kind.next - 1) // used for kind, used in zip(kinds, uses, strict=True)]
            repeats = max(0, min(most - 1, *spare))
            for kind, place in row:
                kind.next += repeats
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

    def _take_row(self, length: int) -> list[tuple[_Kind, int]]:
        """Each pair's kind, and its place in the pool's order."""
        row: list[tuple[_Kind, int]] = []
        shelves, room = self._shelves, [length, length]  # both for the source, then the target
        side = int(shelves[0].sizes[-1:] <= shelves[1].sizes[-1:])
        while True:
            if not (kind := shelves[side].take(room[side], room[1 - side], not row)):
                side = 1 - side
                if not (kind := shelves[side].take(room[side], room[1 - side], not row)):
                    return row
            row.append((kind, kind.next - 1))
            room[side] -= kind.longer
            room[1 - side] -= kind.shorter
            side = int(room[0] <= room[1])
