"""How the arithmetic is done: the fast path that a `backend` chooses, and the precision of float32 products."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

Kernel = Literal["auto", "xla", "cudnn", "plain"]  # for attention


class CpuTraining(NamedTuple):
    """The back end on a CPU of the training step, and of encoding documents. It has no forward-mode derivatives."""

    kernel: Kernel
    operands: str  # the dtype that products round their operands to


Backend = Kernel | CpuTraining


def current_precision() -> str | None:
    """Returns JAX's matmul precision, for a custom derivative that may be traced after its `with` block has ended."""
    return jax.config.values["jax_default_matmul_precision"]


def at_precision(precision: str | None, function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` at a matmul precision such as "highest". With None, a GPU may round operands to TF32."""

    @wraps(function)
    def precise(*arguments: P.args, **options: P.kwargs) -> T:
        with jax.default_matmul_precision(precision):
            return function(*arguments, **options)

    return function if precision is None else precise


class AtOwnPrecision:
    """Makes a Flax module's `apply` run at its `matmul_precision`, which then holds for custom parts too."""

    def apply(self: Any, *arguments: Any, **options: Any) -> Any:
        return at_precision(self.matmul_precision, super().apply)(*arguments, **options)  # type: ignore[misc]
