"""`train.profile`: a trace of chosen steps."""

import logging
from pathlib import Path
from typing import Any, Self

import jax

log = logging.getLogger(__name__)


class Profiler:
    """Traces from the first of `steps` to the last, both included, into `folder`."""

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
        if self._tracing:
            jax.profiler.stop_trace()
            log.info("wrote a trace to %s", self._folder / "plugins/profile")
        else:
            jax.profiler.start_trace(self._folder)
        self._tracing = not self._tracing
