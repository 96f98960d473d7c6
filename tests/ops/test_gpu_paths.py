"""What only a GPU runs, run here on the CPU against formulas and plain twins."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import attn_jax
from attn_jax.batches.packing import Shape
from attn_jax.config.schema import Config, RuntimeConfig, TrainConfig
from attn_jax.core.batch import Batch
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.attention import attention
from attn_jax.core.ops.fast import cudnn, gpu
from attn_jax.core.update.step import initial_state, update
from attn_jax.devices import choice, cudnn_check
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.hosts import Hosts
from attn_jax.errors import UserError
from tests.helpers import assert_trees_close, random_rows, small_model

XLA_ATTENTION = jax.nn.dot_product_attention


def forget_checks():
    cudnn_check._results.clear_cache()
    cudnn_check._fault_on.cache_clear()


@pytest.fixture
def fake_cudnn(monkeypatch):
    """XLA's attention in cuDNN's place, with Hopper's fault. `spoil` adds another: it gets and returns gradients."""

    def install(spoil=lambda *gradients: gradients):
        def kernel(q, k, v, *, mask, bias, scale, implementation):
            def forward(q, k, v, bias, mask):
                return XLA_ATTENTION(q, k, v, bias, mask, scale=scale)

            if implementation != "cudnn":
                return forward(q, k, v, bias, mask)

            def backward(inputs, cotangent):
                q, k, *_, mask = inputs
                d_q, *others, _ = jax.vjp(forward, *inputs)[1](cotangent)
                if k.shape[1] % 128 == 64:
                    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / q.shape[-1] ** 0.5
                    d_q = jnp.where((jax.nn.logsumexp(scores, -1, where=mask) < -88.7).any(), jnp.nan, d_q)
                return *spoil(d_q, *others), None

            faulty = jax.custom_vjp(forward)
            faulty.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
            return faulty(q, k, v, bias, mask)

        monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
        forget_checks()

    install()
    return install


@pytest.mark.usefixtures("fake_cudnn")
@pytest.mark.parametrize(
    ("rows", "queries", "keys", "mask_heads", "bias_rows"),
    [(4, 64, 64, 1, 0), (3, 8, 64, 2, 1), (1, 16, 192, 1, 0), (2, 8, 64, 1, 2)],
)
def test_paired_rows_equal_plain_attention_even_where_cudnn_would_overflow(rows, queries, keys, mask_heads, bias_rows):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(rows, n, 2, 8)).astype(np.float32) for n in (queries, keys, keys))
    q[..., 0], k[..., 0] = 18, -18
    mask = jnp.asarray(rng.random((rows, mask_heads, queries, keys)) < 0.5)
    bias = rng.normal(size=(bias_rows, 2, queries, keys)).astype(np.float32) if bias_rows else None

    def results(backend):
        def total(qkv, bias):
            return jnp.sin(out := attention(*qkv, mask, bias=bias, backend=backend)).sum(), out

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))((q, k, v), bias)

    assert_trees_close(results("cudnn"), results("plain"), atol=1e-3)


@pytest.mark.usefixtures("fake_cudnn")
def test_an_update_by_the_gpus_paths_equals_one_by_the_plain_ones(monkeypatch):
    model, params = small_model(encoder_layers=1, decoder_layers=1, dropout=0.2, output_bias=True)
    config = Config(model=model.config, train=TrainConfig(clip_norm=0.1), runtime=RuntimeConfig(loss_chunk_tokens=64))
    rng, rows = np.random.default_rng(0), [[20, 30, 14], [40], [3]]
    (source, source_segments), (target, target_segments) = random_rows(rng, rows, 64), random_rows(rng, rows, 64)
    batch = Batch(source, target, source_segments, target_segments)

    def moments_and_metrics(model):
        state, metrics = jax.jit(lambda state: update(state, batch, model=model, config=config))(
            initial_state(model, config, params)
        )
        return state.optimizer, metrics.loss, metrics.gradient_norm

    expected = moments_and_metrics(model.clone(backend="plain"))
    taken = []

    def as_on_a_gpu(*arguments, default, cuda=None, cpu=None):
        taken.append((cuda or default).__name__)
        return (cuda or default)(*arguments)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_a_gpu)
    monkeypatch.setattr(cudnn, "is_worth_multiplying_apart", lambda x: True)
    assert_trees_close(moments_and_metrics(model.clone(backend="cudnn", remat=True)), expected, atol=1e-8, rtol=1e-3)
    assert set(taken) == {"one_pass_log_sum_exp", "norm_by_shape", "scaled_as_one_vector", "_barrier"}


