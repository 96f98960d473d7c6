"""What the converters share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attn_jax.config.loading import as_flat_dict, as_typed
from attn_jax.config.schema import SENTENCE_RULES, Config
from attn_jax.errors import UserError
from attn_jax.text.tokenizer import JSON, SOURCE, TARGET, Tokenizer

# What transformers' files have no place for. An export has them in config.json, as in attn_jax_target_lang.
_OUR_SETTINGS = (
    *("data.source_lang", "data.target_lang", "data.model_codes", "data.is_translation", "data.tokenized"),
    *("data.prompt", "data.answer", "data.tasks", "decode.max_prompt_length"),
    *(f"decode.{name}" for name in ("plain", "split_above", "extra_length", "needs_tag", *SENTENCE_RULES)),
)
_POSITIONS = 1024  # the fewest rows of an exported table of sinusoids
_IN_BOTH: dict[str, tuple[Any, ...]] = {
    "residual": ("add",),
    "position_merge": ("add",),
    "norm": ("post", "pre"),
    "qk_norm": (False,),  # CTranslate2 has one, but in cross-attention it takes all heads' queries together
    "positions": ("sinusoidal", "learned", "fairseq_sinusoidal", "rotary", "relative"),
}
# For a model that came from no published family.
_IN_MARIAN: dict[str, tuple[Any, ...]] = {
    "positions": ("sinusoidal",),
    "norm_type": ("layer",),
    "norm_epsilon": (1e-5,),
    "activation": ("relu", "gelu", "swish"),
    **dict.fromkeys(("scale_attention", "dense_bias", "tie_output"), (True,)),
    **dict.fromkeys(("embedding_norm", "scale_output"), (False,)),
}
_IN_T5: dict[str, tuple[Any, ...]] = {
    "norm": ("pre",),
    "norm_type": ("rms",),
    **dict.fromkeys(("dense_bias", "output_bias", "embedding_norm"), (False,)),
    "start_id": (0,),
}


def import_ctranslate2() -> Any:
    """Imports CTranslate2, whose compiled library does not load on every system."""
    try:
        import ctranslate2
    except (ImportError, OSError) as error:
        raise UserError(
            f"CTranslate2 cannot be loaded here ({error}). Install a build of it that suits this system."
        ) from None
    return ctranslate2


def exported_positions(config: Config) -> int:
    """Returns the maximum number of tokens in a sentence of an exported model."""
    if config.model.positions in ("learned", "relative"):
        return config.model.position_limit
    return max(_POSITIONS, 2 * config.data.max_length)


def check_expressible(config: Config, format_name: str, *, has_a_family: bool = False) -> None:
    """Refuses an architecture that this format cannot hold."""
    if config.custom:
        raise UserError(f"{format_name} cannot express model.custom={config.custom}. Translate in JAX.")
    model, remedies = config.model, {"Translate in JAX, or train with that setting at its default.": _IN_BOTH}
    if format_name == "huggingface" and not has_a_family:
        remedies["Export to ctranslate2."] = _IN_T5 if model.positions == "relative" else _IN_MARIAN
    for remedy, choices in remedies.items():
        for key, allowed in choices.items():
            if (value := getattr(model, key)) not in allowed:
                raise UserError(f"{format_name} cannot express model.{key}={as_typed(value)}. {remedy}")
    if model.key_heads != model.num_heads:
        raise UserError(f"{format_name} cannot express model.kv_heads={model.kv_heads}. Translate in JAX.")
    is_like_t5 = model.positions == "relative" and model.key_size == model.value_size
    for key, size in (("d_k", model.key_size), ("d_v", model.value_size)):
        if size * model.num_heads != model.d_model and not is_like_t5:
            raise UserError(
                f"{format_name} cannot express model.{key}={size}: its heads have the size d_model / num_heads. "
                f"Train with model.{key}=null."
            )


def settings_to_export(config: Config) -> dict[str, Any]:
    values = as_flat_dict(config)
    return {_their_key(key): values[key] for key in _OUR_SETTINGS}


def settings_of_an_export(theirs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: theirs[_their_key(key)] for key in _OUR_SETTINGS if theirs.get(_their_key(key)) is not None}


def _their_key(key: str) -> str:
    return f"attn_jax_{key.partition('.')[2]}"


def write_sentencepiece(tokenizer: Tokenizer, folder: Path) -> None:
    (folder / "source.spm").write_bytes(tokenizer.files[SOURCE])
    (folder / "target.spm").write_bytes(tokenizer.files.get(TARGET, tokenizer.files[SOURCE]))


def write_their_tokenizer(tokenizer: Tokenizer, folder: Path, family: Any) -> None:
    """Writes the files that a published tokenizer was made from."""
    for name, content in tokenizer.originals.items():
        if name not in ("config.json", "generation_config.json"):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    name, own = (JSON, JSON) if JSON in tokenizer.files else (family.SENTENCEPIECE, SOURCE)
    (folder / name).write_bytes(tokenizer.files[own])
