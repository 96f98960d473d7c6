"""`attn-jax runs`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import attn_jax
from attn_jax.cli.arguments import JsonFile
from attn_jax.text.writing import check_outputs, write_json, write_lines

if TYPE_CHECKING:
    from attn_jax.evaluation.runs import Checkpoint, Run

# A score's name, its heading and its decimals.
_COLUMNS = [
    ("valid_bleu", "valid BLEU", 2),
    ("valid_loss", "valid loss", 3),
    ("valid_exact_match", "exact match", 2),
    ("valid_cer", "CER", 2),
]


def runs(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")],
    json_file: JsonFile = None,
) -> None:
    """List runs and their checkpoints: steps, validation scores, time, and the settings that differ."""
    from attn_jax.evaluation.runs import differing_keys, over_seeds

    check_outputs([json_file], [])
    found = attn_jax.list_runs(*folders)
    keys, groups = differing_keys(found), over_seeds(found)
    if json_file:
        content = {"runs": [_as_json(run, keys) for run in found], "seeds": [group._asdict() for group in groups]}
        write_json(content, json_file)

    has_other_tasks = not all(run.settings["data.is_translation"] for run in found)
    columns = _COLUMNS if has_other_tasks else _COLUMNS[:2]
    rows = [["run", "steps", "time", *(label for _, label, _ in columns), "settings that differ" if keys else ""]]
    for run in found:
        planned = None if run.is_finished else run.settings["train.steps"]
        steps = f"{run.step:,} of {planned:,}" if planned else f"{run.step:,}"
        settings = " ".join(f"{key}={_shown(run.settings[key])}" for key in keys)
        rows.append([run.name, steps, _duration(run.seconds), *_scores(run.best, columns), settings])
        rows += [
            [f"  {x.kind}", f"{x.step:,}", _duration(x.seconds), *_scores(x, columns), ""] for x in run.checkpoints
        ]
    lines = _table(rows)
    if groups:
        rows = [["mean +- standard deviation", "valid BLEU", "valid loss", "runs"]]
        for group in groups:
            scores = "{:.2f} +- {:.2f}".format(*group.valid_bleu), "{:.3f} +- {:.3f}".format(*group.valid_loss)
            rows.append([f"of {len(group.runs)} seeds", *scores, " ".join(group.runs)])
        lines += ["", *_table(rows)]
    write_lines(lines, None)


def _as_json(run: "Run", keys: list[str]) -> dict[str, Any]:
    return {
        "run": run.name,
        "step": run.step,
        "finished": run.is_finished,
        "seconds": run.seconds,
        "best": run.best._asdict() if run.best else None,
        "checkpoints": [checkpoint._asdict() for checkpoint in run.checkpoints],
        "settings": {key: run.settings[key] for key in keys},
    }


def _scores(checkpoint: "Checkpoint | None", columns: list[tuple[str, str, int]]) -> list[str]:
    values = [(getattr(checkpoint, name, None), decimals) for name, _, decimals in columns]
    return ["-" if value is None else f"{value:.{decimals}f}" for value, decimals in values]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _shown(value: Any) -> str:
    """About as it is typed. A corpus shows only the keys that are set."""
    from attn_jax.config.loading import as_typed

    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown(inner)}" for key, inner in value.items() if inner) + "}"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, tuple | list) else as_typed(value)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Numbers stand right, between a first and a last column of text. Escape codes in that are spelt out."""
    rows = [["".join(x if x.isprintable() else ascii(x)[1:-1] for x in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *numbers, last in rows:
        cells = [cell.rjust(width) for cell, width in zip(numbers, widths[1:], strict=False)]
        lines.append("  ".join([first.ljust(widths[0]), *cells, last]).rstrip())
    return lines
