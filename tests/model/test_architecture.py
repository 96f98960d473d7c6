"""The exact claims about why the architecture is as it is, and the settings that take it apart."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import attn_jax
from attn_jax.core.model.embeddings import PositionalEncoding
from attn_jax.interop.exporting import check_expressible
from tests.helpers import small_model

DOG, BITES, MAN, EOS = 5, 9, 12, 1


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def randomised(module, *arguments, **options):
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *arguments, **options))
    return jax.tree.map(lambda x: normal(*x.shape, seed=x.size) / 3, shapes)


@pytest.mark.parametrize(("positions", "is_blind"), [("none", True), ("sinusoidal", False), ("learned", False)])
def test_only_positions_tell_dog_bites_man_from_man_bites_dog(positions, is_blind):
    model, params = small_model(positions=positions)
    sources, target = jnp.array([[DOG, BITES, MAN, EOS], [MAN, BITES, DOG, EOS]]), jnp.array(2 * [[3, 4, 7, EOS]])
    first, second = jax.jit(model.apply)({"params": params}, sources, target)
    difference = np.abs(first - second).max()
    assert difference < 1e-5 if is_blind else difference > 1e-3


def test_without_positions_the_encoder_is_permutation_equivariant():
    (model, params), rng = small_model(positions="none"), np.random.default_rng(0)
    source, orders = rng.integers(0, 21, 9), np.array([np.arange(9), *(rng.permutation(9) for _ in range(20))])
    encode = jax.jit(lambda x: model.apply({"params": params}, x, jnp.ones_like(x), method="encode"))
    memory = np.asarray(encode(source[orders]))
    np.testing.assert_allclose(memory, memory[0][orders], atol=1e-5)


@pytest.mark.parametrize("k", [1, 7, 300])
def test_the_encoding_k_positions_on_is_one_rotation_of_any_position(k):
    table, rotation = np.asarray(attn_jax.sinusoids(1000, 16)), np.zeros((16, 16))
    for i in range(8):
        angle = k / 10_000 ** (2 * i / 16)
        rotation[2 * i : 2 * i + 2, 2 * i : 2 * i + 2] = [
            [np.cos(angle), -np.sin(angle)],
            [np.sin(angle), np.cos(angle)],
        ]
    np.testing.assert_allclose(table[:-k] @ rotation, table[k:], atol=1e-6)


@pytest.mark.parametrize("d_k", [4, 16, 64])
def test_unscaled_dot_products_have_variance_d_k_and_scaled_ones_1(d_k):
    q, k = (
        normal(20_000, 1, 1, d_k),
        jnp.concatenate([normal(20_000, 1, 1, d_k, seed=1), jnp.zeros((20_000, 1, 1, d_k))], 1),
    )
    for scale, variance in ((1.0, d_k), (None, 1)):
        log_weights = np.log(attn_jax.attention_weights(q, k, scale=scale))[:, 0, 0]
        assert (log_weights[:, 0] - log_weights[:, 1]).var() == pytest.approx(variance, rel=0.05)  # the 2nd score is 0


def test_the_softmax_of_unscaled_products_loses_its_gradient_as_d_k_grows():
    def median_jacobian_norm(d_k, scale):
        q, k = normal(500, 1, 1, d_k), normal(500, 16, 1, d_k, seed=1)
        p = np.asarray(attn_jax.attention_weights(q, k, scale=scale))[:, 0, 0]
        return np.median(np.linalg.norm(p[:, :, None] * (np.eye(16) - p[:, None]), axis=(1, 2)))

    unscaled, scaled = (
        np.array([median_jacobian_norm(d, scale) for d in (16, 64, 256, 1024)]) for scale in (1.0, None)
    )
    assert (np.diff(unscaled) < 0).all()
    assert unscaled[-1] < unscaled[0] / 100
    np.testing.assert_allclose(scaled, scaled[0], rtol=0.1)


def test_adding_keeps_the_shape_and_concatenating_widens_one_axis():
    x, y = normal(2, 3, 4), normal(2, 3, 4, seed=1)
    np.testing.assert_array_equal(attn_jax.merge(x, y), np.add(x, y))
    np.testing.assert_array_equal(attn_jax.merge(x, y[..., :1], "concat"), np.dstack([x, y[..., :1]]))
    assert attn_jax.merge(x, y[:, :2], "concat", axis=1).shape == (2, 5, 4)


@pytest.mark.parametrize(
    ("shape", "how"), [((2, 3, 5), "add"), ((1, 3, 4), "add"), ((2, 2, 4), "concat"), ((2, 3), "concat")]
)
def test_a_mismatch_names_both_shapes(shape, how):
    with pytest.raises(ValueError, match="equal") as error:
        attn_jax.merge(jnp.ones((2, 3, 4)), jnp.ones(shape), how)
    assert f"(2, 3, 4) and {shape}" in str(error.value)


@pytest.mark.parametrize("norm", ["post", "pre", "none"])
@pytest.mark.parametrize("residual", ["add", "concat", "none"])
def test_add_and_norm_follows_its_formula(residual, norm):
    module, x = attn_jax.AddNorm(attn_jax.ModelConfig(residual=residual, norm=norm)), normal(2, 3, 8)
    variables = randomised(module, x, jnp.tanh)
    weights = jax.device_get(variables.get("params", {}))
    assert ("norm" in weights, "projection" in weights) == (norm != "none", residual == "concat")

    def layer_norm(x):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return standard * weights["norm"]["scale"] + weights["norm"]["bias"]

    y = np.tanh(layer_norm(x) if norm == "pre" else x)
    if residual == "concat":
        y = np.dstack([x, y]) @ weights["projection"]["kernel"] + weights["projection"]["bias"]
    y = x + y if residual == "add" else y
    np.testing.assert_allclose(module.apply(variables, x, jnp.tanh), layer_norm(y) if norm == "post" else y, atol=1e-5)


def test_concatenated_positions_are_projected_back():
    module = PositionalEncoding(attn_jax.ModelConfig(d_model=16, position_merge="concat"), dtype=jnp.float32)
    arguments = normal(1, 3, 16), jnp.array([[0, 1, 0]]), 3
    variables = randomised(module, *arguments, train=False)
    dense, positions = variables["params"]["projection"], np.asarray(attn_jax.sinusoids(2, 16))[[0, 1, 0]]
    expected = np.hstack([arguments[0][0], positions]) @ dense["kernel"] + dense["bias"]
    np.testing.assert_allclose(module.apply(variables, *arguments, train=False)[0], expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["xla", "plain"])
def test_the_scale_can_be_switched_off(backend):
    module = attn_jax.SelfAttention(
        attn_jax.ModelConfig(d_model=8, num_heads=1, scale_attention=False), backend=backend
    )
    variables = randomised(module, x := normal(1, 4, 8))
    qkv, out = variables["params"]["qkv"], variables["params"]["out"]
    q, k, v = np.hsplit(x[0] @ qkv["kernel"] + qkv["bias"], 3)
    expected = softmax(q @ k.T, axis=1) @ v @ out["kernel"] + out["bias"]
    np.testing.assert_allclose(module.apply(variables, x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"residual": "concat", "position_merge": "concat", "scale_attention": False},
        {"residual": "none", "norm": "none", "positions": "none"},
    ],
)
def test_the_variants_stay_causal_and_can_be_packed_and_cached(settings):
    assert attn_jax.check_model(small_model(encoder_layers=1, decoder_layers=1, **settings)[0]) is None


@pytest.mark.parametrize(
    "word",
    [
        "residual=concat",
        "residual=none",
        "norm=none",
        "positions=none",
        "position_merge=concat",
    ],
)
def test_exports_refuse_the_variants_by_name(word):
    with pytest.raises(attn_jax.UserError, match=f"cannot express model.{word}"):
        check_expressible(attn_jax.load_config("base", f"model.{word}"), "ctranslate2")


def test_settings_made_by_hand_are_refused_when_misspelt():
    with pytest.raises(attn_jax.UserError, match=r"model\.norm should be one of post, pre, none, but is Pre"):
        attn_jax.ModelConfig(norm="Pre")
    with pytest.raises(attn_jax.UserError, match="nothing to concatenate"):
        attn_jax.ModelConfig(positions="none", position_merge="concat")


def test_a_sentence_past_the_learned_positions_is_an_error_but_a_packed_row_is_not():
    (model, params), tokens = small_model(positions="learned", max_positions=4), jnp.ones((1, 6), int)
    apply, packed = partial(model.apply, {"params": params}), jnp.array([[1, 1, 1, 1, 2, 2]])
    for call in (lambda: jax.jit(apply)(tokens, tokens[:, :2]), lambda: apply(tokens, tokens, method="encode")):
        with pytest.raises(attn_jax.UserError, match="6 tokens, but there are 4 learned positions"):
            call()
    assert np.isnan(jax.jit(apply)(tokens, tokens, tokens, tokens)).all()  # where jit hides the lengths
    assert np.isfinite(jax.jit(apply)(tokens, tokens, packed, packed)).all()
