import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from attn_jax.core.ops.loss import plain_smoothed_loss, smoothed_loss
from tests.helpers import assert_trees_close

VOCAB = 11


def problem(columns=VOCAB):
    rng = np.random.default_rng(0)
    weights = tuple(rng.normal(size=shape).astype(np.float32) for shape in ((3, 5, 4), (columns, 4), (columns,)))
    return weights, rng.integers(0, VOCAB, (3, 5)), rng.random((3, 5)) < 0.7


def value_and_gradient(function, weights, targets, real, *, dtype=jnp.float32, **options):
    def doubled(weights):
        hidden, embedding, bias = weights
        loss = function(hidden.astype(dtype), embedding, jnp.asarray(targets), jnp.asarray(real), bias=bias, **options)
        return 2 * loss.smoothed, loss

    gradient, loss = jax.jit(jax.grad(doubled, has_aux=True))(weights)
    return loss, jax.tree.map(lambda x: x / 2, gradient)


@pytest.mark.parametrize(
    ("function", "smoothing", "columns", "options"),
    [
        (smoothed_loss, 0.0, VOCAB, {}),
        (smoothed_loss, 0.1, VOCAB, {}),
        (smoothed_loss, 0.1, VOCAB, {"chunk_tokens": 4}),
        (smoothed_loss, 0.3, 16, {"chunk_tokens": 5, "vocab_size": VOCAB}),
        (plain_smoothed_loss, 0.3, 16, {"vocab_size": VOCAB}),
    ],
)
def test_loss_and_gradient_are_the_formula(function, smoothing, columns, options):
    weights, targets, real = problem(columns)
    hidden, embedding, bias = (x.astype(np.float64) for x in weights)
    p = softmax(hidden @ embedding[:VOCAB].T + bias[:VOCAB], axis=-1)
    one_hot = np.eye(VOCAB)[targets]
    q = (1 - smoothing) * one_hot + smoothing / VOCAB
    d_logits = np.pad((p - q) * real[..., None], [(0, 0), (0, 0), (0, columns - VOCAB)])

    loss, gradient = value_and_gradient(function, weights, targets, real, smoothing=smoothing, **options)

    expected = (-(q * np.log(p))[real].sum(), -(one_hot * np.log(p))[real].sum(), real.sum())
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    expected = (d_logits @ embedding, np.einsum("btv,btd->vd", d_logits, hidden), d_logits.sum((0, 1)))
    assert_trees_close(gradient, expected, atol=1e-5)


def test_bfloat16_without_a_bias_stays_close_to_float32():
    (hidden, embedding, _), targets, real = problem()
    arguments = ((hidden, embedding, None), targets, real)
    found = value_and_gradient(smoothed_loss, *arguments, smoothing=0.1, dtype=jnp.bfloat16)
    assert_trees_close(found, value_and_gradient(plain_smoothed_loss, *arguments, smoothing=0.1), atol=0.03, rtol=0.01)
    assert found[0].smoothed.dtype == found[1][1].dtype == jnp.float32


def test_it_works_under_vmap_and_without_gradients():
    (hidden, embedding, _), targets, real = jax.tree.map(jnp.asarray, problem())
    by_row = [
        jax.jit(jax.vmap(function, (0, None, 0, 0)))(hidden, embedding, targets, real)
        for function in (smoothed_loss, plain_smoothed_loss)
    ]
    assert_trees_close(*by_row, atol=1e-4)


def test_chunks_keep_memory_far_below_one_copy_of_the_logits():
    tokens, vocab = 4096, 4096

    def total(hidden, embedding, targets):
        return smoothed_loss(hidden, embedding, targets, targets > 0, smoothing=0.1, chunk_tokens=128).smoothed

    arguments = jnp.zeros((tokens, 8)), jnp.zeros((vocab, 8)), jnp.zeros(tokens, jnp.int32)
    compiled = jax.jit(jax.grad(total, (0, 1))).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 5
