"""Changes to the whole process, which only the command line may make: logging, JAX and the allocator."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import logging
import os
import platform
import re
import select
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import IO, Any

from attn_jax.cli.compilation_cache import keep_compiled_programs
from attn_jax.config.schema import Config
from attn_jax.devices.cores import usable_cores
from attn_jax.files.cache import cache_root

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_MOST_SILENT_SECONDS = 45.0
_WIDEST_SPLIT_MODEL = 256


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


def visible(text: str) -> str:
    """With a space for each tab, line break or other character that a terminal would obey."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def say(line: str) -> None:
    """To standard error, which is looked up each time: a progress bar swaps it to keep itself below the log."""
    with contextlib.suppress(OSError, ValueError, SystemExit):  # nobody is listening any more, and then Rich exits
        if sys.stderr:
            print("\n".join(map(visible, line.split("\n"))), file=sys.stderr, flush=True)


def flush_or_drop(stream: IO[str] | None) -> None:
    """Python would try again as it exits, and then change the exit status."""
    try:
        if stream and not stream.closed:
            stream.flush()
    except OSError:
        if stream:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def never_wait_for_the_log() -> None:
    """While its reader has stopped reading, lines are dropped."""
    for handler in _stderr_handlers():
        handler.may_drop_lines = True


@contextlib.contextmanager
def never_silent() -> Iterator[None]:
    """Gives a sign of life during long work, such as compiling, to a log that goes to a file or a pipe."""
    began, is_over = time.monotonic(), threading.Event()

    def keep_saying(handler: _StderrHandler) -> None:
        while not is_over.wait(_MOST_SILENT_SECONDS / 10):
            if (now := time.monotonic()) - handler.last_line_at > _MOST_SILENT_SECONDS:
                handler.last_line_at = now  # also where this host's lines are filtered out
                logging.getLogger(__name__).info("still working after %s", timedelta(seconds=round(now - began)))

    if sys.stderr and not sys.stderr.isatty():
        for handler in _stderr_handlers():
            threading.Thread(target=keep_saying, args=[handler], daemon=True).start()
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
    sys.unraisablehook = _unless_from_a_failed_save


def _unless_from_a_failed_save(problem: Any) -> None:
    """Once one array has failed, TensorStore reports each of the others to an event loop that Orbax has closed."""
    if str(problem.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(problem)


def set_up_jax(cache_dir: str | None = None) -> None:
    import jax

    keep_compiled_programs(cache_root(cache_dir) / "compiled")
    # On a TPU host, JAX insists on the TPU, so nothing could translate while a run holds it. Training checks anyway.
    if "JAX_PLATFORMS" not in os.environ and jax.config.values["jax_platforms"] == "tpu,cpu":
        jax.config.update("jax_platforms", "")


def split_the_cpu_in_two() -> None:
    """Makes two devices of it. XLA runs much of a small model on one core, so each core should have its own rows."""
    import jax

    user_chose = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if not user_chose and usable_cores() > 1:
        with contextlib.suppress(RuntimeError):  # after training, the devices exist already
            jax.config.update("jax_num_cpu_devices", 2)


def split_the_cpu_to_train(config: Config) -> None:
    """Not for a wide model: its updates are long, and XLA ends a process in which one device waits long for another."""
    if config.cluster.coordinator in (None, "alone") and config.model.d_model <= _WIDEST_SPLIT_MODEL:
        split_the_cpu_in_two()


@functools.cache
def shorten_pythons_pauses() -> None:
    """For the first update. A full garbage collection would stop the loop for 0.2 s to look through JAX's own objects,
    and the thread that packs batches would keep it waiting for 5 ms at a time."""
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(0.0002)


def keep_freed_memory() -> None:
    """On the CPU, XLA allocates a step's scratch space at every call, and glibc would map and fault it in anew.

    It is for training, whose steps all need the same. A server would hold on to what its largest request took.
    It must come before any thread starts: a thread gets an arena of its own, in which large blocks are always mapped.
    """
    if platform.libc_ver()[0] != "glibc" or _expects_an_accelerator():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)  # never: under any limit, a large step's scratch is given back again and again
    mallopt(_M_ARENA_MAX, 1)


def _expects_an_accelerator() -> bool:
    """The allocator must be set before JAX starts its threads, so JAX cannot be asked."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
