"""Guards a fine-tune on few summaries against overfitting, which would set in after two or three epochs."""

import logging

from attn_jax.batches.training_data import TrainingData
from attn_jax.config.loading import sources_of, with_values
from attn_jax.config.schema import Config

log = logging.getLogger(__name__)

_FEW_PAIRS = 5000
_R_DROP = 2.0


def suited_to_few_pairs(data: TrainingData) -> Config:
    """Turns R-Drop on. The batch is halved, so that its two passes take about the time and memory of one."""
    config, given, pairs = data.config, sources_of(data.config).given, int(data.text.kept.sum())
    train, is_the_usual_loss = config.train, not (config.train.custom_loss or config.custom)
    may_choose = train.init_from and config.model.dropout and is_the_usual_loss and "train.r_drop" not in given
    if not may_choose or pairs > _FEW_PAIRS or not all(data.are_summaries()):
        return config
    values = {"train.r_drop": _R_DROP, "train.batch_tokens": train.batch_tokens // 2}
    values = {key: value for key, value in values.items() if key not in given}
    words = " ".join(f"{key}={value:g}" for key, value in values.items())
    log.info("a model soon overfits %s summaries, so R-Drop is on (%s)", f"{pairs:,}", words)
    return with_values(config, values)
