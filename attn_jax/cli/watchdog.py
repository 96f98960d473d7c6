"""Ends this process when another host of its run has failed or hangs, so that none is left waiting."""

import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import jax

from attn_jax.cli.log import say
from attn_jax.devices.hosts import propose_verdict, read_verdict
from attn_jax.errors import TRY_AGAIN, UserError, explained

_abort_lock = threading.Lock()


@contextmanager
def watching_other_hosts(timeout_minutes: float) -> Iterator[Callable[[], None]]:
    """Yields a function to call at each sign of progress. From its first call on, a long gap ends the process."""
    if jax.process_index():
        logging.getLogger("attn_jax").setLevel(logging.WARNING)
    try:
        with _watchdog(60 * timeout_minutes) as on_progress:
            yield on_progress
    except (UserError, OSError) as error:
        _abort(explained(error).status, str(explained(error)))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("gloo|nccl|UNAVAILABLE", str(error), re.IGNORECASE):
            raise
        _abort(TRY_AGAIN, f"another host is gone ({str(error).splitlines()[0][-100:]}). Start all again to go on.")


@contextmanager
def _watchdog(seconds: float) -> Iterator[Callable[[], None]]:
    """Aborts from a thread, since the main one may be stuck in a step, waiting for a host that hangs or has failed."""
    done, progress_at = threading.Event(), math.inf

    def note_progress() -> None:
        nonlocal progress_at
        progress_at = time.monotonic()

    def watch() -> None:
        while not done.wait(0.5):
            verdict = read_verdict()
            if verdict and not done.wait(0.5):  # time for the main thread to tidy up, if it is on its way out too
                _abort(*verdict)
            if time.monotonic() - progress_at > seconds:
                minutes = f"cluster.timeout_minutes={seconds / 60:g}"
                _abort(TRY_AGAIN, f"no update for {minutes}; a host may hang. Start all again.")

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield note_progress
    finally:
        done.set()
        thread.join(2)


def _abort(status: int, message: str) -> NoReturn:
    """Exits at once with the status of the first host that failed. A normal exit would deadlock with the others."""

    def agree() -> None:
        nonlocal status, message
        propose_verdict(status, message)
        status, message = read_verdict() or (status, message)

    with _abort_lock:
        asking = threading.Thread(target=agree, daemon=True)  # the coordinator may be gone
        asking.start()
        asking.join(2)
        say(f"error: {message}")
        if jax.process_index() == 0:
            time.sleep(3)  # it is the coordinator, which the others need to hear of this
        os._exit(status)
