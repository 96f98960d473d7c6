import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from attn_jax.config.loading import load_config
from attn_jax.core.model.inspection import init_params, param_shapes
from attn_jax.core.model.sublayers import SelfAttention
from attn_jax.core.model.transformer import Transformer
from tests.helpers import VOCAB, random_rows, small_model

VARIANTS = {"paper": {}, "options": {"norm": "pre", "positions": "learned", "d_k": 3, "d_v": 5, "output_bias": True}}


@pytest.fixture(scope="module", params=VARIANTS.values(), ids=VARIANTS)
def apply(request):
    model, params = small_model(**request.param)

    @functools.partial(jax.jit, static_argnames=("method", "beams", "steps"))
    def apply(*arrays, **options):
        return model.apply({"params": params}, *arrays, **options)

    return apply


def count(config):
    return sum(array.size for array in jax.tree.leaves(param_shapes(Transformer(config, 37_000))))


@pytest.mark.parametrize(("preset", "millions"), [("base", 63.1), ("big", 214.2)])
def test_parameter_counts(preset, millions):
    config = load_config(preset).model
    d, d_ff = config.d_model, config.d_ff
    attention, feed_forward, norm = 4 * (d * d + d), 2 * d * d_ff + d_ff + d, 2 * d
    found = count(config)
    assert found == 37_000 * d + 6 * (3 * attention + 2 * feed_forward + 5 * norm)
    assert round(found / 1e6, 1) == millions


def test_packed_equals_unpacked(apply):
    rng = np.random.default_rng(0)
    source, source_segments = random_rows(rng, [[3, 5, 2], [12]], 12)
    target, target_segments = random_rows(rng, [[4, 1, 5], [7]], 10)
    packed = apply(source, target, source_segments, target_segments)
    for row, segment in ((0, 1), (0, 2), (0, 3), (1, 1)):
        in_source, in_target = source_segments[row] == segment, target_segments[row] == segment
        alone = apply(source[row][in_source][None], target[row][in_target][None])
        np.testing.assert_allclose(packed[row][in_target], alone[0], atol=2e-5)


def test_a_token_changes_only_later_logits_of_its_own_sentence_and_padding_changes_nothing(apply):
    rng = np.random.default_rng(1)
    source, source_segments = random_rows(rng, [[3, 5], [12]], 12)
    target, target_segments = random_rows(rng, [[4, 4], [7]], 10)
    before = apply(source, target, source_segments, target_segments)

    def changed(side, index):
        tokens = [source, target]
        tokens[side] = tokens[side].at[0, index].set((tokens[side][0, index] + 1) % VOCAB)
        moved = (apply(*tokens, source_segments, target_segments) != before).any(-1) & (target_segments > 0)
        return np.flatnonzero(moved).tolist()

    assert [changed(1, index) for index in range(10)] == [
        [1, 2, 3],
        [2, 3],
        [3],
        [],
        [5, 6, 7],
        [6, 7],
        [7],
        [],
        [],
        [],
    ]
    assert [changed(0, index) for index in range(12)] == 3 * [[0, 1, 2, 3]] + 5 * [[4, 5, 6, 7]] + 4 * [[]]


def test_cached_decoding_equals_the_full_pass_however_beams_are_reordered(apply):
    rng, beams, steps = np.random.default_rng(2), 3, 6
    source, segments = random_rows(rng, [[5], [8]], 8)
    cache = apply(source, segments, beams=beams, steps=steps, method="start")
    history, previous = np.zeros((2, beams, steps), np.int32), jnp.full((2, beams), 7)
    for position in range(steps):
        logits, cache = apply(previous, cache, method="step")
        target = jnp.asarray(history.reshape(-1, steps))
        full = apply(source.repeat(beams, 0), target, segments.repeat(beams, 0), jnp.ones_like(target))
        np.testing.assert_allclose(logits.reshape(-1, VOCAB), full[:, position], atol=2e-5)

        parents, previous = (
            jnp.asarray(rng.integers(0, beams, (2, beams))),
            jnp.asarray(rng.integers(0, VOCAB, (2, beams))),
        )
        history, cache = np.take_along_axis(history, np.asarray(parents)[..., None], 1), cache.reorder(parents)
        history[:, :, position] = previous


def test_heads_with_d_k_apart_from_d_v_follow_section_3_2_2():
    model, params = small_model(d_k=3, d_v=5)
    weights = jax.device_get(params["encoder"]["layers_0"]["self_attention"])
    x = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)
    q, k, v = np.split(x @ weights["qkv"]["kernel"] + weights["qkv"]["bias"], [6, 12], axis=1)
    heads = [
        softmax(q @ k.T / 3**0.5, axis=1) @ v for q, k, v in zip(*(np.hsplit(y, 2) for y in (q, k, v)), strict=True)
    ]

    found = SelfAttention(model.config).apply({"params": weights}, jnp.asarray(x[None]), jnp.ones((1, 4, 4), bool))

    np.testing.assert_allclose(
        found[0], np.hstack(heads) @ weights["out"]["kernel"] + weights["out"]["bias"], atol=1e-5
    )


def test_each_logical_matrix_starts_glorot_uniform():
    config = dataclasses.replace(small_model()[0].config, d_model=64, d_k=8, d_v=128)
    params = jax.device_get(init_params(Transformer(config, 500), jax.random.key(0)))
    first, second = (params["encoder"][f"layers_{i}"]["self_attention"]["qkv"]["kernel"] for i in range(2))
    for matrix in np.split(first, [16, 32], axis=1):
        limit = np.sqrt(6 / sum(matrix.shape))
        assert 0.98 * limit < np.abs(matrix).max() <= limit * (1 + 1e-6)
        assert matrix.std() == pytest.approx(limit / np.sqrt(3), rel=0.05)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    assert params["embedding"].std() == pytest.approx(64**-0.5, rel=0.02)


def test_bfloat16_multiplies_in_bfloat16_and_gives_nearly_the_same_logits():
    model, params = small_model()
    tokens = jnp.arange(12).reshape(2, 6)
    half = jax.jit(model.clone(dtype=jnp.bfloat16).apply)
    products = [
        line for line in half.lower({"params": params}, tokens, tokens).as_text().splitlines() if "dot_general" in line
    ]
    assert products
    assert all("xbf16>, tensor<" in line and "xbf16>) ->" in line for line in products)
    full = jax.jit(model.apply)({"params": params}, tokens, tokens)
    np.testing.assert_allclose(half({"params": params}, tokens, tokens), full, atol=0.15)
