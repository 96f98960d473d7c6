"""Shows progress as a bar on a terminal or in a notebook, and as plain log lines anywhere else."""

import html
import logging
import math
import sys
import time
from datetime import timedelta
from typing import Any, Self

import rich.console
import rich.progress

from attn_jax.errors import only_reporting

log = logging.getLogger(__name__)

_REFRESH_SECONDS, _SECONDS_BETWEEN_LINES = 0.5, 30
_BAR_NAME = "the progress bar"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class _TerminalBar:
    def __init__(self, console: rich.console.Console) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            expand=True,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=1 / _REFRESH_SECONDS,
        )
        self._task = self._bar.add_task("", total=None)
        self._bar.start()

    def show(self, done: int, total: int | None, line: str) -> None:
        self._bar.update(self._task, completed=done, total=total, description=line)

    def close(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """A progress bar in one notebook output that is updated in place, so it needs no widgets."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle, self._shown_at = DisplayHandle(), -math.inf
        self._latest: dict[str, Any] = {}

    def show(self, done: int, total: int | None, line: str) -> None:
        send = self._handle.update if self._latest else self._handle.display
        bar = f'<progress value="{done}" max="{total}"></progress>' if total else "<progress></progress>"
        self._latest = {"text/html": f"{bar} <code>{html.escape(line)}</code>", "text/plain": line}
        if time.monotonic() - self._shown_at > _REFRESH_SECONDS:
            send(self._latest, raw=True)
            self._shown_at = time.monotonic()

    def close(self) -> None:
        self._handle.update(self._latest, raw=True)


class Progress:
    """Counts from `done` to `total` units. The total may change, and is None while it is unknown."""

    def __init__(self, unit: str, total: int | None, done: int = 0, *, shown: bool = True) -> None:
        self._unit, self.total, self._done, self._shown = unit, total, done, shown
        self._logged_at = time.monotonic()
        self._first: tuple[float, int] | None = None
        self._bar: _TerminalBar | _NotebookBar | None = None

    def __enter__(self) -> Self:
        with only_reporting(_BAR_NAME):
            console = rich.console.Console(stderr=True)
            if self._shown and console.is_jupyter:
                self._bar = _NotebookBar()
            elif self._shown and sys.stderr.isatty() and not console.is_dumb_terminal:
                self._bar = _TerminalBar(console)
            if self._bar:
                self._bar.show(self._done, self.total, self._count(self._done))
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            with only_reporting(_BAR_NAME):
                self._bar.close()

    def update(self, done: int, status: str, *, milestone: bool = False) -> None:
        """Updates the bar. Without a bar, it logs a line at each `milestone` and every half minute."""
        now = time.monotonic()
        # The pace counts from the first update, which leaves compilation out of it.
        self._first = since, first_done = self._first or (now, done)
        line = f"{self._count(done)}  {status}"
        if self.total and first_done < done <= self.total:
            line += f"  {clock((now - since) / (done - first_done) * (self.total - done))} left"
        if self._bar:
            with only_reporting(_BAR_NAME):
                self._bar.show(done, self.total, line)
        elif milestone or now - self._logged_at > _SECONDS_BETWEEN_LINES:
            log.info("%s", line)
            self._logged_at = now

    def _count(self, done: int) -> str:
        return f"{self._unit} {done:,}" + ("" if self.total is None else f"/{self.total:,}")
