"""Sends each update's metrics to the progress bar and the metrics log, and profiles chosen updates."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import jax

from attn_jax.core.model.inspection import training_flops
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.update.step import Metrics
from attn_jax.devices.runtime import Runtime, matrix_rate
from attn_jax.errors import only_reporting
from attn_jax.progress import Progress
from attn_jax.storage.history import MetricsLog

_logger = logging.getLogger(__name__)


class Meter:
    """Reads an update's metrics only once the next is dispatched, so that the devices always have work queued."""

    def __init__(
        self,
        log: MetricsLog,
        progress: Progress,
        log_every: int,
        model: Transformer,
        runtime: Runtime,
        *,
        on_read: Callable[[int, Metrics], None],
    ) -> None:
        self._model, self._on_read, self._peak = model, on_read, math.nan
        with only_reporting("measuring the devices' peak"):
            self._peak = matrix_rate(runtime)
        self._log, self._progress, self._log_every = log, progress, log_every
        self._pending: tuple[int, int, Metrics] | None = None
        self._ended = -math.inf  # of the pending update, if it was over when it was added
        self._start_interval()

    def add(self, step: int, epoch: int, metrics: Metrics) -> None:
        # On a CPU, dispatching may wait for the result. That time must not count for the update before.
        ended = time.perf_counter() if metrics.is_finite.is_ready() else -math.inf  # type: ignore[attr-defined]
        self._read_pending(end_interval=False)
        self._pending, self._ended = (step, epoch, metrics), ended

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Logs all pending metrics, and leaves the time in the block out of the measured speed."""
        self._read_pending(end_interval=True)
        yield
        self._start_interval()

    def _start_interval(self, now: float | None = None) -> None:
        self._started = now or time.perf_counter()
        self._source_tokens, self._tokens, self._smoothed, self._nll = 0, 0, 0.0, 0.0
        self._extra: defaultdict[str, float] = defaultdict(float)

    def _read_pending(self, *, end_interval: bool) -> None:
        if self._pending is None:
            return
        (step, epoch, metrics), self._pending = jax.device_get(self._pending), None
        self._on_read(step, metrics)
        if metrics.is_finite:
            self._source_tokens += int(metrics.source_tokens)
            self._tokens += int(metrics.loss.tokens)
            self._smoothed += float(metrics.loss.smoothed)
            self._nll += float(metrics.loss.nll)
            for name, mean in metrics.extra.items():
                self._extra[name] += float(mean) * int(metrics.loss.tokens)
        else:
            _logger.warning("step %s was skipped: its loss or gradient is not finite", f"{step:,}")
        ended = self._ended if self._ended > self._started else time.perf_counter()
        seconds = ended - self._started
        flops = training_flops(self._model.config, self._model.vocab_size, self._source_tokens, self._tokens)
        tokens = self._tokens or math.nan
        loss, speed, share = self._smoothed / tokens, self._tokens / seconds, flops / seconds / self._peak

        end_interval = end_interval or step == 1 or step % self._log_every == 0
        status = f"loss {loss:.3f}  {speed:,.0f} tokens/s  {share:.0%} of peak"
        self._progress.update(step, status, milestone=end_interval)
        if end_interval:
            values = {
                "epoch": epoch + 1,
                "loss": loss,
                "nll": self._nll / tokens,
                "learning_rate": float(metrics.learning_rate),
                "gradient_norm": float(metrics.gradient_norm),
                "tokens": self._tokens,
                "tokens_per_second": speed,
                "share_of_peak": share,
                "skipped": int(metrics.skipped),
            }
            if math.isnan(values["learning_rate"]):  # a user's optimiser keeps its own
                del values["learning_rate"]
            self._log.write(step, values | {f"extra/{name}": total / tokens for name, total in self._extra.items()})
            self._start_interval(ended)


class Profiler:
    """Traces the steps of `train.profile` into `folder`, from the first of `steps` to the last, both included."""

    def __init__(self, steps: tuple[int, int] | None, folder: Path) -> None:
        self._steps = range(steps[0], steps[1] + 1) if steps else range(0)
        self._folder, self._tracing = folder, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tracing:
            self._switch()

    def before(self, step: int, state: Any) -> None:
        if (step in self._steps) != self._tracing:
            jax.block_until_ready(state)  # the step before is still running, and belongs on the other side
            self._switch()

    def _switch(self) -> None:
        self._tracing = not self._tracing
        with only_reporting("profiling"):
            if self._tracing:
                jax.profiler.start_trace(self._folder)
            else:
                jax.profiler.stop_trace()
                _logger.info("wrote a trace to %s", self._folder / "plugins/profile")
