"""Arguments and output that several commands share."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from attn_jax.errors import UserError
from attn_jax.files import write_text

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model or a run folder.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="WHICH", help="Of a run folder: best, last, average, or a step's number.")
]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the scores here.")]


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Finds out before the work, not after it, that a result has no place to go or would replace another file."""
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, outputs):
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file to write to.")
        if path.exists() and not path.is_file():  # a device or a pipe
            continue
        if path.resolve() in taken:
            raise UserError(f"{path} is already an input or output of this command. Name another file to write to.")
        if not os.access(path.resolve().parent, os.W_OK | os.X_OK):
            raise UserError(f"cannot write {path}: its folder is missing or read-only. Make it, or choose another.")
        taken.append(path.resolve())


def write_lines(lines: Iterable[str], path: Path | None) -> None:
    """To standard output without a `path`. Always UTF-8, whatever the locale."""
    text = "".join(f"{line}\n" for line in lines)
    if path:
        write_text(path, text)
    else:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()


def report(results: dict[str, Any], json_file: Path | None) -> None:
    lines = [f"{'model':<12}{results['model']}"] if "model" in results else []
    lines.append(f"{'BLEU':<12}{results['bleu']:<8.2f}{results['signature']}")
    lines.append(f"{'chrF2':<12}{results['chrf']:<8.2f}{results['chrf_signature']}")
    if "perplexity" in results:
        lines.append(f"{'perplexity':<12}{results['perplexity']:.2f}")
    if json_file:
        write_lines([json.dumps(results, indent=2, ensure_ascii=False)], json_file)
    write_lines(lines, None)
