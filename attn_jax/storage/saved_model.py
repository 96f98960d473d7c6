"""A saved model: a folder that stands alone, and from which no code is run."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.config.loading import as_dict, with_values
from attn_jax.config.schema import Config, ModelConfig
from attn_jax.core.model.inspection import changed_field, custom_fields, custom_parts, param_shapes
from attn_jax.core.model.transformer import ModelFactory, Params, Transformer
from attn_jax.errors import UserError
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.files.paths import AnyPath, read_bytes
from attn_jax.files.retrying import retried
from attn_jax.files.writing import writing_folder
from attn_jax.storage.migrations import model_settings
from attn_jax.storage.model_files import MANIFEST, MODEL_VERSION, WEIGHTS, read_tokenizer
from attn_jax.text.tokenizer import Tokenizer

_DATA_KEYS = ("source_lang", "target_lang", "model_codes", "is_translation", "max_length", "tokenized")


@dataclass(frozen=True)
class SavedModel:
    config: Config
    tokenizer: Tokenizer
    model: Transformer
    params: Params
    origin: str  # which weights of the run these are, in words


@dataclass(frozen=True)
class VouchedFor:
    """A factory whose classes may differ from those on record, as the user has given `model.custom`."""

    factory: ModelFactory

    def __call__(self, config: ModelConfig, vocab_size: int) -> Any:
        return None if isinstance(self.factory, Transformer) else self.factory(config, vocab_size)


def build_model(factory: ModelFactory, config: ModelConfig, vocab_size: int, name: object) -> Transformer:
    """The model for the weights or settings called `name`. If those need the user's own modules, `factory` must make
    the same ones, unless it is `VouchedFor`."""
    model = None if isinstance(factory, Transformer) else factory(config, vocab_size)
    if not isinstance(model, Transformer):
        raise UserError(
            "`model` should make a Transformer from its settings and its vocabulary's size, as does "
            "functools.partial(attn_jax.Transformer, feed_forward_cls=...)."
        )
    if not config.custom:
        return model
    if (parts := custom_parts(model)) is None:
        raise UserError(
            f"{name} has model.custom={config.custom}, which is not part of attn-jax. "
            "Name that model with --model MODULE:FACTORY or, from Python, pass it as model=..."
        )
    change = (
        changed_field(config.custom_fields, custom_fields(model)) if parts == config.custom else (config.custom, parts)
    )
    if change and not isinstance(factory, VouchedFor):
        raise UserError(
            f"{name} was trained with {change[0]}, not {change[1]}. Give the model that it was trained with or, "
            f"if the change is meant, add model.custom={config.custom}."
        )
    return model


def with_custom_parts(config: Config, model: Transformer) -> Config:
    """Notes in the settings what of `model` is the user's own, unless they say so themselves."""
    if not (parts := custom_parts(model)):
        return config
    fields = config.model.custom_fields or custom_fields(model) or None
    return with_values(config, {"model.custom": config.model.custom or parts, "model.custom_fields": fields})


def with_own_runtime(config: Config, model: Transformer) -> Config:
    """Where the settings say "auto", what the user's factory chose holds if it can run."""
    own, sizes = {}, model.config
    if config.runtime.precision == "auto" and np.dtype(model.dtype).name == "bfloat16":
        own["runtime.precision"] = "bfloat16"
    can_fuse = sizes.key_size == sizes.value_size and not sizes.attention_dropout
    if config.runtime.attention == "auto" and (model.backend == "plain" or (model.backend == "xla" and can_fuse)):
        own["runtime.attention"] = model.backend
    return with_values(config, own) if own else config


@retried
def write_model(folder: AnyPath, saved: SavedModel, *, step: int | None = None) -> None:
    """Of the settings, it keeps those that translating needs. `step` is how far the run that it ends had come."""
    everything = as_dict(saved.config)
    settings = {
        "data": {key: everything["data"][key] for key in _DATA_KEYS},
        "model": everything["model"],
        "decode": everything["decode"],
    }
    with writing_folder(folder, last=MANIFEST) as partial:
        for name, file in saved.tokenizer.files.items():
            (partial / name).write_bytes(file)
        weights = flatten_dict(saved.params, sep="/")
        np.savez(partial / WEIGHTS, **weights)
        content = {
            "settings": settings,
            "origin": saved.origin,
            "step": step,
            "weights": weights_fingerprint(weights),
            "tokenizer": saved.tokenizer.fingerprint,
        }
        write_manifest(partial / MANIFEST, MODEL_VERSION, content)


def read_model(folder: AnyPath, factory: ModelFactory = Transformer) -> SavedModel:
    manifest = read_manifest(folder / MANIFEST, MODEL_VERSION, ("settings", "origin", "tokenizer"))
    config = model_settings(manifest["settings"], folder / MANIFEST)
    tokenizer = read_tokenizer(folder, manifest["tokenizer"])
    model = build_model(factory, config.model, tokenizer.vocab_size, folder)
    params = _read_weights(folder / WEIGHTS, model, manifest.get("weights"))  # the first release kept no fingerprint
    return SavedModel(config, tokenizer, model, params, manifest["origin"])


def saved_at_step(folder: AnyPath) -> int | None:
    return read_manifest(folder / MANIFEST, MODEL_VERSION, ()).get("step")


def _read_weights(path: AnyPath, model: Transformer, fingerprint: int | None) -> Params:
    try:
        with np.load(io.BytesIO(read_bytes(path)), allow_pickle=False) as archive:
            weights = dict(archive)
    except UserError:
        raise
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{path} is missing or damaged. Copy the model's folder again, whole.") from None
    if wrong := misfits(weights, model):
        if parts := custom_parts(model):
            raise UserError(f"{path} does not fit {parts}, at {wrong[0]}. Pass the model that it was trained with.")
        raise UserError(f"{path} does not fit the settings in {MANIFEST}, at {wrong[0]}. Put the original files back.")
    if fingerprint is not None and weights_fingerprint(weights) != fingerprint:
        raise UserError(
            f"{path} does not match {MANIFEST}: these are not the weights that it was saved with. Put the original "
            'back or, if you have changed them on purpose, delete the "weights" line there.'
        )
    return unflatten_dict(weights, sep="/")


def misfits(weights: Mapping[str, np.ndarray], model: Transformer) -> list[str]:
    """The names of the weights that are missing, left over or of another shape."""
    found = {name: array.shape for name, array in weights.items()}
    expected = {name: array.shape for name, array in flatten_dict(param_shapes(model), sep="/").items()}
    return sorted(name for name in found | expected if found.get(name) != expected.get(name))


def weights_fingerprint(params: Params) -> int:
    total, weights = 0, flatten_dict(params, sep="/")
    for name in sorted(weights):
        total = zlib.crc32(np.ascontiguousarray(weights[name]).data, total)
    return total
