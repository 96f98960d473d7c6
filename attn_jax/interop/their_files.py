"""Reads the files of a model in Hugging Face's layout. No code in them is run."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from attn_jax.errors import UserError

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # each may be in shards, which NAME.index.json lists
AGAIN = "Fetch or save the model again."


class Theirs(dict[str, Any]):
    """A published model's config.json, as a dict in which a missing key raises `UserError`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "config.json"
        super().__init__(read_json(self.path))

    def __missing__(self, key: str) -> Any:
        raise UserError(f"{self.path} lacks {key}. Save the model again with transformers.")

    def refusal(self, key: str, why: str) -> UserError:
        return UserError(f"{self.path} has {key}={self.get(key)}, but {why}. Give another model.")

    def json(self, name: str) -> dict[str, Any]:
        """Returns the content of another JSON file in the folder, or {} if there is no such file."""
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    @property
    def search_path(self) -> Path:
        """The file with the generation settings, which is config.json for older models."""
        return path if (path := self.folder / "generation_config.json").exists() else self.path

    @functools.cached_property
    def search(self) -> dict[str, Any]:
        """The generation settings, plus the special ids from config.json that they leave out."""
        ids = {key: self[key] for key in ("decoder_start_token_id", "eos_token_id") if key in self}
        return ids | {key: value for key, value in read_json(self.search_path).items() if value is not None}


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(content := json.loads(read_file(path)), dict):
            return content
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is damaged: it is no JSON from line {error.lineno} on. {AGAIN}") from None
    except (UnicodeError, RecursionError):
        pass
    raise UserError(f"{path} is damaged. {AGAIN}")


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is missing. Give a folder with both the model and its tokenizer.")
    return path.read_bytes()


def check_no_adapter(folder: Path) -> None:
    """Refuses a PEFT adapter beside the weights, which transformers would apply and we would not."""
    if (path := folder / "adapter_config.json").exists():
        raise UserError(
            f"{path} describes an adapter, which attn-jax does not apply. Merge it with PEFT's merge_and_unload, "
            "and save the result in a new folder."
        )


def weight_files(folder: Path) -> list[Path]:
    """Returns the weight files that the folder has or, according to its index, should have."""
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = read_json(index).get("weight_map")
            if not (isinstance(shards, dict) and all(re.fullmatch(r"\w[\w.-]*", str(x)) for x in shards.values())):
                raise UserError(f"{index} has no weight_map, or names files in another folder. {AGAIN}")
            return [folder / shard for shard in sorted(set(shards.values()))]
    return []
