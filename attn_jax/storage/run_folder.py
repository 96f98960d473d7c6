"""The folder of one training run: what is where, and who may write to it."""

import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from attn_jax.batches.token_store import SIDES
from attn_jax.config.loading import Sources, as_dict, with_values
from attn_jax.config.schema import Config, DataConfig
from attn_jax.config.templates import Filled, parse_template
from attn_jax.corpus.holding_out import SPLITS, set_names
from attn_jax.corpus.index import Pair
from attn_jax.errors import DamagedError, UserError
from attn_jax.files.locks import Lease, sole_trainer
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.files.paths import AnyPath, copy_folder, entries, exists, read_bytes, remove
from attn_jax.files.writing import has_lost_its_writer, whole_folder, write_bytes, write_text
from attn_jax.storage.migrations import model_settings, run_settings, with_todays_keys
from attn_jax.storage.model_files import MANIFEST, MODEL_VERSION, TRAINED_ON, read_tokenizer
from attn_jax.text.tokenizer import TOKENIZER_FILES, Tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 4
STEP_MANIFEST = "step.json"


class RunRecord(NamedTuple):
    config: Config
    sources: Sources | None  # of the settings; version 1 did not record them
    tokenizer: str  # its fingerprint
    fingerprints: dict[str, Any]  # of what the path settings pointed to, by key
    starts: list[dict[str, Any]]  # when, from which step, with which versions and on which devices
    asked: dict[str, Any] | None = None  # the given settings as they were given; new in version 3, as is the parent
    parent: dict[str, Any] | None = None  # the weights that `train.init_from` stood for


