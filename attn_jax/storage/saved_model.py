"""Reads and writes a `Seq2Seq` as a saved model: a folder that stands alone, and from which no code is run."""

import dataclasses
import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.config.loading import as_dict
from attn_jax.config.schema import Config, DataConfig
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import ModelFactory, Params, Transformer
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.corpus.own_settings import why_not_languages
from attn_jax.corpus.task import with_settings_for_the_task, with_task
from attn_jax.errors import UserError, explained
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.files.paths import AnyPath, Name, as_path, entries, exists, read_bytes
from attn_jax.files.retrying import retried
from attn_jax.files.writing import whole_folder, writing_folder
from attn_jax.storage.migrations import model_settings
from attn_jax.storage.model_files import FILES, MANIFEST, MODEL_VERSION, WEIGHTS, read_tokenizer
from attn_jax.storage.own_classes import build_model, custom_parts, with_custom_parts
from attn_jax.storage.run_folder import RunFolder
from attn_jax.text.directions import default_tag
from attn_jax.text.tokenizer import Tokenizer, framed_for

_DATA_KEYS: tuple[str, ...] = ("source_lang", "target_lang", "model_codes", "is_translation", "max_length", "tokenized")
_DATA_KEYS += ("prompt", "answer", "tasks", "noise_density")


def make_seq2seq(
    config: Config, tokenizer: Tokenizer, model: Transformer, params: Params, origin: str = Seq2Seq.origin
) -> Seq2Seq[Tokenizer, Config]:
    """Makes every `Seq2Seq`. It keeps the settings that a saved model has, and frames the tokenizer by them."""
    data = {key: getattr(config.data, key) for key in _DATA_KEYS}
    data["max_length"] = min(config.data.max_length, model.config.position_limit)
    if config.data.tasks and config.data.is_translation is False and not config.data.prompt:
        data |= {"prompt": config.data.tasks[0].prompt, "answer": config.data.tasks[0].answer}
    kept = Config(data=DataConfig(**data), model=model.config, decode=config.decode)
    if custom_parts(model):
        kept = with_custom_parts(
            dataclasses.replace(kept, custom=config.custom, custom_fields=config.custom_fields), model
        )
    tag = "" if kept.decode.plain else default_tag(tokenizer, kept)
    return Seq2Seq(model, params, framed_for(tokenizer, kept, tag), kept, _save_over, origin)


def with_settings(seq2seq: Seq2Seq, config: Config) -> Seq2Seq[Tokenizer, Config]:
    """Returns the same weights, with other languages or another search."""
    return make_seq2seq(config, seq2seq.tokenizer, seq2seq.model, seq2seq.params, seq2seq.origin)


def save(folder: Name, model: Transformer, params: Params, tokenizer: Tokenizer, config: Config) -> None:
    """Saves a model from its parts, as `Seq2Seq.save` does. `config` gives the languages and the search.

    attn_jax.save("runs/mine", model, state.weights, data.tokenizer, data.config)
    """
    _check_is_a_transformer(model)
    if config.data.is_translation is None:
        config = with_task(config, why_not_languages(config.data))
    params = params["params"] if isinstance(params, Mapping) and set(params) == {"params"} else params
    make_seq2seq(with_settings_for_the_task(config), tokenizer, model, params).save(folder)


def check_fits(seq2seq: Seq2Seq) -> None:
    """Refuses a value whose weights, model and tokenizer do not belong together, as after a wrong `replace`."""
    model, params, pieces = seq2seq.model, seq2seq.params, seq2seq.tokenizer.vocab_size
    _check_is_a_transformer(model)
    if model.vocab_size != pieces:
        raise UserError(
            f"the model has {model.vocab_size:,} ids, but the tokenizer has {pieces:,}. "
            "Make the model with tokenizer.vocab_size."
        )
    if not isinstance(params, Mapping):
        raise UserError(f"params should be the model's weights, such as state.weights, not a {type(params).__name__}.")
    if wrong := misfits(flatten_dict(params, sep="/"), model):
        raise UserError(
            f"params do not fit the model, at {wrong[0]}. Give the model that they were trained with, "
            "and weights without a device axis."
        )


def ready_to_write(seq2seq: Seq2Seq) -> Seq2Seq[Tokenizer, Config]:
    """Checks a caller's value, and fetches its weights from the devices as float32."""
    check_fits(seq2seq)
    weights = flatten_dict(jax.device_get(seq2seq.params), sep="/")
    weights = {name: np.asarray(x, np.float32) for name, x in weights.items()}
    if broken := [name for name, x in weights.items() if not np.isfinite(x).all()]:
        raise UserError(f"params are not finite, at {broken[0]}, so nothing is saved. Lower the learning rate.")
    config = dataclasses.replace(seq2seq.config, custom=None, custom_fields=None)  # its model may have been replaced
    return make_seq2seq(config, seq2seq.tokenizer, seq2seq.model, unflatten_dict(weights, sep="/"), seq2seq.origin)


