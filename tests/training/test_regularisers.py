"""R-Drop, the further kinds of dropout, and subword sampling."""

from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import attn_jax
from attn_jax.batches.augmentation import SubwordDropout
from attn_jax.batches.stream import Cursor
from attn_jax.batches.token_store import Sentences
from attn_jax.config.loading import load_config
from attn_jax.config.schema import RuntimeConfig
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.attention import plain_attention
from attn_jax.devices.choice import choose_runtime
from attn_jax.errors import UserError
from tests.helpers import random_rows, small_model


@pytest.mark.parametrize("chunk_tokens", [None, 4])
def test_r_drop_and_its_derivatives_follow_the_formula(chunk_tokens):
    rng = np.random.default_rng(0)
    arrays, directions = ([rng.normal(size=shape) for shape in ((2, 5, 4), (7, 4), (7,))] for _ in range(2))
    targets, real = rng.integers(0, 7, 5), np.array([1, 1, 0, 1, 1], bool)

    def formula(hidden, embedding, bias):
        p, q = scipy.special.softmax(hidden @ embedding.T + bias, axis=-1)[:, real]
        labels = 0.9 * np.eye(7)[targets[real]] + 0.1 / 7
        divergence = scipy.special.rel_entr(p, q).sum() + scipy.special.rel_entr(q, p).sum()
        return -(labels * np.log(p * q)).sum() / 2 + 1.5 * divergence / 2

    def slope_along(index):
        ahead, behind = ([x + h * (i == index) * directions[i] for i, x in enumerate(arrays)] for h in (1e-6, -1e-6))
        return (formula(*ahead) - formula(*behind)) / 2e-6

    def ours(hidden, embedding, bias):
        options = {"r_drop": 1.5, "smoothing": 0.1, "bias": bias, "chunk_tokens": chunk_tokens}
        twice = (jnp.concatenate([x, x]) for x in (targets, real))
        return attn_jax.smoothed_loss(jnp.concatenate(hidden), embedding, *twice, **options).smoothed

    primals, tangents = jax.tree.map(jnp.asarray, (arrays, directions))
    value, gradients = jax.jit(jax.value_and_grad(ours, (0, 1, 2)))(*primals)
    slopes = [slope_along(index) for index in range(3)]
    assert value == pytest.approx(formula(*arrays), rel=1e-4)
    assert [(g * d).sum() for g, d in zip(gradients, directions, strict=True)] == pytest.approx(slopes, rel=1e-4)
    assert jax.jit(lambda: jax.jvp(ours, primals, tangents)[1])() == pytest.approx(sum(slopes), rel=1e-4)


@pytest.mark.parametrize("kind", [None, "attention_dropout", "activation_dropout"])
def test_the_two_passes_differ_only_by_dropout_and_only_in_training(kind):
    model, params = small_model(encoder_layers=1, decoder_layers=1, **{kind: 0.3} if kind else {})
    (source, source_segments), (target, target_segments) = (
        random_rows(np.random.default_rng(n), [[3, 4], [5]], 8) for n in (0, 1)
    )

    def loss(r_drop, train):
        options = {"r_drop": r_drop, "train": train, "rngs": {"dropout": jax.random.key(0)}, "method": "loss"}
        return model.apply({"params": params}, source, target, source_segments, target_segments, **options).smoothed

    plain, doubled, light, heavy = jax.jit(
        lambda: (loss(0.0, False), loss(5.0, False), loss(1.0, True), loss(5.0, True))
    )()
    assert float(doubled) == pytest.approx(float(plain), rel=1e-5)
    assert (heavy > light + 1e-3) == bool(kind)


def test_attention_dropout_acts_on_the_weights_and_needs_the_plain_back_end():
    q, k, v = jnp.asarray(np.random.default_rng(0).normal(size=(3, 1, 3, 1, 4)), jnp.float32)
    out, weights = plain_attention(q, k, v, drop=lambda weights: weights * jnp.array([2.0, 0, 0]))
    np.testing.assert_allclose(out[0, :, 0], 2 * weights[0, 0, :, :1] * v[0, 0, 0], rtol=1e-5)

    model = ModelConfig(attention_dropout=0.1)
    assert [choose_runtime(RuntimeConfig(), model, train=x).attention for x in (True, False)] == ["plain", "xla"]
    with pytest.raises(UserError, match="fused attention has no dropout"):
        choose_runtime(RuntimeConfig(attention="xla"), model, train=True)


def test_a_token_falls_into_the_halves_it_was_merged_from_as_often_as_asked():
    pieces = ["</s>", "ab", "bc", "abc", "a", "b", "c"]
    side, rng = Sentences.of([[3]] * 4000), np.random.default_rng(0)
    sampled = SubwordDropout.of(pieces, 0.5)(side, np.arange(4000), 9, rng)
    assert np.bincount(sampled.lengths)[1:] / 4000 == pytest.approx([0.5, 0.25, 0.25], abs=0.03)
    assert {pieces[index] for index in sampled.parts[0]} == {"abc", "ab", "a", "b", "c"}
    assert SubwordDropout.of(pieces, 0.99)(side, np.arange(4000), 2, rng).lengths.max() == 2


def test_sampled_subwords_spell_the_same_text_anew_each_epoch_and_resume_exactly(tiny_words):
    config = load_config("base", *tiny_words, "train.subword_dropout=0.2")
    data = attn_jax.prepare_run(config)

    def sentences(epoch):
        rows = (row for batch, _ in data.stream(config).epoch(Cursor(epoch)) for row in zip(*batch[1::2], strict=True))
        return sorted(tokens[segments == n].tolist() for tokens, segments in rows for n in range(1, segments.max() + 1))

    first, second = sentences(0), sentences(1)
    assert first != second
    assert sorted(map(data.tokenizer.decode, first)) == sorted(target for _, target in data.text.pairs(data.text.kept))
    whole = list(islice(data.stream(config).from_cursor(Cursor()), 16))
    np.testing.assert_equal(list(islice(data.stream(config).from_cursor(whole[4][1]), 11)), whole[5:])
