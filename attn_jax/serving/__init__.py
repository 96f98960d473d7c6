"""The web service of `attn-jax serve`, which speaks the API of LibreTranslate."""
