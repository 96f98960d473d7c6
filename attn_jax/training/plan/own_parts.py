"""What a user may put in place of ours in training, beside the model, and how a run records it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from attn_jax.config.loading import sources_of, with_values
from attn_jax.config.schema import Config
from attn_jax.core.update.losses import UsersLoss
from attn_jax.core.update.optimizer import Optimizer
from attn_jax.errors import UserError

Metric = Callable[[list[str], list[str]], float]  # of the translations and their references; higher is better
_OF_OUR_OPTIMIZER = (
    *("optimizer", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "clip_norm"),
    *("schedule", "learning_rate", "warmup_steps"),
)


class OwnParts(NamedTuple):
    loss: UsersLoss | None = None
    optimizer: Optimizer | None = None
    metric: Metric | None = None

    def names(self) -> list[str | None]:
        return [None if part is None else _name_of(part) for part in self]


NONE_OF_THEM = OwnParts()


def recorded_in(config: Config) -> list[str | None]:
    """Returns the names of a run's own parts. Up to version 3 of a run folder, a digest follows each."""
    return [(getattr(config.train, f"custom_{name}") or "").partition("#")[0] or None for name in OwnParts._fields]


def with_own_parts(config: Config, own: OwnParts) -> Config:
    """Records the names of the user's parts in the settings, unless those name them already."""
    given = sources_of(config).given
    if own.optimizer is not None:
        if not (callable(getattr(own.optimizer, "init", None)) and callable(getattr(own.optimizer, "update", None))):
            raise UserError("`optimizer` should be one of Optax's, made with its rate, as by optax.adamw(1e-4).")
        if unused := [name for name in _OF_OUR_OPTIMIZER if f"train.{name}" in given]:
            raise UserError(f"train.{unused[0]} has no effect on an optimizer of your own. Build it into that.")
    values = {"train.best_by": "metric"} if own.metric and "train.best_by" not in given else {}
    if config.train.best_by == "metric" and not own.metric:
        raise UserError("train.best_by=metric needs a metric. Pass it to attn_jax.train as metric=...")
    for name, now, recorded in zip(OwnParts._fields, own.names(), recorded_in(config), strict=True):
        if recorded and not now:
            raise UserError(
                f"train.custom_{name} names a {name}, but none is given. Pass it to attn_jax.train as {name}=..."
            )
        if now and not recorded:
            values[f"train.custom_{name}"] = now
    return with_values(config, values) if values else config


def _name_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    return getattr(code, "__name__", type(code).__name__).strip("<>")
