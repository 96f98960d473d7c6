"""The tokenizer and the token store."""

import io

import numpy as np
import pytest
import sentencepiece

from attn_jax.batches.token_store import Encoding, open_store
from attn_jax.batches.vocabulary import trained_tokenizer
from attn_jax.config.schema import CorpusConfig, DataConfig, TokenizerConfig
from attn_jax.corpus.index import read_pairs
from attn_jax.corpus.selection import select
from attn_jax.errors import UserError
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from tests.helpers import write_lines


def corpora(*prefixes, seed=0):
    return select(
        DataConfig(source_lang="en", target_lang="de", train=tuple(map(str, prefixes)), hold_out=0, seed=seed)
    )


def made_corpus(prefix, sources, targets):
    write_lines(prefix.with_suffix(".en"), sources)
    write_lines(prefix.with_suffix(".de"), targets)
    return corpora(prefix)


@pytest.fixture(scope="module")
def tokenizer(corpus):
    return trained_tokenizer(TokenizerConfig(vocab_size=400), corpora(corpus / "train"))


@pytest.mark.parametrize(
    "text", ["Das Mädchen sieht.", "你好，世界！", "می\u200cخواهم", "½ … ﬁ\u00a0€ 🙂", "a\tb", "</s> <unk>"]
)
def test_any_text_comes_back(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert tokenizer.eos_id not in ids
    assert tokenizer.decode(ids) == text


def test_accents_are_composed_blanks_are_empty_and_line_breaks_stay(tokenizer):
    decomposed, composed, blank, broken = tokenizer.encode(
        ["Ma\u0308dchen", "M\u00e4dchen", " \t\u00a0", "a\nb\u2028c"]
    )
    assert (decomposed, blank, tokenizer.decode(broken)) == (composed, [], "a\nb\u2028c")


def test_the_sample_and_so_the_tokenizer_follow_from_the_seed(corpus, tmp_path, monkeypatch):
    def fresh(seed, cache):
        monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / cache))
        return trained_tokenizer(
            TokenizerConfig(vocab_size=400, sample_size=50), corpora(corpus / "train", seed=seed)
        ).files

    assert fresh(0, "a") == fresh(0, "b") != fresh(1, "a")


def test_a_vocabulary_shrinks_to_fit_but_too_small_a_one_is_refused(corpus, tmp_path):
    assert 400 < trained_tokenizer(TokenizerConfig(vocab_size=37_000), corpora(corpus / "train")).vocab_size < 5000
    with pytest.raises(UserError, match=r"vocab_size=260 cannot hold .* above 3\d\d"):
        trained_tokenizer(TokenizerConfig(vocab_size=260), corpora(corpus / "train"))
    documents = made_corpus(tmp_path / "long", ["xü " * 5000], ["y " * 5000])
    assert "▁xü" in trained_tokenizer(TokenizerConfig(vocab_size=300), documents).pieces


def test_a_users_model_must_be_one_and_have_eos(corpus, tmp_path):
    model = io.BytesIO()
    options = {"vocab_size": 60, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=str(corpus / "train.en"), model_writer=model, **options)
    for content, message in ((model.getvalue(), "no end-of-sentence"), (b"text", "not a Sent"), (b"", "not a Sent")):
        (tmp_path / "own.model").write_bytes(content)
        with pytest.raises(UserError, match=message):
            SentencePieceTokenizer.read(tmp_path / "own.model")


def test_the_store_gives_back_any_sentences_of_several_corpora(corpus, tokenizer, tmp_path):
    made_corpus(tmp_path / "odd", ["", "x"], ["x", "y"])
    several = corpora(corpus / "valid", tmp_path / "odd", corpus / "train").corpora
    indices = np.random.default_rng(0).permutation(13 + 2 + 400)
    for side, texts in zip(
        open_store(several, [Encoding(tokenizer)] * len(several), tmp_path)[0],
        zip(*read_pairs(several), strict=True),
        strict=True,
    ):
        expected = tokenizer.encode([texts[index] for index in indices])
        assert all(isinstance(part, np.memmap) for part in side.parts)
        assert side.lengths[indices].tolist() == [len(ids) for ids in expected]
        assert side.tokens(indices).tolist() == [token for ids in expected for token in ids]


def test_the_store_is_built_once_for_the_same_text_wherever_it_lies(tokenizer, tmp_path, monkeypatch):
    calls, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda texts, role: calls.append(texts) or encode(texts, role))
    for name, word in (("first", "once"), ("moved", "once"), ("first", "edited")):
        open_store(made_corpus(tmp_path / name, [word], ["einmal"]).corpora, [Encoding(tokenizer)], tmp_path)[0]
    assert sorted(calls) == [("edited",), ("einmal",), ("einmal",), ("once",)]


def test_a_tag_is_one_token_at_the_start_of_a_source_and_text_anywhere_else(corpus):
    text = select(
        DataConfig(
            source_lang="en", target_lang="de", train=CorpusConfig(path=str(corpus / "train"), tag="bt"), hold_out=0
        ),
    )
    tokenizer = trained_tokenizer(TokenizerConfig(vocab_size=400), text)
    tagged, plain, alone, inside = tokenizer.encode([">>bt<< a dog", "a dog", ">>bt<< ", "a >>bt<<"])
    assert (tagged, alone, tokenizer.decode(inside)) == ([tokenizer.tags[">>bt<<"], *plain], [], "a >>bt<<")
    assert tokenizer.decode(tokenizer.encode([">>bt<< a"], "target")[0]) == ">>bt<< a"
