"""Writes that appear whole or not at all, on a disk or in a bucket."""

import json
import os
import secrets
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias

from attn_jax.errors import DamagedError, UserError, retried
from attn_jax.files.buckets import BucketPath

AnyPath: TypeAlias = Path | BucketPath

_unfinished: set[Path] = set()  # what this process is writing


def as_path(name: str | os.PathLike[str]) -> AnyPath:
    """A local path, or one in a bucket: gs://bucket/run."""
    text = os.fspath(name)
    if text.startswith("gs://"):
        return BucketPath(PurePosixPath(text.removeprefix("gs://")))
    if "://" in text:
        raise UserError(f"{name} is neither a local path nor a gs:// one. Give one of those.")
    return Path(text).expanduser()


@retried
def exists(path: AnyPath) -> bool:
    """Never takes a disk that fails for one that is empty, as `os.path.exists` does."""
    if isinstance(path, BucketPath):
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


@retried
def write_bytes(path: AnyPath, content: bytes) -> None:
    with writing_file(path) as file:
        file.write(content)


def write_text(path: AnyPath, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


@contextmanager
def writing_file(path: AnyPath) -> Iterator[IO[bytes]]:
    """Yields a file that takes `path`'s place if the block succeeds."""
    # A bucket's object appears when it is closed. Devices and pipes are to be written to, not replaced.
    if isinstance(path, BucketPath) or (path.exists() and not path.is_file()):
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    with partial_of(path) as partial:
        with partial.open("wb") as file:
            yield file
        _flush(partial)
        with suppress(OSError):  # there may be no older file, or no modes on this disk
            shutil.copymode(path, partial)
        partial.replace(path)


@contextmanager
def writing_folder(path: AnyPath, *, last: str = "") -> Iterator[Path]:
    """Yields an empty, local folder that takes `path`'s place if the block succeeds. The caller must be its only
    writer. A bucket cannot rename a folder: there, the file named `last` arrives last, and shows that it is whole.

    While an older folder is being replaced, a whole one lies beside it: see `whole_folder`."""
    if isinstance(path, BucketPath):
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
            spare = _spare_of(path)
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
    """A name beside `path` that no other process on any host has. What is left under it is removed."""
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.{os.getpid()}{partial_suffix()}")
    _unfinished.add(partial)
    try:
        yield partial
    finally:
        with suppress(OSError):
            _remove_local(partial)
        _unfinished.discard(partial)


def partial_suffix() -> str:
    """That of this host's partial files."""
    return f".{zlib.crc32(socket.gethostname().encode()):08x}.partial"


def has_lost_its_writer(partial: Path) -> bool:
    """Known only of those that were begun on this host."""
    if not partial.name.endswith(partial_suffix()):
        return False
    try:
        os.kill(int(partial.name.split(".")[-3]), 0)  # signal 0 only asks
    except (ProcessLookupError, PermissionError) as answer:
        return isinstance(answer, ProcessLookupError)
    return False


def discard_unfinished() -> None:
    """For a process that is about to end at once."""
    for partial in list(_unfinished):
        with suppress(OSError):
            _remove_local(partial)


def put_in_place(partial: Path, folder: Path) -> None:
    mode = partial.stat().st_mode & 0o666  # by the umask, which some libraries ignore for their files
    for file in filter(Path.is_file, partial.rglob("*")):
        _flush(file)
        with suppress(OSError):  # some disks have no modes
            file.chmod(mode)
    spare = _spare_of(folder)
    try:
        if exists(folder):
            _remove_local(spare)
            folder.rename(spare)
        partial.rename(folder)
    except BaseException:
        if exists(spare) and not exists(folder):
            spare.rename(folder)
        raise
    _remove_local(spare)


def resolved(path: AnyPath) -> AnyPath:
    """Absolute and without links, which a path in a bucket is already."""
    return path.resolve() if isinstance(path, Path) else path


def whole_folder(path: AnyPath, last: str) -> AnyPath:
    """`path`, or the spare that stands in for it if its writer was killed while replacing it."""
    spare = _spare_of(resolved(path))
    return spare if not exists(path / last) and exists(spare / last) else path


def _spare_of(folder: Any) -> Any:
    return folder.parent / f".{folder.name}.spare"


@contextmanager
def local_folder(path: AnyPath) -> Iterator[Path]:
    """The folder itself, or a copy of one that is in a bucket."""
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
    """A file or a folder, if it is there. The file named `first` goes first, so that a half-removed folder does not
    pass for a whole one."""
    if first and exists(path / first):
        (path / first).unlink()
    if isinstance(path, Path):
        _remove_local(path)
    elif path.is_dir():
        for entry in entries(path):
            remove(entry)
    else:
        path.unlink(missing_ok=True)


def file_checksums(folder: Path) -> dict[str, int]:
    """The CRC-32 of each file in or below `folder`."""
    checksums: dict[str, int] = {}
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            checksums |= {f"{entry.name}/{name}": checksum for name, checksum in file_checksums(entry).items()}
            continue
        checksums[entry.name] = 0
        with entry.open("rb") as file:
            while block := file.read(2**22):
                checksums[entry.name] = zlib.crc32(block, checksums[entry.name])
    return checksums


def write_manifest(path: AnyPath, version: int, content: dict[str, Any]) -> None:
    """Writes the JSON file that describes a stored format."""
    write_text(path, json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n")


def read_manifest(path: AnyPath, version: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """What `write_manifest` wrote, which must have these `keys`, unless its format is newer than `version`."""
    text = read_bytes(path)
    try:
        content = json.loads(text)
        found = content.pop("format_version")
        if found <= version:
            return content | {key: content[key] for key in keys}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(f"{path} is damaged, or was not written by attn-jax. Restore it from a copy.") from None
    raise UserError(f"{path} has format version {found}, and this attn-jax reads up to {version}. Upgrade attn-jax.")


def _remove_local(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
