"""A model in CTranslate2's form. The first start converts it, with JAX; later ones find it in the cache."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from attn_jax.config.loading import from_dict
from attn_jax.config.schema import Config
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.files import as_path, read_manifest, write_manifest
from attn_jax.files.cache import cache_root, cached
from attn_jax.interop.common import exported_positions, require
from attn_jax.storage.identity import identity_of
from attn_jax.storage.model_files import read_tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # also part of the cache's key
_MANIFEST = "converted.json"


class Converted(NamedTuple):
    folder: Path
    precision: str
    config: Config
    tokenizer: Tokenizer
    origin: str

    @property
    def positions(self) -> int:
        return exported_positions(self.config)


def converted(name: str | os.PathLike[str], checkpoint: str | int | None, factory: Any, precision: str) -> Converted:
    version = require("ctranslate2", "runtime.engine=ctranslate2", "'attn-jax[ctranslate2]'").__version__

    def build(folder: Path) -> None:
        from attn_jax.interop.to_ctranslate2 import export_ctranslate2
        from attn_jax.model.transformer import Transformer
        from attn_jax.storage.saved_model import with_custom_parts
        from attn_jax.storage.weights import read_any

        saved = read_any(name, checkpoint, factory or Transformer)
        config = with_custom_parts(saved.config, saved.model)
        log.info("converting %s for CTranslate2, once", name)
        export_ctranslate2(dataclasses.replace(saved, config=config), folder, precision)
        for file_name, content in saved.tokenizer.files.items():
            (folder / file_name).write_bytes(content)
        facts = {
            "settings": dataclasses.asdict(config),
            "origin": saved.origin,
            "tokenizer": saved.tokenizer.fingerprint,
        }
        write_manifest(folder / _MANIFEST, FORMAT_VERSION, facts)

    inputs = [FORMAT_VERSION, version, identity_of(as_path(name)), str(checkpoint), factory is None, precision]
    folder = cached(cache_root(), "ctranslate2", inputs, build)
    facts = read_manifest(folder / _MANIFEST, FORMAT_VERSION, ("settings", "origin", "tokenizer"))
    config, tokenizer = from_dict(facts["settings"], folder / _MANIFEST), read_tokenizer(folder, facts["tokenizer"])
    return Converted(folder, precision, config, tokenizer, facts["origin"])
