"""`attn-jax import`, `export` and `save`, which write a model in another form."""

from typing import Annotated, Literal

import typer

import attn_jax
from attn_jax.cli.arguments import Checkpoint, Factory, Language, Model, Overrides
from attn_jax.cli.models import factory_named

Output = Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")]


def import_model(
    name: Annotated[str, typer.Argument(metavar="NAME_OR_DIR", help="Such as Helsinki-NLP/opus-mt-en-de.")],
    output: Output,
    source_lang: Language = None,
    target_lang: Language = None,
) -> None:
    """Make a saved model from a published one, on the Hugging Face hub or in a folder."""
    attn_jax.import_model(name, output, source_lang=source_lang, target_lang=target_lang)


def export(
    model: Model,
    format_name: Annotated[Literal["huggingface", "ctranslate2"], typer.Option("--format")],
    output: Output,
    quantization: Annotated[Literal["float32", "int8"], typer.Option(help="For ctranslate2.")] = "float32",
    checkpoint: Checkpoint = None,
    factory: Factory = None,
) -> None:
    """Write a model that transformers or CTranslate2 runs without JAX."""
    make = factory_named(factory)
    attn_jax.export(model, output, format_name, quantization=quantization, checkpoint=checkpoint, model=make)


def save(
    model: Model, output: Output, overrides: Overrides = None, checkpoint: Checkpoint = None, factory: Factory = None
) -> None:
    """Save any checkpoint of a run, or an average, as a model that stands alone."""
    attn_jax.save_checkpoint(model, output, *overrides or [], checkpoint=checkpoint, model=factory_named(factory))
