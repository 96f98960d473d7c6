"""Arithmetic rewritten so that a GPU moves fewer bytes or starts fewer kernels. Each has its plain twin beside it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

T = TypeVar("T")


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Returns max(0, x). The gradient needs only the output, so the product that makes `x` can fuse it."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = relu(primals[0])
    return y, jnp.where(y != 0, tangents[0], 0)  # XLA would turn `y > 0` back into `x > 0`


@jax.custom_jvp
def materialise(x: Array) -> Array:
    """Has `x` written to memory, so that its readers load it and do not compute it again. A CPU ignores this."""
    return jax.lax.optimization_barrier(x)


materialise.defjvp(lambda primals, tangents: (materialise(primals[0]), tangents[0]))


def cpu_barrier(x: Array) -> Array:
    """Keeps XLA from rewriting across `x` on a CPU. Elsewhere, such rewrites save writing `x` to memory."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


@jax.custom_jvp
def log_sum_exp(scores: Float[Array, "tokens columns"]) -> Float[Array, " tokens"]:
    """Returns the log of the sum of exponentials of each row of float32 scores."""
    return jax.lax.platform_dependent(scores, cuda=one_pass_log_sum_exp, default=plain_log_sum_exp)


def plain_log_sum_exp(scores: Float[Array, "tokens columns"]) -> Float[Array, " tokens"]:
    return jax.nn.logsumexp(scores, axis=-1)


log_sum_exp.defjvp(partial(jax.jvp, plain_log_sum_exp))  # for second derivatives of the loss


def one_pass_log_sum_exp(scores: Float[Array, "tokens columns"]) -> Float[Array, " tokens"]:
    """Finds the maximum and the sum together (Milakov and Gimelshein, 2018), and so reads the scores once."""

    def combine(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        (first_max, first_sum), (second_max, second_sum) = first, second
        shrink = jnp.exp(-jnp.abs(first_max - second_max))
        total = jnp.where(first_max >= second_max, first_sum + shrink * second_sum, shrink * first_sum + second_sum)
        return jnp.maximum(first_max, second_max), total

    lowest = jnp.finfo(jnp.float32).min  # not -inf, as the difference of two of those is NaN
    scores = jnp.maximum(scores, lowest)
    largest, total = jax.lax.reduce((scores, jnp.ones_like(scores)), (lowest, jnp.float32(0)), combine, (1,))
    return largest + jnp.log(total)


def global_norm(tree: Any) -> Float[Array, ""]:
    """Returns the Euclidean norm of all of a tree's arrays together."""
    return jax.lax.platform_dependent(jax.tree.leaves(tree), cuda=norm_by_shape, default=plain_norm)


def plain_norm(arrays: Sequence[Array]) -> Float[Array, ""]:
    return jnp.sqrt(sum(jnp.square(x).sum() for x in arrays))


def norm_by_shape(arrays: Sequence[Array]) -> Float[Array, ""]:
    """Adds the squares of like arrays element by element first, so there is a kernel a shape, not one an array."""
    squares = defaultdict(list)
    for x in arrays:
        squares[x.shape].append(jnp.square(x))
    return jnp.sqrt(sum(jnp.sum(sum(group)) for group in squares.values()))


def scaled(tree: T, factor: Array) -> T:
    """Multiplies each of a tree's arrays by `factor`."""
    return jax.lax.platform_dependent(tree, factor, cuda=scaled_as_one_vector, default=plain_scaled)


def plain_scaled(tree: T, factor: Array) -> T:
    return jax.tree.map(lambda x: factor.astype(x.dtype) * x, tree)


def scaled_as_one_vector(tree: T, factor: Array) -> T:
    """Leaves the vectors as slices of one array. XLA joins kernels that read the same array, so the optimiser no
    longer starts one for each bias and norm."""
    leaves, structure = jax.tree.flatten(tree)
    results = plain_scaled(leaves, factor)
    vectors = {place: x for place, x in enumerate(leaves) if x.ndim == 1 and x.dtype == jnp.float32}
    if vectors:
        joined = jax.lax.optimization_barrier(factor * jnp.concatenate(list(vectors.values())))
        start = 0
        for place, x in vectors.items():
            results[place] = joined[start : start + len(x)]
            start += len(x)
    return jax.tree.unflatten(structure, results)
