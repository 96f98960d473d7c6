"""The Transformer of "Attention Is All You Need", from the top down: Figure 1, its two stacks, and their layers.

The parts of a layer are in `sublayers.py`, and the embeddings in `embeddings.py`. In each class, `__call__` is the
paper. `start` and `step` do the same one token at a time, for a search, and can be skipped at a first reading.

A row of a batch holds one sentence or several, each ending in EOS. Its `segments` number them from 1, and 0 marks
padding. Without them, a row is one unpadded sentence.
"""

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.config.schema import ModelConfig
from attn_jax.core.model import variants
from attn_jax.core.model.embeddings import Embedding, PositionalEncoding
from attn_jax.core.model.kv_cache import Cache, KeyValues
from attn_jax.core.model.primitives import make_norm
from attn_jax.core.model.sublayers import AddNorm, CrossAttention, FeedForward, Part, SelfAttention
from attn_jax.core.ops.attention import Bias, Mask, padded_for, segment_mask
from attn_jax.core.ops.backends import Backend
from attn_jax.core.ops.loss import Loss
from attn_jax.core.ops.meshes import with_rows_like
from attn_jax.core.ops.positions import Segments, segment_positions
from attn_jax.core.ops.precision import at_precision
from attn_jax.core.ops.r_drop import twice
from attn_jax.core.ops.remat import call_layer

Params = Any  # nested dictionaries of float32 arrays


