"""Reads a model in Hugging Face's layout, by way of its family."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from attn_jax.config.loading import from_flat_dict
from attn_jax.config.schema import Config, DataConfig
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.inspection import forward_flops
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.devices.accelerators import start_back_ends
from attn_jax.devices.machine import usable_memory
from attn_jax.errors import UserError
from attn_jax.interop.exporting import settings_of_an_export
from attn_jax.interop.families import bart, m2m100, marian, t5
from attn_jax.interop.generation import search_settings
from attn_jax.interop.links import OUTPUT, OUTPUT_BIAS, as_ours
from attn_jax.interop.tensors import Tensors, read_tensors
from attn_jax.interop.their_files import WEIGHT_FILES, Theirs, check_no_adapter
from attn_jax.storage.own_classes import build_model, custom_parts
from attn_jax.storage.saved_model import make_seq2seq, misfits
from attn_jax.text.tokenizer import Tokenizer

FAMILIES: dict[str, Any] = {"t5": t5, "mt5": t5, "bart": bart, "m2m_100": m2m100, "marian": marian, "pegasus": marian}
_COPIES_IN_MEMORY = 1.5  # of the weights, at the least, while they are read and run


def read_published(folder: Path, name: str, factory: ModelFactory = Transformer) -> Seq2Seq:
    start_back_ends()
    theirs = Theirs(folder)
    family, sizes = checked_architecture(theirs)
    check_no_adapter(folder)
    tokenizer, settings = family.tokenizer(theirs), search_settings(theirs)
    tensors = _with_one_embedding(read_tensors(folder), family.PREFIX, name)
    if family is marian:
        settings |= marian.own_settings(theirs, tensors, sizes, name)
    for code, index in tokenizer.framing.language_ids.items():  # a model that was tuned for one language forces it
        if index == theirs.search.get("forced_bos_token_id"):
            settings["data.target_lang"] = code
    settings |= settings_of_an_export(theirs)
    by_the_tensors = {"tie_output": OUTPUT not in tensors, "output_bias": bool(np.any(tensors.get(OUTPUT_BIAS)))}
    config = _config(dataclasses.asdict(sizes) | by_the_tensors, settings, theirs)

    ours = Transformer(config.model, tokenizer.vocab_size)
    params = as_ours(tensors, family.links(config.model), ours, name)
    model = build_model(factory, config, tokenizer.vocab_size, name)
    if custom_parts(model) and (wrong := misfits(flatten_dict(params, sep="/"), model)):
        raise UserError(
            f"{name} does not fit {custom_parts(model)}, at {wrong[0]}. Give a model with the same weights."
        )
    return make_seq2seq(config, tokenizer, model, params, f"the weights of {name}")


def checked_architecture(theirs: Theirs) -> tuple[Any, ModelConfig]:
    """Returns a model's family and sizes from config.json. It refuses one of another kind, or one that is too large."""
    if str(theirs.get("model_type")) not in FAMILIES:
        raise theirs.refusal("model_type", "attn-jax runs the families of T5, BART, M2M-100 or NLLB, and Marian")
    if not all(re.search("(Generation|(?<!Encoder)Model)$", str(x)) for x in theirs.get("architectures") or ()):
        raise theirs.refusal("architectures", "attn-jax runs models that turn one text into another")
    if theirs.get("quantization_config"):
        raise theirs.refusal("quantization_config", "attn-jax reads weights that are not quantised")
    if theirs.get("auto_map"):
        raise theirs.refusal("auto_map", "attn-jax runs no code that comes with a model")
    if theirs.get("transformers_weights"):
        raise theirs.refusal("transformers_weights", f"attn-jax reads {' or '.join(WEIGHT_FILES)}")
    family, vocab_size = FAMILIES[theirs["model_type"]], theirs["vocab_size"]
    sizes = _config(family.model_settings(theirs), {}, theirs).model
    if not isinstance(vocab_size, int) or sizes.start_id not in range(vocab_size):
        raise theirs.refusal("decoder_start_token_id", f"vocab_size={vocab_size} has no such id")
    parameters = forward_flops(sizes, vocab_size, 1, 1) / 2
    if (needed := 4 * _COPIES_IN_MEMORY * parameters) > (memory := usable_memory()):
        raise UserError(
            f"this model has {parameters / 1e9:,.1f} billion weights and needs {needed / 1e9:,.0f} GB of memory or "
            f"more, but there are {memory / 1e9:,.0f} GB here. Choose a smaller model, or a larger machine."
        )
    return family, sizes


def family_of(tokenizer: Tokenizer) -> Any:
    """Returns the family of a model or of its parent. It is None for our own, and for Marian, which is like them."""
    return FAMILIES.get(tokenizer.originals.get("config.json", {}).get("model_type"))


def _config(model: dict[str, Any], others: dict[str, Any], theirs: Theirs) -> Config:
    settings = {f"model.{key}": value for key, value in model.items()} | others
    if model.get("positions") == "learned" and isinstance(positions := model["max_positions"], int):
        settings["data.max_length"] = min(positions, DataConfig().max_length)
    return from_flat_dict(settings, theirs.path)


def _with_one_embedding(tensors: Tensors, prefix: str, name: str) -> Tensors:
    """Keeps one copy of the embedding matrix, which may have several names, and an output matrix that differs."""
    tensors = {key if key.startswith((prefix, OUTPUT, OUTPUT_BIAS)) else prefix + key: x for key, x in tensors.items()}
    names = [f"{prefix}{key}.weight" for key in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")]
    if not (present := [key for key in (*names, OUTPUT) if key in tensors]):
        return tensors
    first, *copies = present
    tensors[names[0]] = embedding = tensors.pop(first)
    for key in copies:
        if tensors[key] is embedding:
            del tensors[key]
        elif key != OUTPUT:
            raise UserError(f"{name}: {key} differs from {first}. Give a model whose two sides share their embeddings.")
    return tensors
