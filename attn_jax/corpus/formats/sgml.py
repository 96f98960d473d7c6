"""Reads WMT (.sgm) and IWSLT (.xml) test sets, whose bare & and < XML and HTML parsers would refuse or change."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.reading import file_lines
from attn_jax.text.tokenizer import one_line

_ROOT = re.compile(rb"<(mteval|srcset|refset|tstset)\b", re.IGNORECASE)
_DOCUMENT = re.compile(r"<doc\b[^<>]*\bdocid=\"?([^\">]*)", re.IGNORECASE)
_OPENING, _CLOSING = re.compile(r"<seg\b([^<>]*)>", re.IGNORECASE), re.compile("</seg>", re.IGNORECASE)
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&apos;": "'", "&amp;": "&"}


def is_sgml(file: File) -> bool:
    if file.suffix != ".xml":
        return file.suffix in (".sgm", ".sgml")
    with open_bytes(file) as stream:
        return bool(_ROOT.search(stream.read(2048).replace(b"\0", b"")))  # so also in UTF-16


def segments(file: File, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yields a description of each segment's position, and its text."""
    document = ""
    for number, line in enumerate(file_lines(file, encoding), 1):
        outside, *rest = _OPENING.split(line)
        for attributes, content in zip(rest[::2], rest[1::2], strict=True):
            document = start[1] if (start := _DOCUMENT.search(outside)) else document
            if not (end := _CLOSING.search(content)):
                raise UserError(f"{file}, line {number:,}: a <seg> is not closed. Put each on one line.")
            text, outside = content[: end.start()], content[end.end() :]
            text = re.sub(r"&\w+;", lambda entity: _ENTITIES.get(entity[0], entity[0]), text)
            name = found[1] if (found := re.search(r"\bid=\"?(\w+)", attributes)) else ""
            yield f"segment {name} of {document}", one_line(text)
        document = start[1] if (start := _DOCUMENT.search(outside)) else document


def check_same_segments(files: Sequence[File], encoding: str | None) -> None:
    files = list(filter(is_sgml, files))
    for other in files[1:]:
        for ours, theirs in zip_longest(*(segments(file, encoding) for file in (files[0], other))):
            if ours and theirs and ours[0] != theirs[0]:
                raise UserError(f"{files[0]} has {ours[0]} where {other} has {theirs[0]}. Give files of one test set.")
