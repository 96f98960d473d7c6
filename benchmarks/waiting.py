"""How long the device waits for the host in a real run, checkpoints and snapshots included."""

import argparse
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import numpy as np

from attn_jax.cli.process import keep_freed_memory
from attn_jax.training import loop, starting
from attn_jax.training.step import make_update
from benchmarks import results, workload
from benchmarks.ours import training_runtime


def benchmark(arguments: argparse.Namespace, work: workload.Workload) -> None:
    runtime = training_runtime(work.config)
    every = arguments.save_every or work.config.train.checkpoint_every
    lead_in = every // 2  # so that each save has time to finish within the measured steps
    settings = dataclasses.replace(work.config.train, steps=lead_in + every * arguments.saves, checkpoint_every=every)
    dispatched, finished, shapes = [], [], []

    def finish_time(metrics: Any) -> float:
        jax.block_until_ready(metrics)
        return time.perf_counter()

    def watched_update(*parts: Any) -> Callable[..., Any]:
        update = make_update(*parts)

        def watched(state: Any, batch: Any, _vote: bool) -> Any:
            shapes.append(batch.source.shape)
            state, metrics = update(state, batch)
            dispatched.append(time.perf_counter())
            finished.append(watcher.submit(finish_time, metrics))
            return state, metrics

        watched.lower, watched.runtime = update.lower, update.runtime  # type: ignore[attr-defined]
        return watched

    keep_freed_memory()
    with ThreadPoolExecutor(1) as watcher, mock.patch.object(starting, "make_update", watched_update):
        loop.train(dataclasses.replace(work.config, train=settings), work.folder / "run", devices=runtime.devices)

    # The device is idle from the end of one step until the call that queues the next has returned.
    ends = np.array([future.result() for future in finished])
    counted = [step for step in range(lead_in, len(ends)) if shapes[step] in shapes[:step]]  # the others compiled
    waits = np.array([max(0.0, dispatched[step] - ends[step - 1]) for step in counted])
    seconds = sum(ends[step] - ends[step - 1] for step in counted)
    print(
        f"the device waited {waits.sum():.2f} s of {seconds:.0f} s ({waits.sum() / seconds:.2%}), "
        f"in {len(counted)} steps with a save every {every}; the longest wait was {waits.max():.2f} s"
    )
    summary = {"waiting_share": waits.sum() / seconds, "seconds": seconds, "save_every": every}
    results.write_json(summary | {"runtime": str(runtime), "text": work.text}, arguments.json)


if __name__ == "__main__":
    parser = workload.parser(__doc__, "multi30k")
    parser.add_argument("--save-every", type=int, help="Steps between saves (default: train.checkpoint_every).")
    parser.add_argument("--saves", type=int, default=2)
    workload.run(parser, benchmark)
