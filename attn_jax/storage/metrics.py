"""The run's numbers, in `metrics.jsonl` and for TensorBoard."""

import json
from itertools import takewhile
from typing import Self

from tensorboardX import SummaryWriter

from attn_jax.files import write_text
from attn_jax.storage.run_folder import RunFolder


class MetricsLog:
    """Carries on after `step`. Lines of later steps go, since those steps are about to be trained again."""

    def __init__(self, run: RunFolder, step: int) -> None:
        path = run.path / "metrics.jsonl"
        if path.exists():
            lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
            write_text(path, "".join(takewhile(lambda x: x.endswith("\n") and json.loads(x)["step"] <= step, lines)))
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._board = SummaryWriter(str(run.tensorboard.absolute()), purge_step=step + 1, flush_secs=30)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self._board.close()

    def write(self, step: int, values: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
