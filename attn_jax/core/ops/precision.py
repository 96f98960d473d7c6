"""The precision of float32 products. By default JAX rounds their operands: to TF32 on a GPU, to bfloat16 on a TPU."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def present_precision() -> str | None:
    """For a custom derivative, which JAX may trace after the caller has left its `jax.default_matmul_precision`."""
    precision: str | None = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return precision


def at_precision(precision: str | None, function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with its products at one of JAX's precisions, such as "highest". None leaves it to the caller."""
    if precision is None:
        return function

    @wraps(function)
    def precise(*arguments: P.args, **options: P.kwargs) -> T:
        with jax.default_matmul_precision(precision):
            return function(*arguments, **options)

    return precise
