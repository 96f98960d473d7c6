"""These need an NVIDIA GPU of compute capability 8.0 or more, and skip without one. `make test-gpu` runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attn_jax.config.schema import Config, RuntimeConfig
from attn_jax.core.batch import Batch
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.ops.attention import attention, segment_mask
from attn_jax.core.update.losses import token_loss
from attn_jax.core.update.step import initial_state, mean_gradient
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.cudnn_check import cudnn_fault
from attn_jax.training.compiled import make_update
from tests.helpers import VOCAB, assert_trees_close, random_rows

ROWS = [[20, 30, 14], [40], []]


@pytest.fixture(autouse=True)
def _needs_gpu():
    if jax.default_backend() != "gpu" or choose_runtime(RuntimeConfig(), ModelConfig()).precision != "bfloat16":
        pytest.skip("no NVIDIA GPU with bfloat16")


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_equals_plain_attention_on_packed_rows(causal):
    rng = np.random.default_rng(0)
    segments = random_rows(rng, ROWS, 64)[1]
    qkv = [jnp.asarray(rng.normal(size=(3, 64, 4, 64)), jnp.float32) for _ in range(3)]

    def values_and_gradients(backend):
        def total(qkv):
            mask = segment_mask(segments, segments, causal=causal)
            out = attention(*(x.astype(jnp.bfloat16) for x in qkv), mask, backend=backend).astype(jnp.float32)
            return jnp.sin(out).sum(), out

        return jax.jit(jax.grad(total, has_aux=True))(qkv)

    assert_trees_close(values_and_gradients("cudnn"), values_and_gradients("plain"), atol=0.06, rtol=0.03)


def test_the_default_step_calls_cudnn_forwards_and_backwards():
    config = Config(model=ModelConfig(encoder_layers=1, decoder_layers=1))
    runtime = choose_runtime(config.runtime, config.model)
    model = Transformer(config.model, VOCAB, dtype=runtime.dtype, backend=runtime.attention)
    tokens, segments = random_rows(np.random.default_rng(0), ROWS, 64)
    batch = jax.device_get(Batch(tokens, tokens, segments, segments))
    state, update = runtime.replicate(initial_state(model, config)), make_update(model, config, runtime)

    calls = [line for line in update.lower(state, batch, 1).compile().as_text().splitlines() if "__cudnn$fmha" in line]
    assert {"SoftmaxBackward" in line for line in calls} == {False, True}
    assert np.isfinite(update(state, runtime.place(batch))[1].gradient_norm)


@pytest.mark.parametrize("length", [32, 64, 128, 192])
@pytest.mark.parametrize("positions", ["sinusoidal", "relative"])
def test_cudnn_passes_the_check_that_a_run_starts_with(length, positions):
    assert cudnn_fault(ModelConfig(positions=positions), (49, length, length)) == ""
    assert cudnn_fault(ModelConfig(positions=positions), (49, length, length), train=False) == ""


def test_the_gpus_gradient_is_the_cpus():
    config = Config(model=ModelConfig(encoder_layers=1, decoder_layers=1))
    tokens, segments = jax.device_get(random_rows(np.random.default_rng(0), ROWS * 23, 64))
    params = jax.device_get(initial_state(Transformer(config.model, VOCAB), config).params)

    def gradient(platform, **options):
        model, batch = Transformer(config.model, VOCAB, **options), Batch(tokens, tokens, segments, segments)
        loss = token_loss(model, config, None)
        step = jax.jit(lambda params: mean_gradient(loss, config, params, batch, jnp.int32(1), None)[0])
        leaves = jax.tree.leaves(step(jax.device_put(params, jax.devices(platform)[0])))
        return np.concatenate([np.ravel(x) for x in leaves])

    found, expected = gradient("gpu", dtype=jnp.bfloat16, backend="cudnn"), gradient("cpu", backend="plain")
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
