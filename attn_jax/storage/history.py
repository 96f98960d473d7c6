"""Writes a run's metrics to `metrics.jsonl` and for TensorBoard, and reads them back as a `History`."""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from attn_jax.errors import UserError, only_reporting
from attn_jax.files.paths import Name, as_path, copy_folder, exists, read_bytes
from attn_jax.files.writing import write_bytes
from attn_jax.storage.run_folder import RunFolder

OnRecord = Callable[[dict[str, float]], object]


@dataclass(frozen=True)
class History:
    """The lines of a run's `metrics.jsonl`, from its first start on."""

    folder: str
    records: list[dict[str, float]] = field(repr=False)
    interrupted: bool = False  # whether `train` returned this before the run's end
    test: Any = None  # what `evaluate` gave for the test set, if `train` returned this after `train.test_at_end`

    @classmethod
    def read(cls, folder: Name) -> Self:
        """Reads the history of a run folder, even while it is training."""
        path = RunFolder(as_path(folder)).metrics
        if not exists(path):
            raise UserError(f"{path} does not exist. Give the folder of a run that has started to train.")
        return cls(os.fspath(folder), _records(read_bytes(path)))

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the steps at which `name`, such as "loss" or "valid_bleu", was logged, and its values there."""
        records = [record for record in self.records if name in record]
        if not records:
            names = ", ".join(dict.fromkeys(key for record in self.records for key in record)) or "nothing"
            raise UserError(f"{self.folder} has logged no {name}. It has {names}.")
        return np.array([record["step"] for record in records]), np.array([record[name] for record in records])


class MetricsLog:
    """Appends to a run's metrics after `step`. It drops the lines of later steps, which will be trained again, and the
    validation of `step` itself if that will be repeated. A failure to write never ends a run.

    A bucket cannot be appended to, so its files are kept in a local folder until `publish`. A host that is not the
    leader never publishes.
    """

    def __init__(
        self, run: RunFolder, step: int, *, repeats_validation: bool, is_leader: bool, on_record: OnRecord | None = None
    ) -> None:
        self._stack, self._run, self._on_record = ExitStack(), run, on_record if is_leader else None
        is_local = is_leader and isinstance(run.path, Path)
        self._folder = Path(run.path if is_local else self._stack.enter_context(TemporaryDirectory())).absolute()
        self.tensorboard = self._folder / run.tensorboard.name
        self._lines = self._folder / run.metrics.name
        self._board: Any = None

        def is_kept(record: dict[str, float]) -> bool:
            is_repeated = repeats_validation and record["step"] == step and "valid_loss" in record
            return record["step"] <= step and not is_repeated

        self._publishes = False  # until the earlier lines are here, or they would be lost
        with only_reporting(f"writing {run.metrics}"):
            earlier = _records(read_bytes(run.metrics)) if is_leader and exists(run.metrics) else []
            write_bytes(self._lines, b"".join(_line(record) for record in earlier if is_kept(record)))
            self._publishes = is_leader and not is_local
        with only_reporting(f"writing {run.tensorboard}"):
            self._open_board(step + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.publish()
        with only_reporting(f"writing {self._run.tensorboard}"):
            self._stack.close()

    def write(self, step: int, values: dict[str, float]) -> None:
        self._run.check_claim()
        values = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no NaN
        with only_reporting(f"writing {self._run.metrics}"), self._lines.open("ab") as file:
            file.write(_line({"step": step, **values}))
        if self._on_record:
            self._on_record({"step": step, **values})
        if self._board:
            with only_reporting(f"writing {self._run.tensorboard}"):
                scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
                self._add_event(step, summary={"value": scalars})

    def publish(self) -> None:
        if self._publishes:
            with only_reporting(f"copying the metrics to {self._run.path}"):
                self._run.check_claim()
                copy_folder(self._folder, self._run.path)

    def _open_board(self, first_step: int) -> None:
        # Not SummaryWriter, whose thread would die on a full disk, and leave the run waiting for its queue.
        from tensorboardX.event_file_writer import EventsWriter

        self.tensorboard.mkdir(exist_ok=True)
        writer = EventsWriter(str(self.tensorboard / "events"), f".{time.time_ns()}")
        self._board = self._stack.enter_context(closing(writer))
        self._add_event(first_step, session_log={"status": "START"})  # hides earlier events from this step on

    def _add_event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._board.write_event(Event(wall_time=time.time(), step=step, **content))
        self._board.flush()


def _line(record: dict[str, float]) -> bytes:
    return f"{json.dumps(record)}\n".encode()


def _records(content: bytes) -> list[dict[str, float]]:
    """Parses JSON Lines, and skips lines that are truncated or damaged."""
    records = []
    for line in content.split(b"\n")[:-1]:
        with suppress(ValueError, KeyError, TypeError):
            if (record := json.loads(line))["step"] >= 0:
                records.append(record)
    return records
