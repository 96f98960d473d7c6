"""Subword sampling, in the manner of BPE-dropout (Provilkov et al., 2020): tokens fall apart at random.

SentencePiece's own sampling does not repeat in another process. This works on stored tokens, with our own seeds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attn_jax.batches.token_store import Sentences


class SubwordDropout(NamedTuple):
    halves: np.ndarray  # for each id, the two that it was merged from, or -1
    rate: float

    @classmethod
    def of(cls, pieces: Sequence[str], rate: float) -> "SubwordDropout":
        """BPE numbers its pieces in the order of their merges, so a piece's halves are taken to be the earliest."""
        ids, halves = {piece: index for index, piece in enumerate(pieces)}, np.full((len(pieces), 2), -1, np.int32)
        for index, piece in enumerate(pieces):
            cuts = [(piece[:at], piece[at:]) for at in range(1, len(piece)) if piece[:at] in ids and piece[at:] in ids]
            if cuts and not {piece[0], piece[-1]} & {"<", ">"}:  # those are bytes, tags and special tokens
                halves[index] = [ids[x] for x in min(cuts, key=lambda cut: max(ids[x] * (len(x) > 1) for x in cut))]
        return cls(halves, rate)

    def __call__(self, side: Sentences, indices: np.ndarray, longest: int, rng: np.random.Generator) -> Sentences:
        """These sentences, numbered from 0. Each token splits with the probability `rate`, and so does each half.
        A sentence stops growing at `longest` tokens."""
        tokens, lengths = side.tokens(indices), side.lengths[indices]
        sentence, is_new = np.repeat(np.arange(len(indices)), lengths), np.ones(len(tokens), bool)
        while is_new.any():
            splits = is_new & (self.halves[tokens, 0] >= 0) & (rng.random(len(tokens)) < self.rate)
            grown = lengths + np.bincount(sentence[splits], minlength=len(lengths))
            splits &= (grown <= longest)[sentence]
            lengths, halves = np.where(grown <= longest, grown, lengths), self.halves[tokens[splits]]
            tokens, sentence, is_new = (np.repeat(x, 1 + splits) for x in (tokens, sentence, splits))
            tokens[is_new] = halves.ravel()
        return Sentences([tokens], lengths)
