"""Logging to standard error. A broken or stalled stream never ends or blocks a command."""

import contextlib
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import IO, Any

from attn_jax.text.writing import visible

_MOST_SILENT_SECONDS = 45.0


class _StderrHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.may_drop_lines, self._is_stalled = False, False
        self.last_line_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.last_line_at = time.monotonic()
        if self.may_drop_lines:
            with contextlib.suppress(OSError, ValueError, TypeError):  # not every stream can be asked
                self._is_stalled = not select.select([], [sys.stderr], [], 0 if self._is_stalled else 2)[1]
        if not self._is_stalled:
            say(f"warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage())


def say(line: str) -> None:
    """Prints to `sys.stderr`, which is looked up each time because a progress bar replaces it."""
    with contextlib.suppress(OSError, ValueError, SystemExit):  # nobody is listening any more, and then Rich exits
        if sys.stderr:
            print("\n".join(map(visible, line.split("\n"))), file=sys.stderr, flush=True)


def flush_or_drop(stream: IO[str] | None) -> None:
    """Flushes `stream` or else discards its buffer, so that Python does not retry at exit and change the status."""
    if stream and not stream.closed:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def never_wait_for_the_log() -> None:
    """Makes the log drop lines instead of blocking while nothing reads standard error."""
    for handler in _stderr_handlers():
        handler.may_drop_lines = True


@contextlib.contextmanager
def never_silent() -> Iterator[None]:
    """Logs a heartbeat during long work, such as compiling, if the log goes to a file or a pipe."""
    began, is_over = time.monotonic(), threading.Event()

    def log_heartbeats(handler: _StderrHandler) -> None:
        while not is_over.wait(_MOST_SILENT_SECONDS / 10):
            if (now := time.monotonic()) - handler.last_line_at > _MOST_SILENT_SECONDS:
                handler.last_line_at = now  # also where this host's lines are filtered out
                logging.getLogger(__name__).info("still working after %s", timedelta(seconds=round(now - began)))

    if sys.stderr and not sys.stderr.isatty():
        for handler in _stderr_handlers():
            threading.Thread(target=log_heartbeats, args=[handler], daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _stderr_handlers() -> list[_StderrHandler]:
    return [handler for handler in logging.getLogger("attn_jax").handlers if isinstance(handler, _StderrHandler)]


def set_up_logging() -> None:
    logger = logging.getLogger("attn_jax")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    for name in ("absl", "gcsfs"):  # Orbax and gcsfs log tracebacks of errors that they also raise
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes bytes of a request that it refuses
    sys.unraisablehook = _report_unraisable


def _report_unraisable(problem: Any) -> None:
    """Hides the errors that TensorStore sends to Orbax's closed event loop after a save has failed."""
    if str(problem.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(problem)
