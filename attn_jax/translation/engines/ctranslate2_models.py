"""Converts a model for CTranslate2 and caches the result. Only the first start needs JAX."""

import importlib.metadata
import logging
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from attn_jax.config.loading import as_dict
from attn_jax.config.schema import Config
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root, cached, entry_for, evict, in_use
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.files.paths import AnyPath, Name, read_bytes, resolved
from attn_jax.interop.exporting import import_ctranslate2
from attn_jax.interop.opening import is_published, locate
from attn_jax.storage.migrations import model_settings
from attn_jax.storage.model_files import FILES, read_tokenizer
from attn_jax.storage.run_folder import STEP_MANIFEST, RunFolder, whole_steps
from attn_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # also part of the cache's key
_EXPORT_VERSION = 3  # goes up when a model is converted otherwise than before, so that it is converted again
_KIND, _MANIFEST = "ctranslate2", "converted.json"
_MOST_BYTES = 2**32  # of all copies together
_MAX_COPIES_PER_MODEL = 4  # copies, which differ in their checkpoint or their precision


class Converted(NamedTuple):
    folder: Path
    precision: str
    config: Config
    tokenizer: Tokenizer
    origin: str


@contextmanager
def converted(name: Name, checkpoint: str | int | None, factory: Any, precision: str) -> Iterator[Converted]:
    """Yields the converted model. Read its folder within the block, since another process may evict it afterwards."""
    import_ctranslate2()
    version, path = importlib.metadata.version("ctranslate2"), locate(name)
    source, identity = str(resolved(path)), _model_checksums(path)

    def build(folder: Path) -> None:
        from attn_jax.interop.opening import open_model
        from attn_jax.interop.to_ctranslate2 import export_ctranslate2

        saved = open_model(name, checkpoint, factory)
        log.info("converting %s for CTranslate2, once", name)
        export_ctranslate2(saved, folder, precision)
        for file_name, content in saved.tokenizer.files.items():
            (folder / file_name).write_bytes(content)
        facts = {
            "settings": as_dict(saved.config),
            "origin": saved.origin,
            "tokenizer": saved.tokenizer.fingerprint,
            "source": source,
            "identity": identity,
        }
        write_manifest(folder / _MANIFEST, FORMAT_VERSION, facts)

    root = cache_root()
    inputs = [FORMAT_VERSION, _EXPORT_VERSION, version, identity, str(checkpoint), factory is None, precision]
    with in_use(entry_for(root, _KIND, inputs)):
        folder = cached(root, _KIND, inputs, build)
        facts = read_manifest(folder / _MANIFEST, FORMAT_VERSION, ("settings", "origin", "tokenizer"))
        config = model_settings(facts["settings"], folder / _MANIFEST)
        yield Converted(folder, precision, config, read_tokenizer(folder, facts["tokenizer"]), facts["origin"])
    evict(root / _KIND, partial(_copies_to_evict, opened=folder, source=source, identity=identity))


def _copies_to_evict(copies: list[Path], *, opened: Path, source: str, identity: dict[str, int]) -> Iterator[Path]:
    """Yields copies of changed or deleted models, and the least recently used ones beyond the limits."""
    kept_of: Counter[str] = Counter()
    kept_bytes = 0
    for copy in sorted(copies, key=lambda copy: copy != opened):
        try:
            facts = read_manifest(copy / _MANIFEST, FORMAT_VERSION, ())
            size = sum(file.stat().st_size for file in copy.iterdir())
        except (UserError, OSError):  # damaged, or of a format that we cannot judge
            facts, size = {}, 0
        its_source = facts.get("source", "")  # copies that name none count as those of one model
        is_outdated = its_source == source and facts["identity"] != identity
        is_orphan = os.path.isabs(its_source) and not os.path.exists(its_source)  # noqa: PTH110, PTH117
        is_past_a_limit = kept_of[its_source] >= _MAX_COPIES_PER_MODEL or kept_bytes + size > _MOST_BYTES
        if copy != opened and (is_outdated or is_orphan or is_past_a_limit):
            yield copy
        else:
            kept_of[its_source] += 1
            kept_bytes += size


def _model_checksums(path: AnyPath) -> dict[str, int]:
    """Returns checksums of every file that decides which weights a folder stands for."""
    if isinstance(path, Path) and is_published(path):
        return {file.name: _stat_checksum(file) for file in sorted(Path(path).iterdir()) if file.is_file()}
    run = RunFolder(path)
    names = [run.manifest.name, *FILES, *(f"{run.model.name}/{name}" for name in FILES)]
    for folder in (run.checkpoints, run.snapshots):  # a step's manifest holds the checksums of its arrays
        names += [f"{folder.name}/{step}/{STEP_MANIFEST}" for step in whole_steps(folder)]
    found = {}
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            found[name] = zlib.crc32(read_bytes(path / name))
    return found


def _stat_checksum(file: Path) -> int:
    """Hashes a file's metadata, as weights may be gigabytes. Copying or writing a file always changes its ctime."""
    stat = file.stat()
    return zlib.crc32(ascii((file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
