"""The host's work for an update: the real loop and batches on simulated devices, around a step that does nothing."""

import argparse
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.cli.process import shorten_pythons_pauses
from attn_jax.config.loading import with_values
from attn_jax.core.ops.loss import Loss
from attn_jax.core.update.step import Metrics
from attn_jax.devices.runtime import Runtime
from attn_jax.training.run import loop, starting
from benchmarks.harness import results, variants, workload

_LEAD_IN = 300  # updates, in which both shapes compile and the queue of batches reaches its usual length
# The host's work goes by the number of arrays, not their size. These widths differ from each other as base's do.
_NARROW = {"model.d_model": 8, "model.d_ff": 32, "model.num_heads": 1, "model.d_k": None, "model.d_v": None}


class Clock:
    """Notes when each update is sent. With `step_seconds`, it also acts as devices that take that long over each."""

    def __init__(self, step_seconds: float) -> None:
        self.sent: list[float] = []
        self.processor: list[float] = []
        self.idle: list[float] = []
        self._step_seconds, self._busy_until = step_seconds, 0.0

    def make_update(self, _model: Any, _config: Any, runtime: Runtime, *_own_parts: Any) -> Callable[..., Any]:
        compiled = runtime.training_step(_empty_step)

        def update(state: Any, batch: Any, _vote: bool) -> Any:
            result = compiled(state, batch)
            now, earlier_done = time.perf_counter(), self._busy_until
            self.sent.append(now)
            self.processor.append(time.process_time())
            self.idle.append(max(0.0, now - earlier_done))
            self._busy_until = max(now, earlier_done) + self._step_seconds
            if earlier_done > now:  # the loop next waits for the metrics of the update before
                time.sleep(earlier_done - now)
            return result

        return update


def _empty_step(state: Any, _batch: Any, _plan: Any) -> tuple[Any, Metrics]:
    one, step = jnp.float32(1), state.step + 1
    return state._replace(step=step), Metrics(Loss(one, one, step), step, one, one, one > 0, state.skipped, 0 * step)


def benchmark(arguments: argparse.Namespace, work: workload.Workload) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    last = _LEAD_IN + arguments.updates
    schedule = {"train.steps": last, "train.checkpoint_every": last, "train.average_every": None}

    def timed(step_seconds: float) -> Clock:
        clock, config = Clock(step_seconds), with_values(work.config, _NARROW | schedule | {"train.micro_batches": 1})
        with (
            variants.applied(arguments.variants, config),
            mock.patch.object(starting, "make_update", clock.make_update),
            mock.patch.object(starting, "lowered_step"),  # the empty step needs no compiling ahead
        ):
            shorten_pythons_pauses.cache_clear()  # each run stands for a process of its own
            loop.train(config, work.folder / f"run-{step_seconds}", on_progress=shorten_pythons_pauses)
        return clock

    flat_out, paced = timed(0), timed(arguments.step_ms / 1e3)
    idle = 1e3 * np.array(paced.idle[_LEAD_IN:])
    summary = {
        "mean_ms": 1e3 * np.diff(flat_out.sent[_LEAD_IN:]).mean(),
        "processor_ms": 1e3 * np.diff(flat_out.processor[_LEAD_IN:]).mean(),
        "idle_share": idle.sum() / (idle.sum() + arguments.step_ms * len(idle)),
        "longest_stall_ms": idle.max(),
        "devices": arguments.devices,
        "step_ms": arguments.step_ms,
        "text": work.text,
    }
    print(
        "flat out on {devices} devices: {mean_ms:.2f} ms an update, and {processor_ms:.2f} ms of processor time in all "
        "threads\ndevices that take {step_ms:g} ms would wait {idle_share:.1%} of the time, "
        "and at most {longest_stall_ms:.1f} ms ({text})".format(**summary)
    )
    results.write_json(summary, arguments.json)


if __name__ == "__main__":
    parser = workload.parser(__doc__, "base", with_variants=True)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--step-ms", type=float, default=5.0, help="What the devices would take for an update.")
    workload.run(parser, benchmark)
