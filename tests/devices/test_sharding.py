"""`runtime.shard_state`, judged by runs under plain pmap."""

import dataclasses
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import attn_jax
from attn_jax.config.loading import load_config, with_values
from attn_jax.config.schema import Config, RuntimeConfig
from attn_jax.core.batch import Batch
from attn_jax.core.model.stacks import unstacked
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.update.step import initial_state
from attn_jax.devices.choice import choose_runtime
from attn_jax.training.compiled import built_on, for_training, make_update
from attn_jax.training.plan.sizing import arranged
from tests.helpers import assert_same_run, assert_trees_close, random_rows, read_metrics, small_model, stop_after

SHARDED = "runtime.shard_state=true"


def test_a_sharded_run_has_the_losses_and_scores_of_a_plain_one(run_with, run, finished_run, caplog):
    caplog.set_level("INFO", "attn_jax")
    assert run_with(SHARDED)
    assert "the state is sharded over 4 devices" in caplog.messages
    for name in ("loss", "gradient_norm", "valid_loss", "valid_bleu"):
        assert read_metrics(run, name) == pytest.approx(read_metrics(finished_run, name), rel=2e-3)


@pytest.mark.slow
def test_a_run_resumes_on_other_devices_sharded_or_not(run_with, tmp_path):
    plain = "model.dropout=0"  # whose masks follow the devices
    assert run_with(plain, name="unbroken")
    assert not run_with(plain, SHARDED, should_stop=stop_after(6))
    assert not run_with(plain, should_stop=stop_after(6), devices=jax.devices()[:3])
    twin = shutil.copytree(tmp_path / "run", tmp_path / "twin")
    assert run_with(plain, SHARDED, devices=jax.devices()[:2])
    for name in ("loss", "valid_loss"):
        assert read_metrics(tmp_path / "run", name) == pytest.approx(
            read_metrics(tmp_path / "unbroken", name), rel=2e-3
        )

    assert not run_with(plain, SHARDED, devices=jax.devices()[:2], name="twin", should_stop=stop_after(2))
    assert run_with(plain, SHARDED, devices=jax.devices()[:2], name="twin")
    assert_same_run(twin, tmp_path / "run")


def with_a_penalty(model, params, batch, key):
    loss = model.apply({"params": params}, *batch, method="loss")
    return loss, {"penalty": 0.01 * sum(jnp.square(x).sum() for x in jax.tree.leaves(params))}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("settings", "micro_batches", "own"),
    [
        ({"train.lora_rank": 16, "train.clip_norm": 0.1}, 2, ()),
        pytest.param({"train.optimizer": "muon", "train.ema_decay": 0.9}, 1, (), marks=pytest.mark.slow),
        pytest.param({}, 1, (with_a_penalty, optax.adafactor(0.1, min_dim_size_to_factor=8)), marks=pytest.mark.slow),
    ],
)
def test_an_update_is_the_same_and_no_device_holds_a_matrix_whole(settings, micro_batches, own):
    model, params = small_model(encoder_layers=1, decoder_layers=1, dropout=0.1, positions="relative")
    config = with_values(Config(model=model.config), settings | {"train.warmup_steps": 1, "train.adam_epsilon": 1e-3})
    tokens, segments = jax.device_get(random_rows(np.random.default_rng(0), [[3, 4], [8], [2], [5, 1]] * 2, 8))

    def updated(shard_state):
        runtime = choose_runtime(RuntimeConfig(shard_state=shard_state), config.model, train=True)
        update = make_update(for_training(model, config, runtime), config, runtime, *own)
        first = partial(initial_state, model, config, optimizer=own[1] if own else None)
        state = built_on(runtime, first, jax.device_get(params))
        return update(state, runtime.place(Batch(tokens, tokens, segments, segments), micro_batches))

    (state, metrics), expected = updated(True), updated(False)
    assert_trees_close((state, metrics.loss), (unstacked(expected[0]), expected[1].loss), atol=1e-4, rtol=1e-4)
    large = [x for x in jax.tree.leaves(state) if x.ndim > 1]
    assert {x.size // x.addressable_shards[0].data.size for x in large} == {4}


def test_it_comes_on_by_itself_only_if_the_state_would_not_fit(caplog):
    config = load_config("base")
    model, runtime = Transformer(config.model, 37_000), choose_runtime(config.runtime, config.model, train=True)
    # 63M weights take 0.25 GB: three times for the state, and twice more for a gradient and a copy.
    assert not arranged(runtime, model, config, given_bytes=1.6e9).shards_state
    assert arranged(runtime, model, config, given_bytes=1.4e9).shards_state
    assert not arranged(runtime, model, load_config("base", "runtime.shard_state=false"), given_bytes=1).shards_state
    assert not caplog.messages
    arranged(dataclasses.replace(runtime, devices=runtime.devices[:3]), model, config, given_bytes=1e9)
    assert "stays whole, as 3 divides none" in caplog.text


@pytest.mark.slow
def test_sharded_weights_translate_the_same(finished_run):
    texts = ["The child sees a dog.", "The queen buys a book."] * 40
    assert attn_jax.load(finished_run, SHARDED).translate(texts) == attn_jax.load(finished_run).translate(texts)
