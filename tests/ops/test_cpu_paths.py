"""What training does on a CPU alone, against NumPy and the plain step."""

import os
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from attn_jax.config.schema import Config, RuntimeConfig, TrainConfig
from attn_jax.core.batch import Batch
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.inspection import init_params
from attn_jax.core.model.stacks import unstacked
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.ops.attention import attention
from attn_jax.core.ops.backends import CpuTraining
from attn_jax.core.ops.layers import matmul
from attn_jax.core.update.optimizer import orthogonalize
from attn_jax.core.update.step import initial_state, update
from attn_jax.devices import choice
from attn_jax.training.compiled import for_devices, make_update
from tests.helpers import assert_trees_close, random_rows, small_model


def rounded(x, dtype):
    return x.astype(jnp.dtype(dtype)).astype(np.float64)


def product_and_gradients(operands):
    def run(a, b, d_out):
        out, backward = jax.vjp(partial(matmul, backend=CpuTraining("xla", operands)), a, b)
        return out, *backward(d_out)

    return run


@pytest.mark.parametrize("seed", range(8))
def test_products_and_their_gradients_round_their_operands_and_nothing_else(seed):
    rng, operands = np.random.default_rng(seed), "bfloat16" if seed else "float32"
    (m, k, n), batch = rng.choice([32, 33, 47, 64, 200], 3), [(), (1,), (3,)][seed % 3]
    a, b, d_out = (rng.normal(size=(*batch, *shape)).astype(np.float32) for shape in [(m, k), (k, n), (m, n)])
    run = product_and_gradients(operands)
    found = jax.jit(jax.vmap(run) if batch and seed % 2 else run)(a, b, d_out)
    a, b, d_out = (rounded(x, operands) for x in (a, b, d_out))
    for ours, exact in zip(found, (a @ b, d_out @ b.mT, a.mT @ d_out), strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-4)


def test_thin_matrices_are_not_rounded():
    a, b = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    found = matmul(jnp.asarray(a[:1]), jnp.asarray(b), CpuTraining("xla", "bfloat16"))
    np.testing.assert_allclose(found, a[:1] @ b, atol=1e-4)


def test_muon_in_bfloat16_products_brings_singular_values_near_one_and_keeps_the_vectors():
    x = np.random.default_rng(0).normal(size=(2, 96, 32)).astype(np.float32)
    found = np.asarray(jax.jit(partial(orthogonalize, dtype=jnp.float32, backend=CpuTraining("xla", "bfloat16")))(x))
    u, _, v = np.linalg.svd(x, full_matrices=False)
    assert np.abs(np.linalg.svd(found, compute_uv=False) - 0.95).max() < 0.3
    assert np.abs((u.mT @ found @ v.mT) * (1 - np.eye(32))).max() < 0.05


def test_xla_keeps_all_three_products_in_bfloat16():
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(512, 128), (128, 384), (512, 384)]]
    program = jax.jit(product_and_gradients("bfloat16")).lower(*arrays).compile().as_text()
    operands = [name for pair in re.findall(r" dot\((%[\w.]+), (%[\w.]+)\)", program) for name in pair]
    assert [re.search(rf"{name} = (\w+)", program)[1] for name in operands] == ["bf16"] * 6


