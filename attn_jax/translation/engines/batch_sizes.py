"""What keeps either engine's memory in bounds for a large model."""

import math

from attn_jax.config.schema import ModelConfig

_CACHE_OF_BASE = 6 * 512


def cache_growth(model: ModelConfig) -> int:
    """How many times as large a token's cache is as in the paper's base model, rounded up."""
    return math.ceil(model.decoder_layers * model.num_heads * model.key_size / _CACHE_OF_BASE)


def scored_at_once(batch_tokens: int, vocab_size: int, on_cpu: bool = True) -> int:
    """Scoring holds all of a batch's logits, so a large vocabulary gets smaller batches."""
    return min(batch_tokens, (2**26 if on_cpu else 2**30) // vocab_size)
