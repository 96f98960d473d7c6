"""Section 3.1: the encoder and decoder stacks.

Both take vectors, which already carry their positions. `segments` numbers a row's sentences from 1, with 0 for
padding; a boolean array that is true at real tokens does too. Without it, each row is one unpadded sentence.
"""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from attn_jax.model.cache import Cache
from attn_jax.model.layers import DecoderLayer, EncoderLayer, Layered
from attn_jax.model.primitives import LayerNorm
from attn_jax.ops.attention import segment_mask
from attn_jax.ops.positions import Segments, segment_positions
from attn_jax.ops.remat import rematerialised


class _Stack(Layered):
    # Keep only each layer's input for the backward pass, which works out the rest again.
    remat: bool = field(default=False, kw_only=True)

    @nn.nowrap
    def _through(self, layers: Sequence[Any], x: Array, *context: Array, train: bool) -> Array:
        for layer in layers:
            if self.remat and not self.is_initializing():
                x = _rematerialise(layer, x, *context, train=train)
            else:
                x = layer(x, *context, train=train)
        return x


class Encoder(_Stack):
    """`config.encoder_layers` layers in which each token sees its whole sentence."""

    def setup(self) -> None:
        self.layers = [EncoderLayer(**self._inherited) for _ in range(self.config.encoder_layers)]
        self.final_norm = LayerNorm() if self.config.norm == "pre" else None

    def __call__(
        self, x: Float[Array, "batch src d_model"], segments: Segments | None = None, *, train: bool = False
    ) -> Float[Array, "batch src d_model"]:
        segments = _or_whole_rows(segments, x)
        x = self._through(self.layers, x, segment_mask(segments, segments), segment_positions(segments), train=train)
        return self.final_norm(x) if self.final_norm else x


class Decoder(_Stack):
    """`config.decoder_layers` layers in which each token sees those before it, and `memory`.

    Made and called without `memory`, it has no cross-attention, and is the body of a language model.
    """

    def setup(self) -> None:
        self.layers = [DecoderLayer(**self._inherited) for _ in range(self.config.decoder_layers)]
        self.final_norm = LayerNorm() if self.config.norm == "pre" else None

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        segments: Segments | None = None,
        memory: Float[Array, "batch src d_memory"] | None = None,
        memory_segments: Segments | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        segments = _or_whole_rows(segments, x)
        context = [segment_mask(segments, segments), segment_positions(segments)]
        if memory is not None:
            context += [memory, segment_mask(segments, _or_whole_rows(memory_segments, memory))]
        x = self._through(self.layers, x, *context, train=train)
        return self.final_norm(x) if self.final_norm else x

    def start(
        self,
        batch: int,
        beams: int,
        steps: int,
        memory: Float[Array, "{batch} src d_memory"] | None = None,
        memory_segments: Segments | None = None,
        *,
        dtype: Any = jnp.float32,
    ) -> Cache:
        """An empty cache for one sentence a row, with room for `steps` calls of `step`."""
        return Cache(
            position=jnp.int32(0),
            source=tuple(None if memory is None else layer.cross_attention.start(memory) for layer in self.layers),
            source_mask=None if memory is None else _or_whole_rows(memory_segments, memory)[:, None] != 0,
            target=tuple(layer.self_attention.start(batch, steps * beams, dtype) for layer in self.layers),
            target_mask=jnp.zeros((batch, beams, steps * beams), bool),
        )

    def step(
        self, x: Float[Array, "batch beams d_model"], cache: Cache
    ) -> tuple[Float[Array, "batch beams d_model"], Cache]:
        """What `__call__` gives at `cache.position` of each beam."""
        _, beams, slots = cache.target_mask.shape
        mask = cache.target_mask | (jnp.arange(slots) == cache.position * beams + jnp.arange(beams)[:, None])
        target = []
        for layer, source, past in zip(self.layers, cache.source, cache.target, strict=True):
            x, written = layer.step(x, mask, cache.position, past, source, cache.source_mask)
            target.append(written)
        cache = cache._replace(position=cache.position + 1, target=tuple(target), target_mask=mask)
        return self.final_norm(x) if self.final_norm else x, cache


def _or_whole_rows(segments: Array | None, x: Array) -> Array:
    return jnp.ones(x.shape[:2], jnp.int32) if segments is None else segments


def _rematerialise(layer: Any, *arrays: Array, train: bool) -> Array:
    """The layer keeps the keys that it has in its place, so dropout is the same as without this."""
    unbound, variables = layer.unbind()

    def pure(variables: Any, rngs: Any, *arrays: Array) -> Array:
        return unbound.apply(variables, *arrays, train=train, rngs=rngs)

    return rematerialised(pure)(variables, layer.scope.rngs, *arrays)
