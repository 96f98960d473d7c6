"""Brings the settings of an earlier format's run to today's, with the values that make it the run that it was."""

from typing import Any

_ADDED_IN_VERSION_3 = {"is_translation": True, "drop_wrong_language": False, "tsv_quotes_are_text": True}

# Version 1 did not record which settings the user gave. One that has today's value, or this one, was not given.
_VERSION_1_DEFAULTS = {"data.drop_copies": False, "data.drop_overlap": False, "train.valid_beam_size": 1}
_MULTI30K = {"train.steps": 3600, "train.weight_decay": 0.1, "train.valid_every": 900, "train.checkpoint_every": 450}
_VERSION_1_PRESETS: dict[str, dict[str, Any]] = {
    "multi30k": _MULTI30K,
    "multi30k_best": {"train.weight_decay": 0.1},
    "multi30k_ablation": {"train.valid_beam_size": 4},
    "small": {
        "tokenizer.split_digits": False,
        "train.fit": False,
        "train.steps": 50_000,
        "train.schedule": "inverse_sqrt",
        "train.augment": 0.0,
        "train.valid_every": 500,
        "train.patience": 5,
    },
}


def run_settings_as_of_today(settings: dict[str, Any]) -> dict[str, Any]:
    one_seed = {"seed": settings.get("seed", 0)}  # in version 1, it also drew from the data
    return settings | {"data": one_seed | _ADDED_IN_VERSION_3 | settings.get("data", {})}


def left_to_version_1(presets: tuple[str, ...]) -> dict[str, Any]:
    """The values that these presets gave then, where they give others today."""
    values: dict[str, Any] = dict(_VERSION_1_DEFAULTS)
    for preset in presets:
        values |= _VERSION_1_PRESETS.get(preset, {})
    return values
