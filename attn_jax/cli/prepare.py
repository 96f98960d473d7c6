"""`attn-jax prepare`"""

import logging
from typing import TYPE_CHECKING

from attn_jax.cli.common import ConfigName, Overrides
from attn_jax.files import cache_root

if TYPE_CHECKING:
    from attn_jax.config.schema import Config
    from attn_jax.training.preparation import TrainingData

log = logging.getLogger(__name__)


def prepare(config: ConfigName, overrides: Overrides = None) -> None:
    """Do a run's data work ahead of it: download, check, learn the tokenizer and tokenise."""
    from attn_jax.config.loading import load_config

    settings = load_config(config, *overrides or [])
    prepared(settings).log_report()
    log.info("the data is ready in %s", cache_root(settings.data.cache_dir))


def prepared(config: "Config") -> "TrainingData":
    from attn_jax.data.selection import select
    from attn_jax.training.preparation import check_settings, choose_tokenizer, own_tokenizer, tokenize

    given = own_tokenizer(config)
    if config.train.init_from:
        from attn_jax.training.fine_tuning import starting_point  # the only part that needs JAX

        config, parent = starting_point(config, None)
        given = parent.tokenizer if parent else None
    check_settings(config)
    text = select(config.data, config.seed)
    return tokenize(text, choose_tokenizer(config, text, given))
