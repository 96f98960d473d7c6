"""One trainer for each run folder, and no lock that outlives its process."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock
from etils import epath

from attn_jax.errors import UserError
from attn_jax.files import is_remote

log = logging.getLogger(__name__)

_RENEW_SECONDS = 10.0


@contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    if is_remote(folder):
        with _leased(folder / ".lock"):
            yield
        return
    lock = filelock.FileLock(folder / ".lock")  # the system frees it when the process dies
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _taken(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _leased(path: epath.Path) -> Iterator[None]:
    """A bucket has no locks. The holder keeps rewriting a file, so one that stands still was left by a dead process."""

    def read() -> str:
        return path.read_text() if path.exists() else ""

    def renew() -> None:
        while not done.wait(_RENEW_SECONDS):
            with suppress(OSError):  # the next try is soon enough
                path.write_text(f"{owner} {time.time()}")

    if found := read():
        log.info("waiting %.0f s to see whether %s is in use", 3 * _RENEW_SECONDS, path.parent)
        time.sleep(3 * _RENEW_SECONDS)
        if read() not in (found, ""):
            raise _taken(path.parent)
    path.write_text(owner := secrets.token_hex(8))
    time.sleep(_RENEW_SECONDS / 5)  # of two that start together, the later writer wins
    if read() != owner:
        raise _taken(path.parent)
    done = threading.Event()
    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)


def _taken(folder: epath.Path) -> UserError:
    return UserError(f"another process is training in {folder}. Stop it, or give this run another folder.")
