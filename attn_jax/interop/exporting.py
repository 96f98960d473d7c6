"""What the converters share."""

from pathlib import Path
from typing import Any

from attn_jax.config.loading import as_typed
from attn_jax.config.schema import Config, ModelConfig
from attn_jax.errors import UserError
from attn_jax.text.tokenizer import SOURCE, TARGET, Tokenizer

POSITIONS = 1024  # the fewest rows of an exported table of sinusoids
_IN_BOTH: dict[str, tuple[Any, ...]] = {
    "residual": ("add",),
    "scale_attention": (True,),
    "position_merge": ("add",),
    "custom": (None,),
    "norm": ("post", "pre"),
    "qk_norm": (False,),  # CTranslate2 has one, but in cross-attention it takes all heads' queries together
    "positions": ("sinusoidal", "learned", "rotary"),
}
_IN_HUGGINGFACE: dict[str, tuple[Any, ...]] = {
    "positions": ("sinusoidal",),
    "norm_type": ("layer",),
    "activation": ("relu", "gelu", "swish"),
}


def exported_positions(config: Config) -> int:
    """The most tokens in a sentence of a model for CTranslate2."""
    if config.model.positions == "learned":
        return config.model.max_positions
    return max(POSITIONS, 2 * config.data.max_length)


def check_expressible(model: ModelConfig, format_name: str) -> None:
    remedies = {"Translate in JAX, or train with that setting at its default.": _IN_BOTH}
    if format_name == "huggingface":
        remedies["Export to ctranslate2."] = _IN_HUGGINGFACE
    for remedy, choices in remedies.items():
        for key, allowed in choices.items():
            if (value := getattr(model, key)) not in allowed:
                raise UserError(f"{format_name} cannot express model.{key}={as_typed(value)}. {remedy}")
    for key, size in (("d_k", model.key_size), ("d_v", model.value_size)):
        if size * model.num_heads != model.d_model:
            raise UserError(
                f"{format_name} cannot express model.{key}={size}: its heads have the size d_model / num_heads. "
                f"Train with model.{key}=null."
            )


def write_sentencepiece(tokenizer: Tokenizer, folder: Path) -> None:
    (folder / "source.spm").write_bytes(tokenizer.files[SOURCE])
    (folder / "target.spm").write_bytes(tokenizer.files.get(TARGET, tokenizer.files[SOURCE]))
