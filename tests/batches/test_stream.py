from itertools import islice

import numpy as np
import pytest

from attn_jax.batches import stream as batches
from attn_jax.batches.stream import BatchStream, Cursor, Share
from attn_jax.batches.token_store import Sentences, TokenPairs
from attn_jax.devices.runtime import _split

EOS = 0  # as in Marian, so that nothing may take token 0 for padding


def stream_of(lengths, *, seed=0, groups=None, **sizes):
    """Pair `i` is made of the token `i + 1`, negated in the target."""
    sides = [[[sign * (i + 1)] * n for i, n in enumerate(side)] for sign, side in zip((1, -1), lengths, strict=True)]
    groups = [np.arange(len(lengths[0]))] if groups is None else groups
    return BatchStream(TokenPairs(*map(Sentences.of, sides)), groups, eos_id=EOS, seed=seed, **sizes)


def sentence_like_lengths(rng, count):
    source = rng.gamma(6, 2.3, count)
    return np.maximum(1, [source, source * rng.normal(1, 0.15, count)]).round().astype(int)


def pairs_in(batch):
    for source, target, source_segments, target_segments in zip(*batch, strict=True):
        assert source_segments.max() == target_segments.max()
        for segment in range(1, source_segments.max() + 1):
            for segments in (source_segments, target_segments):
                assert (np.diff(np.flatnonzero(segments == segment)) == 1).all()
            yield source[source_segments == segment].tolist(), target[target_segments == segment].tolist()


@pytest.mark.parametrize("seed", range(25))
def test_an_epoch_holds_each_pair_once_whole_and_aligned(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(batches, "WINDOW_PAIRS", 50)
    count, batch_tokens = rng.integers(1, 400), int(rng.choice([8, 30, 100, 512]))
    lengths = rng.integers(1, rng.choice([3, 20, 90]), (2, count))
    indices = np.union1d([0], np.flatnonzero(rng.random(count) < 0.8))
    stream = stream_of(lengths, groups=[indices], batch_tokens=batch_tokens, row_length=int(rng.choice([8, 32])))

    epoch = [batch for batch, _ in stream.epoch(Cursor())]

    expected = [([i + 1] * lengths[0, i] + [EOS], [-i - 1] * lengths[1, i] + [EOS]) for i in indices]
    assert sorted(pair for batch in epoch for pair in pairs_in(batch)) == expected
    assert {(*batch.source.shape, batch.target.shape[1]) for batch in epoch} <= set(stream.shapes)
    assert all(batch.target.size <= batch_tokens or len(batch.target) == 1 for batch in epoch)


def test_rows_are_full_and_one_long_sentence_lengthens_one_update():
    lengths = sentence_like_lengths(np.random.default_rng(0), 20_000)
    lengths[:, 7] = 200
    epoch = [batch for batch, _ in stream_of(lengths, batch_tokens=2048, row_length=64).epoch(Cursor())]
    assert sorted(batch.target.shape for batch in epoch) == [(9, 208)] + [(32, 64)] * (len(epoch) - 1)
    fill = [(batch.target_segments > 0).mean() for batch in epoch]
    assert np.mean(fill) > 0.95
    assert min(fill) > 0.85


def test_every_cursor_resumes_the_same_stream_across_windows_and_epochs(monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_PAIRS", 1)
    lengths = np.random.default_rng(0).integers(1, 4, (2, 150))
    whole = list(islice(stream_of(lengths, batch_tokens=32, row_length=16).from_cursor(Cursor()), 50))
    assert {cursor[:2] for _, cursor in whole} >= {(0, 0), (0, 2), (1, 1), (2, 0)}
    for done, (_, cursor) in enumerate(whole[:-3], 1):
        resumed = stream_of(lengths, batch_tokens=32, row_length=16).from_cursor(cursor)
        np.testing.assert_equal(list(islice(resumed, 3)), whole[done : done + 3])


def test_each_epoch_and_seed_has_its_own_order_over_the_whole_corpus(monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_PAIRS", 1)

    def first_pairs(seed, epoch):
        batch, _ = next(
            stream_of(np.full((2, 5000), 3), seed=seed, batch_tokens=128, row_length=16).epoch(Cursor(epoch))
        )
        return frozenset(source[0] for source, _ in pairs_in(batch))

    firsts = {first_pairs(0, 0), first_pairs(0, 1), first_pairs(1, 0)}
    assert len(firsts) == 3
    assert all(min(first) < 1500 and max(first) > 3500 for first in firsts)


@pytest.mark.parametrize(("hosts", "parts"), [(2, 2), (3, 1), (7, 2)])
def test_the_hosts_shares_make_up_the_batch_of_one_host(hosts, parts):
    stream = stream_of(sentence_like_lengths(np.random.default_rng(0), 200), batch_tokens=320, row_length=32)
    shares = zip(*(stream.epoch(Cursor(), Share(host, hosts, parts)) for host in range(hosts)), strict=True)
    for (whole, cursor), theirs in zip(stream.epoch(Cursor()), shares, strict=True):
        assert {their_cursor for _, their_cursor in theirs} == {cursor}
        joined = np.stack([_split(batch, parts) for batch, _ in theirs], axis=1)
        np.testing.assert_array_equal(joined, _split(whole, hosts, parts))


def test_weights_set_each_corpus_its_share_and_no_pair_is_left_out_for_ever():
    groups = [np.arange(900), np.arange(900, 1000), np.arange(0)]
    stream = stream_of(np.full((2, 1000), 3), groups=groups, weights=[1, 3, 5], batch_tokens=512, row_length=16)
    seen = [[s[0] - 1 for batch, _ in stream.epoch(Cursor(n)) for s, _ in pairs_in(batch)] for n in range(8)]
    counts = np.bincount(seen[0], minlength=1000)
    assert (counts[:900].sum(), set(counts[:900]), counts[900:].sum(), set(counts[900:])) == (250, {0, 1}, 750, {7, 8})
    assert len(set(np.concatenate(seen))) > 900


def test_offsets_hold_past_two_to_the_31(tmp_path):
    tokens = np.memmap(tmp_path / "sparse", "<u2", "w+", shape=2**31 + 10)
    tokens[-3:] = 7, 8, 9
    sentences = Sentences([tokens, np.array([5, 6])], np.array([2**30, 2**30, 7, 3, 2], "<i4"))
    assert sentences.tokens(np.array([4, 3], np.int32)).tolist() == [5, 6, 7, 8, 9]
