"""Sections 3.1 to 3.3: multi-head attention, the feed-forward network, and the Add & Norm around each."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.model.block import Block
from attn_jax.model.cache import KeyValues
from attn_jax.model.primitives import Dense, LayerNorm
from attn_jax.ops.attention import Backend, attention, cached_attention

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "swish": jax.nn.swish,
}


class SelfAttention(Block):
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O, with queries, keys and values all from `x`."""

    def setup(self) -> None:
        heads, d_k, d_v = self.config.num_heads, self.config.key_size, self.config.value_size
        self.qkv = Dense((heads * d_k, heads * d_k, heads * d_v))
        self.out = Dense((self.config.d_model,))

    def __call__(
        self,
        x: Float[Array, "batch length d_model"],
        mask: Bool[Array, "#batch #length keys"],
        past: KeyValues | None = None,
        slot: Int[Array, ""] | None = None,
    ) -> tuple[Float[Array, "batch length d_model"], KeyValues]:
        """Also returns the keys and values attended to: those of `x`, written into `past` at `slot` if given."""
        heads, d_k = self.config.num_heads, self.config.key_size
        q, k, v = (_split_heads(y, heads) for y in jnp.split(self.qkv(x), [heads * d_k, 2 * heads * d_k], axis=-1))
        seen = _key_values(k, v) if past is None or slot is None else past.write(_key_values(k, v), slot)
        return self.out(_attend(q, seen, mask, self.backend, cached=past is not None)), seen


class CrossAttention(Block):
    """Section 3.2.3: queries from the decoder, keys and values from the encoder's output."""

    def setup(self) -> None:
        heads, d_k, d_v = self.config.num_heads, self.config.key_size, self.config.value_size
        self.q = Dense((heads * d_k,))
        self.kv = Dense((heads * d_k, heads * d_v))
        self.out = Dense((self.config.d_model,))

    def project(self, memory: Float[Array, "batch src d_model"]) -> KeyValues:
        """Apart from the call, so that a search does it once a sentence."""
        heads, d_k = self.config.num_heads, self.config.key_size
        return _key_values(*(_split_heads(y, heads) for y in jnp.split(self.kv(memory), [heads * d_k], axis=-1)))

    def __call__(
        self,
        x: Float[Array, "batch tgt d_model"],
        source: KeyValues,
        mask: Bool[Array, "#batch #tgt src"],
        *,
        cached: bool = False,
    ) -> Float[Array, "batch tgt d_model"]:
        q = _split_heads(self.q(x), self.config.num_heads)
        return self.out(_attend(q, source, mask, self.backend, cached=cached))


class FeedForward(Block):
    """Equation 2: max(0, x W_1 + b_1) W_2 + b_2."""

    def setup(self) -> None:
        self.hidden = Dense((self.config.d_ff,))
        self.out = Dense((self.config.d_model,))

    def __call__(self, x: Float[Array, "batch length d_model"]) -> Float[Array, "batch length d_model"]:
        return self.out(_ACTIVATIONS[self.config.activation](self.hidden(x)))


class AddNorm(Block):
    """Sections 3.1 and 5.4: LayerNorm(x + Dropout(Sublayer(x))). Pre-norm is x + Dropout(Sublayer(LayerNorm(x)))."""

    def setup(self) -> None:
        self.norm = LayerNorm()

    def __call__(
        self, x: Float[Array, "batch length d_model"], sublayer: Callable[[Array], Array], *, train: bool
    ) -> Float[Array, "batch length d_model"]:
        if self.config.norm == "pre":
            return x + self.drop(sublayer(self.norm(x)), train=train)
        return self.norm(x + self.drop(sublayer(x), train=train))


def _split_heads(x: Float[Array, "batch length width"], heads: int) -> Float[Array, "batch length {heads} size"]:
    return x.reshape(*x.shape[:2], heads, -1)


def _key_values(k: Array, v: Array) -> KeyValues:
    return KeyValues(k.swapaxes(1, 2), v.swapaxes(1, 2))


def _attend(q: Array, seen: KeyValues, mask: Array, backend: Backend, *, cached: bool) -> Array:
    """All heads' outputs, side by side."""
    if cached:
        heads = cached_attention(q, seen.keys, seen.values, mask)
    else:  # the compiler cancels these swaps against those of `_key_values`
        heads = attention(q, seen.keys.swapaxes(1, 2), seen.values.swapaxes(1, 2), mask, backend=backend)
    return heads.reshape(*q.shape[:2], -1)
