"""The speed that a run reports, on a clock that the test turns."""

from types import SimpleNamespace
from unittest.mock import Mock

import jax.numpy as jnp

import attn_jax
from attn_jax.core.ops.loss import Loss
from attn_jax.core.update.step import Metrics
from attn_jax.training.run import meter


def test_an_update_that_is_waited_for_counts_for_its_own_step(monkeypatch):
    clock, log = SimpleNamespace(now=1.0), Mock()
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(meter, "matrix_rate", lambda _: 1e9)
    model = SimpleNamespace(config=attn_jax.load_config("small").model, vocab_size=100)
    measuring = meter.Meter(log, Mock(), 1, model, None, on_read=Mock())
    sums = Loss(**dict.fromkeys(Loss._fields, 60))
    metrics = Metrics(sums, 60, 1.0, 0.1, jnp.array(True).block_until_ready(), 0, extra={})
    for step, seconds in enumerate([30, 2, 3], 1):
        clock.now += seconds
        measuring.add(step, 0, metrics)
    with measuring.paused():
        assert [call.args[1]["tokens_per_second"] for call in log.write.call_args_list] == [2, 30, 20]
