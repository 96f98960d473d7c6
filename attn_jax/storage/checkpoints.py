"""Writes and reads a run's steps: the checkpoints that resume it, and the weights-only snapshots that are averaged.

A step is a folder with trees of arrays in Orbax's format, and a manifest with their checksums. A step counts as damaged
only if a checksum is wrong. If the disk fails instead, the read is retried.
"""

import errno
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from attn_jax.config.schema import TrainConfig
from attn_jax.errors import DamagedError, UserError, may_pass
from attn_jax.files.manifests import file_checksums, read_manifest, write_manifest
from attn_jax.files.paths import AnyPath, copy_folder, entries, exists, local_folder, remove
from attn_jax.files.retrying import retried
from attn_jax.files.writing import writing_folder
from attn_jax.storage.run_folder import STEP_MANIFEST, RunFolder, whole_steps

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_FILE_BYTES = 2**24  # a file is held in memory until it is written


class Bookmark(NamedTuple):
    """The state of the training loop apart from its arrays."""

    step: int = 0
    cursor: tuple[int, ...] = ()
    best_step: int | None = None
    best_score: float | None = None  # higher is better
    stale: int = 0  # validations since the best
    skipped: int = 0  # updates that were not finite
    score: float | None = None  # of this step, if it was validated
    measure: str | None = None  # the settings that the scores depend on
    awaits_validation: bool = False  # a step is saved first, and validated then

    def is_over(self, train: TrainConfig) -> bool:
        return self.step >= train.last_step or (train.patience is not None and self.stale >= train.patience)


# Writing


def checksum(tree: Any) -> int:
    total = 0
    for array in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, total)
    return total


@retried
def write_step(folder: AnyPath, trees: Mapping[str, Any], checksums: Mapping[str, int], mark: Bookmark | None) -> None:
    """Writes a checkpoint or a snapshot. The trees hold NumPy arrays, so the files do not depend on devices."""
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(trees)):
        raise UserError(f"{folder} was not written, as its weights are not finite. Lower train.learning_rate.")
    try:
        with writing_folder(folder, last=STEP_MANIFEST) as partial:
            for name, tree in trees.items():
                _save(partial, name, tree)
            files = {name: file_checksums(partial / name) for name in trees}
            content = {"bookmark": mark._asdict() if mark else None, "checksums": checksums, "files": files}
            write_manifest(partial / STEP_MANIFEST, FORMAT_VERSION, content)
    except UserError:
        raise
    except (OSError, ValueError) as error:  # TensorStore's are ValueErrors
        _raise_if_system_failure(error)
        raise UserError(
            f"cannot write {folder}: {_reason(error)}. The disk may be full; earlier checkpoints are kept. "
            "Make room, and run the same command to go on."
        ) from None


def write_bookmark(run: RunFolder, mark: Bookmark) -> None:
    """Replaces the bookmark of an existing checkpoint."""
    folder = run.checkpoints / str(mark.step)
    write_manifest(folder / STEP_MANIFEST, FORMAT_VERSION, _read_manifest(folder) | {"bookmark": mark._asdict()})


@retried
def check_reads_back(folder: AnyPath, trees: Mapping[str, Any]) -> None:
    for name, tree in trees.items():
        with local_folder(folder / name) as local:
            try:
                found = _restore(local, tree, lambda array: np.array(checksum(array)))  # so that none is held
                is_same = jax.tree.leaves(found) == list(map(checksum, jax.tree.leaves(tree)))
            except Exception as error:
                _raise_if_system_failure(error)
                is_same = False
        if not is_same:
            remove(folder, first=STEP_MANIFEST)
            raise UserError(f"{folder} did not read back as it was written. Give the run a folder on another disk.")


def check_can_save(run: RunFolder) -> None:
    """Writes and reads back a tiny checkpoint, so that a run that cannot save fails at its start."""
    folder, trees = run.path / ".probe", {"weights": {"ones": np.ones(4, np.float32)}}
    write_step(folder, trees, {"weights": checksum(trees)}, None)
    check_reads_back(folder, trees)
    remove(folder)


# Reading


