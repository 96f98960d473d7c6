"""The one way from stored settings to today's schema: those of runs, saved models and converted models alike.

A new key needs nothing here, unless its default would change a run that began without it.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from attn_jax.config.loading import flatten, from_flat_dict
from attn_jax.config.schema import Config
from attn_jax.files.paths import AnyPath, read_bytes
from attn_jax.text.framing import ANY, Framing, matching
from attn_jax.text.languages import primary_language, variety
from attn_jax.text.tokenizer import TAG, VOCABULARY

# A stored key that the schema no longer has, with its name of today, or None if it is gone.
RENAMED: dict[str, str | None] = {}
# What a run did before it could store these keys.
_IN_OLDER_RUNS = {
    "data.is_translation": True,
    "data.drop_wrong_language": False,
    "data.tsv_quotes_are_text": True,
    "data.reading_rules": 1,
    "data.truncate": False,
}
_UNPLANNED_STEPS = 10**9  # stood for null under a budget, in run folders of version 2


def model_settings(stored: Mapping[str, Any], path: AnyPath) -> Config:
    """Checks and migrates the settings of a saved or a converted model, which were read from `path`."""
    return from_flat_dict(_as_of_today(stored, path), path)


def run_settings(stored: Mapping[str, Any], path: AnyPath) -> Config:
    values = _as_of_today(stored, path)
    one_seed = {"data.seed": values.get("seed", 0)}  # in version 1, it also drew from the data
    return from_flat_dict(one_seed | _IN_OLDER_RUNS | values, path)


def with_todays_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for key, value in values.items() if (name := RENAMED.get(key, key))}


def _as_of_today(stored: Mapping[str, Any], path: AnyPath) -> dict[str, Any]:
    values = with_todays_keys(dict(flatten(stored)))
    if values.get("train.minutes") and values.get("train.steps") == _UNPLANNED_STEPS:
        values["train.steps"] = None
    if values.get("model.custom") and values.get("model.positions") == "rotary":
        values.setdefault("model.rotate_in_project", True)  # as it was before that key, and as such classes learned
    if "data.model_codes" not in values and (target := values.get("data.target_lang")):
        values["data.model_codes"] = _earlier_codes(values.get("data.source_lang"), target, path.parent) or None
    return values


def _earlier_codes(source: str | None, target: str, folder: AnyPath) -> list[str]:
    """A fine-tune keeps the prefix, token or tag that it learned with, even where its language now finds another."""
    try:
        vocabulary = json.loads(read_bytes(folder / VOCABULARY))
        framing = Framing(**vocabulary.get("framing", {}))
        tags = [piece[2:-2] for piece in vocabulary["pieces"] if TAG.fullmatch(piece)]
    except (FileNotFoundError, ValueError, KeyError):  # no published model, or damage that its tokenizer will report
        return []
    targets = framing.targets(_earlier_match(source, framing.sources) or ANY) or tags
    return [
        f"{language}={code or ''}"
        for language, codes in ((source, framing.sources), (target, targets))
        if (code := _earlier_match(language, codes)) != matching(language, codes)
    ]


def _earlier_match(wanted: str | None, codes: Iterable[str]) -> str | None:
    """Matches a language as `matching` did up to version 3 of a run folder and version 2 of a saved model."""
    from babel.core import get_global

    if not wanted:
        return None

    def language_of(code: str) -> str:
        language = primary_language(code)
        alias = get_global("language_aliases").get(language, language)
        return language if len(language) <= 2 else primary_language(alias)

    def merit(code: str) -> tuple[bool, bool, int]:
        ours, theirs = (variety(x, x.lower().replace("_", "-").split("-")[1:]) for x in (wanted, code))
        return ours == theirs, bool(ours and theirs and ours.script == theirs.script), -len(code)

    same = [code for code in codes if language_of(code) == language_of(wanted)]
    return wanted if wanted in same else max(same, key=merit, default=None)
