"""Which weights a path stands for: those of a saved model, or a run's best, last or averaged ones."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import ModelFactory, Params, Transformer
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.core.update import tuning
from attn_jax.devices.accelerators import start_back_ends
from attn_jax.errors import DamagedError, UserError
from attn_jax.files.paths import AnyPath, Name, exists
from attn_jax.files.retrying import retried
from attn_jax.files.writing import writing_file
from attn_jax.storage.checkpoints import Bookmark, read_bookmark, read_tree
from attn_jax.storage.model_files import MANIFEST, model_path
from attn_jax.storage.own_classes import build_model
from attn_jax.storage.run_folder import RunFolder, whole_steps
from attn_jax.storage.saved_model import make_seq2seq, read_arrays, read_model, saved_at_step

log = logging.getLogger(__name__)


def read_any(name: Name, checkpoint: str | int | None = None, factory: ModelFactory = Transformer) -> Seq2Seq:
    """Opens a saved model or a run. The weights stay on the host."""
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


def _read_from_run(run: RunFolder, which: str, factory: ModelFactory) -> Seq2Seq:
    """Opens a run's "best", "last" or "average" weights, those of a step, or the mean of some, as in "10,20"."""
    if not (run.has_checkpoint or (which not in ("best", "last") and whole_steps(run.snapshots))):
        raise UserError(f"{run.path} has no checkpoint yet. Train it further, or wait for the first one.")
    config, tokenizer = run.read().config, run.read_tokenizer()
    model = build_model(factory, config, tokenizer.vocab_size, run.path)
    return make_seq2seq(config, tokenizer, model, *RunWeights(run, param_shapes(model)).choose(which))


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


@retried
def write_frozen(run: RunFolder, frozen: Params) -> None:
    """Stores the weights that a run does not train, once. Its checkpoints are then small, and need no parent."""
    with writing_file(run.frozen) as file:
        np.savez(file, **flatten_dict(frozen, sep="/"))


def read_frozen(run: RunFolder, shapes: Params) -> tuple[Params, set[str]]:
    """Returns the frozen weights, and the names of the other weights in `shapes`, which are the whole model's."""
    frozen = read_arrays(run.frozen, "Restore it from a copy, or start a new run.")
    expected = {name: x.shape for name, x in flatten_dict(shapes, sep="/").items()}
    if any(x.shape != expected.get(name) for name, x in frozen.items()):
        raise UserError(f"{run.frozen} does not fit this model. Pass the model that it was trained with.")
    return unflatten_dict(frozen, sep="/"), set(expected) - set(frozen)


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
        """Returns the weights that `which` names, and a description of them."""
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
        chosen = sorted(set(map(int, steps)))
        name = "the chosen checkpoint" if len(chosen) == 1 else f"the average of {len(chosen)} chosen checkpoints"
        try:
            weights = _mean((self.of_checkpoint if x in checkpoints else self.of_snapshot)(x) for x in chosen)
        except DamagedError as error:
            raise UserError(f"{error}. Choose another step, or restore it from a copy.") from None
        return weights, self._described(name, chosen)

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
        used = []

        def sound_snapshots() -> Iterator[Params]:
            for step in steps:
                try:
                    yield self.of_snapshot(step)
                    used.append(step)
                except DamagedError as error:
                    log.warning("%s, and is left out of the average", error)

        weights = _mean(sound_snapshots())
        return (
            (weights, self._described(f"the average of {len(used)} snapshots", used)) if used else self.choose("best")
        )

    def _described(self, name: str, steps: list[int]) -> str:
        where = f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"
        return f"{name} ({where}, EMA weights)" if self._train.ema_decay else f"{name} ({where})"


def _mean(trees: Iterable[Params]) -> Params:
    """Averages in float64, holding one tree at a time beside the sum."""
    total, count = None, 0
    for tree in trees:
        total, count = jax.tree.map(np.add, total, tree) if count else jax.tree.map(np.float64, tree), count + 1
    return jax.tree.map(lambda x: (x / count).astype(np.float32), total)


def _best_first(marks: list[Bookmark]) -> list[int]:
    """Ranks the steps that have a score, given the bookmarks from the newest to the oldest."""
    scores: dict[int, float] = {}
    for mark in marks:
        if mark.measure == marks[0].measure:
            for step, score in ((mark.step, mark.score), (mark.best_step, mark.best_score)):
                if step is not None and score is not None:
                    scores.setdefault(step, score)
    return sorted(scores, key=lambda step: (step == marks[0].best_step, scores[step], step), reverse=True)
