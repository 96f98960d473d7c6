"""Finds, reads, copies and removes files, on a disk or in a bucket."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from attn_jax.errors import UserError
from attn_jax.files.retrying import retried

if TYPE_CHECKING:
    from attn_jax.files.buckets import BucketPath

Name: TypeAlias = str | os.PathLike[str]  # a path, as a caller gives it
AnyPath: TypeAlias = "Path | BucketPath"


def as_path(name: Name) -> AnyPath:
    """Returns a local path, or a bucket path for a name such as gs://bucket/run."""
    text = os.fspath(name)
    if text.startswith("gs://"):
        from attn_jax.files.buckets import BucketPath  # epath is slow to import

        return BucketPath(text)
    if "://" in text:
        raise UserError(f"{name} is neither a local path nor a gs:// one. Give one of those.")
    return Path(text).expanduser()


@retried
def exists(path: AnyPath) -> bool:
    """Returns whether `path` exists. Unlike `os.path.exists`, it raises if the disk fails."""
    if not isinstance(path, Path):
        return path.exists()
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@retried
def entries(folder: AnyPath) -> list[Any]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


@retried
def read_bytes(path: AnyPath) -> bytes:
    return path.read_bytes()


def resolved(path: AnyPath) -> AnyPath:
    """Makes a local path absolute and resolves its links. A bucket path is returned unchanged."""
    return path.resolve() if isinstance(path, Path) else path


@contextmanager
def local_folder(path: AnyPath) -> Iterator[Path]:
    """Yields a local folder itself, or a temporary copy of a folder in a bucket."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as name:
        copy_folder(path, Path(name))
        yield Path(name)


def copy_folder(source: AnyPath, target: AnyPath, *, last: str = "") -> None:
    target.mkdir(parents=True, exist_ok=True)
    for entry in sorted(entries(source), key=lambda entry: entry.name == last):
        if entry.is_dir():
            copy_folder(entry, target / entry.name)
        else:
            with entry.open("rb") as original, (target / entry.name).open("wb") as copy:
                shutil.copyfileobj(original, copy, 2**24)


@retried
def remove(path: AnyPath, *, first: str = "") -> None:
    """Removes a file or a folder, if it exists. The file named `first` is removed first, so that a half-removed folder
    is not mistaken for a complete one."""
    if first and exists(path / first):
        (path / first).unlink()
    if isinstance(path, Path):
        remove_local(path)
    elif path.is_dir():
        for entry in entries(path):
            remove(entry)
    else:
        path.unlink(missing_ok=True)


def remove_local(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
