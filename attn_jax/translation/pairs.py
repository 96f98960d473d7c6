"""Sentence pairs to be scored, and their scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attn_jax.batches.token_store import Sentences, TokenPairs
from attn_jax.errors import UserError
from attn_jax.text.tokenizer import Tokenizer


class Likelihoods(NamedTuple):
    """Sums over each target's tokens, EOS included."""

    log_probability: np.ndarray
    uniform: np.ndarray  # the same for a token drawn evenly from the vocabulary, which label smoothing mixes in
    tokens: np.ndarray

    def loss(self, smoothing: float = 0.0) -> float:
        """Per token, as in training."""
        return float(-((1 - smoothing) * self.log_probability + smoothing * self.uniform).sum() / self.tokens.sum())


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, 700))  # e^710 overflows


def encode_pairs(
    sources: Sequence[str], targets: Sequence[str], tokenizer: Tokenizer, positions: int, name: str, first_line: int = 1
) -> TokenPairs:
    """Every pair counts, so one that the model cannot take is refused rather than left out."""
    pairs = TokenPairs(Sentences.of(tokenizer.encode(sources)), Sentences.of(tokenizer.encode(targets, "target")))
    lengths = np.maximum(pairs.source.lengths, pairs.target.lengths) + 1
    if lengths.max(initial=0) > positions:
        raise UserError(
            f"{name}, line {lengths.argmax() + first_line:,}: {lengths.max():,} tokens are more than the model's "
            f"{positions:,} positions. Split the line into sentences."
        )
    return pairs
