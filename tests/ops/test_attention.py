import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from attn_jax.core.ops.attention import attention, cached_attention, plain_attention, segment_mask
from tests.helpers import assert_trees_close


def inputs(d_v=4):
    rng = np.random.default_rng(0)
    q, k, v = (jnp.asarray(rng.normal(size=(2, n, 3, d)), jnp.float32) for n, d in ((5, 4), (7, 4), (7, d_v)))
    return q, k, v, jnp.asarray(rng.random((2, 5, 7)) < 0.6).at[:, :, 3].set(True)


@pytest.mark.parametrize(("backend", "d_v"), [("xla", 4), ("plain", 4), ("plain", 6), ("auto", 4), ("auto", 6)])
def test_attention_is_equation_1(backend, d_v):
    q, k, v, mask = inputs(d_v)
    found, weights = attention(q, k, v, mask, backend=backend), plain_attention(q, k, v, mask)[1]
    q, k, v, mask = map(np.asarray, (q, k, v, mask))
    for row, query, head in np.ndindex(2, 5, 3):
        seen = mask[row, query]
        expected = softmax(k[row, seen, head] @ q[row, query, head] / np.sqrt(4))
        np.testing.assert_allclose(np.asarray(weights)[row, head, query, seen], expected, atol=1e-6)
        np.testing.assert_allclose(np.asarray(found)[row, query, head], expected @ v[row, seen, head], atol=1e-5)


@pytest.mark.parametrize(("dtype", "atol"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.1)])
@pytest.mark.usefixtures("standard_promotion")
def test_fused_and_plain_gradients_agree_even_for_a_query_that_sees_nothing(dtype, atol):
    *qkv, mask = inputs()
    mask = mask.at[0, 0].set(False)

    def gradient(backend):
        def total(qkv):
            return jnp.sin(attention(*(x.astype(dtype) for x in qkv), mask, backend=backend).astype("float32")).sum()

        return jax.jit(jax.grad(total))(qkv)

    assert_trees_close(gradient("xla"), gradient("plain"), atol=atol)


def test_cached_attention_equals_plain_in_values_and_gradients():
    *qkv, mask = inputs(d_v=6)

    def values_and_gradients(function):
        out, pull_back = jax.vjp(function, *qkv)
        return out, pull_back(jnp.cos(out))

    cached = values_and_gradients(
        jax.jit(lambda q, k, v: cached_attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), mask))
    )
    assert_trees_close(cached, values_and_gradients(jax.jit(lambda *qkv: plain_attention(*qkv, mask)[0])), atol=1e-5)


def test_a_forced_back_end_fails_rather_than_falls_back():
    with pytest.raises(ValueError, match="d_k = d_v, not 4 and 6"):
        attention(*inputs(d_v=6), backend="xla")


@pytest.mark.parametrize("causal", [False, True])
def test_real_tokens_see_exactly_their_own_sentence(causal):
    segments = [1, 1, 2, 2, 2, 0]
    mask = np.asarray(segment_mask(jnp.array([segments]), jnp.array([segments]), causal=causal))[0]
    for query, key in np.ndindex(5, 6):
        assert mask[query, key] == (segments[query] == segments[key] and not (causal and key > query))


def test_padding_has_keys_to_see_even_when_the_source_row_is_full():
    assert segment_mask(jnp.array([[1, 0]]), jnp.array([[1, 1]])).any(-1).all()
