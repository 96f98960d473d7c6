"""Converts between transformers' generation settings and our `decode.*` settings. Each is honoured or refused."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from attn_jax.config.schema import DecodeConfig
from attn_jax.config.templates import BARE_PROMPT
from attn_jax.errors import UserError
from attn_jax.interop.their_files import Theirs

SPLIT_ABOVE = 200  # their training lengths are not recorded, but they learned from single sentences
TRANSLATION_TASK = re.compile(r"translation_(\w+?)_to_(\w+)")
_EXTRA_FOR_A_TRANSLATION, _EXTRA_FOR_A_PROMPT = 100, 200
_FOR_TRANSLATION = {"data.is_translation": True, "decode.plain": False, "decode.extra_length": _EXTRA_FOR_A_TRANSLATION}
_TRANSLATORS = ("marian", "pegasus", "m2m_100")  # by `model_type`; the others take prompts

# Settings that would change the text, and that we lack. Each has the value at which it does nothing.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("force_words_ids", "constraints", "forced_decoder_ids", "exponential_decay_length_penalty")),
    **dict.fromkeys(("dola_layers", "max_time", "watermarking_config")),
}
_UNSUPPORTED_SAMPLING = {
    "num_beams": 1,
    "typical_p": 1,
    "min_p": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
}
_EOS_KEYS = ("eos_token_id", "forced_eos_token_id")
_NUMBERS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_beams")


def search_settings(theirs: Theirs, *, translating: bool = False) -> dict[str, Any]:
    """Returns the model's decoding settings. One that takes prompts, as T5 does, may have others for `translating`."""
    if theirs.get("model_type") in _TRANSLATORS:
        return _decode_settings(theirs, theirs.search) | _FOR_TRANSLATION
    if translating:
        search = theirs.search | {"max_length": None}
        for name, task in (theirs.get("task_specific_params") or {}).items():
            search |= {"do_sample": False} | task if TRANSLATION_TASK.fullmatch(name) else {}
        return _decode_settings(theirs, search) | _FOR_TRANSLATION
    return _for_prompts(_decode_settings(theirs, theirs.search))


