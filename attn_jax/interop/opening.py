"""Opens a MODEL as a `Seq2Seq`: a saved model, a run, a published model in a folder, or a name on the hub.

Only reading weights needs JAX, so that is imported late.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attn_jax.config.loading import override
from attn_jax.errors import UserError
from attn_jax.files.manifests import read_manifest
from attn_jax.files.paths import AnyPath, Name, exists
from attn_jax.interop.hub import fetched, is_hub_name
from attn_jax.interop.their_files import Theirs
from attn_jax.storage.model_files import MANIFEST, MODEL_VERSION, model_path, read_tokenizer
from attn_jax.storage.run_folder import RunFolder, stored_settings
from attn_jax.text.directions import with_direction
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from attn_jax.core.model.transformer import ModelFactory
    from attn_jax.core.seq2seq import Seq2Seq


def pretrained(
    name: Name,
    *overrides: str,
    source_lang: str | None = None,
    target_lang: str | None = None,
    model: "ModelFactory | None" = None,
    checkpoint: str | int | None = None,
) -> "Seq2Seq":
    """Opens a model as one value, with its weights on JAX's default device.

        t5 = attn_jax.pretrained("google-t5/t5-small", target_lang="de")

    `name` is a name on the Hugging Face hub, a folder that transformers saved, a saved model or a run. The languages
    choose its prefix or language tokens. `overrides` are `decode.*` settings, such as "decode.beam_size=1". `model`
    is the one that was given to `train`, if any. `checkpoint` picks a run's "best", "last" or "average" weights, or a
    step; by default a run stands for the model that it ended with, or else for its best checkpoint so far.
    """
    import jax

    from attn_jax.storage.saved_model import with_settings

    found = open_model(name, checkpoint, model, overrides, source_lang, target_lang)
    found = with_settings(found, override(found.config, overrides, allowed=("decode.", "model.custom")))
    return found.replace(params=jax.device_put(found.params), origin=found.origin)


def open_model(
    name: Name,
    checkpoint: str | int | None = None,
    factory: Any = None,
    overrides: Sequence[str] = (),
    source_lang: str | None = None,
    target_lang: str | None = None,
) -> "Seq2Seq":
    """Opens a model, and leaves its weights on the host. Of `overrides`, only `model.custom` matters here."""
    from attn_jax.core.model.transformer import Transformer
    from attn_jax.interop.published import read_published
    from attn_jax.storage.own_classes import VouchedFor
    from attn_jax.storage.saved_model import with_settings
    from attn_jax.storage.weights import read_any

    factory = factory or Transformer
    factory = VouchedFor(factory) if any(str(word).startswith("model.custom=") for word in overrides) else factory
    if not is_published(name):
        found = read_any(name, checkpoint, factory)
    elif checkpoint is None:
        found = read_published(Path(locate(name)), _shown(name), factory)
    else:
        raise UserError(f"{name} is a published model, with one set of weights. Leave out the checkpoint.")
    return with_settings(found, with_direction(found.config, found.tokenizer, source_lang, target_lang))


def load_tokenizer(path: Name) -> Tokenizer:
    """Opens the tokenizer of any model that `pretrained` takes, set to no direction, or a SentencePiece model."""
    if is_published(path):
        from attn_jax.interop.published import checked_architecture

        theirs = Theirs(Path(locate(path)))
        return checked_architecture(theirs)[0].tokenizer(theirs)
    folder = model_path(path)
    if exists(RunFolder(folder).manifest):
        return RunFolder(folder).read_tokenizer()
    if exists(folder / MANIFEST):
        return read_tokenizer(folder, read_manifest(folder / MANIFEST, MODEL_VERSION, ("tokenizer",))["tokenizer"])
    if folder.is_dir():
        raise UserError(f"{folder} is neither a model nor a run folder. Give one, or a SentencePiece model.")
    return SentencePieceTokenizer.read(folder)


def locate(name: Name) -> AnyPath:
    """Returns a model's folder. A model on the hub is downloaded."""
    return fetched(str(name), _check_it_can_run) if is_hub_name(name) else model_path(name)


def is_published(name: Any) -> bool:
    """Returns whether a model is in Hugging Face's layout, here or on the hub."""
    if is_hub_name(name):
        return True
    path = model_path(name)
    return isinstance(path, Path) and (path / "config.json").is_file() and stored_settings(path) is None


def _shown(name: Name) -> str:
    return str(name) if is_hub_name(name) else Path(name).resolve().name


def _check_it_can_run(folder: Path) -> None:
    from attn_jax.interop.published import checked_architecture

    checked_architecture(Theirs(folder))
