"""From a path to a `Translator`."""

import dataclasses
import os
from collections.abc import Sequence

from attn_jax.config.loading import override
from attn_jax.config.schema import RuntimeConfig
from attn_jax.devices import choose_runtime
from attn_jax.errors import UserError
from attn_jax.files import as_path
from attn_jax.model.transformer import ModelFactory, Transformer, param_shapes
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.saved_model import MANIFEST, SavedModel, build_model, read_model
from attn_jax.translation.translator import Translator

Name = str | os.PathLike[str]


def load(
    path: Name | Sequence[Name], *overrides: str, checkpoint: str | int | None = None, model: ModelFactory = Transformer
) -> Translator:
    """Opens a saved model, or a run folder: the model that the run ended with, or else its best checkpoint so far.

    A list of them is an ensemble, with the search settings of the first. They must share their tokenizer.
    `checkpoint` picks a run's "best", "last" or "average" weights, or a step. `model` is the one that was given to
    `train`, if any. `overrides` are `decode.*` and `runtime.*` settings, written as on the command line:

        attn_jax.load("runs/demo", "decode.beam_size=8").translate(["The child sees a dog."])
    """
    if not (names := [path] if isinstance(path, str | os.PathLike) else list(path)):
        raise UserError("the list of models is empty. Give one or more.")
    saved, *others = members = [read_any(name, checkpoint, model) for name in names]
    for name, other in zip(names[1:], others, strict=True):
        if other.tokenizer.fingerprint != saved.tokenizer.fingerprint:
            raise UserError(
                f"{name} has another vocabulary than {names[0]}. Train an ensemble with one tokenizer.model."
            )
    config = override(saved.config, overrides, allowed=("decode.", "runtime."))
    runtimes = [choose_runtime(config.runtime, member.config.model) for member in members]
    runtime = runtimes[0] if len(set(runtimes)) == 1 else dataclasses.replace(runtimes[0], attention="plain")
    origin = f"an ensemble of {len(members)} models" if others else saved.origin
    return Translator(dataclasses.replace(saved, config=config, origin=origin), runtime, others)


def read_checkpoint(run: RunFolder, which: str, factory: ModelFactory = Transformer) -> SavedModel:
    """The model that some of a run's weights make."""
    if not run.has_checkpoint:
        raise UserError(f"{run.path} has no checkpoint yet. Train it further, or wait for the first one.")
    from attn_jax.storage.checkpoints import read_weights  # Orbax is slow to import, and saved models do without it

    config, tokenizer = run.read().config, run.read_tokenizer()
    shapes = param_shapes(build_model(factory, config.model, tokenizer.vocab_size, run.path))
    params, origin = read_weights(run, which, shapes)
    # How the run did its arithmetic suited its own machine.
    return SavedModel(dataclasses.replace(config, runtime=RuntimeConfig()), tokenizer, params, origin, factory)


def read_any(name: Name, checkpoint: str | int | None = None, factory: ModelFactory = Transformer) -> SavedModel:
    """What `load` opens, with no devices."""
    run = RunFolder(path := as_path(name))
    if run.manifest.exists():
        if checkpoint is None and (run.model / MANIFEST).exists():
            return read_model(run.model, factory)
        return read_checkpoint(run, "best" if checkpoint is None else str(checkpoint), factory)
    if not (path / MANIFEST).exists():
        problem = "is neither a saved model nor a run folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Give the folder that training wrote to, or the model folder in it.")
    if checkpoint is not None:
        raise UserError(f"{path} is a saved model, with one set of weights. Give the run folder to pick a checkpoint.")
    return read_model(path, factory)
