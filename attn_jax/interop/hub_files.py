"""The files of a Hugging Face model, in a folder or on the hub. No code in them is run."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from attn_jax.errors import UserError, require
from attn_jax.interop.torch_files import read_torch_file


def model_folder(name: str, patterns: list[str]) -> Path:
    """`name` itself if it is a folder, or else where the hub's files that match `patterns` were downloaded to."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or folder.parent.is_dir():
        raise UserError(f"{name} is not a folder. Give one, or a name on the hub such as Helsinki-NLP/opus-mt-en-de.")
    hub = require("huggingface_hub", "a model from the hub", "huggingface")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the HTTP library's own errors come through too, and differ by version
        raise UserError(
            f"cannot download {name} ({type(error).__name__}). Check the name and the network, or give a folder."
        ) from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        if isinstance(content := json.loads(read_file(path)), dict):
            return content
    except (json.JSONDecodeError, UnicodeError):
        pass
    raise UserError(f"{path} is damaged. Fetch or save the model again.")


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is missing. Give a folder with a Marian model and its tokenizer.")
    return path.read_bytes()


def read_tensors(name: str) -> dict[str, np.ndarray]:
    """As float32. A `.bin` is fetched only where there are no safetensors."""
    for pattern, read in (("model*.safetensors", _read_safetensors), ("pytorch_model*.bin", read_torch_file)):
        if files := sorted(model_folder(name, [pattern]).glob(pattern)):
            return {key: tensor for file in files for key, tensor in read(file).items()}
    raise UserError(f"{name} has neither model.safetensors nor pytorch_model.bin. Save it with transformers.")


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    safetensors = require("safetensors", f"reading {path.name}", "huggingface")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {key: file.get_tensor(key).astype(np.float32) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError:
        raise UserError(f"{path} is damaged. Fetch or save the model again.") from None