@pytest.mark.parametrize(
    ("mask_shape", "has_bias"), [(None, False), ((5, 7), False), ((2, 1, 7), True), ((2, 3, 5, 7), False)]
)
def test_attention_and_its_gradients_are_the_plain_ones(mask_shape, has_bias):
    rng = np.random.default_rng(0)
    q, k, v, d_out = (jnp.float32(3 * rng.normal(size=(2, length, 3, 4))) for length in (5, 7, 7, 5))
    mask = None if mask_shape is None else jnp.asarray(rng.random(mask_shape) < 0.5).at[..., 0].set(True)
    bias = jnp.float32(rng.normal(size=(1, 3, 5, 7))) if has_bias else None

    def results(backend):
        out, backward = jax.vjp(lambda b, *qkv: attention(*qkv, mask, bias=b, backend=backend), bias, q, k, v)
        return out, backward(d_out)

    tuned = CpuTraining("xla", "float32")
    assert "custom_vjp" in str(jax.make_jaxpr(partial(attention, backend=tuned))(q, k, v))
    ours = jax.jit(lambda: results(tuned))()
    assert_trees_close(ours, jax.jit(lambda: results("plain"))(), atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "devices", "r_drop", "least", "most"),
    [
        ("float32", 3, 0.0, 0, 1e-4),
        ("bfloat16_products", 2, 0.0, 1e-4, 0.02),
        ("bfloat16_products", 1, 1.0, 1e-4, 0.02),
    ],
)
def test_an_update_is_the_plain_one_to_within_its_precision(precision, devices, r_drop, least, most):
    # Rounding would switch some of ReLU's gradients on or off.
    sizes = {"d_model": 32, "d_ff": 48, "num_heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    model = Transformer(ModelConfig(**sizes, dropout=0.0, activation="gelu"), 64)
    params = init_params(model, jax.random.key(0))
    optimizer = "muon" if precision == "float32" else "adam"  # Muon magnifies the rounding of a low-rank gradient
    train = TrainConfig(optimizer=optimizer, learning_rate=0.1, warmup_steps=1, adam_epsilon=1.0, r_drop=r_drop)
    config = Config(model=model.config, train=train, runtime=RuntimeConfig(precision=precision))
    rng = np.random.default_rng(1)
    (source, source_segments), (target, target_segments) = (random_rows(rng, [[9, 6]] * 12, 16) for _ in range(2))
    batch = Batch(*map(np.asarray, (source, target, source_segments, target_segments)))
    plain, _ = jax.jit(partial(update, model=model, config=config))(initial_state(model, config, params), batch)

    runtime = choice.choose_runtime(config.runtime, model.config, jax.devices("cpu")[:devices], train=True)
    state = runtime.replicate(for_devices(initial_state(model, config, params), runtime))
    ours, _ = make_update(model, config, runtime)(state, runtime.place(batch))
    error = optax.tree.norm(optax.tree.sub(unstacked(jax.device_get(ours.params)), jax.device_get(plain.params)))
    assert least <= error / optax.tree.norm(optax.tree.sub(plain.params, params)) < most


@pytest.mark.parametrize(
    ("description", "train", "precision"),
    [
        ("vendor_id\t: AuthenticAMD\nflags\t\t: avx2 avx512_bf16 clzero\n", True, "bfloat16_products"),
        ("vendor_id\t: AuthenticAMD\nflags\t\t: avx2 avx512_bf16 clzero\n", False, "float32"),
        ("vendor_id\t: AuthenticAMD\nflags\t\t: avx2 clzero\n", True, "float32"),
        ("vendor_id\t: GenuineIntel\nflags\t\t: avx2 avx512_bf16\n", True, "float32"),
        (None, True, "float32"),
    ],
)
def test_only_training_on_a_processor_known_to_gain_rounds_its_products(
    description, train, precision, tmp_path, monkeypatch
):
    monkeypatch.setattr(choice, "_CPU_INFO", tmp_path / "cpuinfo")
    if description:
        (tmp_path / "cpuinfo").write_text(description)
    assert choice.choose_runtime(RuntimeConfig(), ModelConfig(), jax.devices("cpu"), train=train).precision == precision


def test_a_users_loss_may_differentiate_in_forward_mode():
    model, params = small_model(d_model=32, d_ff=32, encoder_layers=1, decoder_layers=1)
    ids, segments = map(np.asarray, random_rows(np.random.default_rng(0), [[16]] * 4, 16))

    def loss(model, params, batch, key):
        return jax.jvp(lambda params: model.apply({"params": params}, *batch).mean(), [params], [params])[1]

    config = Config(model=model.config)
    runtime = choice.choose_runtime(config.runtime, model.config, jax.devices("cpu")[:1], train=True)
    state = runtime.replicate(initial_state(model, config, params))
    _, metrics = make_update(model, config, runtime, loss)(state, runtime.place(Batch(ids, ids, segments, segments)))
    assert metrics.is_finite
    assert metrics.gradient_norm > 0


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: [])(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("preset", "devices"), [("multi30k", 2), ("base", 1), ("pretrain train.init_from=wide", 1)])
def test_the_command_line_splits_the_cpu_for_a_small_model(preset, devices):
    code = (
        "import attn_jax, jax; from attn_jax.cli.process import split_the_cpu_to_train\n"
        f"split_the_cpu_to_train(attn_jax.load_config(*{preset.split()})); print(jax.device_count())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) == devices
