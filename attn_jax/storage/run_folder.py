"""The folder of one training run: what is where, and who may write to it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from etils import epath

from attn_jax.config.loading import from_dict
from attn_jax.config.schema import Config, DataConfig
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.errors import UserError
from attn_jax.files import entries, read_manifest, write_bytes, write_manifest, write_text
from attn_jax.storage.lock import locked
from attn_jax.storage.saved_model import read_tokenizer

FORMAT_VERSION = 1
STEP_MANIFEST = "step.json"


class RunRecord(NamedTuple):
    config: Config
    tokenizer: str  # its fingerprint
    fingerprints: dict[str, Any]  # of what the path settings pointed to, by key
    starts: list[dict[str, Any]]  # when, from which step, with which versions and on which devices


class RunFolder:
    def __init__(self, path: epath.Path) -> None:
        self.path, self.manifest, self.model = path, path / "run.json", path / "model"
        self.checkpoints, self.snapshots = path / "checkpoints", path / "snapshots"

    @property
    def has_checkpoint(self) -> bool:
        return bool(whole_steps(self.checkpoints))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the caller the folder's one trainer."""
        if self.path.exists() and not self.manifest.exists():
            if not self.path.is_dir() or any(not entry.name.startswith(".") for entry in entries(self.path)):
                raise UserError(f"{self.path} exists and is not a run folder. Give the run a new or empty folder.")
        elif self.model.exists() and not self.has_checkpoint:
            raise UserError(f"{self.path} has a model, but no checkpoint to resume from. Give the run a new folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            yield

    def write(self, record: RunRecord) -> None:
        """Comes before any other file, since it marks the folder as a run's."""
        content = record._asdict()
        write_manifest(
            self.manifest, FORMAT_VERSION, {"settings": dataclasses.asdict(content.pop("config")), **content}
        )

    def read(self) -> RunRecord:
        content = read_manifest(self.manifest, FORMAT_VERSION, ("settings", *RunRecord._fields[1:]))
        return RunRecord(from_dict(content.pop("settings"), self.manifest), **content)

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        for name, content in tokenizer.files.items():
            write_bytes(self.path / name, content)

    def read_tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path, self.read().tokenizer)

    def held_out_files(self, split: str, data: DataConfig) -> list[epath.Path]:
        names = ("source", "target") if data.source_lang == data.target_lang else (data.source_lang, data.target_lang)
        return [self.path / f"{split}.{name}" for name in names]

    def write_held_out(self, sets: Mapping[str, Sequence[tuple[str, str]]], data: DataConfig) -> None:
        for split, pairs in sets.items():
            for path, lines in zip(self.held_out_files(split, data), zip(*pairs, strict=True), strict=True):
                write_text(path, "".join(f"{line}\n" for line in lines))

    def read_held_out(self, split: str, data: DataConfig) -> list[tuple[str, str]]:
        """Empty if the run has none."""
        files = self.held_out_files(split, data)
        texts: list[str] = [path.read_bytes().decode(errors="replace") if path.exists() else "" for path in files]
        sides = [text.split("\n")[:-1] for text in texts]
        if len(sides[0]) != len(sides[1]):
            raise UserError(f"{files[0]} and {files[1]} no longer have the same number of lines. Restore them.")
        return list(zip(*sides, strict=True))


def whole_steps(folder: epath.Path) -> list[int]:
    """A step's manifest is the last of its files to come, and the first to go."""
    return sorted(
        int(step.name) for step in entries(folder) if step.name.isdecimal() and (step / STEP_MANIFEST).exists()
    )
