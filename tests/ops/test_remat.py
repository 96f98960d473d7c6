import jax
import numpy as np
import pytest

from attn_jax.core.model.sublayers import FeedForward
from tests.helpers import assert_trees_close, random_rows, small_model


class Reporting(FeedForward):
    def __call__(self, x, *, train=False):
        self.sow("statistics", "size", (x**2).mean())
        return super().__call__(x, train=train)


@pytest.mark.parametrize("asked", [{"mutable": "statistics"}, {"mutable": True}, {"capture_intermediates": True}])
def test_whatever_is_sown_or_captured_comes_out_under_remat_with_its_gradient(asked):
    model, params = small_model(encoder_layers=1, decoder_layers=1)
    tokens, _ = random_rows(np.random.default_rng(0), [[4]], 4)

    def results(remat):
        def total(params):
            sown = model.clone(remat=remat, feed_forward_cls=Reporting).apply(
                {"params": params}, tokens, tokens, **asked
            )[1]
            return sum(x.sum() for x in jax.tree.leaves(sown)), sown

        return jax.jit(jax.grad(total, has_aux=True))(params)

    assert_trees_close(results(remat=True), results(remat=False), atol=1e-4, rtol=1e-4)
