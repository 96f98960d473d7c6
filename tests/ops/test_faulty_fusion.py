"""On a CPU, JAX 0.10.2 can get a product wrong that it has fused with a sum along another axis than the last."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import attn_jax
from tests.helpers import random_rows, small_model

pytestmark = pytest.mark.skipif(jax.__version__ != "0.10.2", reason="only that release has the fault")


def faulty_fusions(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    names = re.findall(r"calls=(%[\w.-]+).*__ynn_fusion", text)
    assert names
    bodies = (text.partition(f"\n{name} (")[2].partition("\n}")[0] for name in names)
    return [body for body in bodies if " dot(" in body and any(_sums_an_earlier_axis(body))]


def _sums_an_earlier_axis(body):
    for operand, axes in re.findall(r" reduce\((%[\w.-]+),.*dimensions=\{([\d,]+)\}", body):
        shape = re.search(rf"{re.escape(operand)} = \w+\[([\d,]*)\]", body)[1]
        yield axes != str(shape.count(","))


def test_the_known_case_is_found():
    x, matrix = np.ones((32_769, 3), "f"), np.eye(3, dtype="f")
    assert faulty_fusions(lambda x, matrix: jax.vmap(lambda row: ((matrix @ row) ** 2).sum())(x), x, matrix)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("settings", [{}, {"positions": "relative", "norm": "pre", "norm_type": "rms"}])
def test_neither_an_update_nor_scoring_has_one(settings):
    (model, params), config = small_model(d_model=64, d_ff=128, **settings), attn_jax.load_config("base")
    tokens, segments = random_rows(np.random.default_rng(0), [[64]] * 64, 64)
    batch, state = attn_jax.Batch(tokens, tokens, segments, segments), attn_jax.initial_state(model, config, params)
    assert not faulty_fusions(partial(attn_jax.update, model=model, config=config), state, batch)
    assert not faulty_fusions(lambda x: jax.nn.log_softmax(model.apply({"params": x}, *batch)), params)
