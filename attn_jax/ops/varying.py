"""For callers of `shard_map`, under which an array's type says whether it differs between devices."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def varying_like(tree: T, others: Any) -> T:
    """The same values, typed as differing between devices wherever any of `others` does. It compiles to nothing.

    A loop's carry must keep its type, and a custom gradient must have the type of its argument.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    true = jnp.stack([jnp.ones_like(x, bool, shape=()) for x in jax.tree.leaves(others)]).all()
    return jax.tree.map(lambda x: jnp.where(true, x, x), tree)
