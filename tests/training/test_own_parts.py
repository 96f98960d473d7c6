"""A user's own optimiser, metric and loss in `train`, and losses that a model sows."""

import logging
import signal
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import attn_jax
from attn_jax.errors import UserError
from attn_jax.storage.weights import read_any
from attn_jax.training.plan.own_parts import OwnParts
from attn_jax.training.run.loop import train
from tests.helpers import (
    TINY,
    VOCAB,
    assert_trees_close,
    ended,
    process,
    random_rows,
    read_metrics,
    small_model,
    stop_after,
)

OF_OURS = ("train.learning_rate", "train.warmup_steps")
OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.1),
    "adafactor": lambda: optax.adafactor(0.01, min_dim_size_to_factor=8),
    "noisy": lambda: optax.chain(
        optax.add_noise(0.01, 0.5, jax.random.key(0)), optax.adam(0.01, mu_dtype=jnp.bfloat16)
    ),
    "accumulating": lambda: optax.MultiSteps(optax.lion(0.01), 2),
}


def a_batch():
    rng = np.random.default_rng(0)
    (source, in_source), (target, in_target) = random_rows(rng, [[3, 4], [6]], 8), random_rows(rng, [[2, 5], [4]], 8)
    return attn_jax.Batch(source, target, in_source, in_target)


@pytest.fixture
def words(tiny_words):
    return [word for word in tiny_words if not word.startswith(OF_OURS)] + ["train.steps=10"]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", ["sgd", "noisy"])
def test_updates_are_those_of_the_optimiser_alone(name):
    (model, params), batch, optimizer = small_model(encoder_layers=1, decoder_layers=1), a_batch(), OPTIMIZERS[name]()
    config = attn_jax.load_config("base", "train.label_smoothing=0")

    @jax.jit
    def by_hand(params, state):
        def loss(params):
            logits = model.apply({"params": params}, *batch)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.target).mean(
                where=batch.target_segments != 0
            )

        changes, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, changes), state

    ours, theirs = attn_jax.initial_state(model, config, params, optimizer=optimizer), (params, optimizer.init(params))
    update = jax.jit(partial(attn_jax.update, model=model, config=config, optimizer=optimizer))
    for _ in range(3):
        ours, theirs = update(ours, batch)[0], by_hand(*theirs)
    assert_trees_close(ours.params, theirs[0], atol=2e-4)


@pytest.mark.parametrize(
    "name", [x if x == "adafactor" else pytest.param(x, marks=pytest.mark.slow) for x in OPTIMIZERS]
)
def test_a_run_with_its_own_optimiser_resumes_exactly_and_only_with_that_one(words, tmp_path, name):
    config, own = attn_jax.load_config("base", *words), OwnParts(optimizer=OPTIMIZERS[name]())
    assert train(config, tmp_path / "whole", own=own)
    assert not train(config, tmp_path / "stopped", own=own, should_stop=stop_after(3))
    for other in (None, optax.scale_by_rms()):
        with pytest.raises(UserError, match=r"(was trained with the|Pass the model and the) optimizer"):
            train(config, tmp_path / "stopped", own=OwnParts(optimizer=other))
    assert train(config, tmp_path / "stopped", own=own)
    np.testing.assert_equal(*(read_any(tmp_path / run).params for run in ("whole", "stopped")))
    losses = read_metrics(tmp_path / "whole", "loss")
    assert losses[10] < losses[1] and not read_metrics(tmp_path / "whole", "learning_rate")


KILLED = """
import os, signal, sys, optax, attn_jax
def kill(record):
    if record["step"] >= 12 and os.environ["KILL"]:
        os.kill(os.getpid(), signal.SIGKILL)
own = {} if "train.lora_rank=2" in sys.argv else {"optimizer": optax.adamw(optax.cosine_decay_schedule(0.01, 400))}
sys.exit(attn_jax.train(*sys.argv[2:], run=sys.argv[1], callback=kill, **own).interrupted)
"""


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["2", "null"])
def test_a_fine_tune_that_is_killed_ends_as_one_left_alone(words, finished_run, tmp_path, lora):
    words = "finetune", *words, f"train.init_from={finished_run}", f"train.lora_rank={lora}", "train.steps=400"
    words += "train.valid_every=200", "train.checkpoint_every=10", "train.final_weights=last"
    for run, kill, expected in (("whole", "", 0), ("killed", "1", -signal.SIGKILL), ("killed", "", 0)):
        with process(tmp_path / run, *words, before=KILLED, env={"KILL": kill}, devices=2) as child:
            status, log = ended(child)
        assert (status, (tmp_path / run / "model").exists()) == (expected, not kill), log
    np.testing.assert_equal(*(read_any(tmp_path / run).params for run in ("whole", "killed")))


