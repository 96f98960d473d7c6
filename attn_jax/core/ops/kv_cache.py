"""What the decoder remembers between the steps of a search.

A sentence's beams are decoded as the queries of one row. They share one copy of the encoder's keys and values, and
one pool of slots for their own: step `t` writes slots `t * beams` onwards, and nothing moves afterwards. Each beam
has a mask of the slots that its ancestors wrote, so reordering the beams reorders the masks alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.ops.meshes import shard_rows_like


class KeyValues(NamedTuple):
    keys: Float[Array, "batch heads slots d_k"]
    values: Float[Array, "batch heads slots d_v"]

    @classmethod
    def of(cls, k: Float[Array, "batch length heads d_k"], v: Float[Array, "batch length heads d_v"]) -> "KeyValues":
        return cls(k.swapaxes(1, 2), v.swapaxes(1, 2))

    def write(self, new: "KeyValues", slot: Int[Array, ""]) -> "KeyValues":
        def written(old: Array, x: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(shard_rows_like(old, x), x.astype(old.dtype), slot, axis=2)

        return jax.tree.map(written, self, new)


class Cache(NamedTuple):
    position: Int[Array, ""]  # of the token that the next step predicts
    source: tuple[KeyValues | None, ...]  # one a layer; None in a language model
    source_mask: Bool[Array, "batch 1 src"] | None
    target: tuple[KeyValues, ...]
    target_mask: Bool[Array, "batch beams slots"]

    @classmethod
    def empty(cls, source: Any, segments: Array | None, target: Any, shape: tuple[int, ...], like: Any) -> "Cache":
        """Makes the cache before the first step. `shape` is [batch, beams, slots], and its rows are sharded `like`."""
        source_mask = None if segments is None else segments[:, None].astype(bool)
        return cls(jnp.int32(0), source, source_mask, *shard_rows_like((target, jnp.zeros(shape, bool)), like))

    @property
    def steps(self) -> int:
        """The maximum number of decoding steps."""
        _, beams, slots = self.target_mask.shape
        return slots // beams

    @property
    def slot_positions(self) -> Int[Array, " slots"]:
        _, beams, slots = self.target_mask.shape
        return jnp.arange(slots) // beams

    def check_capacity(self, x: Array) -> Array:
        """Returns `x`, unless the cache is full. That is an error or, where `jit` hides the position, gives NaN."""
        if not isinstance(self.position, jax.core.Tracer) and self.position >= self.steps:
            raise ValueError(f"This cache has room for {self.steps} steps, and all are used. Give `start` more steps.")
        return jnp.where(self.position < self.steps, x, jnp.nan)

    def mask_with_this_step(self) -> Bool[Array, "batch beams slots"]:
        """Returns the slots that each beam sees: its ancestors', and the one that it is about to write."""
        _, beams, slots = self.target_mask.shape
        own_slot = self.position * beams + jnp.arange(beams)[:, None]
        return self.target_mask | (jnp.arange(slots) == own_slot)

    def reorder(self, parents: Int[Array, "batch beams"]) -> "Cache":
        """Makes beam `i` continue what was beam `parents[:, i]`."""
        parents = shard_rows_like(parents, self.target_mask)
        return self._replace(target_mask=jnp.take_along_axis(self.target_mask, parents[:, :, None], axis=1))

    def select(self, rows: Int[Array, " chosen"], steps: int) -> "Cache":
        """Returns the cache of these sentences alone, grown to have room for `steps` steps in all."""
        _, beams, slots = self.target_mask.shape

        def grown(x: Array) -> Array:
            return jnp.pad(x[rows], [(0, steps * beams - slots if axis == 2 else 0) for axis in range(x.ndim)])

        source = jax.tree.map(lambda x: x[rows], (self.source, self.source_mask))
        return Cache(self.position, *source, *jax.tree.map(grown, (self.target, self.target_mask)))
