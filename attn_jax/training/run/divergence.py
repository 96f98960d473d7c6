"""Detects that a run has diverged, and rolls its folder back to the last good checkpoint."""

import math
from collections.abc import Sequence
from contextlib import suppress

from attn_jax.errors import DivergedError, UserError
from attn_jax.storage.checkpoints import rewind, set_aside
from attn_jax.storage.history import History
from attn_jax.storage.run_folder import RunFolder, whole_steps

_DIVERGENCE_FACTOR = 3  # a loss of this many times the untrained loss counts as a failure


class Health:
    """Tracks divergence by each update's loss, which is the loss of the weights before that update."""

    def __init__(self, vocab_size: int, most_failures: int, earlier: Sequence[Sequence[float]]) -> None:
        """`earlier` holds the step and the loss of each line that was logged before this resume."""
        self._most_failures, self._uniform_loss = most_failures, math.log(vocab_size)
        self._untrained_loss: float | None = None  # the loss of guessing, or the run's first if that was higher
        self._last_sound, self._latest_loss = 0, 0.0
        self.failures = 0  # updates in a row that were not finite, or whose loss was ruinous
        self.has_diverged = False
        for step, loss in earlier:
            self._note_finite(int(step), loss)

    def note(self, step: int, loss: float) -> None:
        """Records the loss of an update, which is NaN if the update was skipped."""
        if math.isfinite(loss):
            self._note_finite(step, loss)
        self.failures = self.failures + 1 if self.is_ruined or not math.isfinite(loss) else 0
        self.has_diverged |= self.failures >= self._most_failures

    def _note_finite(self, step: int, loss: float) -> None:
        self._untrained_loss, self._latest_loss = self._untrained_loss or max(self._uniform_loss, abs(loss)), loss
        if loss <= self._untrained_loss:
            self._last_sound = step

    @property
    def is_ruined(self) -> bool:
        return self._untrained_loss is not None and self._latest_loss > _DIVERGENCE_FACTOR * self._untrained_loss

    def was_sound_at(self, step: int | None) -> bool:
        """Returns whether the loss of a later update has shown that the weights at `step` were good."""
        return step is not None and step < self._last_sound

    def go_back(self, run: RunFolder) -> None:
        run.check_claim()
        for step in whole_steps(run.checkpoints):
            if not self.was_sound_at(step):
                set_aside(run.checkpoints / str(step), "diverged")
        rewind(run, max(whole_steps(run.checkpoints), default=-1))

    def error(self, run: RunFolder, step: int) -> DivergedError:
        what = f"rose to {self._latest_loss:.3g}" if self.is_ruined else "or its gradient was not finite"
        steps = whole_steps(run.checkpoints)
        then = f"goes on from step {steps[-1]:,}, which was sound" if steps else "starts anew"
        return DivergedError(
            f"training has diverged: the loss {what}, up to step {step:,}. "
            f"Run it again with a lower train.learning_rate, and it {then}."
        )


def logged_losses(run: RunFolder, until: int) -> list[tuple[float, float]]:
    with suppress(UserError, OSError):  # a run goes on without its log
        return [(x["step"], x["nll"]) for x in History.read(str(run.path)).records if "nll" in x and x["step"] <= until]
    return []
