"""Attention in blocks, against attention on whole rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attn_jax.core.ops import long_rows
from attn_jax.core.ops.backends import CpuTraining
from attn_jax.core.ops.long_rows import SegmentMask, attention_in_blocks
from tests.helpers import assert_trees_close, random_rows, small_model

BACK_ENDS = ["plain", "xla", CpuTraining("xla", "float32")]


@pytest.mark.parametrize("backend", BACK_ENDS, ids=str)
def test_a_long_row_gets_equation_1(backend):
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, 2, 1100, 2, 4)).astype(np.float32)
    segments = np.asarray(random_rows(rng, [[700, 400], [3, 1097]], 1100)[1])
    found = jax.jit(partial(attention_in_blocks, backend=backend))(q, k, v, SegmentMask(segments, segments, True))

    sees = (segments[:, :, None] == segments[:, None]) & np.tri(1100, dtype=bool)
    powers = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 2) * sees[:, None]
    np.testing.assert_allclose(found, np.einsum("bhqk,bkhd->bqhd", powers / powers.sum(-1)[..., None], v), atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        (CpuTraining("xla", "float32"), {"positions": "relative"}),
        ("xla", {"positions": "relative", "kv_heads": 1}),
        ("plain", {"attention_dropout": 0.3}),
    ],
    ids=str,
)
def test_blocks_change_neither_a_models_loss_nor_its_gradient(backend, settings, monkeypatch):
    model, params = small_model(encoder_layers=1, decoder_layers=1, **settings)
    rng = np.random.default_rng(0)
    source, source_segments = random_rows(rng, [[9, 12], [17]], 21)
    target, target_segments = random_rows(rng, [[11, 2], [5]], 13)

    def results(backend):
        def loss(params):
            arrays, keys = (source, target, source_segments, target_segments), {"dropout": jax.random.key(0)}
            apply = partial(model.clone(backend=backend).apply, train=True, rngs=keys, method="loss")
            return apply({"params": params}, *arrays).smoothed

        return jax.jit(jax.value_and_grad(loss))(params)

    whole = results("plain")
    monkeypatch.setattr(long_rows, "_block_size", lambda queries, backend: 8)
    assert_trees_close(results(backend), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", BACK_ENDS, ids=str)
def test_the_memory_of_a_gradient_grows_with_the_length_and_not_its_square(backend):
    model, params = small_model(encoder_layers=1, decoder_layers=1, positions="relative")

    def scratch(length):
        def loss(params, rows):
            return model.clone(backend=backend).apply({"params": params}, *[rows] * 4, method="loss").smoothed

        lowered = jax.jit(jax.grad(loss)).lower(params, jnp.ones((1, length), jnp.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 4.5 * scratch(2048)