class RunFolder:
    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.checkpoints = path / "checkpoints"
        self.snapshots = path / "snapshots"
        self.frozen = path / "frozen.npz"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.model = path / "model"
        self._lease: Lease | None = None

    @property
    def has_checkpoint(self) -> bool:
        return bool(whole_steps(self.checkpoints))

    def check_usable(self) -> None:
        """Refuses a folder that a run could not write to, or in which it would write over something."""
        if isinstance(self.path, Path):
            nearest = next(path for path in (self.path, *self.path.absolute().parents) if exists(path))
            if nearest != self.path and not nearest.is_dir():
                raise UserError(f"cannot make {self.path}, as {nearest} is a file. Give the run another folder.")
            if not os.access(nearest, os.W_OK):
                raise UserError(f"cannot write to {self.path}, as {nearest} is read-only. Give the run another folder.")
        has_files = any(not entry.name.startswith(".") for entry in entries(self.path))
        is_a_file = exists(self.path) and not self.path.is_dir() and isinstance(self.path, Path)
        if (has_files or is_a_file) and not exists(self.manifest):
            raise UserError(f"{self.path} exists and is not a run folder. Give the run a new or empty folder.")
        if exists(self.model) and not self.has_checkpoint:
            raise UserError(f"{self.path} has a model, but no checkpoint to resume from. Give the run a new folder.")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the caller the folder's one trainer."""
        self.path.mkdir(parents=True, exist_ok=True)
        with sole_trainer(self.path) as self._lease:
            for entry in entries(self.path):
                # Only a trainer writes these, so one that is half written was left by a killed one, on whatever host.
                is_ours = entry.name.startswith(
                    (".model.", ".run.json.", ".metrics.jsonl.", ".tokenizer.", ".frozen.", "..probe.")
                )
                if (is_ours and entry.name.endswith(".partial")) or has_lost_its_writer(Path(entry.name)):
                    remove(entry)
            yield

    def check_claim(self) -> None:
        """Raises if the caller was the folder's trainer, and another has taken over."""
        if self._lease:
            self._lease.check()

    def clear(self, *, but: Collection[Path]) -> None:
        """Makes room for a run that starts anew, `but` for the files that it is to read. No weights are deleted."""
        files = [self.manifest, self.metrics, self.frozen] + [self.path / x for x in (*TOKENIZER_FILES, TRAINED_ON)]
        with suppress(FileNotFoundError, DamagedError):
            data = self.read().config.data
            if data.holds_out:
                files += [
                    x for split in SPLITS for name in set_names(split, data) for x in self.held_out_files(name, data)
                ]
        steps = entries(self.checkpoints) + entries(self.snapshots)
        unfinished = [step for step in steps if step.name.endswith(".partial")]
        if len(steps) > len(unfinished):
            self._keep_earlier(files, [step for step in steps if step.name.isdecimal()])
        needed = {path.resolve() for path in but}
        for path in [*files[1:], *unfinished, self.tensorboard]:
            if not (isinstance(path, Path) and path.resolve() in needed):
                remove(path)

    def _keep_earlier(self, files: list[AnyPath], steps: list[AnyPath]) -> None:
        """Copies what is needed to use an earlier start's weights, and moves those that the new run would take for its
        own. Steps that were set aside stay where they are."""
        kept = next(folder for number in count(1) if not exists(folder := self.path / f"earlier-{number}"))
        kept.mkdir()
        for file in filter(exists, files):
            write_bytes(kept / file.name, read_bytes(file))
        for step in steps:
            copy_folder(step, kept / step.parent.name / step.name, last=STEP_MANIFEST)
            remove(step, first=STEP_MANIFEST)
        log.info("%s has no checkpoint to resume from; what the earlier start left is kept in %s", self.path, kept)

    def write(self, record: RunRecord) -> None:
        """Writes the manifest. It comes before any other file, since it marks the folder as a run's."""
        self.check_claim()
        content = record._asdict()
        content["settings"] = as_dict(content.pop("config"))
        if sources := content.pop("sources"):
            content |= {"given": sources.given, "presets": sources.presets}
        write_manifest(self.manifest, FORMAT_VERSION, content)

    def read(self) -> RunRecord:
        content = read_manifest(self.manifest, FORMAT_VERSION, ("settings", "tokenizer", "fingerprints", "starts"))
        content["config"], content["sources"] = run_settings(content["settings"], self.manifest), None
        if "given" in content:
            given = with_todays_keys(dict.fromkeys(content["given"]))
            content["sources"] = Sources(tuple(sorted(given)), tuple(content["presets"]))
        record = RunRecord(**{name: content[name] for name in RunRecord._fields if name in content})
        return record._replace(asked=record.asked and with_todays_keys(record.asked))

    def change_settings(self, values: Mapping[str, Any]) -> None:
        record = self.read()
        self.write(record._replace(config=with_values(record.config, values)))

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        for name, content in tokenizer.files.items():
            write_bytes(self.path / name, content)

    def read_tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path, self.read().tokenizer)

    def held_out_files(self, name: str, data: DataConfig) -> list[AnyPath]:
        """Returns the files that a held-out set may have: one of lines for each side, or else one of JSON Lines."""
        task = set_names(name.partition(".")[0], data)[name] or data
        ends = ("source", "target") if task.source_lang == task.target_lang else (task.source_lang, task.target_lang)
        return [self.path / f"{name}.{end}" for end in (*ends, "jsonl")]

    def write_held_out(self, sets: Mapping[str, Sequence[Pair]], data: DataConfig) -> None:
        for name, pairs in sets.items():
            *sides, records = self.held_out_files(name, data)
            if any(isinstance(text, Filled) or "\n" in text for pair in pairs for text in pair):
                write_text(records, "".join(f"{_as_record(pair)}\n" for pair in pairs))
                continue
            for path, lines in zip(sides, zip(*pairs, strict=True), strict=True):
                write_text(path, "".join(f"{line}\n" for line in lines))

    def read_held_out(self, name: str) -> list[Pair]:
        """Returns a held-out set. It is empty if the run holds none out, whatever files lie in its folder."""
        data = self.read().config.data if exists(self.manifest) else None
        if not (data and data.holds_out):
            return []
        files = self.held_out_files(name, data)
        texts = [read_bytes(path).decode(errors="replace") if exists(path) else "" for path in files]
        sources, targets, records = (text.split("\n")[:-1] for text in texts)
        if len(sources) != len(targets):
            raise UserError(f"{files[0]} and {files[1]} no longer have the same number of lines. Restore them.")
        try:
            return list(zip(sources, targets, strict=True)) or list(map(_as_pair, records))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(f"{files[2]} is damaged. Restore it from a copy.") from None


def _as_record(pair: Pair) -> str:
    """Keeps each side's template and columns too, by which it is truncated."""
    record: dict[str, Any] = dict(zip(SIDES, pair, strict=True))
    for role, text in zip(SIDES, pair, strict=True):
        if isinstance(text, Filled):
            record[role] = {"template": text.template.text, "columns": text.values}
    return json.dumps(record, ensure_ascii=False)


def _as_pair(line: str) -> Pair:
    sides = map(json.loads(line).__getitem__, SIDES)
    source, target = (x if isinstance(x, str) else parse_template(x["template"]).fill(x["columns"]) for x in sides)
    return source, target


def whole_steps(folder: AnyPath) -> list[int]:
    """Lists the steps that have their manifest, which is the last of their files to come and the first to go."""
    steps = [step for step in entries(folder) if step.name.isdecimal()]
    return sorted(int(step.name) for step in steps if exists(step / STEP_MANIFEST))


def stored_settings(path: AnyPath) -> Config | None:
    """Returns the settings of a run or a saved model, or None if `path` is neither."""
    if exists(RunFolder(path).manifest):
        return RunFolder(path).read().config
    if not exists(manifest := whole_folder(path, MANIFEST) / MANIFEST):
        return None
    return model_settings(read_manifest(manifest, MODEL_VERSION, ("settings",))["settings"], manifest)
