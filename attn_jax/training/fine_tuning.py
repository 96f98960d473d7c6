"""`train.init_from`: a run that starts from another model's weights, tokenizer and settings."""

from typing import Any

from attn_jax.config.loading import as_flat_dict, with_values
from attn_jax.config.schema import Config
from attn_jax.errors import UserError
from attn_jax.model.transformer import ModelFactory, Transformer
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.saved_model import SavedModel
from attn_jax.translation.loading import read_any

_INHERITED = ("model.", "decode.", "data.source_lang", "data.target_lang")
_OWN = ("model.dropout", "model.attention_dropout", "model.activation_dropout", "model.custom", "decode.split_above")


def starting_point(
    config: Config, run: RunFolder | None, factory: ModelFactory = Transformer
) -> tuple[Config, SavedModel | None]:
    """The settings with what they inherit filled in, and the model to start from, unless the run has passed that."""
    if not config.train.init_from:
        return config, None
    if run and run.has_checkpoint:  # so the original need not exist any more
        return _inherit(config, run.read().config, config.train.init_from), None
    if config.tokenizer.model:
        raise UserError("train.init_from brings its own tokenizer. Set tokenizer.model=null.")
    start = read_any(config.train.init_from, factory=factory)
    return _inherit(config, start.config, config.train.init_from), start


def _inherit(config: Config, parent: Config, name: str) -> Config:
    """A setting that is at its default takes the parent's value."""
    ours, theirs, defaults = map(as_flat_dict, (config, parent, Config()))
    values: dict[str, Any] = {"data.max_length": min(config.data.max_length, parent.model.position_limit)}
    for key in (key for key in ours if key.startswith(_INHERITED) and key not in _OWN):
        if ours[key] == defaults[key]:
            values[key] = theirs[key]
        elif key.startswith("model.") and ours[key] != theirs[key]:
            raise UserError(
                f"{name} has {key}={theirs[key]}, not {ours[key]}. Use the finetune preset, which sets none."
            )
    return with_values(config, values)