def read_bookmark(run: RunFolder, step: int) -> Bookmark:
    folder = run.checkpoints / str(step)
    with suppress(TypeError):
        if (mark := Bookmark(**_read_manifest(folder)["bookmark"])).step == step:
            return mark
    raise _damaged_error(folder)


def read_latest(run: RunFolder, like: Mapping[str, Any]) -> tuple[Bookmark, dict[str, Any]]:
    """Reads the newest checkpoint that is not damaged."""
    problem = f"{run.path} has no checkpoint"
    for step in reversed(whole_steps(run.checkpoints)):
        try:
            mark = read_bookmark(run, step)
            return mark, {name: read_tree(run.checkpoints / str(step), name, tree) for name, tree in like.items()}
        except DamagedError as error:
            problem = str(error)
            log.warning("%s; looking for an earlier checkpoint", problem)
    raise UserError(f"{problem}, and no earlier checkpoint can stand in. Restore it from a copy, or start a new run.")


@retried
def read_tree(folder: AnyPath, name: str, like: Any) -> Any:
    """Reads the tree `name` of a step. `like` gives its shapes."""
    manifest = _read_manifest(folder)
    with local_folder(folder / name) as local:
        try:
            tree = _restore(local, like)
        except Exception as error:  # Orbax and TensorStore raise many kinds, for a torn file and for a failing disk
            _raise_if_system_failure(error)
            raise _read_error(error, folder, local, manifest.get("files", {}).get(name)) from None
    if checksum(tree) != manifest["checksums"].get(name):
        raise _damaged_error(folder)
    return tree


def _read_error(error: Exception, folder: AnyPath, local: Path, expected_files: dict[str, int] | None) -> Exception:
    """Returns the exception to raise for a failed read. Version 1 has no checksums of its files."""
    found_files = file_checksums(local) if exists(local) else {}
    if re.search("not compatible with the stored|structures do not match", str(error)):
        return UserError(f"{folder} holds other arrays. Pass the model and the optimizer that it was trained with.")
    if expected_files and expected_files.items() <= found_files.items():
        return OSError(errno.EIO, f"{folder} is sound, but could not be read ({_reason(error)})")
    return _damaged_error(folder)


def _read_manifest(folder: AnyPath) -> dict[str, Any]:
    try:
        return read_manifest(folder / STEP_MANIFEST, FORMAT_VERSION, ("bookmark", "checksums"))
    except (DamagedError, FileNotFoundError):
        raise _damaged_error(folder) from None


def _damaged_error(folder: AnyPath) -> DamagedError:
    return DamagedError(f"{folder} is damaged")


# Removing


def prune(run: RunFolder, *, keep_snapshots: int) -> None:
    """Removes all but the last two checkpoints, the best as of each of those, and the last snapshots."""
    steps = whole_steps(run.checkpoints)
    kept: list[int | None] = [*steps[-2:]]
    for step in steps[-2:]:
        with suppress(DamagedError):
            kept.append(read_bookmark(run, step).best_step)
    for step in steps:
        if step not in kept:
            remove(run.checkpoints / str(step), first=STEP_MANIFEST)
    for step in whole_steps(run.snapshots)[:-keep_snapshots]:
        remove(run.snapshots / str(step), first=STEP_MANIFEST)


def rewind(run: RunFolder, step: int) -> None:
    """Clears away the steps after `step`, which will be trained again, and whatever a killed process left."""
    for later in whole_steps(run.checkpoints):
        if later > step:
            set_aside(run.checkpoints / str(later))
    for folder in entries(run.checkpoints) + entries(run.snapshots):
        is_useless = folder.name.isdecimal() and (int(folder.name) > step or not exists(folder / STEP_MANIFEST))
        if is_useless or folder.name.endswith(".partial"):
            remove(folder, first=STEP_MANIFEST)


