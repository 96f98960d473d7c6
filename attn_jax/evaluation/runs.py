"""Summarises runs from their folders, without reading weights: steps, scores, time, and the settings that differ."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from attn_jax.config.loading import CORPUS_KEYS, as_flat_dict
from attn_jax.config.schema import RULES
from attn_jax.errors import DamagedError, UserError
from attn_jax.files.paths import AnyPath, Name, as_path, entries, exists
from attn_jax.storage.checkpoints import read_bookmark
from attn_jax.storage.history import History
from attn_jax.storage.run_folder import RunFolder, whole_steps

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    kind: str  # "best", "last", both, "checkpoint", or "snapshot" for weights alone
    valid_bleu: float | None
    valid_loss: float | None
    seconds: float  # of training up to it, without validation
    valid_exact_match: float | None
    valid_cer: float | None
    valid_rouge1: float | None = None
    valid_rouge2: float | None = None
    valid_rougeL: float | None = None


class Run(NamedTuple):
    name: str
    step: int
    is_finished: bool
    seconds: float
    best: Checkpoint | None
    checkpoints: list[Checkpoint]
    settings: dict[str, Any]
    texts: dict[str, Any]  # fingerprints of the corpora, which tell a moved one from another


class Seeds(NamedTuple):
    """The mean and standard deviation of the best scores of finished runs that differ only in `seed`."""

    runs: list[str]
    valid_bleu: tuple[float, float]
    valid_loss: tuple[float, float]


def list_runs(*names: Name) -> list[Run]:
    """Lists runs as `attn-jax runs` does. Each name is a run or a folder of runs. Unreadable ones get a warning."""
    runs = []
    for folder in dict.fromkeys(folder for name in names for folder in _run_folders(as_path(name))):
        try:
            runs.append(_read_run(RunFolder(folder)))
        except UserError as error:
            log.warning("%s", error)
    if not runs:
        places = ", ".join(map(str, names))
        raise UserError(f"no run could be read in {places}. Give the folders that training wrote to.")
    return runs


def differing_keys(runs: Sequence[Run]) -> list[str]:
    return [key for key in runs[0].settings if len({_comparable_setting(run, key) for run in runs}) > 1]


def over_seeds(runs: Sequence[Run]) -> list[Seeds]:
    groups: dict[Any, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.is_finished and run.best and None not in (run.best.valid_bleu, run.best.valid_loss):
            same = tuple(_comparable_setting(run, key) for key in run.settings if key != "seed")
            groups[same].setdefault(run.settings["seed"], run)  # a copy of a run is no second draw

    def mean_and_stdev(members: list[Run], score: str) -> tuple[float, float]:
        values = [getattr(run.best, score) for run in members]
        return statistics.mean(values), statistics.stdev(values)

    return [
        Seeds(
            [run.name for run in members], mean_and_stdev(members, "valid_bleu"), mean_and_stdev(members, "valid_loss")
        )
        for members in (list(group.values()) for group in groups.values())
        if len(members) > 1
    ]


def _comparable_setting(run: Run, key: str) -> str:
    return repr(run.texts.get(key) or run.settings[key] if key in CORPUS_KEYS else run.settings[key])


def _run_folders(path: AnyPath) -> list[AnyPath]:
    if not exists(path):
        raise UserError(f"{path} does not exist. Give a run folder, or a folder of runs.")
    if exists(RunFolder(path).manifest):
        return [path]
    found = [entry for entry in sorted(entries(path), key=str) if exists(RunFolder(entry).manifest)]
    if not found:
        log.warning("%s is not a run folder, and holds none", path)
    return found


def _read_run(run: RunFolder) -> Run:
    record, kept = run.read(), whole_steps(run.checkpoints)
    lines = History.read(str(run.path)).records if exists(run.metrics) else []
    validated = {line["step"]: line for line in lines if "valid_loss" in line}
    mark = None
    for step in reversed(kept):
        try:
            mark = read_bookmark(run, step)
            break
        except DamagedError as error:
            log.warning("%s", error)

    def seconds_until(step: int) -> float:
        timed = (line for line in lines if line["step"] <= step and line.get("tokens_per_second"))
        return sum(line["tokens"] / line["tokens_per_second"] for line in timed)

    def checkpoint(step: int) -> Checkpoint:
        roles = [role for role, at in (("best", mark and mark.best_step), ("last", mark and mark.step)) if at == step]
        kind = " and ".join(roles) or ("checkpoint" if step in kept else "snapshot")
        scores = validated.get(step, {})
        named = {name: scores.get(name) for name in Checkpoint._fields if name.startswith("valid_")}
        return Checkpoint(step=step, kind=kind, seconds=seconds_until(step), **named)

    reached = int(max([0, *kept, *(line["step"] for line in lines)]))
    return Run(
        name=str(run.path),
        step=reached,
        is_finished=mark is not None and mark.is_over(record.config.train),
        seconds=seconds_until(reached),
        best=checkpoint(mark.best_step) if mark and mark.best_step is not None else None,
        checkpoints=[checkpoint(step) for step in sorted({*kept, *whole_steps(run.snapshots)})],
        settings={key: value for key, value in as_flat_dict(record.config).items() if not RULES[key].is_incidental},
        texts=record.fingerprints,
    )
