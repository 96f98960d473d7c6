"""The model and the update under plain `jit`, on a caller's mesh of four devices."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import attn_jax
from tests.helpers import assert_trees_close, random_rows

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
SIZES = "model.d_model=32 model.d_ff=64 model.num_heads=2 model.encoder_layers=1 model.decoder_layers=1"
VARIANTS = {
    "paper": "",
    "options": "train.optimizer=muon train.r_drop=1 train.ema_decay=0.9 train.clip_norm=1 runtime.remat=true "
    "model.positions=rotary model.norm_type=rms model.activation=swiglu model.qk_norm=true model.output_bias=true",
    "learned": "model.positions=learned model.position_merge=concat model.attention_dropout=0.1",
}


def placer(axis_type):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))

    def place(tree, *, split=True):
        def spec(x):
            return PartitionSpec("data") if split and x.ndim and len(x) % 4 == 0 else PartitionSpec()

        return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, spec(x))), tree)

    return mesh, place


@functools.cache
def setting(variant):
    words = f"{SIZES} {VARIANTS[variant]} train.warmup_steps=4 train.adam_epsilon=1e-3 runtime.loss_chunk_tokens=256"
    config, rng = attn_jax.load_config("base", *words.split()), np.random.default_rng(0)
    model = attn_jax.Transformer(config.model, 200, remat=config.runtime.remat)
    (source, source_segments), (target, target_segments) = (
        random_rows(rng, [[5, 9], [16], [3], [8, 7]] * 16, 16) for _ in "st"
    )
    batch = attn_jax.Batch(source, target, source_segments, target_segments)
    return config, model, *jax.device_get((attn_jax.initial_state(model, config), batch))


def compiled_update(variant, state, batch):
    config, model, _, _ = setting(variant)
    return jax.jit(functools.partial(attn_jax.update, model=model, config=config)).lower(state, batch).compile()


@functools.cache
def on_one_device(variant):
    *_, state, batch = setting(variant)
    compiled = compiled_update(variant, state, batch)
    return jax.device_get(compiled(state, batch)), compiled.cost_analysis()["flops"]


@pytest.mark.parametrize(
    ("variant", "axis_type", "split_state", "in_context"),
    [
        ("paper", EXPLICIT, True, False),
        slow("paper", AUTO, True, False),
        slow("paper", EXPLICIT, False, True),
        slow("paper", AUTO, False, True),
        slow("options", EXPLICIT, True, True),
        slow("options", AUTO, True, False),
    ],
)
def test_each_device_does_a_quarter_of_an_update_and_holds_its_share(variant, axis_type, split_state, in_context):
    (mesh, place), (*_, state, batch) = placer(axis_type), setting(variant)
    (expected, expected_metrics), all_work = on_one_device(variant)
    state, batch = place(state, split=split_state), place(batch)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        compiled = compiled_update(variant, state, batch)
        after, metrics = compiled(state, batch)
    assert_trees_close(jax.device_get(metrics), expected_metrics, atol=0, rtol=1e-4)
    assert_trees_close(jax.device_get(after), expected, atol=1e-4)
    assert compiled.cost_analysis()["flops"] < 0.3 * all_work
    arrays = jax.tree.leaves(after)
    held = sum(x.addressable_shards[0].data.size for x in arrays) / sum(x.size for x in arrays)
    assert held == pytest.approx(0.25 if split_state else 1, abs=0.01)


@pytest.mark.parametrize(
    ("variant", "axis_type", "in_context"),
    [
        ("paper", EXPLICIT, False),
        slow("paper", AUTO, False),
        slow("options", EXPLICIT, True),
        slow("learned", EXPLICIT, False),
    ],
)
def test_the_models_methods_and_their_gradients_are_the_same_on_a_mesh(variant, axis_type, in_context):
    (mesh, place), (config, model, state, batch) = placer(axis_type), setting(variant)

    @jax.jit
    def everything(params, batch):
        def loss(params):
            options = {"smoothing": 0.1, "r_drop": config.train.r_drop, "chunk_tokens": 256, "train": True}
            return (
                model.apply(
                    {"params": params}, *batch, rngs={"dropout": jax.random.key(0)}, method="loss", **options
                ).smoothed
                / 1000
            )

        apply = functools.partial(model.apply, {"params": params})
        cache = apply(batch.source, batch.source_segments == 1, 2, 3, method="start")
        _, cache = apply(batch.target[:, :2], cache, method="step")
        stepped, _ = apply(batch.target[:, :2], cache.reorder(batch.target[:, :2] % 2), method="step")
        return apply(batch.source, batch.target), stepped, jax.value_and_grad(loss)(params)

    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        found = everything(place(state.params), place(batch))
    assert found[0].addressable_shards[0].data.shape == (16, 16, 200)
    assert_trees_close(jax.device_get(found), everything(state.params, batch), atol=1e-4, rtol=1e-5)


def test_a_translator_works_while_the_callers_mesh_is_set(finished_run):
    def results():
        translator, pair = attn_jax.load(finished_run), ("The child sees a dog.", "Das Kind sieht einen Hund.")
        maps = attn_jax.attention_maps(translator, *pair)
        return translator.translate(pair[0]), translator.score(*pair), maps.cross.tolist()

    with jax.set_mesh(placer(EXPLICIT)[0]):
        found = results()
    assert found == results()
