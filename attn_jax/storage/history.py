"""A run's numbers, read back."""

import json
import os
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from attn_jax.errors import UserError
from attn_jax.files import as_path

METRICS = "metrics.jsonl"


@dataclass(frozen=True)
class History:
    """The lines of a run's `metrics.jsonl`, from its first start on."""

    folder: str
    records: list[dict[str, float]] = field(repr=False)
    interrupted: bool = False  # whether `train` returned this before the run's end

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Self:
        """Of any run folder, even one that is being trained in."""
        if not (path := as_path(folder) / METRICS).exists():
            raise UserError(f"{path} does not exist. Give the folder of a run that has started to train.")
        return cls(os.fspath(folder), [x for x in map(record_of, path.read_bytes().splitlines(keepends=True)) if x])

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which `name`, such as "loss" or "valid_bleu", was logged, and its values there."""
        if not (records := [record for record in self.records if name in record]):
            names = ", ".join(dict.fromkeys(key for record in self.records for key in record)) or "nothing"
            raise UserError(f"{self.folder} has logged no {name}. It has {names}.")
        return np.array([record["step"] for record in records]), np.array([record[name] for record in records])


def record_of(line: bytes) -> dict[str, float] | None:
    """None for a torn line."""
    try:
        record = json.loads(line)
        return record if line.endswith(b"\n") and record["step"] >= 0 else None
    except (ValueError, KeyError, TypeError):
        return None
