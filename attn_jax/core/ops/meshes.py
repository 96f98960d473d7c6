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


def sees_only_its_own_rows() -> bool:
    """As under `pmap` and `shard_map`. Elsewhere, an array may be spread over devices."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_like(tree: T, others: Any) -> T:
    """The same values, typed as differing between devices wherever any of `others` does. It compiles to nothing.

    A loop's carry must keep its type, and a custom gradient must have the type of its argument.
    """
    if not sees_only_its_own_rows():
        return tree
    true = jnp.stack([jnp.ones_like(x, bool, shape=()) for x in jax.tree.leaves(others)]).all()
    return jax.tree.map(lambda x: jnp.where(true, x, x), tree)


def whole(weight: Array) -> Array:
    """A weight that is stored in parts is gathered where it is used."""
    sharding = _explicit_sharding(weight)
    return jax.sharding.reshard(weight, sharding.update(spec=PartitionSpec())) if sharding else weight


def with_rows_like(tree: T, other: Any) -> T:
    """Splits the first axis of each array as that of `other` is split."""
    sharding = _explicit_sharding(other)
    return jax.sharding.reshard(tree, sharding.update(spec=PartitionSpec(sharding.spec[0]))) if sharding else tree


def look_up(table: Array, ids: Array, mode: str = "fill") -> Array:
    """`table[ids]`, split as `ids` is."""
    if sharding := _explicit_sharding(ids):
        return table.at[ids].get(mode=mode, out_sharding=sharding.update(spec=PartitionSpec(*sharding.spec, None)))
    return jnp.take(table, ids, axis=0, mode=mode)


def left_to_the_compiler(function: Callable[..., T], *arguments: Any, like: Any = None) -> T:
    """`function(*arguments)`, with `Explicit` axes made `Auto` inside it.

    The result is split as `like` is: a tree of its shape, in which None stands for a part that every device gets whole.
    """
    shardings = [sharding for x in jax.tree.leaves(arguments) if (sharding := _explicit_sharding(x))]
    if not shardings:
        return function(*arguments)

    def spec_of(x: Any) -> PartitionSpec:
        return PartitionSpec() if x is None else jax.typeof(x).sharding.spec

    with jax.sharding.use_abstract_mesh(shardings[0].mesh):
        specs = jax.tree.map(spec_of, like, is_leaf=lambda x: x is None)
        return jax.sharding.auto_axes(function, out_sharding=specs)(*arguments)


def _explicit_sharding(x: Any) -> Any:
    """None unless `x` is split over an `Explicit` axis."""
    sharding: NamedSharding | None = jax.typeof(x).sharding if isinstance(x, jax.Array) else None
    return sharding if sharding and any(sharding.spec) else None
