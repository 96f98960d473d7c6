"""The step that loops over a stack's layers, against the one that runs them in turn."""

import dataclasses

import jax
import pytest

from attn_jax.batches.packing import Shape
from attn_jax.config.loading import load_config
from attn_jax.config.schema import Config, TrainConfig
from attn_jax.core.model.stacks import unstacked
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.update.step import initial_state
from attn_jax.devices.choice import choose_runtime
from attn_jax.training.compiled import for_devices, make_update, state_shapes
from attn_jax.training.plan.own_parts import OwnParts
from attn_jax.training.plan.sizing import arranged, lowered_step
from tests.helpers import assert_trees_close, small_model
from tests.training.test_step import uneven_batch


def runtime_for(config, **changes):
    return dataclasses.replace(choose_runtime(config.runtime, config.model, jax.devices()[:1]), **changes)


@pytest.mark.parametrize(
    ("sizes", "recipe"),
    [
        ({"positions": "relative", "activation_dropout": 0.2, "attention_dropout": 0.2}, {"weight_decay": 0.5}),
        pytest.param({}, {"optimizer": "muon", "freeze": ("encoder/layers_0",)}, marks=pytest.mark.slow),
        pytest.param({}, {"lora_rank": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("remat", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_loop_gives_the_same_update_with_the_same_dropout(sizes, recipe, remat):
    model, params = small_model(dropout=0.3, **sizes)
    config = Config(model=model.config, train=TrainConfig(warmup_steps=2, adam_epsilon=1e-2, **recipe))

    def updated(*, in_a_loop):
        runtime = runtime_for(config, loops_over_layers=in_a_loop)
        state = runtime.store(for_devices(initial_state(model, config, params), runtime))
        update = make_update(model.clone(remat=remat and in_a_loop), config, runtime)
        return unstacked(jax.device_get(update(state, runtime.place(uneven_batch()))))

    assert_trees_close(updated(in_a_loop=True), updated(in_a_loop=False), atol=1e-4, rtol=1e-4)


def test_the_program_of_a_loop_is_as_long_for_any_depth():
    def lines(layers):
        model, _ = small_model(encoder_layers=layers, decoder_layers=layers, dropout=0.1)
        config = Config(model=model.config)
        runtime = runtime_for(config, loops_over_layers=True)
        update, state = make_update(model, config, runtime), state_shapes(model, config, runtime)
        return lowered_step(update, state, Shape(2, 8, 8), 1).as_text().count("\n")

    assert lines(24) == pytest.approx(lines(3), rel=0.01)


@pytest.mark.parametrize(
    ("words", "own_loss", "loops"),
    [
        ("multi30k", None, True),
        ("multi30k", print, False),  # which may read any weight by its name
        ("base", None, False),
        ("base train.steps=5 train.batch_tokens=1024", None, True),
        ("base train.minutes=0.1", None, True),
        ("base runtime.remat=true", None, True),
    ],
)
def test_a_run_loops_where_that_ends_it_sooner(words, own_loss, loops):
    config = load_config(*words.split())
    runtime = arranged(runtime_for(config), Transformer(config.model, 1000), config, OwnParts(own_loss))
    assert runtime.loops_over_layers == loops
