"""The batches of pretraining: rows that are read from a file of tokens as they are needed, and corrupted."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from attn_jax.batches.packing import Shape
from attn_jax.batches.stream import WHOLE, Cursor, Share, Stream
from attn_jax.core.batch import Batch

Corrupt = Callable[[np.ndarray, list[int]], tuple[np.ndarray, np.ndarray]]  # takes rows of tokens, and a seed


class CorruptedStream(Stream):
    """Each epoch cuts the text into rows from another place on, and takes them in another order.

    The text is a ring, so its end is followed by its start. That fills the last row and the last update.
    """

    def __init__(self, path: Path, dtype: str, length: int, corrupt: Corrupt, shape: Shape, seed: int) -> None:
        self._path, self._dtype, self._length, self._corrupt, self._seed = path, np.dtype(dtype), length, corrupt, seed
        self._tokens, self.shapes = path.stat().st_size // self._dtype.itemsize, (shape,)

    def epoch(self, cursor: Cursor, share: Share = WHOLE) -> Iterator[tuple[Batch, Cursor]]:
        [shape], rng = self.shapes, np.random.default_rng([self._seed, cursor.epoch, 0])
        updates, own = -(-self._tokens // (self._length * shape.rows)), share.of(shape.rows)
        offset, keys = rng.integers(self._tokens), rng.integers(2**63, size=4, dtype=np.uint64)
        with self._path.open("rb", buffering=0) as file:  # the pages of a memory map would stay in the process
            for update in range(cursor.update, updates):
                places = _shuffled(update * shape.rows + np.arange(shape.rows), updates * shape.rows, keys)
                starts = (offset + places * self._length) % self._tokens
                rows = np.zeros((shape.rows, self._length), self._dtype)
                for row, start in zip(rows[own], starts[own].tolist(), strict=True):
                    for part, place in (row[: self._tokens - start], start), (row[self._tokens - start :], 0):
                        file.seek(place * self._dtype.itemsize)
                        file.readinto(part.data)
                # All hosts draw all masks, so that an update is the same on any number of them.
                sides = [side[own] for side in self._corrupt(rows, [self._seed, cursor.epoch, 1 + update])]
                arrays = zip([*sides, *map(np.ones_like, sides)], 2 * shape[1:], strict=True)
                padded = (np.pad(x, [(0, own.stop - own.start - len(x)), (0, n - x.shape[1])]) for x, n in arrays)
                yield Batch(*padded), Cursor(cursor.epoch, 0, update + 1)


def _shuffled(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Looks places up in a random order of `range(size)`, which is never held in memory.

    Each round permutes the numbers below a power of two. A result beyond `size` goes round again.
    """
    bits, found, is_due = size.bit_length(), places.astype(np.uint64), np.ones(len(places), bool)
    while is_due.any():
        for key in keys:
            mixed = (found[is_due] * (key | 1) + (key >> 32)) % 2**bits
            found[is_due] = mixed ^ mixed >> (bits + 1) // 2
        is_due = found >= size
    return found.astype(np.int64)
