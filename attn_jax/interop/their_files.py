"""The files of a model in Hugging Face's layout. No code in them is run."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from attn_jax.errors import UserError

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # each may be in shards, which NAME.index.json lists
_AGAIN = "Fetch or save the model again."

Tensors = dict[str, np.ndarray]


class Theirs(dict[str, Any]):
    """A folder's config.json, where a missing key is the user's error."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "config.json"
        super().__init__(read_json(self.path))

    def __missing__(self, key: str) -> Any:
        raise UserError(f"{self.path} lacks {key}. Save the model again with transformers.")

    def refusal(self, key: str, why: str) -> UserError:
        return UserError(f"{self.path} has {key}={self.get(key)}, but {why}. Give another model.")

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the folder lacks that file."""
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    @property
    def search(self) -> dict[str, Any]:
        """Older models have their generation settings in config.json."""
        return self | self.json("generation_config.json")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(content := json.loads(read_file(path)), dict):
            return content
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        pass
    raise UserError(f"{path} is damaged. {_AGAIN}")


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is missing. Give a folder with both the model and its tokenizer.")
    return path.read_bytes()


def weight_files(folder: Path) -> list[Path]:
    """Those that the folder has or, by its index, should have."""
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = read_json(index).get("weight_map")
            if not (isinstance(shards, dict) and all(re.fullmatch(r"\w[\w.-]*", str(x)) for x in shards.values())):
                raise UserError(f"{index} is damaged, or names files in another folder. {_AGAIN}")
            return [folder / shard for shard in sorted(set(shards.values()))]
    return []


def read_tensors(folder: Path) -> Tensors:
    """As float32."""
    from attn_jax.interop.torch_files import read_torch_file  # it brings NumPy's bfloat16, which is slow to import

    if not (files := weight_files(folder)):
        raise UserError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}. Save the model with transformers.")
    tensors: Tensors = {}
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing. {_AGAIN}")
        tensors |= read_torch_file(file) if file.suffix == ".bin" else _read_safetensors(file)
    return tensors


def _read_safetensors(path: Path) -> Tensors:
    import safetensors

    try:  # not mapped, as those pages would count beside the arrays
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            return {key: file.get_tensor(key).astype(np.float32, copy=False) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, or its numbers are quantised. {_AGAIN}") from None