def prompt_tasks(config: Mapping[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """Returns the template and the settings of each task that a model's config.json names, apart from translations."""
    found = {}
    for name, task in (config.get("task_specific_params") or {}).items():
        if not TRANSLATION_TASK.fullmatch(name):
            found[name] = str(task.get("prefix") or "").replace("{", "{{").replace("}", "}}") + BARE_PROMPT, task
    return found


def task_settings(originals: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the decoding settings for one of `prompt_tasks`, given the model's JSON files by name."""
    config = originals["config.json"]
    search = {**originals.get("generation_config.json", config), **task}
    _check_supported(config, search, lambda _: "this task in the model's config.json")
    return _for_prompts(_converted(search))


def _for_prompts(settings: dict[str, Any]) -> dict[str, Any]:
    """A prompt goes to the model as it stands, and the answer's length does not follow from its own."""
    extra_length = min(settings["decode.max_length"] or _EXTRA_FOR_A_PROMPT, 8192)
    return settings | {"data.is_translation": False, "decode.plain": True, "decode.extra_length": extra_length}


def check_first_token(theirs: Theirs, allowed: list[int]) -> None:
    """Refuses a `forced_bos_token_id` that is not among the tokens with which the family begins a target."""
    if theirs.search.get("forced_bos_token_id") not in (None, *allowed):
        raise _unsupported_error(theirs.search_path, theirs.search, "forced_bos_token_id")


def _decode_settings(theirs: Theirs, search: Mapping[str, Any]) -> dict[str, Any]:
    _check_supported(theirs, search, lambda key: theirs.search_path if key in theirs.search else theirs.path)
    return _converted(search)


def _converted(search: Mapping[str, Any]) -> dict[str, Any]:
    """Converts generation settings. Their lengths count the decoder's start token, and a forced EOS."""
    most = search.get("max_new_tokens") or (search.get("max_length") or 1) - 1
    is_closed = most > 2 and search.get("forced_eos_token_id") is not None
    is_sampled, stopping = bool(search.get("do_sample")), search.get("early_stopping")
    return {
        "decode.beam_size": search.get("num_beams") or 1,
        "decode.length_penalty": "length",
        "decode.alpha": 1.0 if search.get("length_penalty") is None else search["length_penalty"],
        "decode.max_length": most - is_closed or None,
        "decode.min_length": search.get("min_new_tokens") or (search.get("min_length") or 1) - 1,
        "decode.no_repeat_ngram": search.get("no_repeat_ngram_size") or None,
        "decode.repetition_penalty": search.get("repetition_penalty") or 1.0,
        "decode.renormalize": bool(search.get("renormalize_logits")),
        "decode.early_stopping": False if stopping == "never" else "count" if stopping else "estimate",
        "decode.cut_off": "closed" if is_closed else "scored",
        "decode.split_above": SPLIT_ABOVE,
        "decode.sample": is_sampled,
        "decode.temperature": (is_sampled and search.get("temperature")) or 1.0,
        "decode.top_k": (is_sampled and search.get("top_k", 50)) or None,
        "decode.top_p": (is_sampled and search.get("top_p")) or None,
    }


def _check_supported(theirs: Mapping[str, Any], search: Mapping[str, Any], place_of: Callable[[str], object]) -> None:
    neutral = _UNSUPPORTED | (_UNSUPPORTED_SAMPLING if search.get("do_sample") else {})
    allowed: dict[str, list[Any]] = {key: [value, []] for key, value in neutral.items()}
    if theirs.get("model_type") in ("marian", "pegasus"):  # which never write their padding token here
        allowed["bad_words_ids"].append([[theirs.get("pad_token_id")]])
    allowed |= {key: [theirs.get("eos_token_id"), [theirs.get("eos_token_id")]] for key in _EOS_KEYS}
    if (start_id := theirs.get("decoder_start_token_id")) is not None:
        allowed["decoder_start_token_id"] = [start_id]
    for key, values in allowed.items():
        if search.get(key) is not None and search[key] not in values:
            raise _unsupported_error(place_of(key), search, key)
    if search.get("early_stopping") not in (None, True, False, "never"):
        place, found = place_of("early_stopping"), search["early_stopping"]
        raise UserError(f'{place}: early_stopping should be true, false or "never", but is {found!r:.60}.')
    for key in _NUMBERS:
        if not isinstance(search.get(key), int | None):
            raise UserError(f"{place_of(key)}: {key} should be a whole number, but is {search[key]!r:.60}.")


def _unsupported_error(place: object, search: Mapping[str, Any], key: str) -> UserError:
    return UserError(
        f"{place} has {key}={search[key]!r:.60}, which attn-jax does not offer. To run the model without it, "
        "copy the folder and delete that key."
    )


def as_generation(decode: DecodeConfig, *, has_forced_eos: bool) -> dict[str, Any]:
    """Converts `decode` for an export. Our own stopping rules become transformers' default, which is the nearest."""
    search: dict[str, Any] = {
        "max_length": 1 + has_forced_eos + (decode.max_length or 510),
        "min_length": 1 + (decode.min_length or 0),
        "no_repeat_ngram_size": decode.no_repeat_ngram or 0,
        "repetition_penalty": decode.repetition_penalty,
        "renormalize_logits": decode.renormalize,
    }
    if decode.sample:
        return search | {
            "do_sample": True,
            "temperature": decode.temperature,
            "top_k": decode.top_k or 0,
            "top_p": decode.top_p,
        }
    is_never = decode.early_stopping is False and decode.cut_off != "last"
    stopping = "never" if is_never else decode.early_stopping == "count"
    beams = {"num_beams": decode.beam_size, "length_penalty": decode.alpha, "early_stopping": stopping}
    return search | beams if decode.beam_size > 1 else search
