"""A run's Orbax checkpoints, which resume it, and its weights-only snapshots, which are averaged."""

from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, BestN, LatestN

from attn_jax.errors import UserError
from attn_jax.model.transformer import Params
from attn_jax.storage.run_folder import RunFolder


class Bookmark(NamedTuple):
    """All that the loop knows besides its arrays."""

    step: int = 0
    cursor: tuple[int, ...] = ()
    best_step: int | None = None
    best_score: float | None = None  # higher is better
    stale: int = 0  # validations since the best


class CheckpointWriter:
    """Saves in the background, and keeps the last two checkpoints, the best one and the last snapshots."""

    def __init__(self, run: RunFolder, *, keep_snapshots: int) -> None:
        score = itemgetter("score")
        best = BestN(get_metric_fn=score, n=1, keep_checkpoints_without_metrics=False)
        self._checkpoints = _manager(run.checkpoints, AnyPreservationPolicy([LatestN(2), best]), best_fn=score)
        self._snapshots = _manager(run.snapshots, LatestN(keep_snapshots))
        for step in self._snapshots.all_steps():
            if step > (self._checkpoints.latest_step() or 0):  # from a stretch that is about to be trained again
                self._snapshots.delete(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for manager in (self._checkpoints, self._snapshots):
            manager.wait_until_finished()
            manager.close()

    def save(self, trees: Mapping[str, Any], bookmark: Bookmark) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        self._checkpoints.save(
            bookmark.step,
            args=ocp.args.Composite(**items, bookmark=ocp.args.JsonSave(bookmark._asdict())),
            metrics={"score": bookmark.best_score} if bookmark.best_step == bookmark.step else None,
        )

    def snapshot(self, step: int, weights: Params) -> None:
        """Does nothing if `step` has one."""
        self._snapshots.save(step, args=ocp.args.Composite(weights=ocp.args.StandardSave(weights)))


def read_bookmark(run: RunFolder) -> Bookmark:
    """That of the latest checkpoint."""
    folder = run.checkpoints / str(_steps(run.checkpoints)[-1]) / "bookmark"
    return Bookmark(**_restore(ocp.Checkpointer(ocp.JsonCheckpointHandler()), folder))


def read_trees(run: RunFolder, step: int, like: Mapping[str, Any], sharding: Any) -> dict[str, Any]:
    """A checkpoint's arrays, placed by `sharding` whatever devices wrote them."""
    return {name: _read_tree(run.checkpoints / str(step) / name, tree, sharding) for name, tree in like.items()}


def read_weights(run: RunFolder, which: str, like: Params) -> tuple[Params, str]:
    """The "best", "last" or "average" weights, or those of a step, and a description of them."""
    checkpoints, snapshots = _steps(run.checkpoints), _steps(run.snapshots)
    has_ema = (run.checkpoints / str(checkpoints[-1]) / "ema").exists()
    folders = {step: run.snapshots / str(step) / "weights" for step in snapshots}
    folders |= {step: run.checkpoints / str(step) / ("ema" if has_ema else "params") for step in checkpoints}

    if which == "average" and snapshots:
        steps, name = snapshots, f"the average of {len(snapshots)} snapshots"
    elif which == "best" and (best := read_bookmark(run).best_step):
        steps, name = [best], "the best checkpoint"
    elif which in ("best", "last"):  # without validation, nothing is known to be better than the last
        steps, name = checkpoints[-1:], "the last checkpoint"
    elif which in map(str, folders):
        steps, name = [int(which)], "the chosen checkpoint"
    else:
        choices = ["best", "last", *["average"] * bool(snapshots), *map(str, sorted(folders))]
        raise UserError(f"{run.path} has no checkpoint {which}. Choose one of {', '.join(choices)}.")

    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "one"), jax.P())
    total = jax.tree.map(lambda x: np.zeros(x.shape, np.float64), like)
    for step in steps:
        total = jax.tree.map(np.add, total, jax.device_get(_read_tree(folders[step], like, sharding)))
    where = f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"
    mean = jax.tree.map(lambda x: (x / len(steps)).astype(np.float32), total)
    return mean, f"{name} ({where}{', EMA weights' if has_ema else ''})"


def _manager(folder: Path, policy: Any, **options: Any) -> ocp.CheckpointManager:
    options |= {"preservation_policy": policy, "cleanup_tmp_directories": True}
    return ocp.CheckpointManager(folder.absolute(), options=ocp.CheckpointManagerOptions(**options))


def _steps(folder: Path) -> list[int]:
    """Orbax gives a step its plain number only once it is whole."""
    return sorted(int(entry.name) for entry in folder.glob("*") if entry.name.isdigit())


def _read_tree(folder: Path, like: Any, sharding: Any) -> Any:
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), like)
    return _restore(ocp.Checkpointer(ocp.StandardCheckpointHandler()), folder, args=ocp.args.StandardRestore(target))


def _restore(checkpointer: Any, folder: Path, **arguments: Any) -> Any:
    try:
        with checkpointer:
            return checkpointer.restore(folder.absolute(), **arguments)
    except (OSError, ValueError) as error:
        raise UserError(f"{folder.parent} is damaged. Move it away to use an earlier step.") from error
