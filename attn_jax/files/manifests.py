"""Reads and writes manifests, the JSON files that describe stored formats, and computes checksums of files."""

import json
import zlib
from pathlib import Path
from typing import Any

from attn_jax.errors import DamagedError, UserError
from attn_jax.files.paths import AnyPath, read_bytes
from attn_jax.files.writing import write_text


def file_checksums(folder: Path) -> dict[str, int]:
    """Returns the CRC-32 of each file in or below `folder`."""
    checksums: dict[str, int] = {}
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            checksums |= {f"{entry.name}/{name}": checksum for name, checksum in file_checksums(entry).items()}
            continue
        checksums[entry.name] = 0
        with entry.open("rb") as file:
            while block := file.read(2**22):
                checksums[entry.name] = zlib.crc32(block, checksums[entry.name])
    return checksums


def write_manifest(path: AnyPath, version: int, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n")


def read_manifest(path: AnyPath, version: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """Reads what `write_manifest` wrote. It must have these `keys`, and a format no newer than `version`."""
    text = read_bytes(path)
    try:
        content = json.loads(text)
        found = content.pop("format_version")
        if found <= version:
            return content | {key: content[key] for key in keys}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(f"{path} is damaged, or was not written by attn-jax. Restore it from a copy.") from None
    raise UserError(f"{path} has format version {found}, and this attn-jax reads up to {version}. Upgrade attn-jax.")