@retried
def write_model(
    folder: AnyPath, seq2seq: Seq2Seq, *, step: int | None = None, card: dict[str, Any] | None = None
) -> None:
    """Writes the folder in one step. `step` is how far the run that this model ends had come, and `card` has the facts
    for a model card."""
    everything, weights = as_dict(seq2seq.config), flatten_dict(seq2seq.params, sep="/")
    data = {key: everything["data"][key] for key in _DATA_KEYS}
    content = {
        "settings": {"data": data, "model": everything["model"], "decode": everything["decode"]},
        "origin": seq2seq.origin,
        "step": step,
        "card": card,
        "weights": weights_fingerprint(weights),
        "tokenizer": seq2seq.tokenizer.fingerprint,
    }
    with writing_folder(folder, last=MANIFEST) as partial:
        for name, file in seq2seq.tokenizer.files.items():
            (partial / name).write_bytes(file)
        np.savez(partial / WEIGHTS, **weights)
        write_manifest(partial / MANIFEST, MODEL_VERSION, content)


def read_model(folder: AnyPath, factory: ModelFactory = Transformer) -> Seq2Seq[Tokenizer, Config]:
    manifest = read_manifest(folder / MANIFEST, MODEL_VERSION, ("settings", "origin", "tokenizer"))
    config = model_settings(manifest["settings"], folder / MANIFEST)
    tokenizer = read_tokenizer(folder, manifest["tokenizer"])
    model = build_model(factory, config, tokenizer.vocab_size, folder)
    weights = read_arrays(path := folder / WEIGHTS, "Copy the model's folder again, whole.")
    if wrong := misfits(weights, model):
        if parts := custom_parts(model):
            raise UserError(f"{path} does not fit {parts}, at {wrong[0]}. Pass the model that it was trained with.")
        raise UserError(f"{path} does not fit the settings in {MANIFEST}, at {wrong[0]}. Put the original files back.")
    if manifest.get("weights") not in (None, weights_fingerprint(weights)):  # version 1 has no fingerprint
        raise UserError(
            f"{path} does not match {MANIFEST}: these are not the weights that it was saved with. Put the original "
            'back or, if you have changed them on purpose, delete the "weights" line there.'
        )
    return make_seq2seq(config, tokenizer, model, unflatten_dict(weights, sep="/"), manifest["origin"])


def saved_at_step(folder: AnyPath) -> int | None:
    return read_manifest(folder / MANIFEST, MODEL_VERSION, ()).get("step")


def read_arrays(path: AnyPath, remedy: str) -> dict[str, np.ndarray]:
    """Reads an .npz file, and checks each array's checksum."""
    try:
        with np.load(io.BytesIO(read_bytes(path)), allow_pickle=False) as archive:
            return dict(archive)
    except UserError:
        raise
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{path} is missing or damaged. {remedy}") from None


def misfits(weights: Mapping[str, Any], model: Transformer) -> list[str]:
    """Returns the names of the weights that are missing, left over or of another shape."""
    found = {name: np.shape(array) for name, array in weights.items()}
    expected = {name: array.shape for name, array in flatten_dict(param_shapes(model), sep="/").items()}
    return sorted(name for name in found | expected if found.get(name) != expected.get(name))


def weights_fingerprint(params: Params) -> int:
    total, weights = 0, flatten_dict(params, sep="/")
    for name in sorted(weights):
        total = zlib.crc32(np.ascontiguousarray(weights[name]).data, total)
    return total


def _check_is_a_transformer(model: Any) -> None:
    if not isinstance(model, Transformer):
        raise UserError(
            f"a saved model is a Transformer, not a {type(model).__name__}. Store other weights with Orbax."
        )


def _save_over(seq2seq: Seq2Seq, name: Name) -> None:
    """Carries out `Seq2Seq.save`, which replaces nothing but another saved model."""
    folder = as_path(name)
    names, run = {entry.name for entry in entries(folder)}, RunFolder(folder.parent)
    is_a_model = exists(whole_folder(folder, MANIFEST) / MANIFEST) and names <= set(FILES)
    if (names and not is_a_model) or (isinstance(folder, Path) and folder.is_file()):
        raise UserError(f"{folder} holds something other than a saved model. Give a new or empty folder.")
    if folder == run.model and exists(run.manifest):
        raise UserError(f"{folder} belongs to the run in {run.path}. Give a new or empty folder.")
    try:
        write_model(folder, ready_to_write(seq2seq))
    except OSError as error:
        raise explained(error) from None
