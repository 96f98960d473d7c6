"""The settings that an update depends on. This needs no JAX, so that settings can be read without it."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from attn_jax.core.arguments import bounded


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The `train.*` settings of the loss and the optimiser. The defaults are the paper's."""

    steps: int | None = bounded(100_000, ge=1, lt=2**31)
    init_from: str | None = None
    freeze: tuple[str, ...] | None = None
    lora_rank: int | None = bounded(None, ge=1, le=1024)
    optimizer: Literal["adam", "muon"] = "adam"
    schedule: Literal["inverse_sqrt", "linear", "cosine", "constant"] = "inverse_sqrt"
    learning_rate: float | None = bounded(None, gt=0)
    warmup_steps: int = bounded(4000, ge=1)
    adam_beta1: float = bounded(0.9, ge=0, lt=1)
    adam_beta2: float = bounded(0.98, ge=0, lt=1)
    adam_epsilon: float = bounded(1e-9, gt=0)
    weight_decay: float = bounded(0.0, ge=0)
    clip_norm: float | None = bounded(None, gt=0)
    label_smoothing: float = bounded(0.1, ge=0, lt=1)
    r_drop: float = bounded(0.0, ge=0)
    ema_decay: float | None = bounded(None, gt=0, lt=1)

    @property
    def has_frozen_weights(self) -> bool:
        return bool(self.freeze or self.lora_rank)

    @property
    def decays_to_zero(self) -> bool:
        """Whether the rate reaches zero at the last step, so that the number of steps shapes the whole schedule."""
        return self.schedule in ("linear", "cosine")

    @property
    def last_step(self) -> float:
        """The number of steps, which is infinite until a budget of time has planned them."""
        return math.inf if self.steps is None else self.steps


@runtime_checkable
class RunSettings(Protocol):
    """What an update reads of an `attn_jax.Config`."""

    @property
    def seed(self) -> int: ...
    @property
    def train(self) -> Recipe: ...
    @property
    def model(self) -> Any: ...
    @property
    def runtime(self) -> Any: ...
