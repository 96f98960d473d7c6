"""The Transformer of "Attention Is All You Need", from the top down: Figure 1, its two stacks, and their layers.

The parts of a layer are in `sublayers.py`, and the embeddings in `embeddings.py`. In each class, `__call__` is the
paper. `start` and `step` do the same one token at a time, for a search, and can be skipped at a first reading.

A row of a batch holds one sentence or several, each ending in EOS. Its `segments` number them from 1, and 0 marks
padding. Without them, a row is one unpadded sentence.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.model import variants
from attn_jax.core.model.blocks import (
    Block,
    attending,
    attention_sublayer,
    feed_forward_sublayer,
    if_given,
    layer_options,
)
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.embeddings import Embedding, PositionalEncoding
from attn_jax.core.model.norms import make_norm
from attn_jax.core.model.stacks import run_layers
from attn_jax.core.ops.attention import Bias
from attn_jax.core.ops.backends import AtOwnPrecision
from attn_jax.core.ops.kv_cache import Cache, KeyValues
from attn_jax.core.ops.long_rows import AnyBias, AnyMask, SegmentMask, causal
from attn_jax.core.ops.loss import Loss, repeat_rows
from attn_jax.core.ops.positions import Segments, default_segments, segment_positions

Params = Any  # nested dictionaries of float32 arrays


class Transformer(AtOwnPrecision, Block):
    """Figure 1: the encoder reads the source, and the decoder predicts each target token from those before it.

        logits = model.apply({"params": params}, source, target)

    `target` is what is to be predicted: the model shifts it right itself. Segment ids number a row's sentences from 1,
    alike on both sides, and 0 marks padding. With `train=True`, pass `rngs={"dropout": key}`. Weights are float32, and
    `dtype` is that of the arithmetic. `remat` saves memory by working each layer out again in the backward pass.
    `matmul_precision="highest"` keeps the operands of float32 products from being rounded. `self_attention_cls`,
    `cross_attention_cls` and `feed_forward_cls` make the parts of every layer.
    """

    vocab_size: int
    _: KW_ONLY
    dtype: Any = jnp.float32
    matmul_precision: str | None = None

    def setup(self) -> None:
        config = self.config
        self.embed = Embedding(config, self.vocab_size)
        nn.share_scope(self, self.embed)  # so that its matrix is params["embedding"]
        self.encoder_input = PositionalEncoding(config, dtype=self.dtype, backend=self.backend)
        self.encoder = Encoder(**layer_options(self))
        self.decoder_input = PositionalEncoding(config, dtype=self.dtype, backend=self.backend)
        self.decoder = Decoder(**layer_options(self))

    def __call__(
        self,
        source: Int[Array, "batch src"],
        target: Int[Array, "batch tgt"],
        source_segments: Segments | None = None,
        target_segments: Segments | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt vocab"]:
        """Returns the logits of each target token, given the source and the target tokens before it."""
        source_segments = self._segments(source_segments, source)
        target_segments = self._segments(target_segments, target)
        memory = self.encode(source, source_segments, train=train)
        hidden = self.decode(target, target_segments, memory, source_segments, train=train)
        return self.embed.logits(hidden)

    def encode(
        self, source: Int[Array, "batch src"], segments: Segments, *, train: bool = False
    ) -> Float[Array, "batch src d_model"]:
        x = self.encoder_input(self.embed(source), segment_positions(segments), source.shape[1], train=train)
        return self.encoder(x, segments, train=train)

    def decode(
        self,
        target: Int[Array, "batch tgt"],
        segments: Segments,
        memory: Float[Array, "batch src d_model"],
        memory_segments: Segments,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        positions = segment_positions(segments)
        shifted_right = self.embed.previous(jnp.roll(target, 1, axis=1), positions)
        x = self.decoder_input(shifted_right, positions, target.shape[1], train=train)
        return self.decoder(x, segments, memory, memory_segments, train=train)

    def _segments(self, segments: Segments | None, tokens: Int[Array, "batch length"]) -> Segments:
        if segments is None:
            variants.check_length(self.config, tokens.shape[1])
        return default_segments(segments, tokens)

    def loss(
        self,
        source: Int[Array, "batch src"],
        target: Int[Array, "batch tgt"],
        source_segments: Segments,
        target_segments: Segments,
        *,
        smoothing: float = 0.0,
        r_drop: float = 0.0,
        chunk_tokens: int | None = None,
        train: bool = False,
    ) -> Loss:
        """Section 5.4: the summed cross entropy of `__call__`'s logits, without ever holding them all.

        With `r_drop`, the batch goes through twice, and the passes' disagreement is added with that weight.
        """
        batch = source, target, source_segments, target_segments
        source, target, source_segments, target_segments = map(repeat_rows, batch) if r_drop else batch
        memory = self.encode(source, source_segments, train=train)
        hidden = self.decode(target, target_segments, memory, source_segments, train=train)
        options = {"smoothing": smoothing, "r_drop": r_drop, "chunk_tokens": chunk_tokens, "backend": self.backend}
        return self.embed.loss(hidden, target, target_segments.astype(bool), **options)

    def start(
        self,
        source: Int[Array, "batch src"],
        segments: Segments,
        beams: int,
        steps: int,
        memory: Float[Array, "batch src d_model"] | None = None,
    ) -> Cache:
        """Encodes one sentence a row, unless its `memory` is given, and makes room for `steps` calls of `step`."""
        memory = self.encode(source, segments) if memory is None else memory.astype(self.dtype)
        return self.decoder.start(len(source), beams, steps, memory, segments, dtype=self.dtype)

    def step(
        self, previous: Int[Array, "batch beams"], cache: Cache
    ) -> tuple[Float[Array, "batch beams vocab"], Cache]:
        """Returns the logits of each beam's next token. The first step ignores `previous`."""
        position = cache.position[None, None]
        x = self.decoder_input(self.embed.previous(previous, position), position, cache.steps, train=False)
        hidden, cache = self.decoder.step(x, cache)
        return self.embed.logits(hidden), cache


