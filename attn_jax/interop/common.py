"""What the converters share."""

import importlib
from pathlib import Path
from typing import Any

from attn_jax.config.loading import as_typed
from attn_jax.config.schema import ModelConfig
from attn_jax.data.tokenizer import SOURCE, TARGET, Tokenizer
from attn_jax.errors import UserError

POSITIONS = 1024  # the fewest rows of an exported table of sinusoids
_FIXED = ("residual", "scale_attention", "position_merge", "custom")  # both formats have the paper's alone


def require(module: str, purpose: str, install: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs {module.partition('.')[0]}. Run pip install {install}") from None


def check_expressible(model: ModelConfig, format_name: str) -> None:
    paper = ModelConfig()
    unlike = [key for key in _FIXED if getattr(model, key) != getattr(paper, key)]
    if unlike := unlike + [key for key in ("norm", "positions") if getattr(model, key) == "none"]:
        raise UserError(
            f"{format_name} cannot express model.{unlike[0]}={as_typed(getattr(model, unlike[0]))}. "
            "Translate with attn-jax, or train with that setting at its default."
        )
    for key, size in (("d_k", model.key_size), ("d_v", model.value_size)):
        if size * model.num_heads != model.d_model:
            raise UserError(
                f"{format_name} cannot express model.{key}={size}: its heads have the size d_model / num_heads. "
                f"Train with model.{key}=null."
            )


def write_sentencepiece(tokenizer: Tokenizer, folder: Path) -> None:
    (folder / "source.spm").write_bytes(tokenizer.files[SOURCE])
    (folder / "target.spm").write_bytes(tokenizer.files.get(TARGET, tokenizer.files[SOURCE]))
