"""Facts about a model that need no data: its first weights, their shapes, its FLOPs, and its custom parts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.sublayers import CrossAttention, FeedForward, SelfAttention
from attn_jax.core.model.transformer import Params, Transformer


def custom_modules(model: Transformer) -> list[Any]:
    """Returns an instance of each class in `model` that is not ours."""
    parts = [
        model,
        model.self_attention_cls(model.config, backend=model.backend),
        model.cross_attention_cls(model.config, backend=model.backend),
        model.feed_forward_cls(model.config),
    ]
    return [part for part in parts if type(part) not in (Transformer, SelfAttention, CrossAttention, FeedForward)]


def init_params(model: Transformer, key: PRNGKeyArray) -> Params:
    """Draws fresh weights. They do not depend on the model's dtype or back end."""
    tokens = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    # Unlike `jit(init)`, this compiles one small program a shape, not one large one with a generator for each weight.
    return model.clone(backend="plain").lazy_init(key, tokens, tokens, mutable="params")["params"]


def param_shapes(model: Transformer) -> Params:
    """Returns the weights' shapes and dtypes, without making them."""
    if custom_modules(model):
        return jax.eval_shape(lambda: init_params(model, jax.random.key(0)))
    # A stack's layers are alike, and tracing them all would be a good part of the time to load a model.
    shallow = dataclasses.replace(model.config, encoder_layers=1, decoder_layers=1)
    shapes = jax.tree.map(lambda x: x, _shapes_of(shallow, model.vocab_size))  # a copy, to add to
    for stack, layers in (("encoder", model.config.encoder_layers), ("decoder", model.config.decoder_layers)):
        shapes[stack] |= {f"layers_{index}": shapes[stack]["layers_0"] for index in range(layers)}
    return shapes


@functools.lru_cache(maxsize=16)
def _shapes_of(config: ModelConfig, vocab_size: int) -> Params:
    return jax.eval_shape(lambda: init_params(Transformer(config, vocab_size), jax.random.key(0)))


def forward_flops(config: ModelConfig, vocab_size: int, source_tokens: int, target_tokens: int) -> float:
    """Counts the FLOPs of a forward pass: two for each weight that a token is multiplied by.

    Attention's scores are left out, as they depend on the lengths. For sentences they are a few percent at most.
    """
    a_head = config.d_model * (config.key_size + config.value_size)
    queries_and_output, keys_and_values = config.num_heads * a_head, config.key_heads * a_head
    feed_forward = (3 if config.is_gated else 2) * config.d_model * config.d_ff
    layer = queries_and_output + keys_and_values + feed_forward
    per_source = config.encoder_layers * layer + config.decoder_layers * keys_and_values
    per_target = config.decoder_layers * (layer + queries_and_output) + vocab_size * config.d_model
    projection = 2 * config.d_model**2  # of a concatenation
    if config.residual == "concat":
        per_source += 2 * config.encoder_layers * projection
        per_target += 3 * config.decoder_layers * projection
    if config.position_merge == "concat":
        per_source, per_target = per_source + projection, per_target + projection
    return 2.0 * (per_source * source_tokens + per_target * target_tokens)


def training_flops(config: ModelConfig, vocab_size: int, source_tokens: int, target_tokens: int) -> float:
    """Counts the FLOPs of an update. The backward pass takes two products for each one of the forward pass."""
    return 3 * forward_flops(config, vocab_size, source_tokens, target_tokens)
