"""The Transformer of "Attention Is All You Need" in JAX and Flax."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attn_jax.errors import UserError

if TYPE_CHECKING:
    from attn_jax.translation.loading import load
    from attn_jax.translation.translator import Translator

__all__ = ["Translator", "UserError", "load"]

# Imported on first use, so that `import attn_jax` loads nothing heavy.
_HOMES = {"Translator": "attn_jax.translation.translator", "load": "attn_jax.translation.loading"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
