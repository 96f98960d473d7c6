"""Writes that appear whole or not at all, and the cache that is built with them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from attn_jax.errors import UserError


def write_text(path: Path, text: str) -> None:
    """Replaces `path` in one move."""
    if path.exists() and not path.is_file():  # /dev/stdout and pipes are to be written to, not replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="\n")
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes `path`'s place if the block succeeds. The caller must be its only writer."""
    partial, old = (path.with_name(f".{path.name}{suffix}") for suffix in (".partial", ".old"))
    shutil.rmtree(partial, ignore_errors=True)  # a killed process may have left one
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.iterdir():
            _flush(file)
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_manifest(path: Path, version: int, content: dict[str, Any]) -> None:
    """Writes the JSON file that describes a stored format."""
    write_text(path, json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n")


def read_manifest(path: Path, version: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """Reads these `keys` of what `write_manifest` wrote, unless its format is newer than `version`."""
    try:
        content = json.loads(path.read_bytes())
        if (found := content["format_version"]) <= version:
            return {key: content[key] for key in keys}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or was not written by attn-jax. Restore it from a copy.") from None
    raise UserError(f"{path} has format version {found}, and this attn-jax reads up to {version}. Upgrade attn-jax.")


def cache_root() -> Path:
    return Path(os.environ.get("ATTN_JAX_CACHE") or platformdirs.user_cache_dir("attn-jax"))


def cached(kind: str, inputs: list[Any], build: Callable[[Path], None]) -> Path:
    """The cache's folder for these `inputs`. If there is none yet, one process fills it with `build`; others wait."""
    folder = cache_root() / kind / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with writing_folder(folder) as partial:
                    build(partial)
    return folder


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
