"""Published models in attn-jax, beside the same weights in transformers and in CTranslate2 alone."""
