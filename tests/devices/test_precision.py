"""`runtime.precision=float32` is judged by the programs that the compiler is given."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import attn_jax
from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config
from attn_jax.core.batch import Batch
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.runtime import OverRows
from attn_jax.training.compiled import for_training, make_update, state_shapes
from tests.helpers import small_model

EXACT = "runtime.precision=float32"
BATCH = Batch(*np.ones((4, 4, 32), np.int32))


def precisions(lowered):
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    return {name for line in products for name in re.findall("HIGHEST|HIGH|DEFAULT", line) or ["DEFAULT"]}


@pytest.mark.parametrize(("words", "expected"), [([EXACT], "HIGHEST"), ([], "DEFAULT")])
def test_search_scoring_and_the_callers_own_jit(finished_run, monkeypatch, words, expected):
    translator, found, start = attn_jax.load(finished_run, *words), [], OverRows.start

    def recorded(self, shared, rows):
        found.append(precisions(self.compiled.lower(shared, self.runtime.place(rows))))
        return start(self, shared, rows)

    monkeypatch.setattr(OverRows, "start", recorded)
    translator.translate("A dog.", plain=True)
    translator.score(["A dog."], ["Ein Hund."])
    found.append(precisions(jax.jit(translator.model.apply).lower({"params": translator.params}, *BATCH)))
    assert found == [{expected}] * 3
    assert precisions(jax.jit(lambda x: x @ x).lower(np.eye(2))) == {"DEFAULT"}


@pytest.mark.parametrize("r_drop", [0.0, 1.0])
def test_the_callers_own_gradient_through_custom_derivatives(finished_run, r_drop):
    translator = attn_jax.load(finished_run, EXACT, model=partial(attn_jax.Transformer, remat=True))
    apply = partial(translator.model.apply, r_drop=r_drop, method="loss")
    loss = jax.jit(lambda params, batch: apply({"params": params}, *batch).smoothed)
    assert precisions(jax.jit(jax.grad(loss)).lower(translator.params, BATCH)) == {"HIGHEST"}


@pytest.mark.parametrize("settings", [{"train.optimizer": "muon"}, {"runtime.shard_state": True}])
def test_the_training_step_with_its_optimiser(settings):
    model, _ = small_model(encoder_layers=1, decoder_layers=1, d_model=32, d_ff=32)
    config = with_values(Config(model=model.config), settings | {"runtime.precision": "float32"})
    runtime = choose_runtime(config.runtime, config.model, train=True)
    model = for_training(model, config, runtime)
    update = make_update(model, config, runtime)
    assert precisions(update.lower(state_shapes(model, config, runtime), BATCH, 1)) == {"HIGHEST"}


def test_a_cpus_results_are_the_same_bits(finished_run):
    exact, usual = (attn_jax.load(finished_run, *words) for words in ([EXACT], []))
    pair = ["The child sees a dog."], ["Das Kind sieht einen Hund."]
    assert exact.score(*pair) == usual.score(*pair)
