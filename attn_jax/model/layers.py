"""Section 3.1: one layer of the encoder, and one of the decoder."""

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.model.block import Block
from attn_jax.model.cache import KeyValues
from attn_jax.model.sublayers import AddNorm, CrossAttention, FeedForward, SelfAttention
from attn_jax.ops.attention import Mask

PARTS = {"self_attention_cls": SelfAttention, "cross_attention_cls": CrossAttention, "feed_forward_cls": FeedForward}


class Layered(Block):
    """A module whose layers are made of these parts: `feed_forward_cls(config)`, `self_attention_cls(config,
    backend=...)`, and the same for cross-attention."""

    self_attention_cls: Callable[..., Any] = field(default=SelfAttention, kw_only=True)
    cross_attention_cls: Callable[..., Any] = field(default=CrossAttention, kw_only=True)
    feed_forward_cls: Callable[..., Any] = field(default=FeedForward, kw_only=True)

    @property
    def _inherited(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("config", "backend", *PARTS)}


class EncoderLayer(Layered):
    """Self-attention, then feed-forward."""

    def setup(self) -> None:
        self.self_attention = self.self_attention_cls(self.config, backend=self.backend)
        self.feed_forward = self.feed_forward_cls(self.config)
        self.self_attention_norm, self.feed_forward_norm = AddNorm(self.config), AddNorm(self.config)

    def __call__(
        self,
        x: Float[Array, "batch src d_model"],
        mask: Mask | None = None,
        positions: Int[Array, "#batch #src"] | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch src d_model"]:
        x = self.self_attention_norm(x, lambda x: self.self_attention(x, mask, positions, train=train), train=train)
        return self.feed_forward_norm(x, partial(self.feed_forward, train=train), train=train)


class DecoderLayer(Layered):
    """Causal self-attention, attention over `memory` if there is one, then feed-forward."""

    def setup(self) -> None:
        self.self_attention = self.self_attention_cls(self.config, backend=self.backend)
        self.cross_attention = self.cross_attention_cls(self.config, backend=self.backend)
        self.feed_forward = self.feed_forward_cls(self.config)
        self.self_attention_norm, self.cross_attention_norm = AddNorm(self.config), AddNorm(self.config)
        self.feed_forward_norm = AddNorm(self.config)

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        mask: Mask | None = None,
        positions: Int[Array, "#batch #tgt"] | None = None,
        memory: Float[Array, "batch src d_memory"] | None = None,
        memory_mask: Mask | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        """No token sees a later one, whatever `mask` allows."""
        causal = jnp.tri(x.shape[1], dtype=bool)
        mask = causal if mask is None else mask & causal
        x = self.self_attention_norm(x, lambda x: self.self_attention(x, mask, positions, train=train), train=train)
        if self._attends_to(memory):
            x = self.cross_attention_norm(
                x, lambda x: self.cross_attention(x, memory, memory_mask, train=train), train=train
            )
        return self.feed_forward_norm(x, partial(self.feed_forward, train=train), train=train)

    def step(
        self,
        x: Float[Array, "batch beams d_model"],
        mask: Bool[Array, "batch beams slots"],
        position: Int[Array, ""],
        past: Any,
        source: KeyValues | None,
        source_mask: Bool[Array, "batch 1 src"] | None,
    ) -> tuple[Float[Array, "batch beams d_model"], Any]:
        """What `__call__` gives at one more position, and `past` with that position in it."""

        def attend_to_past(x: Array) -> Array:
            nonlocal past
            x, past = self.self_attention.step(x, mask, position, past)
            return x

        x = self.self_attention_norm(x, attend_to_past)
        if self._attends_to(source):
            x = self.cross_attention_norm(x, lambda x: self.cross_attention.step(x, source, source_mask))
        return self.feed_forward_norm(x, partial(self.feed_forward, train=False)), past

    def _attends_to(self, memory: Any) -> bool:
        if memory is None and self.has_variable("params", "cross_attention"):
            raise ValueError("These weights have cross-attention, so the decoder needs `memory`: the encoder's output.")
        return memory is not None
