import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attn_jax.config.schema import Config, TrainConfig
from attn_jax.core.batch import Batch
from attn_jax.core.model.stacks import stacked, unstacked
from attn_jax.core.ops.loss import Loss
from attn_jax.core.update.losses import token_loss
from attn_jax.core.update.optimizer import learning_rate, make_optimizer
from attn_jax.core.update.step import TrainState, mean_gradient
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.runtime import _split
from attn_jax.devices.sharding import AXIS
from attn_jax.training.compiled import make_update
from tests.helpers import assert_trees_close, random_rows, small_model

ONE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}


def uneven_batch(seed=0, length=8):
    """Five rows with very different numbers of tokens. Split four ways, one part is nothing but padding."""
    rng = np.random.default_rng(seed)
    source, source_segments = random_rows(rng, [[4, 4], [2], [3, 3], [8], [1]], length)
    target, target_segments = random_rows(rng, [[5, 3], [1], [2, 4], [2], [7]], length)
    return Batch(*map(np.asarray, (source, target, source_segments, target_segments)))


def cpu_runtime(config, devices):
    return choose_runtime(config.runtime, config.model, jax.devices("cpu")[:devices])


def fresh_state(params, config, runtime):
    params = jax.device_get(params)
    ema = jax.tree.map(np.copy, params) if config.train.ema_decay else None
    return runtime.replicate(
        TrainState(np.int32(0), np.int32(0), params, jax.device_get(make_optimizer(config).init(params)), ema)
    )


@pytest.fixture(scope="module")
def plain():
    """A model, and its mean loss and gradient on `uneven_batch`, with no devices, chunks or empty rows."""
    (model, params), batch = small_model(**ONE_LAYER), Batch(*map(jnp.asarray, uneven_batch()))

    def loss(params):
        log_probs = jax.nn.log_softmax(model.apply({"params": params}, *batch))
        true = jnp.take_along_axis(log_probs, batch.target[..., None], axis=-1)[..., 0]
        return -(0.9 * true + 0.1 * log_probs.mean(-1)).mean(where=batch.target_segments > 0)

    with jax.default_matmul_precision("highest"):
        return model, *jax.device_get((params, *jax.jit(jax.value_and_grad(loss))(params)))


@pytest.mark.parametrize(("devices", "micro_batches"), [(1, 1), (4, 1), (1, 4), (2, 2)])
def test_any_split_of_the_batch_gives_the_same_loss_and_gradient_on_every_device(plain, devices, micro_batches):
    model, params, expected_loss, expected_gradient = plain
    config = Config(model=model.config)

    def on_device(batch):
        return mean_gradient(token_loss(model, config, None), config, params, batch, jnp.int32(1), AXIS)

    results = jax.device_get(jax.pmap(on_device, AXIS)(_split(uneven_batch(), devices, micro_batches)))
    for device in range(devices):
        gradient, (loss, *_) = jax.tree.map(lambda x: x[device], results)  # noqa: B023
        assert loss.tokens == 24
        assert loss.smoothed / loss.tokens == pytest.approx(expected_loss, rel=1e-5)
        assert_trees_close(gradient, expected_gradient, atol=2e-6)


@pytest.fixture(scope="module")
def stepper():
    model, params = small_model(**ONE_LAYER, dropout=0.2)
    config = Config(model=model.config, train=TrainConfig(learning_rate=0.01, warmup_steps=2, ema_decay=0.8))
    runtime = cpu_runtime(config, 4)
    update = make_update(model, config, runtime)
    return lambda: fresh_state(params, config, runtime), lambda state, batch: update(state, runtime.place(batch))


def test_replicas_stay_equal_and_the_old_state_is_donated(stepper):
    start, update = stepper
    state = start()
    for seed in range(3):
        old = state
        state, metrics = update(state, uneven_batch(seed))
        assert all(array.is_deleted() for array in jax.tree.leaves(old))
    for array in jax.tree.leaves((state, metrics)):
        first, *others = (np.asarray(shard.data) for shard in array.addressable_shards)
        assert len(others) == 3
        assert all(np.array_equal(first, other) for other in others)


