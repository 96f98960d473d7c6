"""Rematerialisation: a function's inner values are not kept for the backward pass, but worked out again there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attn_jax.ops.varying import varying_like


def rematerialised(function: Callable[..., Array]) -> Callable[..., Array]:
    """`jax.checkpoint`, for a function that is given all its arrays as arguments.

    That one relies on barriers which XLA's CPU back end drops, and then saves nothing. Here the second pass truly
    depends on the incoming gradient, so no compiler can merge it with the first or run it early.
    """

    def backward(arguments: tuple[Any, ...], cotangent: Array) -> Any:
        is_lost = jnp.isnan(cotangent.ravel()[0])  # and then so is the step, whatever the arguments are
        arguments = jax.tree.map(lambda x: jnp.where(is_lost, jnp.zeros_like(x), x), arguments)
        return jax.vjp(function, *arguments)[1](cotangent)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return lambda *arguments: wrapped(*varying_like(arguments, arguments))
