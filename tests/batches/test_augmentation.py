import itertools
import re

import numpy as np
import pytest

import attn_jax
from attn_jax.batches.augmentation import partners_in
from tests.helpers import assert_same_run, read_lines, stop_after


@pytest.fixture(scope="module")
def pairs(corpus):
    return list(zip(read_lines(corpus / "train.en"), read_lines(corpus / "train.de"), strict=True))


def prepared(pairs, *words):
    words = "train.batch_tokens=512", "train.row_length=32", "tokenizer.vocab_size=700", *words
    return attn_jax.prepare(attn_jax.load_config("base", "tokenizer.split_digits=true", *words), pairs)


def first_epoch(data):
    def texts(tokens, segments):
        rows = zip(tokens, segments, strict=True)
        return [data.tokenizer.decode(row[own == x]) for row, own in rows for x in range(1, own.max() + 1)]

    found = []
    for batch, _ in itertools.takewhile(lambda item: item[1].epoch == 0, data.batches()):
        found += zip(
            texts(batch.source, batch.source_segments), texts(batch.target, batch.target_segments), strict=True
        )
    return found


def test_partners_are_the_words_that_occur_together(pairs):
    partners = partners_in(pairs)
    assert "hund" in partners["dog"]
    assert "hund" not in partners["cat"]


def test_the_stated_share_of_pairs_changes_in_every_way_and_the_sides_still_agree(pairs):
    found = first_epoch(prepared(pairs, "train.augment=0.5"))
    changed = [pair for pair in found if pair not in set(pairs)]
    assert len(found) == len(pairs)
    assert 0.35 < len(changed) / len(pairs) < 0.55
    for source, target in changed:
        assert sorted(re.findall(r"\d+", source)) == sorted(re.findall(r"\d+", target))

    english, targets = set(re.findall(r"\w+", " ".join(x for x, _ in pairs).lower())), {x for _, x in pairs}
    new_words = [(set(re.findall(r"[a-z]{3,}", source.lower())) - english, target) for source, target in changed]
    assert any(re.search(r"\d{6}", source) for source, _ in changed)
    assert any(source.istitle() and target in targets for source, target in changed)
    assert any(re.search("[A-Z]{3}", source) and not re.search(r"\d", source) for source, _ in changed)
    assert any(source.count(".") == target.count(".") == 2 for source, target in changed)
    assert any(new and target in targets for new, target in new_words)  # a slip
    assert any(word in target.lower() for new, target in new_words for word in new)  # a name


def test_no_pair_grows_past_the_longest_allowed(pairs):
    data = prepared(pairs, "train.augment=1", "data.max_length=16")
    for batch, _ in itertools.islice(data.batches(), 20):
        for segments in (*batch.source_segments, *batch.target_segments):
            assert np.bincount(segments, minlength=2)[1:].max() <= 16


def test_digits_are_single_pieces():
    tokenizer = prepared([("It is 2024 now.", "Es ist 2024.")] * 50).tokenizer
    assert [tokenizer.pieces[x] for x in tokenizer.encode(["2024"])[0]] == ["▁", "2", "0", "2", "4"]


def test_a_stream_resumes_exactly_and_each_epoch_differs(pairs):
    data = prepared(pairs, "train.augment=0.5", "train.subword_dropout=0.1")
    whole = list(itertools.islice(data.batches(), 40))
    assert whole[-1][1].epoch > 1
    assert len({batch.source.tobytes() for batch, _ in whole}) == 40
    again = prepared(pairs, "train.augment=0.5", "train.subword_dropout=0.1").batches(whole[16][1])
    for (ours, _), (theirs, _) in zip(again, whole[17:], strict=False):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.slow
def test_a_run_with_language_tags_resumes_exactly(run_with, corpus, tmp_path):
    both = f"[{{path: {corpus}/train, tag: de}}, {{path: {corpus}/train, tag: en, reverse: true}}]"
    words = "train.augment=0.5", f"data.train={both}"
    run_with(*words, name="whole")
    assert not run_with(*words, should_stop=stop_after(8))
    assert run_with(*words)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert attn_jax.load(tmp_path / "run").config.decode.needs_tag is True
