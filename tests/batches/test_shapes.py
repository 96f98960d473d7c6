import zlib

import numpy as np
import pytest

from attn_jax.batches.shapes import choose_row_lengths
from attn_jax.batches.stream import Cursor
from attn_jax.config.loading import load_config
from attn_jax.errors import UserError
from tests.batches.test_stream import pairs_in, sentence_like_lengths, stream_of


def epoch_in_chosen_rows(lengths, batch_tokens):
    rows = choose_row_lengths(*(lengths + 1), batch_tokens, 512)
    load_config("base", f"train.row_length={[list(x) for x in rows]}")  # a run must be able to store them
    return [batch for batch, _ in stream_of(lengths, batch_tokens=batch_tokens, row_length=rows).epoch(Cursor())]


@pytest.mark.parametrize("seed", range(12))
def test_chosen_rows_hold_every_pair_of_any_corpus_in_a_few_shapes(seed):
    rng = np.random.default_rng(seed)
    count, batch_tokens = rng.choice([1, 5, 150]), int(rng.choice([8, 256, 4096]))
    lengths = np.ceil(rng.lognormal(rng.uniform(0, 5, (2, 1)), rng.uniform(0, 1), (2, count))).astype(int)

    epoch = epoch_in_chosen_rows(lengths, batch_tokens)

    found = sorted((source[0], len(source) - 1, len(target) - 1) for x in epoch for source, target in pairs_in(x))
    assert found == list(zip(range(1, count + 1), *lengths, strict=True))
    assert len({(x.source.shape, x.target.shape) for x in epoch}) <= 3
    assert all(max(x.source.size, x.target.size) <= batch_tokens or len(x.source) == 1 for x in epoch)


@pytest.mark.parametrize("order", [1, -1], ids=["summarising", "expanding"])
def test_documents_and_their_summaries_both_fill_their_rows(order):
    rng = np.random.default_rng(0)
    lengths = np.ceil([rng.gamma(8, 28, 1000), rng.gamma(6, 5, 1000)]).astype(int)[::order]
    epoch = epoch_in_chosen_rows(lengths, 4096)
    slots = [sum(batch[side].size for batch in epoch) for side in (0, 1)]
    assert min((lengths + 1).sum(1) / slots) > 2 / 3  # in rows of one length, the summaries would fill a seventh


def test_a_single_row_length_gives_the_batches_that_stored_runs_have_had():
    lengths = sentence_like_lengths(np.random.default_rng(0), 3000)
    epoch = stream_of(lengths, batch_tokens=256, row_length=32).epoch(Cursor())
    assert zlib.crc32(b"".join(array.tobytes() for batch, _ in epoch for array in batch)) == 3253795515  # as released


@pytest.mark.parametrize("value", ["12", "0", "[]", "[[64,4]]", "[[64,32],[128,16]]"])
def test_rows_that_cannot_be_packed_are_refused(value):
    with pytest.raises(UserError, match=r"train\.row_length should be a multiple of 8"):
        load_config("base", f"train.row_length={value}")
