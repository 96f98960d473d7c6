"""The arguments and options that several commands share."""

import enum
import re
from pathlib import Path
from typing import Annotated

import typer

from attn_jax.evaluation.metrics import METRICS

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset such as demo or small.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A saved model, a run, or a name on the hub.", show_default=False)
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="WHICH", help="Of a run folder: best, last, average, a step, or steps to average.")
]
Ensemble = Annotated[list[str] | None, typer.Option(metavar="MODEL", help="Another model to join in. May be repeated.")]
Input = Annotated[Path | None, typer.Option("--input", metavar="FILE", help="Default: standard input.")]
Output = Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the scores here.")]
MetricName = enum.StrEnum("MetricName", {x.name: x.name for x in METRICS})  # type: ignore[misc]
Metrics = Annotated[list[MetricName] | None, typer.Option(help="Another score to give. May be repeated.")]
Tokenize = Annotated[
    str | None, typer.Option(metavar="NAME", help="BLEU's tokenizer, by sacreBLEU's name: 13a, intl, char, none, ...")
]
GlossaryFile = Annotated[
    Path | None, typer.Option("--glossary", metavar="FILE", help="A table of source terms and their target terms.")
]
Language = Annotated[str | None, typer.Option(metavar="CODE", help="Such as de. Default: the model's own.")]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="One of the model's tasks, such as summarization.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of the input, such as cp1252. Default: UTF-8.")]
Column = Annotated[str | None, typer.Option(metavar="NAME", help="A column's name, or its number from 1.")]
Factory = Annotated[
    str | None, typer.Option("--model", metavar="MODULE:FACTORY", help="Your own model, as in my_package.models:make.")
]


def split_settings(words: list[str]) -> tuple[list[str], list[str]]:
    """Separates the names of files from the KEY=VALUE settings, for a command that takes both."""
    settings = [word for word in words if re.match(r"(seed|[a-z]+\.\w+)=", word)]
    return [word for word in words if word not in settings], settings
