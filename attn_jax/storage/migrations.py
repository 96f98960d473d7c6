"""The one way from stored settings to today's schema: those of runs, saved models and converted models alike.

A new key needs nothing here, unless its default would change a run that began without it.
"""

from collections.abc import Mapping
from typing import Any

from attn_jax.config.loading import flatten, from_flat_dict
from attn_jax.config.schema import Config

# A stored key that the schema no longer has, with its name of today, or None if it is gone.
RENAMED: dict[str, str | None] = {}
# What a run did before it could store these keys.
_IN_OLDER_RUNS = {"data.is_translation": True, "data.drop_wrong_language": False, "data.tsv_quotes_are_text": True}
_UNPLANNED_STEPS = 10**9  # stood for null under a budget, in run folders of version 2


def model_settings(stored: Mapping[str, Any], path: object) -> Config:
    """Of a saved or a converted model, from the file `path`."""
    return from_flat_dict(_as_of_today(stored), path)


def run_settings(stored: Mapping[str, Any], path: object) -> Config:
    values = _as_of_today(stored)
    one_seed = {"data.seed": values.get("seed", 0)}  # in version 1, it also drew from the data
    return from_flat_dict(one_seed | _IN_OLDER_RUNS | values, path)


def with_todays_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for key, value in values.items() if (name := RENAMED.get(key, key))}


def _as_of_today(stored: Mapping[str, Any]) -> dict[str, Any]:
    values = with_todays_keys(dict(flatten(stored)))
    if values.get("train.minutes") and values.get("train.steps") == _UNPLANNED_STEPS:
        values["train.steps"] = None
    if values.get("model.custom") and values.get("model.positions") == "rotary":
        values.setdefault("model.rotate_in_project", True)  # as it was before that key, and as such classes learned
    return values
