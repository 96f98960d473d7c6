"""Facts about a model that need no data: its first weights, their shapes, its FLOPs, and its custom parts."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from attn_jax.config.schema import ModelConfig
from attn_jax.core.model.sublayers import CrossAttention, FeedForward, SelfAttention
from attn_jax.core.model.transformer import Params, Transformer


def custom_parts(model: Transformer) -> str | None:
    """The names of the classes in `model` that are not ours, if any."""
    return "+".join(type(part).__name__ for part in parts_not_ours(model)) or None


def custom_fields(model: Transformer) -> tuple[str, ...]:
    """The plain values that those classes were given, as in "Rotary.base=500"."""
    ours = {field.name for field in dataclasses.fields(Transformer)}
    found = []
    for part in parts_not_ours(model):
        for field in dataclasses.fields(part) if dataclasses.is_dataclass(part) else ():
            text = plainly(getattr(part, field.name, None))
            if field.name not in ours and text is not None:
                found.append(f"{type(part).__name__}.{field.name}={text}")
    return tuple(found)


def changed_field(before: Sequence[str] | None, now: Sequence[str]) -> tuple[str, str] | None:
    """The first of the `custom_fields` that both have, with another value."""
    old = {text.partition("=")[0]: text for text in before or ()}
    changed = (text for text in now if text not in (before or ()) and text.partition("=")[0] in old)
    return next(((old[text.partition("=")[0]], text) for text in changed), None)


def parts_not_ours(model: Transformer) -> list[Any]:
    parts = [
        model,
        model.self_attention_cls(model.config, backend=model.backend),
        model.cross_attention_cls(model.config, backend=model.backend),
        model.feed_forward_cls(model.config),
    ]
    return [part for part in parts if type(part) not in (Transformer, SelfAttention, CrossAttention, FeedForward)]


def plainly(value: Any) -> str | None:
    """None for what would read otherwise in another process."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return f"{float(value):.15g}"
    if isinstance(value, tuple | list):
        items = [plainly(item) for item in value]
        return None if None in items else f"({', '.join(map(str, items))})"
    return repr(value) if isinstance(value, str | bool | None) else getattr(value, "__name__", None)


def init_params(model: Transformer, key: PRNGKeyArray) -> Params:
    """Fresh weights. They do not depend on the model's dtype or back end."""
    tokens = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    # Unlike `jit(init)`, this compiles one small program a shape, not one large one with a generator for each weight.
    return model.clone(backend="plain").lazy_init(key, tokens, tokens, mutable="params")["params"]


def param_shapes(model: Transformer) -> Params:
    """The weights' shapes and dtypes, without making them."""
    if custom_parts(model):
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
    """The arithmetic that real tokens need: two operations for each weight that a token is multiplied by.

    Attention's scores are left out, as they depend on the sentences' lengths and are a few percent at most.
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
    """The backward pass takes two products for each one of the forward pass."""
    return 3 * forward_flops(config, vocab_size, source_tokens, target_tokens)
