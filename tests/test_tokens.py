"""The tokenizer and the token store."""

import io

import numpy as np
import pytest
import sentencepiece

from attn_jax.config.schema import DataConfig, TokenizerConfig
from attn_jax.data.cleaning import usable_pairs
from attn_jax.data.corpus import open_corpora, read_sides
from attn_jax.data.store import Sentences, TokenPairs, open_store
from attn_jax.data.tokenizer import Tokenizer, trained_tokenizer
from attn_jax.errors import UserError
from tests.helpers import write_lines


def corpora(*prefixes):
    return open_corpora(DataConfig("en", "de", tuple(map(str, prefixes))), "train")


def made_corpus(prefix, sources, targets):
    write_lines(prefix.with_suffix(".en"), sources)
    write_lines(prefix.with_suffix(".de"), targets)
    return corpora(prefix)


@pytest.fixture(scope="module")
def tokenizer(corpus):
    return trained_tokenizer(TokenizerConfig(vocab_size=400), corpora(corpus / "train"), seed=0)


@pytest.mark.parametrize(
    "text", ["Das Mädchen sieht.", "你好，世界！", "می\u200cخواهم", "½ … ﬁ\u00a0€ 🙂", "a\tb", "</s> <unk>"]
)
def test_any_text_comes_back(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert tokenizer.eos_id not in ids
    assert tokenizer.decode(ids) == text


def test_accents_are_composed_blanks_are_empty_and_output_is_one_line(tokenizer):
    decomposed, composed, blank, broken = tokenizer.encode(
        ["Ma\u0308dchen", "M\u00e4dchen", " \t\u00a0", "a\nb\u2028c"]
    )
    assert (decomposed, blank, tokenizer.decode(broken)) == (composed, [], "a b c")


def test_the_sample_and_so_the_tokenizer_follow_from_the_seed(corpus, tmp_path, monkeypatch):
    def fresh(seed, cache):
        monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / cache))
        return trained_tokenizer(TokenizerConfig(400, sample_size=50), corpora(corpus / "train"), seed).serialized

    assert fresh(0, "a") == fresh(0, "b") != fresh(1, "a")


def test_a_vocabulary_shrinks_to_fit_but_too_small_a_one_is_refused(corpus, tmp_path):
    assert 400 < trained_tokenizer(TokenizerConfig(37_000), corpora(corpus / "train"), 0).vocab_size < 5000
    with pytest.raises(UserError, match=r"vocab_size=260 cannot hold .* above 3\d\d"):
        trained_tokenizer(TokenizerConfig(260), corpora(corpus / "train"), 0)
    with pytest.raises(UserError, match="no sentence"):
        trained_tokenizer(TokenizerConfig(300), made_corpus(tmp_path / "blank", ["", " "], ["", ""]), 0)


def test_a_users_model_must_be_one_and_have_eos(corpus, tmp_path):
    model = io.BytesIO()
    options = {"vocab_size": 60, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=str(corpus / "train.en"), model_writer=model, **options)
    for content, message in ((model.getvalue(), "no end-of-sentence"), (b"text", "not a Sent"), (b"", "not a Sent")):
        (tmp_path / "own.model").write_bytes(content)
        with pytest.raises(UserError, match=message):
            Tokenizer.read(tmp_path / "own.model")


def test_the_store_gives_back_any_sentences_of_several_corpora(corpus, tokenizer, tmp_path):
    several = (
        corpora(corpus / "valid") + made_corpus(tmp_path / "odd", ["", " "], ["x", ""]) + corpora(corpus / "train")
    )
    indices = np.random.default_rng(0).permutation(13 + 2 + 400)
    for side, texts in zip(open_store(several, tokenizer), read_sides(several), strict=True):
        expected = tokenizer.encode([texts[index] for index in indices])
        assert all(isinstance(part, np.memmap) for part in side.parts)
        assert side.lengths[indices].tolist() == [len(ids) for ids in expected]
        assert side.tokens(indices).tolist() == [token for ids in expected for token in ids]


def test_the_store_is_built_once_for_the_same_text_wherever_it_lies(tokenizer, tmp_path, monkeypatch):
    calls, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda texts: calls.append(texts) or encode(texts))
    for name, word in (("first", "once"), ("moved", "once"), ("first", "edited")):
        open_store(made_corpus(tmp_path / name, [word], ["einmal"]), tokenizer)
    assert calls == [("once",), ("einmal",), ("edited",), ("einmal",)]


def test_empty_and_long_pairs_go_whole_and_are_counted(caplog):
    pairs = TokenPairs(
        *(Sentences.of([[5] * n for n in side]) for side in ([1, 0, 2, 4, 3, 0, 1], [1, 2, 0, 1, 3, 9, 4]))
    )
    assert usable_pairs(pairs, max_length=4).tolist() == [0, 4]
    assert "2 of 7 training pairs kept: 3 have an empty side, 2 are longer" in caplog.text
    with pytest.raises(UserError, match="0 of 1 training pairs"):
        usable_pairs(TokenPairs(Sentences.of([[]]), Sentences.of([[5]])), max_length=4)