@pytest.mark.parametrize(
    ("options", "word", "message"),
    [
        ({"optimizer": optax.adam}, "seed=0", "should be one of Optax's, made with its rate"),
        (
            {"optimizer": optax.adam(0.1)},
            "train.clip_norm=1",
            "train.clip_norm has no effect on an optimizer of your own",
        ),
        ({}, "train.best_by=metric", "needs a metric"),
    ],
)
def test_what_would_have_no_effect_is_refused(words, tmp_path, options, word, message):
    with pytest.raises(UserError, match=message):
        attn_jax.train("base", *words, word, run=tmp_path / "run", **options)


def test_a_metric_of_ones_own_picks_the_best_and_the_log_is_ours(tiny_words, corpus, tmp_path, caplog):
    scores, seen = iter([1.0, 3.0, float("nan"), 2.0]), []

    def metric(translations, references):
        seen.append((len(translations), references[0]))
        return next(scores)

    with caplog.at_level(logging.INFO):
        words = [word for word in tiny_words if "best_by" not in word]
        history = attn_jax.train("base", *words, "train.final_weights=best", run=tmp_path / "run", metric=metric)
    assert seen == [(13, (corpus / "valid.de").read_text(encoding="utf-8").splitlines()[0])] * 4
    assert "the best checkpoint (step 10" in read_any(history.folder).origin
    assert [x.getMessage() for x in caplog.records if not x.name.startswith(("attn_jax", "jax"))] == []


def test_the_command_line_takes_a_loss(cli, command, run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = "def loss(model, params, batch, key):\n"
    code += "    return model.apply({'params': params}, *batch, method='loss'), {'fixed': 0.25}\n"
    (tmp_path / "my_losses.py").write_text(code)
    assert "my_losses.py has no other" in cli(*command, "--loss", "my_losses:other")[2]
    status, _, log = cli(*command, "train.steps=2", "data.valid=null", "--loss", "my_losses:loss")
    assert (status, read_metrics(run, "extra/fixed")) == (0, {1: 0.25, 2: 0.25}), log


class Shrinking(attn_jax.FeedForward):
    def __call__(self, x, *, train):
        y = super().__call__(x, train=train)
        self.sow("losses", "size", jnp.square(self.variables["params"]["out"]["bias"]).sum())
        return y


@pytest.mark.parametrize("remat", [False, True])
def test_a_sown_loss_is_trained_on(remat):
    plain, params = small_model(encoder_layers=1, decoder_layers=1)
    sowing, config = (
        attn_jax.Transformer(plain.config, VOCAB, feed_forward_cls=Shrinking, remat=remat),
        attn_jax.Config(),
    )

    def after(model):
        step = partial(attn_jax.update, model=model, config=config, optimizer=optax.sgd(1.0))
        return jax.jit(step)(attn_jax.initial_state(model, config, params, optimizer=optax.sgd(1.0)), a_batch())

    def biases(tree):
        return np.array([tree[stack]["layers_0"]["feed_forward"]["out"]["bias"] for stack in ("encoder", "decoder")])

    (without, _), (state, metrics) = after(plain), after(sowing)
    assert metrics.extra["size"] == pytest.approx(np.square(biases(params)).sum())
    np.testing.assert_allclose(biases(without.params) - biases(state.params), 2 * biases(params), atol=1e-5)


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_the_other_schedules_are_optaxs(schedule):
    config = attn_jax.load_config("base", *TINY, f"train.schedule={schedule}", "train.steps=50")
    with jax.numpy_dtype_promotion("standard"):
        expected = {
            "cosine": optax.warmup_cosine_decay_schedule(0, 0.02, 15, 51),
            "constant": optax.warmup_constant_schedule(0, 0.02, 15),
        }[schedule](np.arange(1, 51))
    np.testing.assert_allclose(attn_jax.learning_rate(config, np.arange(1, 51)), expected, atol=1e-8)
