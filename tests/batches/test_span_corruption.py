"""T5's objective, against the paper's figures and by undoing it."""

import itertools
from collections import Counter

import numpy as np
import pytest
import scipy.stats

import attn_jax
from attn_jax.batches.span_corruption import corrupted_lengths, tokens_for_a_row, with_sentinels

EOS, SENTINELS = 1, list(range(99_999, 99_000, -1))


def corrupt(tokens, seed=0, **options):
    return attn_jax.corrupt_spans(tokens, seed, sentinels=SENTINELS, eos_id=EOS, **options)


def spans_of(target, sentinels=SENTINELS):
    spans = {}
    for token in target:
        if token in sentinels:
            span = spans[token] = []
        else:
            span.append(token)
    return spans


def restored(source, target, sentinels=SENTINELS):
    """Fills the gaps of a source from its target. Both have their EOS."""
    spans = spans_of(target[:-1], sentinels)
    return [x for token in source[:-1] for x in spans.get(token, [token])]


def test_figure_2_of_the_paper():
    words = "Thank you for inviting me to your party last week . <X> <Y> <Z>".split()  # noqa: SIM905
    tokens, hidden = np.arange(11)[None], np.isin(np.arange(11), [2, 3, 8])[None]
    source, target = (
        " ".join(words[x] for x in with_sentinels(tokens, own, [11, 12, 13])[0]) for own in (hidden, ~hidden)
    )
    assert (source, target) == ("Thank you <X> me to your party <Y> week .", "<X> for inviting <Y> last <Z>")


def test_the_published_lengths():
    """Section 3.3.4 has 75 hidden tokens of 500, in 25 spans. T5's released settings have 568, 512 and 114."""
    spans = spans_of(corrupt(np.arange(2, 502))[1][:-1].tolist())
    assert (sum(map(len, spans.values())), len(spans)) == (75, 25)
    assert [side.shape for side in corrupt(np.full((3, 2, 568), 5))] == [(3, 2, 512), (3, 2, 114)]
    assert tokens_for_a_row(512, 0.15, 3.0) == 568


@pytest.mark.parametrize("seed", range(40))
def test_a_target_fills_its_sources_gaps_and_a_row_is_as_long_as_it_can_be(seed):
    rng = np.random.default_rng(seed)
    how, limit = {"noise_density": rng.uniform(0.01, 0.5), "span_length": rng.uniform(1, 9)}, int(rng.integers(8, 300))
    tokens = rng.integers(2, 50, (3, length := tokens_for_a_row(limit, **how)))
    before, (sources, targets) = tokens.copy(), corrupt(tokens, seed, **how)
    for row, source, target in zip(before.tolist(), sources.tolist(), targets.tolist(), strict=True):
        assert restored(source, target) == row
        spans = spans_of(target[:-1])
        assert (list(spans), all(spans.values())) == (SENTINELS[: len(spans)], True)
        assert (source[-1], target[-1]) == (EOS, EOS)
    assert (tokens == before).all()
    assert (sources.shape[1], targets.shape[1]) == corrupted_lengths(length, **how)
    assert max(sources.shape[1], targets.shape[1]) <= limit < max(map(len, corrupt(np.ones(length + 1), **how)))


def test_every_arrangement_of_spans_is_equally_likely_and_follows_the_seed():
    tokens = np.tile(np.arange(2, 12), (6000, 1))
    sources, _ = corrupt(tokens, noise_density=0.4, span_length=2)
    masks = Counter("".join("01"[x not in row] for x in range(2, 12)) for row in sources.tolist())
    every = ("".join(bits) for bits in itertools.product("01", repeat=10))
    assert set(masks) == {x for x in every if (x.count("1"), x.count("01"), x[0], x[-1]) == (4, 2, "0", "1")}
    assert scipy.stats.chisquare(list(masks.values())).pvalue > 0.001
    assert [np.array_equal(corrupt(tokens, seed, noise_density=0.4, span_length=2)[0], sources) for seed in (0, 1)] == [
        True,
        False,
    ]


def test_too_few_sentinels_or_tokens_are_refused():
    with pytest.raises(attn_jax.UserError, match="568 tokens need 28 sentinels, but there are 2"):
        attn_jax.corrupt_spans(np.ones(568, int), 0, sentinels=[8, 9], eos_id=EOS)
    with pytest.raises(attn_jax.UserError, match="2 tokens or more"):
        corrupt(np.ones(1, int))
