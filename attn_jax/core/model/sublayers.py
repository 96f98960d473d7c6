"""Sections 3.1 to 3.3: Add & Norm, multi-head attention, and the feed-forward network.

Weights are float32, and the arithmetic is in the dtype of the input. Equation 1 itself is in `ops/attention.py`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.model import variants
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.norms import RMSNorm, make_norm
from attn_jax.core.ops import attention, long_rows
from attn_jax.core.ops.attention import Bias
from attn_jax.core.ops.backends import Backend
from attn_jax.core.ops.dropout import dropout
from attn_jax.core.ops.kv_cache import KeyValues
from attn_jax.core.ops.layers import Dense, sublayer_output
from attn_jax.core.ops.long_rows import AnyBias, AnyMask, Band

DROPOUT_KEYS = "dropout_keys"  # the collection in which a loop over layers gives each part its key


class Part(nn.Module):
    """The base class of the model's modules. They only pass `backend` on to `ops`, which picks a fast path by it."""

    config: ModelConfig
    _: KW_ONLY
    backend: Backend = "auto"

    @nn.nowrap
    def drop(self, x: Float[Array, "*shape"], rate: float, *, train: bool) -> Float[Array, "*shape"]:
        """Applies dropout in training."""
        return dropout(x, _dropout_key(self), rate) if train and rate else x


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
            return self.drop(sublayer(x).astype(x.dtype), config.dropout, train=train)

        if (config.norm, config.residual) == ("post", "add"):  # the paper's
            x = norm(variants.merge(x, branch(x)))
        elif (config.norm, config.residual) == ("pre", "add"):
            x = variants.merge(x, branch(norm(x)))
        else:
            x = variants.ablated_add_norm(self, x, branch, norm)
        return sublayer_output(x, train=train)


