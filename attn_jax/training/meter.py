"""Turns each update's metrics into the progress bar and the metrics log."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from attn_jax.errors import UserError
from attn_jax.progress import Progress
from attn_jax.storage.metrics import MetricsLog
from attn_jax.training.step import Metrics


class Meter:
    """Reads an update's metrics only once the next is dispatched, so that the devices always have work queued."""

    def __init__(self, log: MetricsLog, progress: Progress, log_every: int) -> None:
        self._log, self._progress, self._log_every = log, progress, log_every
        self._pending: tuple[int, int, Metrics] | None = None
        self._start_interval()

    def add(self, step: int, epoch: int, metrics: Metrics) -> None:
        self._read_pending(end_interval=False)
        self._pending = step, epoch, metrics

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Logs all that was added. The time in the block does not count against the speed."""
        self._read_pending(end_interval=True)
        yield
        self._start_interval()

    def _start_interval(self) -> None:
        self._started, self._tokens, self._smoothed, self._nll = time.perf_counter(), 0, 0.0, 0.0

    def _read_pending(self, *, end_interval: bool) -> None:
        if self._pending is None:
            return
        (step, epoch, metrics), self._pending = jax.device_get(self._pending), None
        if not (math.isfinite(metrics.loss.smoothed) and math.isfinite(metrics.gradient_norm)):
            raise UserError(
                f"the loss or its gradient is not finite at step {step:,}; earlier checkpoints are kept. "
                "Lower train.learning_rate, or raise train.warmup_steps."
            )
        self._tokens += int(metrics.loss.tokens)
        self._smoothed += float(metrics.loss.smoothed)
        self._nll += float(metrics.loss.nll)
        loss, speed = self._smoothed / self._tokens, self._tokens / (time.perf_counter() - self._started)

        end_interval = end_interval or step == 1 or step % self._log_every == 0
        self._progress.update(step, f"loss {loss:.3f}  {speed:,.0f} tokens/s", milestone=end_interval)
        if end_interval:
            values = {
                "epoch": epoch + 1,
                "loss": loss,
                "nll": self._nll / self._tokens,
                "learning_rate": float(metrics.learning_rate),
                "gradient_norm": float(metrics.gradient_norm),
                "tokens": self._tokens,
                "tokens_per_second": speed,
            }
            self._log.write(step, values)
            self._start_interval()
