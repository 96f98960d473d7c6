"""Does a run's data work ahead of it."""

from typing import Any

from attn_jax.batches.training_data import TrainingData, prepare
from attn_jax.config.schema import Config


def prepare_run(config: Config, *, model: Any = None) -> TrainingData:
    """Fills the cache, as `attn-jax prepare` does. The result's `report()` and `clean_pairs()` are what `attn-jax
    corpus` shows. `model` is as in `train`."""
    if not config.train.init_from:
        return prepare(config)
    from attn_jax.training.plan.settings import settle  # the only part that needs JAX

    config, parent, *_ = settle(config, factory=model) if model else settle(config)
    return prepare(config, parent and parent.saved.tokenizer, parent and parent.past)
