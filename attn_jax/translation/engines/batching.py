"""Groups sentences by length into batches of a few fixed shapes, and keeps those batches' memory in bounds."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from attn_jax.config.schema import DecodeConfig
from attn_jax.core.model.config import ModelConfig

_CACHE_OF_BASE = 6 * 512
_USUAL_BEAMS, _FEW_ROWS = 4, 8
_MOST_SENTENCES = 64  # are no longer than this
_DOCUMENT_SLOTS, _DOCUMENT_BEAMS = 12_288, 32  # in a batch; so many slots take about as much memory as the weights


class Shape(NamedTuple):
    rows: int
    length: int


class Batching(NamedTuple):
    """Rows have a power of two as their length. Each shape is compiled, so a batch has one row, a few, or is full."""

    tokens: int  # slots in a full batch, on each device
    shortest: int = 32  # row
    is_always_full: bool = False

    def shapes(self, longest: int) -> list[Shape]:
        """Lists every shape that a device can get for sentences of up to `longest` tokens."""
        counts = 1, _FEW_ROWS, self.tokens + 2 * _FEW_ROWS
        return sorted({self.shape(count, length) for length in range(1, longest + 1) for count in counts})

    def shape(self, sentences: int, longest: int) -> Shape:
        """Returns the shape of a device's batch, given how many sentences it has in the whole call."""
        is_few = sentences <= 2 * _FEW_ROWS  # then padding costs far less than compiling one more shape
        length = max(_MOST_SENTENCES if is_few else self.shortest, power_of_two(longest))
        full = max(1, self.tokens // length)
        small = 1 if sentences == 1 else min(_FEW_ROWS, full) if is_few else full
        return Shape(full if self.is_always_full else small, length)


def by_length(lengths: Sequence[int], rows_for: Callable[[int], int]) -> Iterator[list[int]]:
    """Yields the indices of each batch's sentences. `rows_for` gives a batch's size from its longest sentence.

    The longest go first, so a lack of memory shows at once.
    """
    order, done = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    while done < len(order):
        size = rows_for(lengths[order[done]])
        yield order[done : done + size]
        done += size


def are_documents(decode: DecodeConfig, sources: Sequence[Sequence[int]]) -> bool:
    """Returns whether these are several prompts that are long on average. A batch for sentences would hold too few."""
    are_long = sum(map(len, sources)) > _MOST_SENTENCES * len(sources)
    return decode.plain and not decode.batch_tokens and len(sources) > 1 and are_long


def document_rows(count: int, longest: int, beams: int, devices: int) -> int:
    """Returns how many of `count` documents each of a CPU's `devices` searches at once.

    Each step reads all the decoder's weights, which only many rows make up for. The batches come out about equal.
    """
    most = max(1, min(_DOCUMENT_SLOTS // longest // devices, _DOCUMENT_BEAMS // beams))
    return math.ceil(count / devices / math.ceil(count / devices / most))


def tokens_for_beams(batch_tokens: int, beams: int) -> int:
    """Gives a search with more beams than the paper's a smaller batch, for the same memory."""
    return batch_tokens * _USUAL_BEAMS // max(_USUAL_BEAMS, beams)


def cache_growth(model: ModelConfig) -> int:
    """Returns how many times as large a token's cache is as in the paper's base model, rounded up."""
    return math.ceil(model.decoder_layers * model.num_heads * model.key_size / _CACHE_OF_BASE)


def scored_at_once(batch_tokens: int, vocab_size: int, on_cpu: bool = True) -> int:
    """Scoring holds all of a batch's logits, so a large vocabulary gets smaller batches."""
    return min(batch_tokens, (2**26 if on_cpu else 2**30) // vocab_size)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
