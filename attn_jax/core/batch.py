"""The arrays that a model reads. This needs no JAX, so that data can be prepared without it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Token ids and their segment ids, each [..., length], in the order that `Transformer` takes them.

    Segment ids number the sentences of a row from 1, and 0 marks padding. With one sentence a row, they are the usual
    attention mask. A batch that is only to be generated from has None for its target.
    """

    source: Any
    target: Any
    source_segments: Any
    target_segments: Any

    @classmethod
    def padded(
        cls, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]] | None, lengths: tuple[int, int]
    ) -> "Batch":
        """Puts one sentence in each row, and pads the two sides to these lengths."""
        source, source_segments = _padded(sources, lengths[0])
        target, target_segments = (None, None) if targets is None else _padded(targets, lengths[1])
        return cls(source, target, source_segments, target_segments)

    def with_targets(self, found: Any) -> "Batch":
        """Pairs these sources with what `generate` has found for them, to be scored or trained on. It is pure."""
        xp, (*rows, length) = found.tokens.__array_namespace__(), found.tokens.shape
        source, segments = self.source, self.source_segments
        if len(rows) == source.ndim:  # each source has several outputs
            source, segments = (xp.repeat(x[..., None, :], rows[-1], axis=-2) for x in (source, segments))
        return Batch(source, found.tokens, segments, (xp.arange(length) < found.lengths[..., None]).astype("int32"))


def _padded(sentences: Sequence[Sequence[int]], length: int) -> tuple[np.ndarray, np.ndarray]:
    tokens, segments = np.zeros((2, len(sentences), length), np.int32)
    for row, ids in enumerate(sentences):
        tokens[row, : len(ids)], segments[row, : len(ids)] = ids, 1
    return tokens, segments
