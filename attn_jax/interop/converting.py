"""Writes a model as another kind of folder: what `attn-jax import`, `export` and `save` do."""

import logging
from pathlib import Path
from typing import Literal

from attn_jax.config.loading import override
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.errors import UserError
from attn_jax.files.paths import AnyPath, Name, as_path, entries
from attn_jax.files.writing import writing_folder
from attn_jax.interop.model_card import facts_of
from attn_jax.interop.opening import is_published, open_model
from attn_jax.interop.to_ctranslate2 import export_ctranslate2
from attn_jax.interop.to_huggingface import export_huggingface
from attn_jax.storage.saved_model import ready_to_write, with_settings, write_model
from attn_jax.text.directions import with_direction, with_languages

log = logging.getLogger(__name__)


def import_model(name: Name, output: Name, *, source_lang: str | None = None, target_lang: str | None = None) -> None:
    """Makes a saved model from a published one, on the Hugging Face hub or in a folder."""
    folder = _new_folder(output)
    if not is_published(name):
        raise UserError(f"{name} is no folder with a config.json. Give one, or a name such as google-t5/t5-small.")
    seq2seq = open_model(name)
    if seq2seq.tokenizer.framing.sources:
        config = with_direction(seq2seq.config, seq2seq.tokenizer, source_lang, target_lang)
    else:  # which only names its languages
        config = with_languages(seq2seq.config, source_lang, target_lang)
    write_model(folder, with_settings(seq2seq, config), card=facts_of(name))
    log.info("saved %s as %s", seq2seq.origin, folder)


def export(
    path: Name | Seq2Seq,
    output: Name,
    format: Literal["huggingface", "ctranslate2"],
    *,
    quantization: Literal["float32", "int8"] = "float32",
    checkpoint: str | int | None = None,
    model: ModelFactory = Transformer,
) -> None:
    """Writes a `Seq2Seq`, a saved model or a run as a folder that transformers or CTranslate2 runs without JAX."""
    if format not in ("huggingface", "ctranslate2"):
        raise UserError(f"the format should be huggingface or ctranslate2, but is {format}.")
    if quantization != "float32" and format != "ctranslate2":
        raise UserError(f"--quantization {quantization} is for --format ctranslate2. Leave it out.")
    folder = _new_folder(output)
    seq2seq = ready_to_write(path) if isinstance(path, Seq2Seq) else open_model(path, checkpoint, model)
    with writing_folder(folder, last="config.json") as partial:
        if format == "huggingface":
            export_huggingface(seq2seq, partial, {} if isinstance(path, Seq2Seq) else facts_of(path, seq2seq.origin))
        else:
            export_ctranslate2(seq2seq, partial, quantization)
    log.info("exported %s to %s", seq2seq.origin, folder)


def save_checkpoint(
    path: Name, output: Name, *overrides: str, checkpoint: str | int | None = None, model: ModelFactory = Transformer
) -> None:
    """Saves any checkpoint of a run, or an average, as a model that stands alone. `overrides` are `decode.*` words."""
    folder, seq2seq = _new_folder(output), open_model(path, checkpoint, model)
    config = override(seq2seq.config, overrides, allowed=("decode.",))
    write_model(folder, with_settings(seq2seq, config), card=facts_of(path, seq2seq.origin))
    log.info("saved %s as %s", seq2seq.origin, folder)


def _new_folder(name: Name) -> AnyPath:
    folder = as_path(name)
    if entries(folder) or (isinstance(folder, Path) and folder.is_file()):
        raise UserError(f"{folder} exists and is not empty. Give --output a new folder.")
    return folder