def test_the_step_compiles_once_per_shape_and_moves_nothing_to_or_from_the_host(stepper, caplog):
    start, update = stepper
    state = start()
    state, _ = update(state, uneven_batch())
    batches = [uneven_batch(seed, length) for seed, length in enumerate([8, 16, 8, 16, 16, 8])]
    with jax.log_compiles(), jax.transfer_guard("disallow"):
        for batch in batches:
            state, _ = update(state, batch)
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1  # for the new length


def test_an_update_that_is_not_finite_changes_nothing_but_the_counts(stepper):
    start, update = stepper
    state, _ = update(start(), uneven_batch())
    before, batch = jax.tree.map(np.array, state), uneven_batch(1)
    state, metrics = update(state, batch._replace(source=batch.source + 1000))  # ids beyond the table embed as NaN
    assert (state.step, state.skipped, metrics.is_finite) == (2, 1, False)
    assert_trees_close(state.trees(), before.trees(), atol=0)
    state, metrics = update(state, batch)
    assert (state.skipped, metrics.is_finite, metrics.learning_rate) == (1, True, pytest.approx(0.01))


def test_the_ema_is_the_normalised_weighted_mean_of_all_weights_so_far(stepper):
    start, update = stepper
    state, history = start(), []
    for seed in range(4):
        state, _ = update(state, uneven_batch(seed))
        history.append(jax.tree.map(np.array, state.params))
    expected = jax.tree.map(lambda *steps: np.average(steps, axis=0, weights=0.8 ** np.arange(4)[::-1]), *history)
    assert_trees_close(state.ema, expected, atol=1e-6)
    assert not np.allclose(state.ema["embedding"], state.params["embedding"], atol=1e-3)


@pytest.mark.parametrize("optimizer", ["adam", pytest.param("muon", marks=pytest.mark.slow)])
def test_a_stacked_state_has_few_arrays_and_gets_the_same_update(optimizer):
    model, params = small_model(encoder_layers=3, decoder_layers=2, dropout=0.1)
    train = TrainConfig(
        optimizer=optimizer, warmup_steps=2, weight_decay=0.5, clip_norm=0.1, ema_decay=0.5, adam_epsilon=1e-3
    )
    config = Config(model=model.config, train=train)
    runtime, batch = cpu_runtime(config, 2), _split(uneven_batch(), 2, 1)
    update, state = make_update(model, config, runtime), jax.device_get(fresh_state(params, config, runtime))

    found, metrics = update(runtime.replicate(stacked(state)), batch)

    assert len(jax.tree.leaves(found)) < len(jax.tree.leaves(state)) / 2
    assert_trees_close((unstacked(found), metrics), update(runtime.replicate(state), batch), atol=1e-5)


def test_the_default_schedule_is_equation_3():
    steps = np.array([1, 2, 3999, 4000, 4001, 100_000])
    expected = 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5)
    np.testing.assert_allclose(learning_rate(Config(), steps), expected, rtol=1e-6)


@pytest.mark.parametrize(("steps", "expected"), [(5, [0.5, 1, 0.75, 0.5, 0.25]), (1, [0.5])])
def test_the_linear_schedule_wastes_neither_its_first_step_nor_its_last(steps, expected):
    config = Config(train=TrainConfig(steps=steps, schedule="linear", learning_rate=1.0, warmup_steps=2))
    np.testing.assert_allclose(learning_rate(config, np.arange(1, steps + 1)), expected)


@pytest.mark.usefixtures("standard_promotion")
def test_the_optimiser_is_adam_after_clipping():
    config = Config(train=TrainConfig(learning_rate=0.1, warmup_steps=2, clip_norm=1.0))
    optimizer, m, v = make_optimizer(config), 0, 0
    state = optimizer.init(jnp.zeros(2))
    for step, (gradient, rate) in enumerate(
        [([3.0, -4.0], 0.05), ([0.1, 0.2], 0.1), ([-9.0, 0.0], 0.1 * (2 / 3) ** 0.5)], 1
    ):
        change, state = optimizer.update(jnp.array(gradient), state)
        g = np.array(gradient) / max(1, np.linalg.norm(gradient))
        m, v = 0.9 * m + 0.1 * g, 0.98 * v + 0.02 * g**2
        np.testing.assert_allclose(
            change, -rate * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.98**step)) + 1e-9), rtol=1e-4
        )


