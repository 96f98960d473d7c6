"""The folder of one training run: what is where, and who may write to it."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from attn_jax.config.loading import from_dict
from attn_jax.config.schema import Config
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.errors import UserError
from attn_jax.files import read_manifest, write_manifest
from attn_jax.storage.saved_model import TOKENIZER, read_tokenizer

FORMAT_VERSION = 1


class RunRecord(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    fingerprints: dict[str, Any]  # of what the path settings pointed to, by key


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def has_checkpoint(self) -> bool:
        return any(step.name.isdigit() for step in self.checkpoints.glob("*"))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the caller the folder's one trainer. The system frees the lock when a process dies."""
        if self.path.exists() and not self.manifest.exists():
            if self.path.is_file() or any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise UserError(f"{self.path} exists and is not a run folder. Give --run a new or empty folder.")
        elif self.model.exists() and not self.has_checkpoint:
            raise UserError(f"{self.path} has a model, but no checkpoint to resume from. Give --run a new folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {self.path}. Stop it, or use another --run.") from None
        try:
            yield
        finally:
            lock.release()

    def write(self, record: RunRecord) -> None:
        content = {
            "settings": dataclasses.asdict(record.config),
            "tokenizer": record.tokenizer.fingerprint,
            "fingerprints": record.fingerprints,
        }
        write_manifest(self.manifest, FORMAT_VERSION, content)  # first, since it marks the folder as a run's
        if not self.has_checkpoint:
            (self.path / TOKENIZER).write_bytes(record.tokenizer.serialized)

    def read(self) -> RunRecord:
        content = read_manifest(self.manifest, FORMAT_VERSION, ("settings", "tokenizer", "fingerprints"))
        config = from_dict(content["settings"], self.manifest)
        return RunRecord(config, read_tokenizer(self.path, content["tokenizer"]), content["fingerprints"])
