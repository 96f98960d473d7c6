"""Arguments and output that several commands share."""

import json
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from attn_jax.data.formats.opening import COMPRESSIONS
from attn_jax.errors import UserError
from attn_jax.evaluation import Metric
from attn_jax.files import writing_file

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset such as demo or small.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A saved model or a run folder.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="WHICH", help="Of a run folder: best, last, average, a step, or steps to average.")
]
Ensemble = Annotated[list[str] | None, typer.Option(metavar="MODEL", help="Another model to join in. May be repeated.")]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the scores here.")]
Metrics = Annotated[list[Metric] | None, typer.Option(help="Another score to give. May be repeated.")]
Tokenize = Annotated[
    str | None, typer.Option(metavar="NAME", help="BLEU's tokenizer, by sacreBLEU's name: 13a, intl, char, none, ...")
]
GlossaryFile = Annotated[
    Path | None, typer.Option("--glossary", metavar="FILE", help="A table of source terms and their target terms.")
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of the input, such as cp1252. Default: UTF-8.")]
SourceColumn = Annotated[str | None, typer.Option(metavar="NAME", help="A column's name, or its number from 1.")]
TargetColumn = SourceColumn
Header = Annotated[bool | None, typer.Option(help="Whether a table's first row names its columns.")]
Delimiter = Annotated[str | None, typer.Option(metavar="CHARACTER", help="Between a table's columns.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")]

_LABELS = {
    "bleu": "BLEU",
    "chrf": "chrF2",
    "chrf++": "chrF2++",
    "paper_bleu": "paper BLEU",
    "lowercased_bleu": "lc BLEU",
}
_PERCENTAGES = (
    ("exact_match", "exact match", "percent of the lines"),
    ("cer", "CER", "edits for each 100 characters of the reference"),
)


def is_setting(word: str) -> bool:
    """Tells KEY=VALUE from the name of a file, where a command takes both."""
    return bool(re.match(r"(seed|[a-z]+\.\w+)=", word))


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Finds out before the work, not after it, that a result has no place to go or would replace another file."""
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, outputs):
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


@contextmanager
def line_writer(path: Path | None) -> Iterator[Callable[[Iterable[str]], None]]:
    """To standard output without a `path`. Always UTF-8, whatever the locale."""
    with _output(path) as file:

        def write(lines: Iterable[str]) -> None:
            file.writelines(f"{line}\n".encode(errors="replace") for line in lines)
            file.flush()

        yield write


@contextmanager
def _output(path: Path | None) -> Iterator[IO[bytes]]:
    """Compresses by the suffix, as the readers expect."""
    if path is None:
        yield sys.stdout.buffer
        return
    with ExitStack() as stack:
        file: IO[bytes]
        if (descriptor := _descriptor_of(path)) is not None:
            file = stack.enter_context(open(descriptor, "wb", closefd=False))
        else:
            file = stack.enter_context(writing_file(path))
        if path.suffix.lower() in COMPRESSIONS:
            file = stack.enter_context(COMPRESSIONS[path.suffix.lower()](file, "wb"))
        elif path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            file = stack.enter_context(archive.open(path.stem, "w", force_zip64=True))
        yield file


def _descriptor_of(path: Path) -> int | None:
    """Of a name such as /dev/stdout. Opening that anew would empty a file that the shell has opened to append to."""
    for _ in range(8):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def write_lines(lines: Iterable[str], path: Path | None) -> None:
    with line_writer(path) as write:
        write(lines)


def report(results: dict[str, Any], json_file: Path | None) -> None:
    lines = [f"{'model':<12}{results['model']}"] if "model" in results else []
    for key, label in _LABELS.items():
        if key in results:
            lines.append(f"{label:<12}{results[key]:<8.2f}{results.get(f'{key}_signature', results['signature'])}")
        if key == "bleu" and "bleu_interval" in results:
            lines.append(f"{'  interval':<12}{results['bleu_interval']:<8.2f}either way, at 95%, by bootstrap")
            for group in results["bleu_by_length"]:
                lengths = group["from"] if group["from"] == group["to"] else f"{group['from']} to {group['to']}"
                sources = f"{group['sentences']:,} sources of {lengths} {group['unit']}"
                lines.append(f"{'  by length':<12}{group['bleu']:<8.2f}{sources}")
    for key, label, meaning in _PERCENTAGES:
        if key in results:
            lines.append(f"{label:<12}{results[key]:<8.2f}{meaning}")
    if "perplexity" in results:
        lines.append(f"{'perplexity':<12}{results['perplexity']:{'.2f' if results['perplexity'] < 1e6 else '.3g'}}")
    if json_file:
        write_lines([json.dumps(results, indent=2, ensure_ascii=False)], json_file)
    write_lines(lines, None)