def set_aside(folder: AnyPath, why: str = "damaged") -> None:
    """Renames a step so that nothing will use it, without overwriting one that was set aside before."""
    names = (f"{folder.name}.{why}" if number == 1 else f"{folder.name}.{number}.{why}" for number in count(1))
    aside = next(folder.parent / name for name in names if not exists(folder.parent / name))
    if isinstance(folder, Path):
        folder.rename(folder.with_name(aside.name))
    else:
        copy_folder(folder, aside)
        remove(folder, first=STEP_MANIFEST)
    log.warning("%s could not be used, and is now %s", folder, aside.name)


# Orbax, which is imported late: it is slow to import, and a saved model does without it.


def _save(folder: Path, name: str, tree: Any) -> None:
    import orbax.checkpoint as ocp

    with _orbax_safe_path(folder) as plain, _checkpointer() as checkpointer:
        checkpointer.save(plain / name, args=ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=_FILE_BYTES))


def _restore(folder: Path, like: Any, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Any:
    import orbax.checkpoint as ocp

    target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
    with _with_ocdbt_index(folder) as whole, _orbax_safe_path(whole) as plain, _checkpointer(convert) as checkpointer:
        return checkpointer.restore(plain, args=ocp.args.PyTreeRestore(target))


@contextmanager
def _checkpointer(convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Iterator[Any]:
    """Yields a single-host checkpointer. By default, Orbax would sync the hosts on devices that are training.

    It reads one array at a time, and keeps what `convert` makes of it.
    """
    import orbax.checkpoint as ocp

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        async def deserialize(self, infos: Any, args: Any) -> list[np.ndarray]:
            read = super().deserialize
            return [convert(*await read([info], [arg])) for info, arg in zip(infos, args, strict=True)]

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}, barrier_sync_key_prefix="own"
    )

    def is_worth_logging(record: logging.LogRecord) -> bool:  # Orbax logs dozens of lines a save
        return record.levelno >= logging.WARNING or "orbax" not in record.pathname

    with ExitStack() as stack:
        logging.getLogger("absl").addFilter(is_worth_logging)
        stack.callback(logging.getLogger("absl").removeFilter, is_worth_logging)
        arrays = np.ndarray, OneAtATime(deepcopy_host_arrays=False)  # ours are copies already
        registry = ocp.type_handlers.create_type_handler_registry(arrays, (jax.Array, ocp.type_handlers.ArrayHandler()))
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
        yield stack.enter_context(ocp.Checkpointer(handler, multiprocessing_options=alone))


@contextmanager
def _orbax_safe_path(folder: Path) -> Iterator[Path]:
    """Yields `folder`, or a link to it if Orbax would take its path for a pattern or a URL."""
    folder = folder.resolve()
    is_plain = re.fullmatch(r"[\w./-]+", str(folder), re.ASCII) and not str(folder).startswith(("/gs", "/s3", "/az"))
    if is_plain:
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        link = Path(name) / "step"
        link.symlink_to(folder)
        yield link


@contextmanager
def _with_ocdbt_index(folder: Path) -> Iterator[Path]:
    """Lets one host's index stand in for Orbax's merged one, which version 1 lacks under paths that need a link."""
    own = folder.absolute() / "ocdbt.process_0"
    if exists(folder / "manifest.ocdbt") or not exists(own):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        for entry in {entry.name: entry for entry in (*own.parent.iterdir(), *own.iterdir())}.values():
            (Path(name) / entry.name).symlink_to(entry)
        yield Path(name)


def _raise_if_system_failure(error: Exception) -> None:
    failure = _as_os_error(error)
    if failure and (may_pass(failure) or isinstance(failure, PermissionError)):
        raise failure from None
    if isinstance(error, MemoryError):
        raise error


def _as_os_error(error: BaseException | None) -> OSError | None:
    """Returns the system error behind an error of Orbax or TensorStore, if there is one."""
    while error is not None:
        if isinstance(error, OSError):
            return error
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            return OSError(int(code[1]), os.strerror(int(code[1])))
        error = error.__cause__
    return None


def _reason(error: Exception) -> str:
    """Returns the cause of `error` in a few words, without TensorStore's pages of detail."""
    failure = _as_os_error(error)
    if failure and failure.strerror:
        return failure.strerror
    return re.split(r"\[(?:source|tensorstore)", str(error))[0].rpartition(": ")[2][-120:].strip()
