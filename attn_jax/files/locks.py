"""File locks that never outlive their process, and the lease that keeps a second trainer out of a run's folder.

The system frees a lock when its holder dies. But buckets and some shared disks have no locks, and on others a lock
holds only within one host. So a trainer also keeps renewing a lease: one that stops changing was left by a dead
process.
"""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import filelock

from attn_jax.errors import UserError
from attn_jax.files.paths import AnyPath
from attn_jax.files.retrying import retried
from attn_jax.files.writing import write_text

log = logging.getLogger(__name__)

_RENEW_SECONDS = 10.0


@contextmanager
def system_lock(path: Path, *, wait_for: str = "") -> Iterator[bool]:
    """Locks `path`, and yields whether this disk supports locks. If another process holds the lock, this raises
    `filelock.Timeout`, or waits and logs `wait_for`, which says what that process is doing."""
    lock = filelock.FileLock(path, fallback_to_soft=False, thread_local=False)  # a soft lock would outlive a kill
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait_for:
            raise
        log.info("waiting for another process, which is %s", wait_for)
        lock.acquire()
    except OSError:  # a disk without locks, or a read-only one
        pass
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def sole_trainer(folder: AnyPath) -> Iterator["Lease"]:
    with ExitStack() as stack:
        is_locked, path = False, folder / ".lock"
        if isinstance(folder, Path):
            try:
                is_locked, path = stack.enter_context(system_lock(folder / ".lock")), folder / ".lease"
            except filelock.Timeout:
                raise _in_use_error(folder) from None
        yield stack.enter_context(Lease(path, is_locked))


class Lease:
    """A file that its owner keeps rewriting. A paused trainer looks dead and may lose its folder to another, so it
    calls `check` before it writes."""

    def __init__(self, path: AnyPath, is_locked: bool) -> None:
        self._path, self._is_locked = path, is_locked
        self._owner = f"{socket.gethostname()} {secrets.token_hex(8)}"
        self._renewed_at, self._is_lost = 0.0, False  # by the wall clock, which goes on while a machine sleeps
        self._renewing, self._done = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        self._wait_until_free()
        self._renewed_at = time.time()
        write_text(self._path, self._owner)
        if not self._is_locked:
            time.sleep(_RENEW_SECONDS / 5)  # of two that start together, the later writer wins
        if self._read() != self._owner:
            raise _in_use_error(self._path.parent)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        with suppress(OSError, UserError):  # one that is left only makes the next start wait
            if not self._is_lost and self._read().startswith(self._owner):
                self._path.unlink(missing_ok=True)

    def check(self) -> None:
        """Raises if another process has taken over. This costs nothing while the lease is too fresh to be taken."""
        if time.time() - self._renewed_at > 2 * _RENEW_SECONDS:
            self._renew()
        if self._is_lost:
            raise UserError(
                f"another process took over {self._path.parent} while this one was paused, so this one has stopped. "
                "Leave the run to that one."
            )

    def _wait_until_free(self) -> None:
        found = self._read()
        # One of this host's would still hold the system's lock, if it were alive.
        if not found or (self._is_locked and found.startswith(f"{socket.gethostname()} ")):
            return
        log.info("waiting up to %.0f s to see whether %s is in use", 3 * _RENEW_SECONDS, self._path.parent)
        for _ in range(15):
            time.sleep(_RENEW_SECONDS / 5)
            if not (now := self._read()):
                return
            if now != found:
                raise _in_use_error(self._path.parent)

    def _keep_renewing(self) -> None:
        while not (self._done.wait(_RENEW_SECONDS) or self._is_lost):
            with suppress(OSError, UserError):  # the next try is soon enough
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            began = time.time()
            self._is_lost = self._is_lost or not self._read().startswith(self._owner)
            # After a pause in between, what was read may no longer hold.
            if not self._is_lost and time.time() - began < _RENEW_SECONDS:
                with suppress(OSError):  # a full disk is for the save to report
                    write_text(self._path, f"{self._owner} {began}")
                    self._renewed_at = began

    @retried
    def _read(self) -> str:
        try:
            return self._path.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""


def _in_use_error(folder: AnyPath) -> UserError:
    return UserError(f"another process is training in {folder}. Stop it, or give this run another folder.")
