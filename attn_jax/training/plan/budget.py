"""`train.minutes`: plans the number of updates, and the schedule around it, by the speed that the run measures.

The plan is a few ordinary settings, which the run stores like any others. Only the start that made it amends it.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from attn_jax.config.loading import sources_of, with_values
from attn_jax.config.schema import Config, TrainConfig
from attn_jax.core.update.optimizer import peak_rate
from attn_jax.storage.run_folder import RunRecord

_MOST_STEPS = 2**31 - 1
_SLACK = 0.03  # of the budget: a plan that misses it by less stands
_UPDATES_TO_TIME = 3  # before the first plan
_LOOKS = 50  # at the clock, in a run
_MOST_WARMUP = 0.2  # of the updates
_MOST_BETWEEN_VALIDATIONS = 0.28  # over a quarter, so that a longer plan does not put one just before the last


def most_steps(asked: Mapping[str, Any]) -> float:
    """A `train.steps` that the user gives holds beside a budget: the run ends at whichever comes first."""
    return asked.get("train.steps") or math.inf


def under_a_budget(config: Config, asked: Mapping[str, Any], earlier: RunRecord | None, step: int = 0) -> Config:
    """Returns the settings that a start at `step` begins with. `earlier` is the record of the start before."""
    if config.train.minutes is None:
        return config
    values: dict[str, Any] = {"train.schedule": "linear", "train.patience": None}
    if config.train.final_weights == "average":  # snapshots from all over a short run would be worse than the last
        values["train.final_weights"] = "best"
    values = {key: value for key, value in values.items() if key not in asked}
    values["train.learning_rate"] = peak_rate(config)  # or a shorter warm-up would raise it
    has_same_steps = earlier and (earlier.asked is None or most_steps(earlier.asked) == most_steps(asked))
    before = earlier.config.train if earlier and has_same_steps else None
    if before and before.steps and before.minutes == config.train.minutes:  # so its plan stands
        values["train.steps"] = before.steps
    elif most_steps(asked) > step + _UPDATES_TO_TIME:
        values["train.steps"] = None  # until the first updates have been timed
    return with_values(config, values)


class Planner:
    """Keeps the end of a run on time. All times are in seconds from the start of the budget."""

    def __init__(self, config: Config, first_step: int, most_steps: float = math.inf) -> None:
        self._most_steps = int(min(most_steps, _MOST_STEPS))
        self._unplanned, self._given = config.train, sources_of(config).given
        self._seconds, self._first_step = 60 * (config.train.minutes or 0), first_step
        self._looks: list[tuple[int, float]] = []  # a step, and the time by then apart from validating
        self._validating, self._next_validation = 0.0, 0.0

    def note_validation(self, seconds: float) -> None:
        # The first also compiles the search. Half is a guess at the rest, which the second corrects.
        self._next_validation = seconds if self._validating else seconds / 2
        self._validating += seconds

    def is_due(self, train: TrainConfig, step: int) -> bool:
        """Returns whether to look at the clock: often at first, after each validation, and then regularly."""
        done = step - self._first_step
        is_regular = step % max(1, (train.steps or _MOST_STEPS) // _LOOKS) == 0 or step % train.valid_every == 0
        is_early = done == _UPDATES_TO_TIME or done.bit_count() == 1
        return done >= 2 and step < train.last_step and (is_early or is_regular)

    def amendments(self, train: TrainConfig, step: int, now: float) -> dict[str, int]:
        """Returns the settings to change, if any, now that `step` updates are done."""
        self._looks.append((step, now - self._validating))
        if len(self._looks) < 2:
            return {}
        per_update, left = self._seconds_per_update(), self._seconds - now

        def seconds_until(last: int) -> float:
            validations = (last - 1) // train.valid_every - step // train.valid_every + 1
            return (last - step) * per_update + validations * self._next_validation

        if train.steps and abs(seconds_until(train.steps) - left) <= _SLACK * self._seconds:
            return {}
        steps = step + max(1, bisect_right(range(step + 1, self._most_steps + 1), left, key=seconds_until))
        plan = {"steps": steps} | self._fitted_to(steps, train, step)
        return {f"train.{name}": value for name, value in plan.items() if value != getattr(train, name)}

    def _seconds_per_update(self) -> float:
        """Averages over the latest quarter of the updates or more, since a machine's speed drifts."""
        *earlier, (step, now) = self._looks
        old_enough = [look for look in earlier if step - look[0] >= (step - self._first_step) / 4]
        since_step, since = (old_enough or earlier[:1])[-1]
        return (now - since) / (step - since_step)

    def _fitted_to(self, steps: int, train: TrainConfig, step: int) -> dict[str, int]:
        """Shortens the intervals that the user left to the preset, and that have not passed yet, to suit `steps`."""
        interval = math.ceil(_MOST_BETWEEN_VALIDATIONS * steps)
        most = {"warmup_steps": math.ceil(_MOST_WARMUP * steps), "valid_every": interval, "checkpoint_every": interval}
        return {
            name: min(getattr(self._unplanned, name), max(limit, step + 1))
            for name, limit in most.items()
            if f"train.{name}" not in self._given and step < getattr(train, name)
        }
