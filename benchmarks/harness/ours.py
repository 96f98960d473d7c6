"""attn-jax as a contestant, on one GPU or one CPU like its peers."""

import dataclasses
import os
import time
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attn_jax.batches.stream import Cursor
from attn_jax.cli import process
from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import training_flops
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.runtime import Runtime, matrix_rate
from attn_jax.interop.opening import open_model
from attn_jax.training.run import loop
from attn_jax.translation.engines.jax_engine import JaxEngine
from attn_jax.translation.translator import Translator
from benchmarks.harness.jobs import LEAD_IN, DecodingJob, TrainingJob
from benchmarks.harness.turns import Report, Turn


def one_device(config: Config) -> Runtime:
    return choose_runtime(config.runtime, config.model, jax.local_devices()[:1])


def training_runtime(config: Config) -> Runtime:
    """One accelerator, or the CPU as `attn-jax train` uses it."""
    process.split_the_cpu_to_train(config)
    devices = jax.local_devices()
    used = devices if devices[0].platform == "cpu" else devices[:1]
    return choose_runtime(config.runtime, config.model, used, train=True)


def matrix_product(job: TrainingJob | DecodingJob, report: Report) -> None:
    runtime = (training_runtime if isinstance(job, TrainingJob) else one_device)(job.workload.config)
    while report(Turn(tokens=0, seconds=1, flops=matrix_rate(runtime))):
        pass


def training(job: TrainingJob, report: Report) -> int | None:
    """The real loop, with its input pipeline and logging. Its `should_stop` hook does the timing."""
    config, tokenizer = job.workload.config, job.workload.tokenizer()
    # One micro-batch, as the peers have. A CPU finds that number by itself, as a run does.
    never = {
        "steps": 10**9,
        "checkpoint_every": 10**9,
        "average_every": None,
        "micro_batches": config.train.micro_batches or (1 if job.on_gpu else None),
    }
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, **never))  # type: ignore[arg-type]
    runtime = training_runtime(config)

    # Further copies of the stream tell what each step held, and where a shape is first met and so compiled.
    stream = job.workload.stream()
    batches, shapes = stream.from_cursor(Cursor()), [jax.tree.map(np.shape, x) for x, _ in stream.epoch(Cursor())]
    compiling, done_before = set(map(shapes.index, shapes)), 0
    untimed, steps, start = 0, 0, time.perf_counter()

    def after_step() -> bool:
        nonlocal untimed, steps, start, done_before
        steps += 1
        if steps == untimed:
            start = time.perf_counter()
        if steps < untimed + job.steps:
            return False
        # The loop runs one step ahead of the device, at the start of the timing as at its end.
        seconds = time.perf_counter() - start
        done = [batch for batch, _ in islice(batches, steps)][untimed:]
        source, target = (sum(int(np.count_nonzero(batch[side])) for batch in done) for side in (2, 3))
        untimed, steps, done_before = LEAD_IN, 0, done_before + steps
        while compiling & set(range(done_before + untimed - 1, done_before + untimed + job.steps)):
            untimed += 1
        jax.block_until_ready(jax.live_arrays())  # the next contestant gets an idle machine
        return not report(Turn(target, seconds, training_flops(config.model, tokenizer.vocab_size, source, target)))

    loop.train(
        config,
        job.workload.folder / f"run-{os.getpid()}",
        should_stop=after_step,
        on_progress=process.before_the_first_update,
        devices=runtime.devices,
    )
    return _peak_bytes(runtime.devices[0])


def read_to_decode(name: Path | str, wanted: Config) -> Seq2Seq:
    """Opens a model, set to the benchmark's languages."""
    return open_model(name, source_lang=wanted.data.source_lang, target_lang=wanted.data.target_lang)


def decoding(job: DecodingJob, report: Report) -> int | None:
    """`Translator.translate`, from text to text, set up as `attn-jax translate` does it."""
    process.split_the_cpu_in_two()
    saved, settings = read_to_decode(job.model, job.workload.config), job.workload.config.runtime
    runtime = choose_runtime(settings, saved.config.model, jax.local_devices()[:1] if job.on_gpu else None)
    translator = Translator.with_engine(JaxEngine([saved], saved.config, runtime))
    del saved  # as `load` does
    job.repeat_from_text_to_text(translator, report)
    return _peak_bytes(runtime.devices[0])


def _peak_bytes(device: Any) -> int | None:
    return (device.memory_stats() or {}).get("peak_bytes_in_use")
