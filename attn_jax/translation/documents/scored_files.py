"""Scores files of pairs in chunks, so that their size does not matter."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from attn_jax.corpus.formats import every_row, read_rows
from attn_jax.corpus.formats.sides import Request
from attn_jax.text.archives import File

_PAIRS_AT_ONCE = 8192


def scored_lines(score: Callable[..., Any], files: list[File], request: Request) -> Iterator[list[str]]:
    pairs, done = every_row(read_rows(files, request), files[0]), 0
    while chunk := list(islice(pairs, _PAIRS_AT_ONCE)):
        scores = score(*zip(*chunk, strict=True), name=" and ".join(map(str, files)), first_line=done + 1)
        yield [f"{found.score:.4f}\t{found.log_probability:.4f}\t{found.tokens}" for found in scores]
        done += len(chunk)