@pytest.mark.usefixtures("standard_promotion")
def test_a_bfloat16_step_keeps_float32_state_and_nearly_the_same_loss(plain):
    model, params, expected_loss, _ = plain
    config = Config(model=model.config)
    runtime = dataclasses.replace(cpu_runtime(config, 2), precision="bfloat16")
    update = make_update(model.clone(dtype=runtime.dtype), config, runtime)
    state, metrics = update(fresh_state(params, config, runtime), _split(uneven_batch(), 2, 2))
    loss = Loss(*jax.device_get(metrics.loss))
    assert loss.smoothed / loss.tokens == pytest.approx(expected_loss, rel=0.01)
    assert {array.dtype.name for array in jax.tree.leaves(state)} == {"float32", "int32"}


@pytest.mark.parametrize("options", [{}, {"r_drop": 1.0}])
def test_in_bfloat16_nothing_of_ours_is_promoted_unasked(options):
    model, params = small_model(**ONE_LAYER, dropout=0.1, output_bias=True)
    apply, batch = partial(model.clone(dtype=jnp.bfloat16).apply, {"params": params}), uneven_batch()

    def train_and_search(batch):
        loss = apply(*batch, smoothing=0.1, train=True, rngs={"dropout": jax.random.key(0)}, method="loss", **options)
        cache = apply(batch.source, batch.source_segments, 2, 3, method="start")
        return loss.smoothed, *apply(batch.target[:, :2], cache, method="step")

    with jax.numpy_dtype_promotion("strict"):
        loss, logits, cache = jax.eval_shape(train_and_search, batch)
    assert (loss.dtype, logits.dtype, cache.target[0].keys.dtype) == (jnp.float32, jnp.float32, jnp.bfloat16)


@pytest.mark.usefixtures("standard_promotion")
def test_muon_orthogonalises_q_k_and_v_apart_and_leaves_the_rest_to_adamw():
    model, params = small_model(**ONE_LAYER, d_k=3, d_v=5)
    train = TrainConfig(optimizer="muon", learning_rate=0.1, warmup_steps=1, weight_decay=0.5)
    optimizer, rng = make_optimizer(Config(model=model.config, train=train)), np.random.default_rng(0)
    gradient = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), params)
    changes, _ = jax.jit(optimizer.update)(gradient, optimizer.init(params), params)

    def by_singular_values(matrix):
        u, s, vt = np.linalg.svd(matrix.astype(float) / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        return u * s @ vt * 0.2 * max(matrix.shape) ** 0.5

    def expected(path, g, weight):
        direction = np.sign(g)  # Adam's first step
        if path[-1].key == "kernel":
            parts = np.split(g, {"qkv": [6, 12], "kv": [6]}.get(path[-2].key, []), axis=1)
            direction = np.hstack([by_singular_values(part) for part in parts])
        return -0.1 * (direction + 0.5 * np.asarray(weight) * (g.ndim == 2))

    assert_trees_close(changes, jax.tree.map_with_path(expected, gradient, params), atol=1e-4)


def test_rematerialisation_gives_the_same_gradient_with_the_same_dropout():
    (model, params), batch = small_model(dropout=0.3), Batch(*map(jnp.asarray, uneven_batch()))

    def gradient(model):
        options = {"train": True, "rngs": {"dropout": jax.random.key(0)}, "method": "loss"}
        return jax.jit(jax.grad(lambda params: model.apply({"params": params}, *batch, **options).smoothed))(params)

    assert_trees_close(gradient(model.clone(remat=True)), gradient(model), atol=2e-5)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.usefixtures("standard_promotion")
def test_the_step_lowers_for_accelerators(platform):
    model, params = small_model(**ONE_LAYER, dropout=0.1)
    config = Config(model=model.config, train=TrainConfig(optimizer="muon", ema_decay=0.9, clip_norm=1.0))
    runtime = dataclasses.replace(cpu_runtime(config, 4), precision="bfloat16")
    update = make_update(model.clone(dtype=runtime.dtype, remat=True), config, runtime)
    traced = jax.jit(update.compiled).trace(fresh_state(params, config, runtime), _split(uneven_batch(), 4, 2), {})
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "all_reduce" in text
    assert "xbf16>" in text
