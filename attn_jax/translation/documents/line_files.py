"""Files that are translated or scored a line at a time, in chunks, so that their size does not matter."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from attn_jax.corpus.formats import every_row, read_rows
from attn_jax.corpus.formats.sides import Request
from attn_jax.text.archives import File
from attn_jax.text.reading import chunks
from attn_jax.text.writing import visible

_PAIRS_AT_ONCE = 8192


def translated_lines(n_best: Callable[..., Any], lines: Iterator[str], *, is_numbered: bool) -> Iterator[list[str]]:
    """The output, a chunk at a time. `n_best` is a translator's, with its `n` given."""
    done = 0
    for chunk in chunks(lines):
        ranked = enumerate(n_best(chunk, first_line=done + 1), done + 1)
        if is_numbered:
            yield [f"{number}\t{score:.4f}\t{visible(text)}" for number, best in ranked for text, score in best]
        else:  # some readers would end a line at a CR or a U+2028
            yield [" ".join(best.text.splitlines()) for _, [best] in ranked]
        done += len(chunk)


def scored_lines(score: Callable[..., Any], files: list[File], request: Request) -> Iterator[list[str]]:
    pairs, done = every_row(read_rows(files, request), files[0]), 0
    while chunk := list(islice(pairs, _PAIRS_AT_ONCE)):
        scores = score(*zip(*chunk, strict=True), name=" and ".join(map(str, files)), first_line=done + 1)
        yield [f"{found.score:.4f}\t{found.log_probability:.4f}\t{found.tokens}" for found in scores]
        done += len(chunk)
