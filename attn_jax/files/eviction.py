"""Removes entries from the cache, but never from under a process that is opening them.

Those that open an entry share a lock on its kind's folder, and the one that removes entries needs that lock alone.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from attn_jax.files import partial_of
from attn_jax.files.cache import remove_abandoned

_SECONDS_TO_OPEN = 600  # on a disk without locks, an entry is taken to be in use for so long


@contextmanager
def in_use(entry: Path) -> Iterator[None]:
    """While the block runs, `evict` leaves the entry alone. It need not exist yet, and the cache may be read-only."""
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
    with _locked(entry.parent, alone=False):
        with suppress(OSError):
            os.utime(entry)
        yield


def evict(kind: Path, unwanted: Callable[[list[Path]], Iterable[Path]]) -> None:
    """Removes the entries that `unwanted` picks from all in the folder `kind`, which it gets with the last used first.

    If another process is opening one, or the cache is read-only, that is left to a later call.
    """
    with suppress(OSError), _locked(kind, alone=True) as is_locked:
        remove_abandoned(kind.glob(".*.partial"), is_locked)
        entries = [path for path in kind.iterdir() if path.is_dir() and not path.name.startswith(".")]
        for entry in unwanted(sorted(entries, key=lambda path: -path.stat().st_mtime_ns)):
            with suppress(OSError):  # it may be another user's
                if is_locked or time.time() - entry.stat().st_mtime > _SECONDS_TO_OPEN:
                    with partial_of(entry) as removed:  # in one step, as half an entry would pass for a damaged one
                        entry.rename(removed)
                    entry.with_suffix(".lock").unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path, *, alone: bool) -> Iterator[bool]:
    """Yields whether the disk has such locks. Asked for `alone`, it raises `BlockingIOError` rather than wait."""
    with ExitStack() as stack:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            is_locked = True
        except BlockingIOError:
            raise
        except (OSError, ImportError):
            is_locked = False
        yield is_locked
