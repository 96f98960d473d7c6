import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attn_jax.config.schema import Config
from attn_jax.core.model import sublayers
from attn_jax.core.ops.dropout import dropout
from attn_jax.core.update.step import dropout_keys
from tests.helpers import small_model

SHAPE = (16, 64, 256)
SIGMAS = 5


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]) < SIGMAS / np.sqrt(np.size(a))


def plain_dropout(x, key, rate):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x * (1 / (1 - rate)), 0)


@pytest.mark.parametrize("function", [dropout, plain_dropout])
@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.9])
def test_it_keeps_the_right_share_everywhere_and_rescales_it(function, rate):
    out, pull_back = jax.vjp(lambda x: function(x, jax.random.key(3), rate), jnp.ones(SHAPE))
    kept = np.asarray(out != 0)
    np.testing.assert_allclose(np.asarray(out)[kept], 1 / (1 - rate), rtol=1e-6)
    np.testing.assert_array_equal(pull_back(jnp.ones(SHAPE))[0], out)
    for axes in ((0, 1, 2), (0, 1), (0, 2), (1, 2)):
        share = kept.mean(axes)
        assert np.abs(share - (1 - rate)).max() <= SIGMAS * np.sqrt(rate * (1 - rate) * share.size / kept.size)


@pytest.mark.parametrize("seed", range(3))
def test_positions_are_independent_at_every_distance(seed):
    kept = np.asarray(dropout(jnp.ones(SHAPE), jax.random.key(seed), 0.3) != 0).ravel()
    centred = (kept - kept.mean()) / kept.std()
    autocorrelation = np.fft.irfft(np.abs(np.fft.rfft(centred)) ** 2)[1 : kept.size // 2] / kept.size
    assert np.abs(autocorrelation).max() < 6 / np.sqrt(kept.size)


def test_even_keys_that_differ_in_one_bit_give_independent_masks():
    words = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 1 << 31), (1 << 31, 0)]
    keys = [jax.random.wrap_key_data(jnp.array(pair, jnp.uint32)) for pair in words]
    for a, b in itertools.combinations([dropout(jnp.ones(SHAPE), key, 0.3) for key in keys], 2):
        assert_uncorrelated(a, b)


def test_every_site_step_device_and_micro_batch_has_its_own_mask(monkeypatch):
    model, params = small_model(dropout=0.3)
    config, tokens = Config(), jnp.zeros((1, 4), jnp.int32)

    def keys_of_sites(key):
        used = []
        monkeypatch.setattr(sublayers, "dropout", lambda x, key, rate: used.append(key) or x)
        model.apply({"params": params}, tokens, tokens, train=True, rngs={"dropout": key})
        return jnp.stack(used)

    def masks(step, _):
        keys = jax.vmap(keys_of_sites)(dropout_keys(config, step, jax.lax.axis_index("devices"), 2))
        return jax.vmap(jax.vmap(lambda key: dropout(jnp.ones(4096), key, 0.3)))(keys)

    on_devices = jax.pmap(masks, "devices", in_axes=(None, 0))
    found = np.stack([on_devices(np.int32(step), np.zeros(4)) for step in (1, 2)])

    assert found.shape[:4] == (2, 4, 2, 2 + 2 * 2 + 2 * 3)  # two embeddings, and each sub-layer
    correlations = np.corrcoef(found.reshape(-1, 4096))
    assert np.abs(correlations - np.eye(len(correlations))).max() < SIGMAS / np.sqrt(4096)


def test_the_model_drops_only_in_training():
    model, params = small_model(dropout=0.3)
    tokens, rngs = jnp.arange(6)[None], {"dropout": jax.random.key(0)}
    run = jax.jit(nn.apply(type(model).__call__, model), static_argnames="train")
    plain = jax.jit(small_model()[0].apply)({"params": params}, tokens, tokens)
    np.testing.assert_array_equal(run({"params": params}, tokens, tokens, train=False, rngs=rngs), plain)
    assert not np.allclose(run({"params": params}, tokens, tokens, train=True, rngs=rngs), plain, atol=0.01)
