"""What a MODEL stands for: a saved model, a run, a published model in a folder, or a name on the hub.

Only reading weights needs JAX, so that is imported late.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from attn_jax.errors import UserError
from attn_jax.files.paths import AnyPath, Name
from attn_jax.interop.hub import fetched, is_hub_name
from attn_jax.interop.their_files import Theirs
from attn_jax.storage.model_files import model_path
from attn_jax.storage.run_folder import stored_settings

if TYPE_CHECKING:
    from attn_jax.storage.saved_model import SavedModel


def locate(name: Name) -> AnyPath:
    """Its folder. A model on the hub is downloaded."""
    return fetched(str(name), _check_it_can_run) if is_hub_name(name) else model_path(name)


def is_published(name: Any) -> bool:
    """Whether it is in Hugging Face's layout, here or on the hub."""
    if is_hub_name(name):
        return True
    path = model_path(name)
    return isinstance(path, Path) and (path / "config.json").is_file() and stored_settings(path) is None


def open_model(name: Name, checkpoint: str | int | None = None, factory: Any = None) -> "SavedModel":
    """With no devices. `factory` makes the user's own model, if any."""
    from attn_jax.core.model.transformer import Transformer
    from attn_jax.interop.published import read_published
    from attn_jax.storage.weights import read_any

    if not is_published(name):
        return read_any(name, checkpoint, factory or Transformer)
    if checkpoint is not None:
        raise UserError(f"{name} is a published model, with one set of weights. Leave out the checkpoint.")
    shown = str(name) if is_hub_name(name) else Path(name).resolve().name
    return read_published(Path(locate(name)), shown, factory or Transformer)


def _check_it_can_run(folder: Path) -> None:
    from attn_jax.interop.published import checked_architecture

    checked_architecture(Theirs(folder))
