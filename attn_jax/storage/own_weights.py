"""For callers with a loop of their own: their weights become a saved model, and a stored tokenizer opens alone."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.corpus.task import why_not_languages, with_settings_for_the_task, with_task
from attn_jax.errors import UserError, explained
from attn_jax.files.manifests import read_manifest
from attn_jax.files.paths import AnyPath, Name, as_path, entries, exists
from attn_jax.files.writing import whole_folder
from attn_jax.storage import saved_model
from attn_jax.storage.model_files import FILES, MANIFEST, MODEL_VERSION, model_path, read_tokenizer
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.saved_model import SavedModel
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import Tokenizer


def save(folder: Name, model: Transformer, params: Params, tokenizer: Tokenizer, config: Config) -> None:
    """Writes a saved model, for `load`, the command line and the exports. It may replace one that is in `folder`.

    `config` gives the languages and the search. `params` may lie on any devices of this host, sharded or not.

        attn_jax.save("runs/mine", model, state.weights, data.tokenizer, data.config)
    """
    path = as_path(folder)
    _check_replaceable(path)
    if not isinstance(model, Transformer):
        raise UserError(
            f"a saved model is a Transformer, not a {type(model).__name__}. Store other weights with Orbax."
        )
    if model.vocab_size != tokenizer.vocab_size:
        raise UserError(
            f"the model has {model.vocab_size:,} ids, but the tokenizer has {tokenizer.vocab_size:,}. "
            "Make the model with tokenizer.vocab_size."
        )
    settings = {f"model.{key}": value for key, value in dataclasses.asdict(model.config).items()}
    settings |= {"model.custom": None, "model.custom_fields": None}
    settings["data.max_length"] = min(config.data.max_length, model.config.position_limit)
    if config.data.is_translation is None:
        config = with_task(config, why_not_languages(config.data))
    config = saved_model.with_custom_parts(with_values(with_settings_for_the_task(config), settings), model)
    saved = SavedModel(config, tokenizer, model, _checked(params, model), "weights saved from Python")
    try:
        saved_model.write_model(path, saved)
    except OSError as error:
        raise explained(error) from None


def load_tokenizer(path: Name) -> Tokenizer:
    """From a SentencePiece model, a saved model or a run folder."""
    folder = model_path(path)
    if exists(RunFolder(folder).manifest):
        return RunFolder(folder).read_tokenizer()
    if exists(folder / MANIFEST):
        manifest = read_manifest(folder / MANIFEST, MODEL_VERSION, ("tokenizer",))
        return read_tokenizer(folder, manifest["tokenizer"])
    if folder.is_dir():
        raise UserError(f"{folder} is neither a saved model nor a run folder. Give one, or a SentencePiece model.")
    return SentencePieceTokenizer.read(folder)


def _check_replaceable(folder: AnyPath) -> None:
    names = {entry.name for entry in entries(folder)}
    is_a_model = exists(whole_folder(folder, MANIFEST) / MANIFEST) and names <= set(FILES)
    if (names and not is_a_model) or (isinstance(folder, Path) and folder.is_file()):
        raise UserError(f"{folder} holds something other than a saved model. Give a new or empty folder.")
    if (
        isinstance(folder, Path)
        and folder == RunFolder(folder.parent).model
        and exists(RunFolder(folder.parent).manifest)
    ):
        raise UserError(f"{folder} belongs to the run in {folder.parent}. Give a new or empty folder.")


def _checked(params: Params, model: Transformer) -> Params:
    if not isinstance(params, Mapping):
        raise UserError(f"params should be the model's weights, such as state.weights, not a {type(params).__name__}.")
    params = params["params"] if set(params) == {"params"} else params
    weights = {name: np.asarray(x, np.float32) for name, x in flatten_dict(jax.device_get(params), sep="/").items()}
    if wrong := saved_model.misfits(weights, model):
        raise UserError(f"params do not fit the model, at {wrong[0]}. Give the model that they were trained with.")
    if broken := [name for name, x in weights.items() if not np.isfinite(x).all()]:
        raise UserError(f"params are not finite, at {broken[0]}, so nothing is saved. Lower the learning rate.")
    return unflatten_dict(weights, sep="/")
