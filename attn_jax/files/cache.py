"""The cache. An entry is a folder that is verified by its checksums before each use, and rebuilt if it is damaged."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from attn_jax.errors import CacheError, may_pass
from attn_jax.files.locks import system_lock
from attn_jax.files.manifests import file_checksums
from attn_jax.files.paths import exists, remove
from attn_jax.files.retrying import retried
from attn_jax.files.writing import has_lost_its_writer, partial_of, put_in_place, write_text

log = logging.getLogger(__name__)

_CHECKSUMS = "checksums.json"
_ABANDONED_SECONDS = 7 * 24 * 3600
_IN_USE_SECONDS = 600  # on a disk without locks, an entry is taken to be in use for so long


def cache_root(setting: str | None = None) -> Path:
    return Path(setting or os.environ.get("ATTN_JAX_CACHE") or platformdirs.user_cache_dir("attn-jax")).expanduser()


def entry_for(root: Path, kind: str, inputs: list[Any]) -> Path:
    return root / kind / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


@retried
def cached(
    root: Path,
    kind: str,
    inputs: list[Any],
    build: Callable[[Path], None],
    looks_whole: Callable[[Path], bool] | None = None,
) -> Path:
    """Returns the cache folder for `inputs`, and calls `build` to fill it if there is no intact one.

    The first release wrote no checksums. Its entries are rebuilt too, unless `looks_whole` accepts them.
    """
    folder = entry_for(root, kind, inputs)
    if _is_intact(folder):
        return folder
    is_unchecked = exists(folder) and not exists(folder / _CHECKSUMS)
    try:
        if is_unchecked and looks_whole and looks_whole(folder):
            _seal(folder)
            return folder
        if exists(folder) and not is_unchecked:
            log.warning("%s is damaged, and is being made again", folder)
        _build_entry(folder, build)
    except OSError as error:
        if may_pass(error):
            raise
        if is_unchecked and not os.access(folder.parent, os.W_OK):
            log.warning("%s has no checksums, and is read-only, so it is used unchecked", folder)
            return folder
        raise CacheError(
            f"cannot write to the cache {root}: {error.strerror or error}. "
            "Make room there, or move it with data.cache_dir or ATTN_JAX_CACHE."
        ) from None
    return folder


def _build_entry(folder: Path, build: Callable[[Path], None]) -> None:
    """Builds an entry. The lock only saves work: without it each process builds, and the first to finish wins."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with system_lock(folder.with_suffix(".lock"), wait_for=f"filling {folder}") as is_locked:
        if _is_intact(folder):
            return
        _remove_abandoned(folder.parent.glob(f".{folder.name}*.partial"), is_locked)
        with partial_of(folder) as partial:
            partial.mkdir()
            build(partial)
            _seal(partial)
            try:
                if not _is_intact(folder):
                    put_in_place(partial, folder)
            except OSError:
                if not _is_intact(folder):  # or another has just won
                    raise


def _remove_abandoned(partials: Iterable[Path], is_locked: bool) -> None:
    """Removes the unfinished entries that a killed process left behind."""
    for left in partials:
        with suppress(FileNotFoundError):
            is_known_dead = is_locked and has_lost_its_writer(left)
            if is_known_dead or time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                remove(left)


def _seal(folder: Path) -> None:
    write_text(folder / _CHECKSUMS, json.dumps(file_checksums(folder)))


def _is_intact(folder: Path) -> bool:
    try:
        expected = json.loads((folder / _CHECKSUMS).read_bytes())
        found = file_checksums(folder)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return isinstance(expected, dict) and bool(expected) and expected.items() <= found.items()


@contextmanager
def in_use(entry: Path) -> Iterator[None]:
    """Protects `entry` from `evict` during the block. It need not exist yet, and the cache may be read-only."""
    with system_lock(entry.with_suffix(".use"), wait_for=f"opening {entry}"):
        with suppress(OSError):
            os.utime(entry)
        yield


def evict(kind: Path, unwanted: Callable[[list[Path]], Iterable[Path]]) -> None:
    """Removes the entries of the folder `kind` that `unwanted` picks. It receives them most recently used first. An
    entry that is in use, or cannot be removed, is left for a later call."""
    with suppress(OSError):
        _remove_abandoned(kind.glob(".*.partial"), is_locked=True)
        entries = [path for path in kind.iterdir() if path.is_dir() and not path.name.startswith(".")]
        for entry in unwanted(sorted(entries, key=lambda path: -path.stat().st_mtime_ns)):
            with suppress(OSError), system_lock(entry.with_suffix(".use")) as is_locked:
                if is_locked or time.time() - entry.stat().st_mtime > _IN_USE_SECONDS:
                    with partial_of(entry) as removed:  # in one step, as half an entry would pass for a damaged one
                        entry.rename(removed)
                    for suffix in (".lock", ".use"):
                        entry.with_suffix(suffix).unlink(missing_ok=True)
