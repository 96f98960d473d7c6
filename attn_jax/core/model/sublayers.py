"""Sections 3.1 to 3.3: Add & Norm, multi-head attention, and the feed-forward network.

Weights are float32, and the arithmetic is in the dtype of the input. Equation 1 itself is in `ops/attention.py`.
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
from attn_jax.core.model.kv_cache import KeyValues
from attn_jax.core.model.primitives import Dense, Projections, RMSNorm, drop, make_norm
from attn_jax.core.ops.attention import (
    Bias,
    Mask,
    attention,
    attention_in_blocks,
    attention_weights,
    cached_attention,
    plain_attention,
)
from attn_jax.core.ops.backends import Backend
from attn_jax.core.ops.layers import output_of_a_sublayer


class Part(nn.Module):
    """What every module of the model is made from."""

    config: ModelConfig
    backend: Backend = field(default="auto", kw_only=True)
    drop = drop


class AddNorm(Part):
    """Sections 3.1 and 5.4: LayerNorm(x + Dropout(Sublayer(x))). Pre-norm is x + Dropout(Sublayer(LayerNorm(x))).

    `config.norm` places the norm or leaves it out, and `config.residual` chooses what stands for the sum.
    """

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length d_model"], sublayer: Callable[[Array], Array], *, train: bool = False
    ) -> Float[Array, "batch length d_model"]:
        config, norm = self.config, make_norm(self.config, name="norm")

        def branch(x: Array) -> Array:
            return self.drop(_fitting(sublayer(x), x, config), config.dropout, train=train)

        if (config.norm, config.residual) == ("post", "add"):  # the paper's
            x = norm(x + branch(x))
        elif (config.norm, config.residual) == ("pre", "add"):
            x = x + branch(norm(x))
        else:
            x = variants.ablated_add_norm(self, x, branch, norm)
        return output_of_a_sublayer(x, train=train)


class SelfAttention(Part):
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O, where head_i = Attention(x W_i^Q, x W_i^K, x W_i^V).

    `__call__` does a whole sentence and `step` one more token. Both go through `project` and `score_bias`, so a
    subclass that overrides only those keeps the cache.
    """

    def setup(self) -> None:
        config = self.config
        widths = config.num_heads * config.key_size, *_key_and_value_widths(config)
        self.qkv = Projections(widths, self.backend, config.dense_bias)
        self.out = Dense(config.d_model, self.backend, config.dense_bias)
        if config.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(), RMSNorm()

    def __call__(
        self,
        x: Float[Array, "batch length d_model"],
        mask: Mask | None = None,
        positions: Int[Array, "#batch #length"] | None = None,
        *,
        bias: Bias | None = None,
        train: bool = False,
    ) -> Float[Array, "batch length d_model"]:
        places = jnp.arange(x.shape[1])
        q, k, v = _placed(self, x, places[None] if positions is None else positions)
        return self.out(_concat_heads(_attend(self, q, k, v, mask, train, _biased(self, bias, places, places))))

    def project(
        self, x: Float[Array, "batch length d_model"], positions: Int[Array, "#batch #length"]
    ) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each [batch, length, heads, size]. The paper's are plain projections."""
        q, k, v = self.qkv(x)
        q, (k, v) = _split_heads(q, self.config.num_heads), (_split_heads(y, self.config.key_heads) for y in (k, v))
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.config.rotate_in_project:
            q, k = variants.with_rotation(self.config, q, k, positions)
        return q, k, v

    def score_bias(self, offsets: Int[Array, "queries keys"]) -> Float[Array, "#heads queries keys"] | None:
        """What to add to the scores, given how far each key lies after its query. The paper adds nothing."""
        return None

    def start(self, batch: int, slots: int, dtype: Any) -> KeyValues:
        """An empty cache."""
        shape, d_k, d_v = (batch, self.config.key_heads, slots), self.config.key_size, self.config.value_size
        return KeyValues(jnp.zeros((*shape, d_k), dtype), jnp.zeros((*shape, d_v), dtype))

    def step(
        self,
        x: Float[Array, "batch beams d_model"],
        mask: Bool[Array, "batch beams slots"],
        position: Int[Array, ""],
        past: KeyValues,
        bias: Bias | None = None,
    ) -> tuple[Float[Array, "batch beams d_model"], KeyValues]:
        """Writes each beam's key and value to the slots from `position * beams` on, and attends to those in `mask`."""
        (q, k, v), (_, beams, slots) = _placed(self, x, position[None, None]), mask.shape
        past = past.write(KeyValues.of(k, v), position * beams)
        bias = _biased(self, bias, position[None], jnp.arange(slots) // beams)
        return self.out(_concat_heads(cached_attention(q, *past, mask, bias=bias, scale=_scale(self.config)))), past


class CrossAttention(Part):
    """Section 3.2.3: the same, with queries from the decoder, and keys and values from the encoder's output."""

    def setup(self) -> None:
        self.q = Dense(self.config.num_heads * self.config.key_size, self.backend, self.config.dense_bias)
        self.kv = Projections(_key_and_value_widths(self.config), self.backend, self.config.dense_bias)
        self.out = Dense(self.config.d_model, self.backend, self.config.dense_bias)
        if self.config.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(), RMSNorm()

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        memory: Float[Array, "batch src d_memory"],
        mask: Mask | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        k, v = self.project(memory)
        q = _cross_queries(self, x)
        return self.out(_concat_heads(_attend(self, q, k, v, mask, train)))

    def project(self, memory: Float[Array, "batch src d_memory"]) -> tuple[Array, Array]:
        """Keys and values, each [batch, src, heads, size]."""
        k, v = (_split_heads(y, self.config.key_heads) for y in self.kv(memory))
        return self.key_norm(k) if self.config.qk_norm else k, v

    def start(self, memory: Float[Array, "batch src d_memory"]) -> KeyValues:
        """What a search works out once for each sentence."""
        return KeyValues.of(*self.project(memory))

    def step(
        self, x: Float[Array, "batch beams d_model"], source: KeyValues, mask: Bool[Array, "batch 1 src"]
    ) -> Float[Array, "batch beams d_model"]:
        q = _cross_queries(self, x)
        return self.out(_concat_heads(cached_attention(q, *source, mask, scale=_scale(self.config))))


class FeedForward(Part):
    """Section 3.3, equation 2: FFN(x) = max(0, x W_1 + b_1) W_2 + b_2."""

    def setup(self) -> None:
        self.hidden = Dense(self.config.d_ff, self.backend, self.config.dense_bias)
        if self.config.is_gated:
            self.gated = Dense(self.config.d_ff, self.backend, self.config.dense_bias)
        self.out = Dense(self.config.d_model, self.backend, self.config.dense_bias)

    def __call__(
        self, x: Float[Array, "batch length d_model"], *, train: bool = False
    ) -> Float[Array, "batch length d_model"]:
        activation = variants.ACTIVATIONS[self.config.activation]  # the paper's is ReLU: max(0, x)
        hidden = activation(self.hidden(x))
        if self.config.is_gated:
            hidden = hidden * self.gated(x)
        return self.out(self.drop(hidden, self.config.activation_dropout, train=train))


def _key_and_value_widths(config: ModelConfig) -> tuple[int, int]:
    return config.key_heads * config.key_size, config.key_heads * config.value_size


def _placed(module: SelfAttention, x: Array, positions: Array) -> tuple[Array, Array, Array]:
    """Rotary positions come after `project`, so that they survive a subclass's own."""
    q, k, v = module.project(x, positions)
    if not module.config.rotate_in_project:
        q, k = variants.with_rotation(module.config, q, k, positions)
    return q, k, v


def _biased(module: SelfAttention, bias: Array | None, queries: Array, keys: Array) -> Array | None:
    """The stack's bias and the module's own. A sentence is contiguous in its row, so places serve as positions."""
    if (own := module.score_bias(keys[None, :] - queries[:, None])) is None:
        return bias
    own = jnp.broadcast_to(own.astype(jnp.float32), (1, module.config.num_heads, len(queries), len(keys)))
    return own if bias is None else own + bias


def _cross_queries(module: CrossAttention, x: Array) -> Array:
    q = _split_heads(module.q(x), module.config.num_heads)
    return module.query_norm(q) if module.config.qk_norm else q


def _split_heads(x: Float[Array, "batch length width"], heads: int) -> Float[Array, "batch length {heads} size"]:
    return x.reshape(*x.shape[:2], heads, -1)


def _concat_heads(x: Float[Array, "batch length heads size"]) -> Float[Array, "batch length width"]:
    return x.reshape(*x.shape[:2], -1)


def _attend(
    module: Any, q: Array, k: Array, v: Array, mask: Array | None, train: bool, bias: Array | None = None
) -> Array:
    """Equation 1 for every head, by the fused kernel unless the weights are to be dropped out."""
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = jnp.repeat(k, group, axis=2), jnp.repeat(v, group, axis=2)
    options: dict[str, Any] = {"bias": bias, "scale": _scale(module.config)}
    if module.is_mutable_collection("intermediates"):  # for the pictures
        module.sow("intermediates", "weights", attention_weights(q, k, mask, **options))
    if train and (rate := module.config.attention_dropout):
        return plain_attention(q, k, v, mask, drop=partial(module.drop, rate=rate, train=True), **options)[0]
    fused = attention if train else attention_in_blocks  # a backward pass would keep every block's scores anyway
    return fused(q, k, v, mask, backend=module.backend, **options)


def _scale(config: ModelConfig) -> float | None:
    """None stands for the paper's 1 / sqrt(d_k)."""
    return None if config.scale_attention else 1.0


def _fitting(y: Array, x: Array, config: ModelConfig) -> Array:
    """A sub-layer's output in the dtype of its input. A wrong shape is named here, where `+` might broadcast it."""
    if config.residual == "add" and y.shape != x.shape:
        raise ValueError(f"Adding needs equal shapes, not {x.shape} and {y.shape}.")
    return y.astype(x.dtype)
