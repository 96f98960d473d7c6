"""Writes lines of text to a file, or to standard output."""

import gzip
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from attn_jax.errors import UserError
from attn_jax.files.paths import Name
from attn_jax.files.writing import writing_file
from attn_jax.text.archives import COMPRESSIONS


def check_outputs(outputs: Sequence[Name | None], inputs: Sequence[Path | None]) -> None:
    """Refuses, before any work is done, an output that cannot be written or would replace another file in use."""
    taken = [path.resolve() for path in inputs if path]
    for path in map(Path, filter(None, outputs)):
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file to write to.")
        if path.exists() and not path.is_file():  # a device or a pipe
            continue
        if path.resolve() in taken or (path.exists() and any(path.samefile(x) for x in taken if x.exists())):
            raise UserError(f"{path} is already an input or output of this command. Name another file to write to.")
        if _descriptor_of(path) is not None:
            continue
        if not os.access(path.resolve().parent, os.W_OK | os.X_OK):
            raise UserError(f"cannot write {path}: its folder is missing or read-only. Make it, or choose another.")
        taken.append(path.resolve())


def write_lines(lines: Iterable[str], path: Name | None) -> None:
    write_chunks([lines], path)


def write_chunks(chunks: Iterable[Iterable[str]], path: Name | None) -> None:
    """Writes each chunk of lines as it comes, in UTF-8 whatever the locale, to `path` or else standard output."""
    with open_output(path) as file:
        for lines in chunks:
            file.writelines(f"{line}\n".encode(errors="replace") for line in lines)
            file.flush()


def write_bytes(content: bytes, path: Name | None) -> None:
    with open_output(path) as file:
        file.write(content)
        file.flush()


@contextmanager
def open_output(name: Name | None) -> Iterator[IO[bytes]]:
    """Opens a file or standard output for writing, and compresses by the suffix, as the readers expect."""
    if not name:
        yield sys.stdout.buffer
        return
    path = Path(name)
    with ExitStack() as stack:
        file: IO[bytes]
        if (descriptor := _descriptor_of(path)) is not None:
            file = stack.enter_context(open(descriptor, "wb", closefd=False))
        else:
            file = stack.enter_context(writing_file(path))
        if path.suffix.lower() == ".gz":  # which stores a name, and must not take the temporary file's
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(path.name, "wb", fileobj=file)))
        elif path.suffix.lower() in COMPRESSIONS:
            file = stack.enter_context(COMPRESSIONS[path.suffix.lower()](file, "wb"))
        elif path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            file = stack.enter_context(archive.open(path.stem, "w", force_zip64=True))
        yield file


def _descriptor_of(path: Path) -> int | None:
    """Returns the descriptor behind a name such as /dev/stdout. Reopening it would empty a file being appended to."""
    for _ in range(8):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def write_json(content: Any, path: Name) -> None:
    write_lines([json.dumps(content, indent=2, ensure_ascii=False)], path)


def shortened(text: str) -> str:
    """Keeps the start and the end of a text that would fill a screen."""
    return text if len(text) <= 600 else f"{text[:400]} [...] {text[-150:]}"


def visible(text: str) -> str:
    """Replaces each tab, line break or other character that a terminal would obey with a space."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
