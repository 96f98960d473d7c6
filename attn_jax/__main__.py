"""`python -m attn_jax` is `attn-jax`."""

from attn_jax.cli import main

main()
