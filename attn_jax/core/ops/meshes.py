"""What it takes to run on a caller's mesh of devices. Without a mesh, none of this changes a program.

Under `shard_map`, an array's type says whether it differs between devices. On `Explicit` axes it says how the array is
split, and JAX refuses any operation whose result could be split in more than one way. On `Auto` axes the compiler
decides.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

T = TypeVar("T")


def is_per_device() -> bool:
    """Returns whether arrays hold only this device's rows, as they do under `pmap` and `shard_map`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_like(tree: T, others: Any) -> T:
    """Returns the same values, typed as varying over devices wherever any of `others` does. It costs nothing.

    A loop's carry must keep its type, and a custom gradient must have the type of its argument.
    """
    if not is_per_device():
        return tree
    true = jnp.stack([jnp.ones_like(x, bool, shape=()) for x in jax.tree.leaves(others)]).all()
    return jax.tree.map(lambda x: jnp.where(true, x, x), tree)


def replicated(weight: Array) -> Array:
    """Gathers a sharded weight onto every device."""
    sharding = explicit_sharding(weight)
    return jax.sharding.reshard(weight, sharding.update(spec=PartitionSpec())) if sharding else weight


def shard_rows_like(tree: T, other: Any) -> T:
    """Shards the first axis of each array as that of `other` is sharded."""
    sharding = explicit_sharding(other)
    return jax.sharding.reshard(tree, sharding.update(spec=PartitionSpec(sharding.spec[0]))) if sharding else tree


def auto_sharded(function: Callable[..., T], *arguments: Any, like: Any = None) -> T:
    """Calls `function` with `Explicit` axes made `Auto`, so that the compiler shards what is inside it.

    The result is sharded as `like` is: a tree of its shape, in which None stands for a replicated part.
    """
    shardings = [sharding for x in jax.tree.leaves(arguments) if (sharding := explicit_sharding(x))]
    if not shardings:
        return function(*arguments)

    def spec_of(x: Any) -> PartitionSpec:
        return PartitionSpec() if x is None else jax.typeof(x).sharding.spec

    with jax.sharding.use_abstract_mesh(shardings[0].mesh):
        specs = jax.tree.map(spec_of, like, is_leaf=lambda x: x is None)
        return jax.sharding.auto_axes(function, out_sharding=specs)(*arguments)


def explicit_sharding(x: Any) -> Any:
    """Returns the sharding of `x` if it is split over an `Explicit` axis, and otherwise None."""
    sharding: NamedSharding | None = jax.typeof(x).sharding if isinstance(x, jax.Array) else None
    return sharding if sharding and any(sharding.spec) else None
