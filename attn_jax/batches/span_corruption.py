"""T5's objective for pretraining (Raffel et al., 2020, sections 3.1.4 and 3.3), which makes pairs out of plain text."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from attn_jax.errors import UserError


def corrupt_spans(
    tokens: np.ndarray,
    seed: int | Sequence[int],
    *,
    sentinels: Sequence[int],
    eos_id: int,
    noise_density: float = 0.15,
    span_length: float = 3.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Hides random spans in each row of `tokens`, and returns sources and targets, which end in EOS.

        Thank you for inviting me to your party last week
        Thank you <X> me to your party <Y>                   is the source
        <X> for inviting <Y> last week                       is the target

    The spans hold `noise_density` of the tokens, and `span_length` each on average. As in T5's code, a row starts with
    kept tokens and ends in a span, and the counts are fixed. So 568 tokens always give 512 and 114.
    """
    *axes, length = np.shape(tokens)
    if length < 2 or not 0 < noise_density < 1 or span_length < 1:
        raise UserError("corrupt_spans takes 2 tokens or more, a noise_density below 1, and spans of 1 or more.")
    rows, rng = np.reshape(tokens, (-1, length)), np.random.default_rng(seed)
    noise, spans = noise_and_spans(length, noise_density, span_length)
    if spans > len(sentinels):
        raise UserError(
            f"{length:,} tokens need {spans:,} sentinels, but there are {len(sentinels)}. Use shorter rows."
        )

    def partition(total: int) -> np.ndarray:
        cuts = rng.permuted(np.tile(np.arange(1, total), (len(rows), 1)), axis=1)[:, : spans - 1]
        return np.diff(np.sort(cuts), prepend=0, append=total)

    runs = np.stack([partition(length - noise), partition(noise)], axis=-1).ravel()
    is_noise = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(rows.shape)
    source, target = (with_sentinels(rows, hidden, sentinels) for hidden in (is_noise, ~is_noise))
    source, target = (np.pad(x, [(0, 0), (0, 1)], constant_values=eos_id).reshape(*axes, -1) for x in (source, target))
    return source, target


def with_sentinels(rows: np.ndarray, hidden: np.ndarray, sentinels: Sequence[int]) -> np.ndarray:
    """Replaces each run of `hidden` tokens with the next sentinel. All rows must come out equally long."""
    is_first = hidden & np.diff(hidden, prepend=False)
    marked = np.where(is_first, np.asarray(sentinels, np.int32)[is_first.cumsum(1) - 1], rows)
    return marked[is_first | ~hidden].reshape(len(rows), -1).astype(np.int32)


def corrupted_lengths(length: int, noise_density: float, span_length: float) -> tuple[int, int]:
    """Returns the lengths of the source and the target that so many tokens give."""
    noise, spans = noise_and_spans(length, noise_density, span_length)
    return length - noise + spans + 1, noise + spans + 1


def tokens_for_a_row(max_length: int, noise_density: float, span_length: float) -> int:
    """Returns the largest number of tokens whose source and target both fit `max_length`."""
    lengths = range(2, 2 * max_length)
    return 1 + bisect_right(lengths, max_length, key=lambda x: max(corrupted_lengths(x, noise_density, span_length)))


def noise_and_spans(length: int, noise_density: float, span_length: float) -> tuple[int, int]:
    """Returns the number of hidden tokens, and of spans."""
    noise = min(max(1, round(length * noise_density)), length - 1)
    return noise, min(max(1, round(noise / span_length)), length - noise)
