"""Opens files that may be compressed or in a zip archive, and limits what they unpack to."""

import bz2
import gzip
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from attn_jax.errors import UserError, may_pass
from attn_jax.files.paths import Name

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MAX_MEMBER_BYTES = 2**36
_MAX_INFLATION, _INFLATION_CHECKED_FROM = 200, 2**26  # text shrinks to about a third
_NOT_DATA = ("readme", "license", "licence", "_about", ".")


class File(NamedTuple):
    """A file on disk, or a member of a zip archive."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def compression(self) -> Callable[..., Any] | None:
        return COMPRESSIONS.get(Path(str(self)).suffix.lower())

    @property
    def suffix(self) -> str:
        """The suffix that names the file's format: `.tsv` for `data.TSV.gz`."""
        name = Path(str(self))
        return (name.with_suffix("") if self.compression else name).suffix.lower()


def files_at(name: Name) -> list[File]:
    """Returns the file at `name`, which may lead into a zip archive, or an archive's files, or an empty list."""
    path = Path(name).expanduser()
    archive = next((part for part in (path, *path.parents) if part.suffix.lower() == ".zip" and part.is_file()), None)
    if archive is None:
        return [File(path)] if path.exists() and not path.is_dir() else []
    with _explain_read_errors(archive), zipfile.ZipFile(archive) as opened:
        members = [info.filename for info in opened.infolist() if not info.is_dir()]
    if archive != path:
        return [File(archive, member) for member in members if archive / member == path]
    return [File(archive, member) for member in members if not PurePosixPath(member).name.lower().startswith(_NOT_DATA)]


def files_below(name: Name) -> list[File]:
    """Returns the files at `name` or, in a folder, all at any depth by name, but no hidden one, README or licence."""
    if not (path := Path(name).expanduser()).is_dir():
        return files_at(path) if path.is_file() or not path.exists() else []
    inner = (x for x in sorted(path.iterdir()) if x.name.lower().partition(".")[0] not in ("", *_NOT_DATA))
    return [file for entry in inner for file in files_below(entry)]


def one_file(name: Name) -> File:
    files = files_at(name)
    if len(files) > 1:
        members = ", ".join(str(file.member) for file in files[:10])
        raise UserError(f"{name} holds several files: {members}. Name one, as in {files[0]}.")
    if not files:
        raise UserError(f"{name} {'holds no text' if Path(name).exists() else 'does not exist'}. Check the path.")
    return files[0]


@contextmanager
def open_bytes(file: File, *, seekable: bool = False) -> Iterator[IO[bytes]]:
    with _explain_read_errors(file), ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(file.path.open("rb"))
        if file.member:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            check_member(archive.getinfo(file.member), file, _MAX_MEMBER_BYTES)
            stream = stack.enter_context(archive.open(file.member))
        if file.compression:
            stream = stack.enter_context(file.compression(stream, "rb"))
        if seekable and (file.member or file.compression):  # each step back would unpack it from the start
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            stream = copy
            stream.seek(0)
        yield stream


def check_member(info: zipfile.ZipInfo, file: File, most_bytes: int) -> None:
    if info.flag_bits & 1:
        raise UserError(f"{file} has a password. Unpack it first.")
    if info.file_size > min(most_bytes, max(_INFLATION_CHECKED_FROM, _MAX_INFLATION * info.compress_size)):
        raise UserError(
            f"{file} unpacks to {info.file_size:,} bytes, over the limit of {most_bytes >> 30} GiB or "
            f"{_MAX_INFLATION} times its packed size. If that is right, give it as a plain text file."
        )


@contextmanager
def _explain_read_errors(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, NotImplementedError) as error:
        if isinstance(error, OSError) and may_pass(error):
            raise
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {name}: {reason}. Check that it is a whole, readable file.") from None
