"""The two ways to join two arrays: a residual to a sub-layer's output, or positions to embeddings."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array


def merge(x: Array, y: Array, how: Literal["add", "concat"] = "add", *, axis: int = -1) -> Array:
    """Adding keeps the shape, and needs equal shapes. Concatenating widens `axis`, and needs the other axes equal.

    Nothing is broadcast, so a wrong width is an error that names both shapes.
    """
    if how == "add":
        if x.shape != y.shape:
            raise ValueError(f"Adding needs equal shapes, not {x.shape} and {y.shape}.")
        return x + y
    if how != "concat":
        raise ValueError(f"Arrays are merged by 'add' or 'concat', not {how!r}.")
    others = [index for index in range(x.ndim) if index != axis % x.ndim]
    if x.ndim != y.ndim or any(x.shape[index] != y.shape[index] for index in others):
        raise ValueError(f"Concatenating along axis {axis} needs the other axes equal, not {x.shape} and {y.shape}.")
    return jnp.concatenate([x, y], axis)
