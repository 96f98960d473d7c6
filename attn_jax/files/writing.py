"""Atomic writes of files and folders, on a disk or in a bucket."""

import os
import secrets
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from attn_jax.files.paths import AnyPath, copy_folder, exists, remove, remove_local, resolved
from attn_jax.files.retrying import retried

_unfinished: set[Path] = set()  # what this process is writing


@retried
def write_bytes(path: AnyPath, content: bytes) -> None:
    with writing_file(path) as file:
        file.write(content)


def write_text(path: AnyPath, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


@contextmanager
def writing_file(path: AnyPath) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` if the block succeeds."""
    # A bucket's object appears when it is closed. Devices and pipes are to be written to, not replaced.
    if not isinstance(path, Path) or (path.exists() and not path.is_file()):
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    with partial_of(path) as partial:
        with partial.open("wb") as file:
            yield file
        _fsync(partial)
        with suppress(OSError):  # there may be no older file, or no modes on this disk
            shutil.copymode(path, partial)
        partial.replace(path)


@contextmanager
def writing_folder(path: AnyPath, *, last: str = "") -> Iterator[Path]:
    """Yields an empty local folder that replaces `path` if the block succeeds. The caller must be the only writer.
    A bucket cannot rename a folder, so there the file named `last` is uploaded last, and marks it as complete.

    While an older folder is being replaced, a complete spare lies beside it: see `whole_folder`."""
    if not isinstance(path, Path):
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
            spare = _spare_path(path)
            for target in [spare, path] if last and exists(path / last) else [path]:
                remove(target, first=last)
                copy_folder(Path(name), target, last=last)
            remove(spare, first=last)
        return
    path = path.resolve()
    with partial_of(path) as partial:
        partial.mkdir(parents=True)
        yield partial
        put_in_place(partial, path)


@contextmanager
def partial_of(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path` that is unique across hosts, and removes whatever is left there."""
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.{os.getpid()}{partial_suffix()}")
    _unfinished.add(partial)
    try:
        yield partial
    finally:
        with suppress(OSError):
            remove_local(partial)
        _unfinished.discard(partial)


def partial_suffix() -> str:
    """Returns the suffix that marks this host's partial files."""
    return f".{zlib.crc32(socket.gethostname().encode()):08x}.partial"


def has_lost_its_writer(partial: Path) -> bool:
    """Returns whether the process that wrote `partial` is dead. This is known only for files of this host."""
    if not partial.name.endswith(partial_suffix()):
        return False
    try:
        os.kill(int(partial.name.split(".")[-3]), 0)  # signal 0 only asks
    except (ProcessLookupError, PermissionError) as answer:
        return isinstance(answer, ProcessLookupError)
    return False


def discard_unfinished() -> None:
    """Removes this process's partial files, just before it exits without cleanup."""
    for partial in list(_unfinished):
        with suppress(OSError):
            remove_local(partial)


def put_in_place(partial: Path, folder: Path) -> None:
    mode = partial.stat().st_mode & 0o666  # by the umask, which some libraries ignore for their files
    for file in filter(Path.is_file, partial.rglob("*")):
        _fsync(file)
        with suppress(OSError):  # some disks have no modes
            file.chmod(mode)
    spare = _spare_path(folder)
    try:
        if exists(folder):
            remove_local(spare)
            folder.rename(spare)
        partial.rename(folder)
    except BaseException:
        if exists(spare) and not exists(folder):
            spare.rename(folder)
        raise
    remove_local(spare)


def whole_folder(path: AnyPath, last: str) -> AnyPath:
    """Returns `path`, or its spare if the writer was killed while replacing it."""
    spare = _spare_path(resolved(path))
    return spare if not exists(path / last) and exists(spare / last) else path


def _spare_path(folder: Any) -> Any:
    return folder.parent / f".{folder.name}.spare"


def _fsync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