class SelfAttention(Part):
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O, where head_i = Attention(x W_i^Q, x W_i^K, x W_i^V).

    `__call__` does a whole sentence and `step` one more token. Both go through `project` and `score_bias`, so a
    subclass that overrides only those keeps the cache.
    """

    def setup(self) -> None:
        config = self.config
        widths = config.num_heads * config.key_size, *_key_and_value_widths(config)
        self.qkv = Dense(widths, self.backend, config.dense_bias)
        self.out = Dense(config.d_model, self.backend, config.dense_bias)
        if config.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(), RMSNorm()

    def __call__(
        self,
        x: Float[Array, "batch length d_model"],
        mask: AnyMask | None = None,
        positions: Int[Array, "#batch #length"] | None = None,
        *,
        bias: AnyBias | None = None,
        train: bool = False,
    ) -> Float[Array, "batch length d_model"]:
        q, k, v = _project_and_rotate(self, x, jnp.arange(x.shape[1])[None] if positions is None else positions)
        return self.out(_attend(self, q, k, v, mask, train, _bias_of_a_row(self, bias, x.shape[1])))

    def project(
        self, x: Float[Array, "batch length d_model"], positions: Int[Array, "#batch #length"]
    ) -> tuple[Array, Array, Array]:
        """Returns queries, keys and values, each [batch, length, heads, size]. The paper's are plain projections."""
        q, k, v = self.qkv(x)
        q, (k, v) = _split_heads(q, self.config.num_heads), (_split_heads(y, self.config.key_heads) for y in (k, v))
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.config.rotate_in_project:
            q, k = variants.rotate(self.config, q, k, positions)
        return q, k, v

    def score_bias(self, offsets: Int[Array, "queries keys"]) -> Float[Array, "#heads queries keys"] | None:
        """Returns what to add to the scores, given how far each key lies after its query. The paper adds nothing."""
        return None

    def start(self, batch: int, slots: int, dtype: Any) -> KeyValues:
        """Makes an empty cache of keys and values."""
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
        (q, k, v), (_, beams, slots) = _project_and_rotate(self, x, position[None, None]), mask.shape
        past = past.write(KeyValues.of(k, v), position * beams)
        bias = _total_bias(self, bias, position[None], jnp.arange(slots) // beams)
        return self.out(_attend_to_cache(self, q, past, mask, bias)), past


class CrossAttention(Part):
    """Section 3.2.3: the same, with queries from the decoder, and keys and values from the encoder's output."""

    def setup(self) -> None:
        self.q = Dense(self.config.num_heads * self.config.key_size, self.backend, self.config.dense_bias)
        self.kv = Dense(_key_and_value_widths(self.config), self.backend, self.config.dense_bias)
        self.out = Dense(self.config.d_model, self.backend, self.config.dense_bias)
        if self.config.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(), RMSNorm()

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        memory: Float[Array, "batch src d_memory"],
        mask: AnyMask | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        k, v = self.project(memory)
        return self.out(_attend(self, _cross_queries(self, x), k, v, mask, train))

    def project(self, memory: Float[Array, "batch src d_memory"]) -> tuple[Array, Array]:
        """Returns keys and values, each [batch, src, heads, size]."""
        k, v = (_split_heads(y, self.config.key_heads) for y in self.kv(memory))
        return self.key_norm(k) if self.config.qk_norm else k, v

    def start(self, memory: Float[Array, "batch src d_memory"]) -> KeyValues:
        """Computes the source's keys and values, which a search needs only once."""
        return KeyValues.of(*self.project(memory))

    def step(
        self, x: Float[Array, "batch beams d_model"], source: KeyValues, mask: Bool[Array, "batch 1 src"]
    ) -> Float[Array, "batch beams d_model"]:
        return self.out(_attend_to_cache(self, _cross_queries(self, x), source, mask))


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


def _project_and_rotate(module: SelfAttention, x: Array, positions: Array) -> tuple[Array, Array, Array]:
    """Rotary positions are applied after `project`, so that a subclass that overrides it keeps them."""
    q, k, v = module.project(x, positions)
    if not module.config.rotate_in_project:
        q, k = variants.rotate(module.config, q, k, positions)
    return q, k, v


def _dropout_key(module: Part) -> Array:
    given: Array | None = module.get_variable(DROPOUT_KEYS, "key")
    return module.make_rng("dropout") if given is None else given


def _bias_of_a_row(module: SelfAttention, bias: AnyBias | None, length: int) -> AnyBias | None:
    """Returns the total bias of a whole row, as a band unless the caller has given an array."""
    if not isinstance(bias, Band | None):
        return _total_bias(module, bias, jnp.arange(length), jnp.arange(length))
    band = _total_bias(module, bias.values if bias else None, *long_rows.band_positions(length, module.backend))
    return None if band is None else Band(band, length)


def _total_bias(module: SelfAttention, bias: Array | None, queries: Array, keys: Array) -> Array | None:
    """Adds the module's own bias to the stack's. A sentence is contiguous, so indices in a row serve as positions."""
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
    module: Any, q: Array, k: Array, v: Array, mask: AnyMask | None, train: bool, bias: AnyBias | None = None
) -> Array:
    """Applies equation 1 to every head, and concatenates the heads."""
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = jnp.repeat(k, group, axis=2), jnp.repeat(v, group, axis=2)
    scale, rate = _scale(module.config), module.config.attention_dropout
    if module.is_mutable_collection("intermediates"):  # the caller wants attention maps
        maps = attention.attention_weights(q, k, long_rows.dense(mask), bias=long_rows.dense(bias), scale=scale)
        module.sow("intermediates", "weights", maps)
    drop = partial(dropout, key=_dropout_key(module), rate=rate) if train and rate else None
    heads = long_rows.attention_in_blocks(q, k, v, mask, bias=bias, scale=scale, backend=module.backend, drop=drop)
    return _concat_heads(heads)


def _attend_to_cache(module: Any, q: Array, cached: KeyValues, mask: Array, bias: Array | None = None) -> Array:
    return _concat_heads(attention.cached_attention(q, *cached, mask, bias=bias, scale=_scale(module.config)))


def _scale(config: ModelConfig) -> float | None:
    """Returns the factor on the scores, where None stands for the paper's 1 / sqrt(d_k)."""
    return None if config.scale_attention else 1.0
