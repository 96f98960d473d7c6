"""Decodes bytes into lines of text."""

import io
import json
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, TypeVar

from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes

T = TypeVar("T")

MAX_LINE = 2**20  # characters
_MOST_LINES, _MOST_CHARACTERS = 4096, 2**20
_PAUSE_SECONDS = 0.05  # a gap this long means that someone is waiting for the answer
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_BAD_BYTES = re.compile("[\udc80-\udcff]")  # as `surrogateescape` leaves them, until their line's number is known
_MARKUP = re.compile(r"\s*<(\?xml|tmx|xliff|mteval|srcset|refset|tstset)\b")


def file_lines(file: File, encoding: str | None, newline: str = "\n", longest: int = MAX_LINE) -> Iterator[str]:
    """Opens `file` and yields its lines, as `decode_lines` does."""
    with open_bytes(file) as stream:
        yield from decode_lines(stream, file, encoding, newline, longest)


def plain_lines(stream: IO[bytes], name: object, encoding: str | None) -> Iterator[str]:
    """Yields the lines of a file with one sentence a line, without their endings. It refuses markup."""
    for number, line in enumerate(decode_lines(stream, name, encoding)):
        if number == 0 and _MARKUP.match(line):
            raise UserError(
                f"{name} is markup, not plain text. Give it as a file that ends in .sgm, .xml, .tmx or .xlf."
            )
        yield line.rstrip("\r\n")


def decode_lines(
    stream: IO[bytes], name: object, encoding: str | None, newline: str = "\n", longest: int = MAX_LINE
) -> Iterator[str]:
    """Yields lines with their endings. By default only LF ends one: splitting at a CR, U+0085 or U+2028 too would
    shift one side of a corpus."""
    for number, line in enumerate(decode_pieces(stream, name, encoding, newline, longest), 1):
        if number == 1 and "\r" in line.strip("\r\n") and not line.endswith("\n"):
            raise UserError(f"{name} has lines that end in CR alone, as on old Macs. Save it with LF or CRLF.")
        if len(line) > longest:
            remedy = "Put one sentence on a line" if longest == MAX_LINE else "Split it"
            raise UserError(f"{name}, line {number:,}: over {longest:,} characters. {remedy}.")
        yield line


def decode_pieces(
    stream: Any, name: object, encoding: str | None, newline: str = "\n", longest: int = MAX_LINE
) -> Iterator[str]:
    """Yields decoded lines, and a line that is too long in pieces. A byte-order mark overrules `encoding`."""
    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    marked, number = json.detect_encoding(stream.peek(4)), 1
    codec = marked if marked in _ENCODINGS_WITH_BOM else encoding or "utf-8"
    try:
        with io.TextIOWrapper(stream, codec, "surrogateescape", newline) as text:
            while piece := text.readline(longest + 1):
                # UTF-16 that is read as UTF-8 is full of NULs.
                if (not piece.isascii() and _BAD_BYTES.search(piece)) or (number == 1 and "\0" in piece):
                    raise UnicodeError
                yield piece.removeprefix("\ufeff")  # files joined with `cat` have a byte-order mark on later lines too
                number += piece.endswith(("\n", "\r"))
    except LookupError:
        raise UserError(f"{encoding} is not an encoding. Name one such as utf-16, cp1252 or gb18030.") from None
    except UnicodeError:
        raise UserError(
            f"{name}, line {number:,}: not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding "
            "(utf-16, cp1252, ...) with --encoding, or with data.encoding in training."
        ) from None


def chunks(lines: Iterator[T], length: Callable[[Any], int] = len) -> Iterator[list[T]]:
    """Groups lines into chunks, which are large when lines come quickly, but never wait long for more. An error in
    reading is raised after the chunks of the lines before it."""
    ready: queue.Queue[Any] = queue.Queue(64)

    def read() -> None:
        try:
            for line in lines:
                ready.put(line)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, daemon=True).start()
    while not isinstance(item := ready.get(), Exception | None):
        chunk, characters = [item], length(item)
        with suppress(queue.Empty):
            while len(chunk) < _MOST_LINES and characters < _MOST_CHARACTERS:
                if isinstance(item := ready.get(timeout=_PAUSE_SECONDS), Exception | None):
                    break
                chunk.append(item)
                characters += length(item)
        yield chunk
        if isinstance(item, Exception | None):
            break
    if item is not None:
        raise item
