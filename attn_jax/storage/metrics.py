"""The run's numbers, in `metrics.jsonl` and for TensorBoard."""

import json
import math
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from attn_jax.files import copy_folder, is_remote, write_bytes
from attn_jax.storage.history import METRICS, record_of
from attn_jax.storage.run_folder import RunFolder


class MetricsLog:
    """Carries on after `step`. Lines of later steps go, since those steps are about to be trained again.

    A bucket cannot be appended to, so its files are kept in a local folder until `publish`. Those of a host that is
    not the leader stay there.
    """

    def __init__(self, run: RunFolder, step: int, *, is_leader: bool) -> None:
        self._stack, self._bucket = ExitStack(), run.path if is_leader and is_remote(run.path) else None
        in_place = is_leader and not self._bucket
        self._folder = Path(
            run.path if in_place else self._stack.enter_context(tempfile.TemporaryDirectory())
        ).absolute()
        self.tensorboard = self._folder / "tensorboard"
        earlier = (run.path / METRICS).read_bytes() if is_leader and (run.path / METRICS).exists() else b""
        write_bytes(self._folder / METRICS, b"".join(x for x in earlier.splitlines(keepends=True) if _step(x) <= step))
        self._stack.callback(self.publish)
        self._file = self._stack.enter_context((self._folder / METRICS).open("a", encoding="utf-8", buffering=1))
        # SummaryWriter's thread would die on a full disk, and leave the run waiting for its queue.
        self.tensorboard.mkdir(exist_ok=True)
        self._board = self._stack.enter_context(
            closing(EventsWriter(str(self.tensorboard / "events"), f".{time.time_ns()}"))
        )
        self._add_event(step + 1, session_log=SessionLog(status=SessionLog.START))  # hides earlier events from here on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def write(self, step: int, values: dict[str, float]) -> None:
        values = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no NaN
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        self._add_event(step, summary=Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in values.items()]))

    def publish(self) -> None:
        if self._bucket:
            copy_folder(self._folder, self._bucket)

    def _add_event(self, step: int, **content: object) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **content))
        self._board.flush()


def _step(line: bytes) -> float:
    """Infinite for a torn line."""
    return record["step"] if (record := record_of(line)) else math.inf
