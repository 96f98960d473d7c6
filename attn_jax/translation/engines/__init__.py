"""What runs a finished model, from token ids to token ids: JAX or CTranslate2."""
