"""The arithmetic that real tokens need: two operations for each weight that a token is multiplied by.

Attention's scores are left out, as they depend on the sentences' lengths and are a few percent at most.
"""

from attn_jax.config.schema import ModelConfig


def forward_flops(config: ModelConfig, vocab_size: int, source_tokens: int, target_tokens: int) -> float:
    # Keys and values take as many weights as queries and the output do.
    half_attention = config.d_model * config.num_heads * (config.key_size + config.value_size)
    layer = 2 * half_attention + 2 * config.d_model * config.d_ff
    per_source = config.encoder_layers * layer + config.decoder_layers * half_attention
    per_target = config.decoder_layers * (layer + half_attention) + vocab_size * config.d_model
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
