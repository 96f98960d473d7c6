"""The shapes of a run's batches: how long a row is on each side, and how that is chosen from the corpus."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from attn_jax.batches.packing import WINDOW_PAIRS, Shape, plan_updates
from attn_jax.batches.span_corruption import corrupted_lengths, tokens_for_a_row
from attn_jax.config.schema import Config

Lengths = tuple[int, int]  # of a row's source and target

_MOST_SHAPES = 3
_LEAST_GAIN = 0.04  # that is worth compiling one more shape for
_SAMPLE_PAIRS = 1024
_SHORTEST_ROW, _ROW_FOR_SENTENCES = 32, 64
_TARGET_COST = 2  # of a slot, over a source's: it has cross-attention and logits too
_UPDATE_COST = 500  # of the optimiser, in source slots


def batch_shapes(batch_tokens: int, row_length: int | Sequence[Lengths], longest: Lengths) -> tuple[Shape, ...]:
    """Returns the shapes for `train.row_length`, shortest first. If none of them holds the `longest` source and
    target, one is added that does. A single number is for both sides, and then the added shape is square too."""
    if isinstance(row_length, int):
        usual = min(row_length, batch_tokens // 8 * 8)
        row_length, longest = [(usual, usual)], (max(longest), max(longest))
    source, target = (max(own, -(-needed // 8) * 8) for own, needed in zip(row_length[-1], longest, strict=True))
    rows = dict.fromkeys([*row_length, (source, target)])
    return tuple(Shape(max(1, batch_tokens // max(lengths)), *lengths) for lengths in rows)


def shapes_without_text(config: Config) -> tuple[Shape, ...]:
    """Returns the shapes to reckon with where the corpus is not read: it may have pairs of `data.max_length`."""
    longest, density, span = config.data.max_length, config.data.noise_density, config.data.span_length
    if density:  # then all rows are alike
        source, target = (
            x + -x % 8 for x in corrupted_lengths(tokens_for_a_row(longest, density, span), density, span)
        )
        return (Shape(max(1, config.train.batch_tokens // source), source, target),)
    return batch_shapes(config.train.batch_tokens, config.train.row_length or _ROW_FOR_SENTENCES, (longest, longest))


def choose_row_lengths(source: np.ndarray, target: np.ndarray, batch_tokens: int, d_model: int) -> tuple[Lengths, ...]:
    """Chooses rows for pairs of these lengths, by packing a sample in each candidate and adding up the work.

    Long rows are fuller, but attention costs more in them. It starts from one shape, and adds those that pay.
    """
    longest = _rounded(source.max()), _rounded(target.max())
    sample = np.random.default_rng(0).choice(len(source), min(len(source), _SAMPLE_PAIRS), replace=False)
    share, source, target = len(sample) / min(len(source), WINDOW_PAIRS), source[sample], target[sample]

    @cache
    def work(rows: tuple[Lengths, ...]) -> float:
        # The sample's updates are smaller by its share of a window, as the last of a shape is filled with short pairs.
        shapes = [x._replace(rows=max(1, round(share * x.rows))) for x in batch_shapes(batch_tokens, rows, longest)]
        plans = plan_updates(np.arange(len(sample)), source, target, shapes, np.random.default_rng(0))
        return sum(len(plan.rows) * _work_of_a_row(plan.shape, batch_tokens, d_model) for plan in plans)

    def closed(*rows: Lengths) -> tuple[Lengths, ...]:
        """Orders the rows, and lengthens each to hold those before it, and the last to hold any pair."""
        *ordered, last = sorted(rows, key=sum)
        grown = np.maximum.accumulate(np.array([*ordered, np.maximum(last, longest)]))
        return tuple(dict.fromkeys((source, target) for source, target in grown.tolist()))

    candidates = [x for x in _candidates(source, target) if max(x) <= max(batch_tokens, *longest)]
    best = min((closed(x) for x in [longest, *candidates]), key=work)
    while len(best) < _MOST_SHAPES:
        more = min((closed(x, *best[:-1], longest) for x in candidates), key=work, default=best)
        if work(more) > (1 - _LEAST_GAIN) * work(best) or len(more) <= len(best):
            break
        best = more
    return best


def _candidates(source: np.ndarray, target: np.ndarray) -> list[Lengths]:
    """Lists rows that hold most pairs alone, or a few of them, and whose sides would fill at about the same pace."""
    if target.mean() > source.mean():
        return [(short, long) for long, short in _candidates(target, source)]
    sizes = [*np.quantile(source, [0.5, 0.75, 0.9, 0.98, 1]), *source.mean() * np.array([2, 3, 4])]
    sizes += [2**power for power in range(20) if min(sizes) <= 2**power <= max(sizes)]  # which waste no batch_tokens
    ratio, usual_target = target.mean() / source.mean(), np.quantile(target, 0.98)
    return [
        (long, _rounded(min(short, long)))
        for long in sorted({_rounded(max(size, _SHORTEST_ROW)) for size in sizes})
        for short in (ratio * long, 1.25 * ratio * long, max(ratio * long, usual_target))
    ]


def _rounded(length: float) -> int:
    """Rounds up to a multiple of 8. cuDNN would join rows of 192, 320 and so on in pairs, at twice the work."""
    rounded = int(-(-length // 8) * 8)
    return rounded + 8 * (rounded > 64 and rounded % 128 == 64)


def _work_of_a_row(shape: Shape, batch_tokens: int, d_model: int) -> float:
    """A slot's attention to 1.5 `d_model` keys takes about as long as its products with the weights."""
    source, target = (-(-length // 32) * 32 for length in shape[1:])  # kernels work on whole tiles
    scores = source**2 + target**2 + source * target
    rows = max(1, batch_tokens // max(shape.source, shape.target))
    return shape.source + _TARGET_COST * shape.target + scores / (1.5 * d_model) + _UPDATE_COST / rows
