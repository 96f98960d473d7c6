"""Which pairs share a row, and which rows share an update. Only lengths matter here, never tokens.

Attention costs by the square of a row's length, so rows are short. The few pairs that do not fit get updates of a
second shape, with fewer and longer rows.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Row = list[int]


class Shape(NamedTuple):
    rows: int
    length: int


@dataclass(frozen=True)
class Plan:
    """An update's pairs, row by row. There may be fewer rows than the shape has room for."""

    shape: Shape
    rows: list[Row]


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
        plans.append(Plan(long, [row for _ in range(long.rows) if (row := pool.take_row(long.length))]))
    rows = list(iter(lambda: pool.take_row(usual.length), []))
    rng.shuffle(rows)
    updates = -(-len(rows) // usual.rows)
    plans += [Plan(usual, rows[first::updates]) for first in range(updates)]  # dealt round, so that none is small
    return [plans[index] for index in rng.permutation(len(plans))]


class _Shelf:
    """Pairs, looked up by the length of their longer side."""

    def __init__(self, indices: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
        self._pairs: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for pair in zip(indices.tolist(), source.tolist(), target.tolist(), strict=True):
            self._pairs[max(pair[1], pair[2])].append(pair)
        self.sizes = sorted(self._pairs)

    def take(self, room: int) -> tuple[int, int, int] | None:
        """Removes the longest pair that fits: its index and its two lengths."""
        place = bisect_right(self.sizes, room) - 1
        if place < 0:
            return None
        pairs = self._pairs[self.sizes[place]]
        if len(pairs) == 1:
            del self.sizes[place]
        return pairs.pop()


class _Pool:
    """Best-fit decreasing on both sides at once: each pick leans to the side of the row that has more room."""

    def __init__(self, indices: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
        self._longer_source, self._longer_target = (
            _Shelf(indices[chosen], source[chosen], target[chosen]) for chosen in (source > target, source <= target)
        )

    def longest(self) -> int:
        return max(self._longer_source.sizes[-1:] + self._longer_target.sizes[-1:], default=0)

    def take_row(self, length: int) -> Row:
        row: Row = []
        source_room = target_room = length
        while True:
            first, second = self._longer_target, self._longer_source
            if source_room > target_room or (not row and second.sizes[-1:] > first.sizes[-1:]):
                first, second = second, first
            room = min(source_room, target_room)
            if not (pair := first.take(room) or second.take(room)):
                return row
            row.append(pair[0])
            source_room -= pair[1]
            target_room -= pair[2]