@pytest.mark.parametrize("spread", [0.0, 1.0, 1e4])
def test_the_log_sum_exp_in_one_pass_is_scipys(spread):
    scores = (spread * np.random.default_rng(0).normal(size=(4, 300))).astype(np.float32)
    scores[0, :200], scores[1, 100:], scores[2] = -np.inf, -np.inf, scores[2] - 1e6
    np.testing.assert_allclose(gpu.one_pass_log_sum_exp(jnp.asarray(scores)), logsumexp(scores, -1), rtol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_not_hidden(bad):
    assert not np.isfinite(gpu.one_pass_log_sum_exp(jnp.array([[0.0, bad, 1.0]])))


def test_relu_has_the_usual_values_and_gradient():
    x = jnp.array([-2.0, -0.0, 0.0, 1e-30, 3.0])
    np.testing.assert_array_equal(jax.jvp(gpu.relu, (x,), (x + 1,)), [np.maximum(x, 0), np.where(x > 0, x + 1, 0)])


def checked(setting="auto"):
    config = Config(
        model=ModelConfig(d_model=16, num_heads=2, positions="relative"), runtime=RuntimeConfig(attention=setting)
    )
    runtime = dataclasses.replace(choose_runtime(RuntimeConfig(), config.model), attention="cudnn")
    return cudnn_check.with_trusted_attention(runtime, config, [Shape(12, 64, 64)] * 2, Hosts())


@pytest.mark.usefixtures("fake_cudnn")
@pytest.mark.parametrize(("version", "warnings"), [((0, 10, 2), 1), ((0, 11, 2), 0)])
@pytest.mark.usefixtures("standard_promotion")
def test_a_sound_cudnn_is_trusted_and_an_old_jax_is_named(version, warnings, monkeypatch, caplog):
    monkeypatch.setattr(jax.version, "__version_info__", version)
    assert checked().attention == "cudnn"
    assert ["gradient for the mask" in message for message in caplog.messages] == [True] * warnings


def refuse(*_):
    raise RuntimeError("No valid engine configs\nand pages of detail")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda q, k, v, b: (q, k * 0.9, v, b), "cuDNN got the keys' gradient wrong on rows of 64"),
        (lambda q, k, v, b: (q, k, v.at[0, 0].set(jnp.nan), b), "cuDNN got the values' gradient wrong on rows of 64"),
        (lambda q, k, v, b: (q, k, v, 0 * b), "cuDNN got the bias's gradient wrong on rows of 64"),
        (refuse, "cuDNN failed on rows of 64 (No valid engine configs)"),
    ],
)
@pytest.mark.usefixtures("standard_promotion")
def test_a_faulty_cudnn_gives_way_to_xla_with_a_warning(spoil, reason, fake_cudnn, caplog):
    fake_cudnn(spoil)
    runtime = checked()
    assert (runtime.attention, runtime.attention_reason) == ("xla", reason)
    assert [(record.levelno, reason in record.message) for record in caplog.records] == [(logging.WARNING, True)]
    with pytest.raises(UserError, match=r"runtime\.attention=cudnn cannot run"):
        checked("cudnn")


@pytest.mark.usefixtures("fake_cudnn")
@pytest.mark.usefixtures("standard_promotion")
def test_the_check_would_find_hoppers_fault_without_the_pairing(monkeypatch):
    monkeypatch.setattr(cudnn, "needs_pairing", lambda keys: False)
    assert checked().attention_reason == "cuDNN overflowed in the queries' gradient on rows of 64"


SHORT, LONG = "The child sees a dog.", "The child sees a dog and " * 14


@pytest.fixture
def load_with_cudnn(finished_run, monkeypatch):
    """Gives a translator whose cuDNN hands its output to `spoil` on rows of `shortest` or more."""

    def load(spoil, shortest, *words):
        def kernel(q, k, v, *, implementation, **options):
            output = XLA_ATTENTION(q, k, v, **options)
            return spoil(output) if implementation == "cudnn" and k.shape[1] >= shortest else output

        monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
        monkeypatch.setattr(cudnn, "needs_pairing", lambda keys: False)
        monkeypatch.setattr(choice, "_choose_attention", lambda *_: ("cudnn", ""))
        forget_checks()
        return attn_jax.load(finished_run, *words)

    return load


USES = {
    "search": lambda translator: translator.n_best(LONG, 1, plain=True, beam_size=1)[0][0].score,
    "scoring": lambda translator: translator.score([SHORT], [LONG])[0].log_probability,
    "tags": lambda translator: translator.engine.attention(None, [list(range(70))], [[5, 6]])[0],
}


@pytest.mark.parametrize(("use", "spoil"), [("search", refuse), ("scoring", jnp.negative), ("tags", refuse)])
@pytest.mark.usefixtures("standard_promotion")
def test_inference_gives_up_a_cudnn_that_fails_on_long_rows(finished_run, load_with_cudnn, use, spoil, caplog):
    expected = USES[use](attn_jax.load(finished_run))
    translator = load_with_cudnn(spoil, 128)
    assert translator.model.backend == "cudnn"
    np.testing.assert_array_equal(USES[use](translator), expected)
    assert caplog.text.count("on rows of 128") == 1


@pytest.mark.usefixtures("standard_promotion")
def test_loading_finds_a_broken_cudnn_and_refuses_it_if_it_was_named(load_with_cudnn):
    translator = load_with_cudnn(jnp.negative, 1)
    assert translator.model.backend == "xla"
    assert "cuDNN got attention's output wrong" in str(translator.runtime)
    with pytest.raises(UserError, match=r"runtime\.attention=cudnn cannot run"):
        load_with_cudnn(jnp.negative, 1, "runtime.attention=cudnn")


@pytest.mark.usefixtures("standard_promotion")
def test_a_sound_cudnn_is_kept_for_inference_and_tested_once_for_each_length(load_with_cudnn):
    translator = load_with_cudnn(lambda output: output, 1)
    for _ in range(2):
        translator.score([SHORT], [SHORT])
    assert (translator.model.backend, cudnn_check._fault_on.cache_info().misses) == ("cudnn", 2)  # 32 and 64
