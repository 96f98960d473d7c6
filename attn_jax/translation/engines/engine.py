"""What a translator needs of an engine, and the sentence pairs that an engine scores."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from attn_jax.batches.token_store import TokenPairs
from attn_jax.config.schema import Config, DecodeConfig
from attn_jax.errors import UserError
from attn_jax.text.languages import Role
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.text.truncation import encode_within, listed

log = logging.getLogger(__name__)

Ids = list[int]


class Hypothesis(NamedTuple):
    """One output of a search."""

    ids: Ids  # without EOS
    score: float
    has_ended: bool = True  # or it was cut off at the limit


class Likelihoods(NamedTuple):
    """Sums over each target's tokens, EOS included."""

    log_probability: np.ndarray
    uniform: np.ndarray  # the same for a token drawn evenly from the vocabulary, which label smoothing mixes in
    tokens: np.ndarray

    def loss(self, smoothing: float = 0.0) -> float:
        """Returns the loss per token, as training has it."""
        return float(-((1 - smoothing) * self.log_probability + smoothing * self.uniform).sum() / self.tokens.sum())


class Engine(Protocol):
    """Runs a model on token ids. Sources come without EOS."""

    config: Config
    tokenizer: Tokenizer
    origin: str  # which weights these are, in words
    runtime: Any  # what it runs on, to be logged
    positions: int  # the maximum number of tokens in a sentence
    calls_at_once: int  # how many concurrent calls are worth making

    def search(
        self, decode: DecodeConfig, n: int, sentences: list[Ids], names: list[str], forced: Sequence[int] = ()
    ) -> list[list[Hypothesis]]:
        """Finds each sentence's `n` best outputs, or `n` samples seeded by its name. All begin with `forced`."""

    def attention(self, decode: DecodeConfig, sources: list[Ids], targets: list[Ids]) -> list[np.ndarray]:
        """Returns each pair's cross-attention as [target tokens, source tokens], by which markup is placed."""

    def likelihoods(self, pairs: TokenPairs, batch_tokens: int | None = None) -> Likelihoods:
        """Scores each target, given its source."""

    def warm_up(self, decode: DecodeConfig, longest: int, forced: Sequence[int]) -> None:
        """Compiles all that `search` and `attention` can need for sources of up to `longest` tokens."""

    def in_jax(self, wanted: str) -> Any:
        """Returns the model's `JaxEngine`, or refuses what is `wanted` if the user has ruled JAX out."""


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, 700))  # e^710 overflows


def encode_pairs(
    sources: Sequence[str],
    targets: Sequence[str],
    tokenizer: Tokenizer,
    positions: int,
    name: str,
    first_line: int = 1,
    prompt_limit: int | None = None,
) -> TokenPairs:
    """Tokenises pairs to be scored. Every pair counts, so none is left out. With a `prompt_limit`, one that is too
    long is truncated, and a warning names it unless it has no `name`. A translation that is too long is refused."""
    if prompt_limit:

        def encoded(texts: Sequence[str], role: Role, kind: str, limit: int) -> list[Ids]:
            sentences, too_long = encode_within(tokenizer, texts, role, limit)
            if too_long and name:
                count = f"{len(too_long):,} of {len(texts):,}"
                which = listed([first_line + index for index in too_long], "pair")
                log.warning("%s: %s %s are truncated to %s tokens (%s)", name, count, kind, f"{limit:,}", which)
            return sentences

        prompts = encoded(sources, "source", "prompts", prompt_limit)
        return TokenPairs.of(prompts, encoded(targets, "target", "answers", positions))  # which are scored whole
    pairs = TokenPairs.of(tokenizer.encode(sources), tokenizer.encode(targets, "target"))
    lengths = np.maximum(pairs.source.lengths, pairs.target.lengths) + 1
    if lengths.max(initial=0) > positions:
        raise UserError(
            f"{name}, line {lengths.argmax() + first_line:,}: {lengths.max():,} tokens are more than the model's "
            f"{positions:,} positions. Split the line into sentences."
        )
    return pairs
