"""Which changes of settings a run can take when it is resumed."""

import logging
from typing import Any

from attn_jax.config.loading import CORPUS_KEYS, as_flat_dict, as_typed
from attn_jax.config.schema import Config
from attn_jax.errors import UserError
from attn_jax.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# The weights, the place in the data or the best score would mean something else if one of these changed.
_FIXED = (
    "seed",
    "model.",
    "tokenizer.",
    "data.source_lang",
    "data.target_lang",
    "data.hold_out",
    "data.max_length",
    "train.batch_tokens",
    "train.row_length",
    "train.subword_dropout",
    "train.optimizer",
    "train.ema_decay",
    "train.best_by",
)
# These may differ from start to start and from host to host. Of files, the fingerprints are compared instead.
LOCAL_KEYS = ("cluster.", *CORPUS_KEYS, "data.dir", "data.cache_dir", "tokenizer.model", "train.init_from")


def check_resumable(run: RunFolder, config: Config, fingerprints: dict[str, Any]) -> None:
    before = run.read()
    old, new = as_flat_dict(before.config), as_flat_dict(config)
    changed = [key for key in new if not key.startswith(LOCAL_KEYS) and old[key] != new[key]]
    remedy = "to resume it, or give the run a new folder."
    for key in changed:
        if key.startswith(_FIXED):
            was, now = as_typed(old[key]), as_typed(new[key])
            raise UserError(f"{run.path} was trained with {key}={was}, not {now}. Set it back {remedy}")
    for key, fingerprint in fingerprints.items():
        if fingerprint != before.fingerprints.get(key):
            raise UserError(f"{run.path} was trained with other data: {key} changed. Give the original {remedy}")

    for key in changed:
        log.info("%s changes from %s to %s", key, as_typed(old[key]), as_typed(new[key]))
    if "train.steps" in changed and config.train.schedule == "linear":
        log.warning("the linear schedule ends at train.steps, so the learning rate jumps to the new line")
