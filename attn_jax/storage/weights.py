"""Which weights a path stands for: those of a saved model, or a run's best, last or averaged ones."""

import dataclasses
import logging
from contextlib import suppress

import jax
import numpy as np

from attn_jax.config.schema import RuntimeConfig
from attn_jax.core.model import tuning
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import ModelFactory, Params, Transformer
from attn_jax.devices.accelerators import start_back_ends
from attn_jax.errors import DamagedError, UserError
from attn_jax.files.paths import AnyPath, Name, exists
from attn_jax.storage.checkpoints import Bookmark, read_bookmark, read_tree
from attn_jax.storage.frozen import read_frozen
from attn_jax.storage.model_files import MANIFEST, model_path
from attn_jax.storage.run_folder import RunFolder, whole_steps
from attn_jax.storage.saved_model import SavedModel, build_model, read_model, saved_at_step

log = logging.getLogger(__name__)


def read_any(name: Name, checkpoint: str | int | None = None, factory: ModelFactory = Transformer) -> SavedModel:
    """What `attn_jax.load` opens, with no devices."""
    start_back_ends()
    path = model_path(name)
    run = RunFolder(path)
    if exists(run.manifest):
        if checkpoint is None and _has_its_final_model(run):
            return read_model(run.model, factory)
        return _read_from_run(run, "best" if checkpoint is None else str(checkpoint), factory)
    if not exists(path / MANIFEST):
        problem = "is neither a saved model nor a run folder" if exists(path) else "does not exist"
        raise UserError(f"{path} {problem}. Give the folder that training wrote to, or the model folder in it.")
    if checkpoint is not None:
        raise UserError(f"{path} is a saved model, with one set of weights. Give the run folder to pick a checkpoint.")
    return read_model(path, factory)


def _read_from_run(run: RunFolder, which: str, factory: ModelFactory) -> SavedModel:
    """The model of a run's "best", "last" or "average" weights, of a step, or of the mean of some, as in "10,20"."""
    if not (run.has_checkpoint or (which not in ("best", "last") and whole_steps(run.snapshots))):
        raise UserError(f"{run.path} has no checkpoint yet. Train it further, or wait for the first one.")
    config, tokenizer = run.read().config, run.read_tokenizer()
    model = build_model(factory, config.model, tokenizer.vocab_size, run.path)
    params, origin = RunWeights(run, param_shapes(model)).choose(which)
    # How the run did its arithmetic suited its own machine.
    return SavedModel(dataclasses.replace(config, runtime=RuntimeConfig()), tokenizer, model, params, origin)


def _has_its_final_model(run: RunFolder) -> bool:
    """A run that has been given more steps still holds the model that it ended with before."""
    if not exists(run.model / MANIFEST):
        return False
    newest = max(whole_steps(run.checkpoints), default=None)
    if newest is None:
        return True
    if (step := saved_at_step(run.model)) is not None:
        return step >= newest
    try:  # the first release did not record the step
        return read_bookmark(run, newest).is_over(run.read().config.train)
    except DamagedError:
        return True


