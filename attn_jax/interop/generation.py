"""transformers' generation settings as our `decode.*` settings."""

import logging
from collections.abc import Mapping
from typing import Any

from attn_jax.config.schema import DecodeConfig

log = logging.getLogger(__name__)

SPLIT_ABOVE = 200  # their training lengths are not recorded, but they learned from single sentences
_EXTRA_FOR_A_TRANSLATION, _EXTRA_FOR_A_PROMPT = 100, 200
_NOT_OFFERED = {"repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "num_beam_groups": 1, "bad_words_ids": None}


def beam_settings(search: Mapping[str, Any]) -> dict[str, Any]:
    alpha = 1.0 if search.get("length_penalty") is None else search["length_penalty"]
    return {"decode.beam_size": search.get("num_beams") or 1, "decode.length_penalty": "length", "decode.alpha": alpha}


def for_prompts(search: Mapping[str, Any]) -> dict[str, Any]:
    """Each line goes to the model as it stands, and the answer's length does not follow from its own."""
    if ignored := [key for key, neutral in _NOT_OFFERED.items() if search.get(key) not in (None, neutral)]:
        log.warning("this model's generation settings have %s, which attn-jax does not offer", " and ".join(ignored))
    settings = _settings(search)
    extra_length = min(settings["decode.max_length"] or _EXTRA_FOR_A_PROMPT, 8192)
    return settings | {"data.is_translation": False, "decode.plain": True, "decode.extra_length": extra_length}


def for_translation(search: Mapping[str, Any]) -> dict[str, Any]:
    own = {"data.is_translation": True, "decode.plain": False, "decode.extra_length": _EXTRA_FOR_A_TRANSLATION}
    return _settings(search) | own


def _settings(search: Mapping[str, Any]) -> dict[str, Any]:
    """Their lengths count the decoder's start token, and a forced EOS takes the last place."""
    most = search.get("max_new_tokens") or (search.get("max_length") or 1) - 1
    most -= most > 2 and search.get("forced_eos_token_id") is not None
    is_sampled = bool(search.get("do_sample"))
    return beam_settings(search) | {
        "decode.max_length": most or None,
        "decode.min_length": search.get("min_new_tokens") or (search.get("min_length") or 1) - 1,
        "decode.no_repeat_ngram": search.get("no_repeat_ngram_size") or None,
        "decode.early_stopping": search.get("early_stopping") != "never",
        "decode.split_above": SPLIT_ABOVE,
        "decode.sample": is_sampled,
        "decode.temperature": (is_sampled and search.get("temperature")) or 1.0,
        "decode.top_k": (is_sampled and search.get("top_k", 50)) or None,
        "decode.top_p": (is_sampled and search.get("top_p")) or None,
    }


def as_generation(decode: DecodeConfig, *, has_forced_eos: bool) -> dict[str, Any]:
    """The other way, for an export."""
    search: dict[str, Any] = {
        "max_length": 1 + has_forced_eos + (decode.max_length or 510),
        "min_length": 1 + (decode.min_length or 0),
        "no_repeat_ngram_size": decode.no_repeat_ngram or 0,
    }
    if decode.sample:
        return search | {
            "do_sample": True,
            "temperature": decode.temperature,
            "top_k": decode.top_k,
            "top_p": decode.top_p,
        }
    beams = {"num_beams": decode.beam_size, "length_penalty": decode.alpha, "early_stopping": decode.early_stopping}
    return search | beams if decode.beam_size > 1 else search
