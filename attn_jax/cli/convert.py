"""`attn-jax import`, `export` and `save`"""

import dataclasses
import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from attn_jax.cli.common import Checkpoint, Model, Overrides
from attn_jax.cli.factories import Factory, factory_named
from attn_jax.errors import UserError
from attn_jax.files import AnyPath, as_path, entries, writing_folder

log = logging.getLogger(__name__)

Output = Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")]
Language = Annotated[str | None, typer.Option(metavar="CODE", help="Default: what its tokenizer says.")]


def import_model(
    name: Annotated[str, typer.Argument(metavar="NAME_OR_DIR", help="Such as Helsinki-NLP/opus-mt-en-de.")],
    output: Output,
    source_lang: Language = None,
    target_lang: Language = None,
) -> None:
    """Make a saved model from a Marian (OPUS-MT) model on the Hugging Face hub or in a folder."""
    folder = _new_folder(output)
    from attn_jax.config.loading import with_values
    from attn_jax.devices.accelerators import start_back_ends
    from attn_jax.interop import from_huggingface
    from attn_jax.storage.saved_model import write_model

    start_back_ends()
    saved = from_huggingface.import_model(name)
    languages = {"data.source_lang": source_lang, "data.target_lang": target_lang}
    config = with_values(saved.config, {key: code for key, code in languages.items() if code})
    write_model(folder, dataclasses.replace(saved, config=config))
    log.info("saved %s as %s", saved.origin, folder)


def export(
    model: Model,
    format_name: Annotated[Literal["huggingface", "ctranslate2"], typer.Option("--format")],
    output: Output,
    quantization: Annotated[Literal["float32", "int8"], typer.Option(help="For ctranslate2.")] = "float32",
    checkpoint: Checkpoint = None,
    factory: Factory = None,
) -> None:
    """Write a model that transformers or CTranslate2 runs without JAX."""
    if quantization != "float32" and format_name != "ctranslate2":
        raise UserError(f"--quantization {quantization} is for --format ctranslate2. Leave it out.")
    folder = _new_folder(output)
    from attn_jax.interop.to_ctranslate2 import export_ctranslate2
    from attn_jax.interop.to_huggingface import export_huggingface
    from attn_jax.storage.saved_model import with_custom_parts
    from attn_jax.storage.weights import read_any

    saved = read_any(model, checkpoint, factory_named(factory))
    saved = dataclasses.replace(saved, config=with_custom_parts(saved.config, saved.model))
    with writing_folder(folder, last="config.json") as partial:
        if format_name == "huggingface":
            export_huggingface(saved, partial)
        else:
            export_ctranslate2(saved, partial, quantization)
    log.info("exported %s to %s", saved.origin, folder)


def save(
    model: Model, output: Output, overrides: Overrides = None, checkpoint: Checkpoint = None, factory: Factory = None
) -> None:
    """Save any checkpoint of a run, or an average, as a model that stands alone."""
    folder = _new_folder(output)
    from attn_jax.config.loading import override
    from attn_jax.storage.saved_model import with_custom_parts, write_model
    from attn_jax.storage.trained_on import past_of
    from attn_jax.storage.weights import read_any

    saved = read_any(model, checkpoint, factory_named(factory))
    config = with_custom_parts(override(saved.config, overrides or [], allowed=("decode.",)), saved.model)
    trained_on = past_of(model).trained_on
    write_model(folder, dataclasses.replace(saved, config=config), trained_on=trained_on if len(trained_on) else None)
    log.info("saved %s as %s", saved.origin, folder)


def _new_folder(name: str) -> AnyPath:
    folder = as_path(name)
    if entries(folder) or (isinstance(folder, Path) and folder.is_file()):
        raise UserError(f"{folder} exists and is not empty. Give --output a new folder.")
    return folder
