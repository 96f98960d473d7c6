"""Locks that never outlive their process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

log = logging.getLogger(__name__)


@contextmanager
def system_lock(path: Path, *, wait_for: str = "") -> Iterator[bool]:
    """Yields whether a lock can be had here at all. If another process holds this one, it raises `filelock.Timeout`
    or, given what that process is doing as `wait_for`, says so and waits."""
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