class Transformer(nn.Module):
    """Figure 1: the encoder reads the source, and the decoder predicts each target token from those before it.

        logits = model.apply({"params": params}, source, target)

    `target` is what is to be predicted: the model shifts it right itself. Segment ids number a row's sentences from 1,
    alike on both sides, and 0 marks padding. With `train=True`, pass `rngs={"dropout": key}`. Weights are float32, and
    `dtype` is that of the arithmetic. `remat` saves memory by working each layer out again in the backward pass.
    `matmul_precision="highest"` keeps an accelerator from rounding the operands of float32 products in `apply`.
    The three classes make the parts of every layer.
    """

    config: ModelConfig
    vocab_size: int
    dtype: Any = field(default=jnp.float32, kw_only=True)
    matmul_precision: str | None = field(default=None, kw_only=True)
    backend: Backend = field(default="auto", kw_only=True)
    remat: bool = field(default=False, kw_only=True)
    self_attention_cls: Callable[..., Any] = field(default=SelfAttention, kw_only=True)
    cross_attention_cls: Callable[..., Any] = field(default=CrossAttention, kw_only=True)
    feed_forward_cls: Callable[..., Any] = field(default=FeedForward, kw_only=True)

    def setup(self) -> None:
        config = self.config
        self.embed = Embedding(config, self.vocab_size)
        nn.share_scope(self, self.embed)  # so that its matrix is params["embedding"]
        self.encoder_input = PositionalEncoding(config, dtype=self.dtype, backend=self.backend)
        self.encoder = Encoder(**_handed_down(self), remat=self.remat)
        self.decoder_input = PositionalEncoding(config, dtype=self.dtype, backend=self.backend)
        self.decoder = Decoder(**_handed_down(self), remat=self.remat)

    def __call__(
        self,
        source: Int[Array, "batch src"],
        target: Int[Array, "batch tgt"],
        source_segments: Segments | None = None,
        target_segments: Segments | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt vocab"]:
        """The logits of each target token, given the source and the target tokens before it."""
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
        return _or_whole_rows(segments, tokens)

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
        batch = padded_for(self.backend, [source, target, source_segments, target_segments])
        source, target, source_segments, target_segments = twice(batch) if r_drop else batch
        memory = self.encode(source, source_segments, train=train)
        hidden = self.decode(target, target_segments, memory, source_segments, train=train)
        options = {"smoothing": smoothing, "r_drop": r_drop, "chunk_tokens": chunk_tokens, "backend": self.backend}
        return self.embed.loss(hidden, target, target_segments.astype(bool), **options)

    def start(self, source: Int[Array, "batch src"], segments: Segments, beams: int, steps: int) -> Cache:
        """Encodes one sentence a row, and makes room for `steps` calls of `step`."""
        return self.decoder.start(len(source), beams, steps, self.encode(source, segments), segments, dtype=self.dtype)

    def step(
        self, previous: Int[Array, "batch beams"], cache: Cache
    ) -> tuple[Float[Array, "batch beams vocab"], Cache]:
        """The logits of each beam's next token. The first step ignores `previous`."""
        position = cache.position[None, None]
        x = self.decoder_input(self.embed.previous(previous, position), position, cache.steps, train=False)
        hidden, cache = self.decoder.step(x, cache)
        return self.embed.logits(hidden), cache

    @nn.nowrap
    def apply(self, *arguments: Any, **options: Any) -> Any:
        """Flax's `apply`, at `matmul_precision`. That also holds for the products in a user's parts and methods."""
        return at_precision(self.matmul_precision, super().apply)(*arguments, **options)


class Block(Part):
    """A stack or a layer: the model hands its settings and the classes of the parts down to these."""

    self_attention_cls: Callable[..., Any] = field(default=SelfAttention, kw_only=True)
    cross_attention_cls: Callable[..., Any] = field(default=CrossAttention, kw_only=True)
    feed_forward_cls: Callable[..., Any] = field(default=FeedForward, kw_only=True)


class Encoder(Block):
    """Section 3.1: `config.encoder_layers` layers in which each token sees its whole sentence.

    It takes vectors that already carry their positions. `segments` may also be true at real tokens and false elsewhere.
    """

    remat: bool = field(default=False, kw_only=True)

    def setup(self) -> None:
        self.layers = [EncoderLayer(**_handed_down(self)) for _ in range(self.config.encoder_layers)]
        self.position_bias = variants.position_bias(self.config, both_ways=True)
        self.final_norm = make_norm(self.config) if self.config.norm == "pre" else None

    def __call__(
        self, x: Float[Array, "batch src d_model"], segments: Segments | None = None, *, train: bool = False
    ) -> Float[Array, "batch src d_model"]:
        segments = _or_whole_rows(segments, x)
        mask, positions = segment_mask(segments, segments), segment_positions(segments)
        bias = _bias_of_a_row(self, x)
        for layer in self.layers:
            x = call_layer(layer, x, mask, positions, bias, train=train, remat=self.remat)
        return self.final_norm(x) if self.final_norm else x


class EncoderLayer(Block):
    """Self-attention, then a feed-forward network, each inside an Add & Norm."""

    def setup(self) -> None:
        self.self_attention = self.self_attention_cls(self.config, backend=self.backend)
        self.self_attention_norm = AddNorm(self.config, backend=self.backend)
        self.feed_forward = _feed_forward(self)
        self.feed_forward_norm = AddNorm(self.config, backend=self.backend)

    def __call__(
        self,
        x: Float[Array, "batch src d_model"],
        mask: Mask | None = None,
        positions: Int[Array, "#batch #src"] | None = None,
        bias: Bias | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch src d_model"]:
        attend_to_itself = partial(self.self_attention, train=train, **_if_any(bias))
        x = self.self_attention_norm(x, lambda x: attend_to_itself(x, mask, positions), train=train)
        return self.feed_forward_norm(x, lambda x: self.feed_forward(x, train=train), train=train)


class Decoder(Block):
    """Section 3.1: `config.decoder_layers` layers in which each token sees those before it, and the encoder's `memory`.

    Made and called without `memory`, it has no cross-attention, and is the body of a language model.
    """

    remat: bool = field(default=False, kw_only=True)

    def setup(self) -> None:
        self.layers = [DecoderLayer(**_handed_down(self)) for _ in range(self.config.decoder_layers)]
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
        segments = _or_whole_rows(segments, x)
        mask, positions = segment_mask(segments, segments), segment_positions(segments)
        memory_mask = None if memory is None else segment_mask(segments, _or_whole_rows(memory_segments, memory))
        bias = _bias_of_a_row(self, x)
        for layer in self.layers:
            x = call_layer(layer, x, mask, positions, memory, memory_mask, bias, train=train, remat=self.remat)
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
        target = tuple(layer.self_attention.start(batch, steps * beams, dtype) for layer in self.layers)
        return Cache(
            position=jnp.int32(0),
            source=tuple(None if memory is None else layer.cross_attention.start(memory) for layer in self.layers),
            source_mask=None if memory is None else _or_whole_rows(memory_segments, memory)[:, None].astype(bool),
            target=with_rows_like(target, memory),
            target_mask=with_rows_like(jnp.zeros((batch, beams, steps * beams), bool), memory),
        )

    def step(
        self, x: Float[Array, "batch beams d_model"], cache: Cache
    ) -> tuple[Float[Array, "batch beams d_model"], Cache]:
        """What `__call__` gives at `cache.position` of each beam."""
        x, mask, target = cache.if_there_is_room(x), cache.mask_with_this_step(), []
        places = cache.position[None], cache.slot_positions
        bias = self.position_bias(*places, cache.steps) if self.position_bias else None
        for layer, source, past in zip(self.layers, cache.source, cache.target, strict=True):
            x, written = layer.step(x, mask, cache.position, past, source, cache.source_mask, bias)
            target.append(written)
        cache = cache._replace(position=cache.position + 1, target=tuple(target), target_mask=mask)
        return self.final_norm(x) if self.final_norm else x, cache


class DecoderLayer(Block):
    """Masked self-attention, attention over `memory`, then a feed-forward network, each inside an Add & Norm."""

    def setup(self) -> None:
        self.self_attention = self.self_attention_cls(self.config, backend=self.backend)
        self.self_attention_norm = AddNorm(self.config, backend=self.backend)
        self.cross_attention = self.cross_attention_cls(self.config, backend=self.backend)
        self.cross_attention_norm = AddNorm(self.config, backend=self.backend)
        self.feed_forward = _feed_forward(self)
        self.feed_forward_norm = AddNorm(self.config, backend=self.backend)

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        mask: Mask | None = None,
        positions: Int[Array, "#batch #tgt"] | None = None,
        memory: Float[Array, "batch src d_memory"] | None = None,
        memory_mask: Mask | None = None,
        bias: Bias | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        """No token sees a later one, whatever `mask` allows."""
        causal = jnp.tri(x.shape[1], dtype=bool)
        mask = causal if mask is None else mask & causal
        attend_to_itself = partial(self.self_attention, train=train, **_if_any(bias))
        x = self.self_attention_norm(x, lambda x: attend_to_itself(x, mask, positions), train=train)
        if self._attends_to(memory):
            attend = partial(self.cross_attention, train=train)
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
        """What `__call__` gives at one more position, and `past` with that position in it."""

        def attend_to_past(x: Array) -> Array:
            nonlocal past
            x, past = self.self_attention.step(x, mask, position, past, **_if_any(bias))
            return x

        x = self.self_attention_norm(x, attend_to_past)
        if self._attends_to(source):
            x = self.cross_attention_norm(x, lambda x: self.cross_attention.step(x, source, source_mask))
        return self.feed_forward_norm(x, lambda x: self.feed_forward(x, train=False)), past

    def _attends_to(self, memory: Any) -> bool:
        if memory is None and self.has_variable("params", "cross_attention"):
            raise ValueError("These weights have cross-attention, so the decoder needs `memory`: the encoder's output.")
        return memory is not None


def _handed_down(module: Transformer | Block) -> dict[str, Any]:
    names = "config", "backend", "self_attention_cls", "cross_attention_cls", "feed_forward_cls"
    return {name: getattr(module, name) for name in names}


def _bias_of_a_row(stack: Encoder | Decoder, x: Array) -> Bias | None:
    places = jnp.arange(x.shape[1])
    return stack.position_bias(places, places, x.shape[1]) if stack.position_bias else None


def _if_any(bias: Bias | None) -> dict[str, Any]:
    """So that a user's attention need not take a bias unless the model has one."""
    return {} if bias is None else {"bias": bias}


def _feed_forward(layer: Block) -> Any:
    """A user's class is made from the settings alone, and need not have a back end."""
    module = layer.feed_forward_cls(layer.config)
    return module.clone(backend=layer.backend) if isinstance(module, FeedForward) else module


def _or_whole_rows(segments: Array | None, x: Array) -> Array:
    return with_rows_like(jnp.ones(x.shape[:2], jnp.int32), x) if segments is None else segments


# Makes a model from its settings and its vocabulary's size, as `Transformer` itself does.
ModelFactory = Callable[[ModelConfig, int], Transformer]
