"""What the decoder remembers between the steps of a search.

A sentence's beams are decoded as the queries of one row. They share one copy of the encoder's keys and values, and
one pool of slots for their own: step `t` writes slots `t * beams` onwards, and nothing moves afterwards. Each beam
has a mask of the slots that its ancestors wrote, so reordering the beams reorders the masks alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class KeyValues(NamedTuple):
    keys: Float[Array, "batch slots heads d_k"]
    values: Float[Array, "batch slots heads d_v"]

    def write(self, new: "KeyValues", slot: Int[Array, ""]) -> "KeyValues":
        return jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, slot, axis=1), self, new)


class Cache(NamedTuple):
    position: Int[Array, ""]  # of the token that the next step predicts
    source: tuple[KeyValues, ...]  # one a layer
    source_mask: Bool[Array, "batch 1 src"]
    target: tuple[KeyValues, ...]
    target_mask: Bool[Array, "batch beams slots"]

    def reorder(self, parents: Int[Array, "batch beams"]) -> "Cache":
        """Makes beam `i` continue what was beam `parents[:, i]`."""
        return self._replace(target_mask=jnp.take_along_axis(self.target_mask, parents[:, :, None], axis=1))
