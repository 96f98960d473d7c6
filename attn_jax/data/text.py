"""Lines of text from files, plain or compressed."""

import bz2
import gzip
import lzma
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from attn_jax.errors import UserError

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_LINE_BYTES = 1 << 20


def read_lines(path: Path) -> Iterator[str]:
    """Streams a UTF-8 file's lines, in NFC and without their endings."""
    if {".sgm", ".sgml"} & set(path.suffixes):
        raise UserError(f"{path} is SGML. Give its segments as plain text, one a line.")
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield from decode_lines(file, str(path))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {reason}. Check that it is a whole, readable file.") from None


def decode_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Only LF ends a line: splitting at U+0085 or U+2028 too would shift one side of a corpus."""
    for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(raw) > MAX_LINE_BYTES:
            raise UserError(f"{name}, line {number:,}: longer than 1 MiB. Put one sentence on each line.")
        try:
            line = raw.decode("utf-8")
        except UnicodeDecodeError:
            raise UserError(f"{name}, line {number:,}: not UTF-8 text. Save the file as UTF-8.") from None
        # Files joined with `cat` have a byte-order mark on later lines too.
        yield unicodedata.normalize("NFC", line.removeprefix("\ufeff").rstrip("\r\n"))


def read_aligned(paths: Iterable[Path]) -> list[list[str]]:
    """The lines of files that must match line for line."""
    files = [(path, list(read_lines(path))) for path in paths]
    check_aligned([(path, len(lines)) for path, lines in files])
    return [lines for _, lines in files]


def check_aligned(line_counts: list[tuple[Path, int]]) -> None:
    first, expected = line_counts[0]
    for path, count in line_counts[1:]:
        if count != expected:
            raise UserError(
                f"{first} has {expected:,} lines but {path} has {count:,}. "
                "Each line needs its counterpart on the same line of the other file."
            )
    if expected == 0:
        raise UserError(f"{first} is empty. It should have one sentence a line.")