class RunWeights:
    """Reads the weights that a run validates and saves: the moving average, if it keeps one."""

    def __init__(self, run: RunFolder, shapes: Params) -> None:
        self._run, self._shapes, self._train = run, shapes, run.read().config.train

    def of_checkpoint(self, step: int) -> Params:
        return self._read(self._run.checkpoints / str(step), "ema" if self._train.ema_decay else "params")

    def of_snapshot(self, step: int) -> Params:
        return self._read(self._run.snapshots / str(step), "weights")

    def _read(self, folder: AnyPath, name: str) -> Params:
        if not self._train.has_frozen_weights:
            return read_tree(folder, name, self._shapes)
        frozen, others = read_frozen(self._run, self._shapes)
        trained = jax.eval_shape(lambda x: tuning.split(x, self._train, jax.random.key(0), others)[0], self._shapes)
        return tuning.merged(read_tree(folder, name, trained), frozen)

    def choose(self, which: str) -> tuple[Params, str]:
        """The weights, and a description of them."""
        checkpoints, snapshots = whole_steps(self._run.checkpoints), whole_steps(self._run.snapshots)
        if which == "average" and snapshots:
            return self._average(snapshots[-self._train.average_last :])
        if which in ("best", "last"):
            return self._best_or_last(which, checkpoints)
        steps = [step.strip() for step in which.split(",")]
        for name in steps:
            if name not in map(str, checkpoints + snapshots):
                choices = ["best", "last", "average"] if snapshots else ["best", "last"]
                choices += map(str, sorted({*checkpoints, *snapshots}))
                raise UserError(f"{self._run.path} has no checkpoint {name}. Choose one of {', '.join(choices)}.")
        return self._chosen(sorted(set(map(int, steps))), checkpoints)

    def _chosen(self, steps: list[int], checkpoints: list[int]) -> tuple[Params, str]:
        total = jax.tree.map(lambda x: np.zeros(x.shape, np.float64), self._shapes)
        try:
            for step in steps:
                weights = self.of_checkpoint(step) if step in checkpoints else self.of_snapshot(step)
                total = jax.tree.map(np.add, total, weights)
        except DamagedError as error:
            raise UserError(f"{error}. Choose another step, or restore it from a copy.") from None
        name = "the chosen checkpoint" if len(steps) == 1 else f"the average of {len(steps)} chosen checkpoints"
        return jax.tree.map(lambda x: (x / len(steps)).astype(np.float32), total), self._described(name, steps)

    def _best_or_last(self, which: str, steps: list[int]) -> tuple[Params, str]:
        marks = []
        for step in reversed(steps):
            with suppress(DamagedError):  # it is named below, if its turn comes
                marks.append(read_bookmark(self._run, step))
        ranked = _best_first(marks) if which == "best" else []
        problem = ""
        # Without validation, nothing is known to be better than the last.
        for step in dict.fromkeys([*ranked, *reversed(steps)]):
            try:
                name = "the best checkpoint" if step in ranked else "the last checkpoint"
                return self.of_checkpoint(step), self._described(name, [step])
            except DamagedError as error:
                if (now := whole_steps(self._run.checkpoints)) != steps:  # a trainer has moved on meanwhile
                    return self._best_or_last(which, now)
                problem = str(error)
                log.warning("%s; looking for the next best checkpoint", problem)
        raise UserError(
            f"{problem}, and no earlier checkpoint can stand in. Restore it from a copy, or start a new run."
        )

    def _average(self, steps: list[int]) -> tuple[Params, str]:
        total, used = jax.tree.map(lambda x: np.zeros(x.shape, np.float64), self._shapes), []
        for step in steps:
            try:
                total = jax.tree.map(np.add, total, self.of_snapshot(step))
                used.append(step)
            except DamagedError as error:
                log.warning("%s, and is left out of the average", error)
        if not used:
            return self.choose("best")
        weights = jax.tree.map(lambda x: (x / len(used)).astype(np.float32), total)
        return weights, self._described(f"the average of {len(used)} snapshots", used)

    def _described(self, name: str, steps: list[int]) -> str:
        where = f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"
        return f"{name} ({where}, EMA weights)" if self._train.ema_decay else f"{name} ({where})"


def _best_first(marks: list[Bookmark]) -> list[int]:
    """The steps that have a score, given the bookmarks from the newest to the oldest."""
    scores: dict[int, float] = {}
    for mark in marks:
        if mark.measure == marks[0].measure:
            for step, score in ((mark.step, mark.score), (mark.best_step, mark.best_score)):
                if step is not None and score is not None:
                    scores.setdefault(step, score)
    return sorted(scores, key=lambda step: (step == marks[0].best_step, scores[step], step), reverse=True)