class Encoder(Block):
    """Section 3.1: `config.encoder_layers` layers in which each token sees its whole sentence.

    It takes vectors that already carry their positions. `segments` may also be true at real tokens and false elsewhere.
    """

    def setup(self) -> None:
        self.layers = [EncoderLayer(**layer_options(self)) for _ in range(self.config.encoder_layers)]
        self.position_bias = variants.position_bias(self.config, both_ways=True)
        self.final_norm = make_norm(self.config) if self.config.norm == "pre" else None

    def __call__(
        self, x: Float[Array, "batch src d_model"], segments: Segments | None = None, *, train: bool = False
    ) -> Float[Array, "batch src d_model"]:
        segments = default_segments(segments, x)
        mask, positions = SegmentMask(segments, segments), segment_positions(segments)
        bias = self.position_bias.band(x.shape[1], self.backend) if self.position_bias else None
        x = run_layers(self, x, mask, positions, bias, train=train)
        return self.final_norm(x) if self.final_norm else x


class EncoderLayer(Block):
    """Self-attention, then a feed-forward network, each inside an Add & Norm."""

    def setup(self) -> None:
        self.self_attention, self.self_attention_norm = attention_sublayer(self, self.self_attention_cls)
        self.feed_forward, self.feed_forward_norm = feed_forward_sublayer(self)

    def __call__(
        self,
        x: Float[Array, "batch src d_model"],
        mask: AnyMask | None = None,
        positions: Int[Array, "#batch #src"] | None = None,
        bias: AnyBias | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch src d_model"]:
        attend_to_itself = attending(self.self_attention, bias, train=train)
        x = self.self_attention_norm(x, lambda x: attend_to_itself(x, mask, positions), train=train)
        return self.feed_forward_norm(x, lambda x: self.feed_forward(x, train=train), train=train)


class Decoder(Block):
    """Section 3.1: `config.decoder_layers` layers in which each token sees those before it, and the encoder's `memory`.

    Made and called without `memory`, it has no cross-attention, and is the body of a language model.
    """

    def setup(self) -> None:
        self.layers = [DecoderLayer(**layer_options(self)) for _ in range(self.config.decoder_layers)]
        self.position_bias = variants.position_bias(self.config, both_ways=False)
        self.final_norm = make_norm(self.config) if self.config.norm == "pre" else None

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        segments: Segments | None = None,
        memory: Float[Array, "batch src d_memory"] | None = None,
        memory_segments: Segments | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        segments = default_segments(segments, x)
        mask, positions = SegmentMask(segments, segments), segment_positions(segments)
        memory_mask = None if memory is None else SegmentMask(segments, default_segments(memory_segments, memory))
        bias = self.position_bias.band(x.shape[1], self.backend) if self.position_bias else None
        x = run_layers(self, x, mask, positions, memory, memory_mask, bias, train=train)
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
        """Makes an empty cache for one sentence a row, with room for `steps` calls of `step`."""
        target = tuple(layer.self_attention.start(batch, steps * beams, dtype) for layer in self.layers)
        source = tuple(None if memory is None else layer.cross_attention.start(memory) for layer in self.layers)
        segments = None if memory is None else default_segments(memory_segments, memory)
        return Cache.empty(source, segments, target, (batch, beams, steps * beams), like=memory)

    def step(
        self, x: Float[Array, "batch beams d_model"], cache: Cache
    ) -> tuple[Float[Array, "batch beams d_model"], Cache]:
        """Computes `__call__`'s output at `cache.position` of each beam, and returns it with the updated cache."""
        x, mask, target = cache.check_capacity(x), cache.mask_with_this_step(), []
        bias = (
            self.position_bias(cache.steps, cache.position[None], cache.slot_positions) if self.position_bias else None
        )
        for layer, source, past in zip(self.layers, cache.source, cache.target, strict=True):
            x, written = layer.step(x, mask, cache.position, past, source, cache.source_mask, bias)
            target.append(written)
        cache = cache._replace(position=cache.position + 1, target=tuple(target), target_mask=mask)
        return self.final_norm(x) if self.final_norm else x, cache


class DecoderLayer(Block):
    """Masked self-attention, attention over `memory`, then a feed-forward network, each inside an Add & Norm."""

    def setup(self) -> None:
        self.self_attention, self.self_attention_norm = attention_sublayer(self, self.self_attention_cls)
        self.cross_attention, self.cross_attention_norm = attention_sublayer(self, self.cross_attention_cls)
        self.feed_forward, self.feed_forward_norm = feed_forward_sublayer(self)

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        mask: AnyMask | None = None,
        positions: Int[Array, "#batch #tgt"] | None = None,
        memory: Float[Array, "batch src d_memory"] | None = None,
        memory_mask: AnyMask | None = None,
        bias: AnyBias | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        """No token sees a later one, whatever `mask` allows."""
        mask = causal(mask, x.shape[1])
        attend_to_itself = attending(self.self_attention, bias, train=train)
        x = self.self_attention_norm(x, lambda x: attend_to_itself(x, mask, positions), train=train)
        if self._attends_to(memory):
            attend = attending(self.cross_attention, train=train)
            x = self.cross_attention_norm(x, lambda x: attend(x, memory, memory_mask), train=train)
        return self.feed_forward_norm(x, lambda x: self.feed_forward(x, train=train), train=train)

    def step(
        self,
        x: Float[Array, "batch beams d_model"],
        mask: Bool[Array, "batch beams slots"],
        position: Int[Array, ""],
        past: Any,
        source: KeyValues | None,
        source_mask: Bool[Array, "batch 1 src"] | None,
        bias: Bias | None = None,
    ) -> tuple[Float[Array, "batch beams d_model"], Any]:
        """Computes `__call__`'s output at one more position, and adds that position's keys and values to `past`."""

        def attend_to_past(x: Array) -> Array:
            nonlocal past
            x, past = self.self_attention.step(x, mask, position, past, **if_given(bias=bias))
            return x

        x = self.self_attention_norm(x, attend_to_past)
        if self._attends_to(source):
            x = self.cross_attention_norm(x, lambda x: self.cross_attention.step(x, source, source_mask))
        return self.feed_forward_norm(x, lambda x: self.feed_forward(x, train=False)), past

    def _attends_to(self, memory: Any) -> bool:
        if memory is None and self.has_variable("params", "cross_attention"):
            raise ValueError("These weights have cross-attention, so the decoder needs `memory`: the encoder's output.")
        return memory is not None


# Makes a model from its settings and its vocabulary's size, as `Transformer` itself does.
ModelFactory = Callable[[ModelConfig, int], Transformer]
