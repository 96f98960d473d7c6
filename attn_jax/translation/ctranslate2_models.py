"""A model in CTranslate2's form. The first start converts it, with JAX; later ones find it in the cache."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from attn_jax.config.loading import from_dict
from attn_jax.config.schema import Config
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.errors import UserError
from attn_jax.files import as_path, read_manifest, resolved, write_manifest
from attn_jax.files.cache import cache_root, cached, entry_for
from attn_jax.files.eviction import evict, in_use
from attn_jax.interop.common import exported_positions, require
from attn_jax.storage.identity import identity_of
from attn_jax.storage.model_files import read_tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # also part of the cache's key
_KIND, _MANIFEST = "ctranslate2", "converted.json"
_MOST_BYTES = 2**32  # of all copies together
_MOST_OF_ONE_MODEL = 4  # copies, which differ in their checkpoint or their precision


class Converted(NamedTuple):
    folder: Path
    precision: str
    config: Config
    tokenizer: Tokenizer
    origin: str

    @property
    def positions(self) -> int:
        return exported_positions(self.config)


@contextmanager
def converted(
    name: str | os.PathLike[str], checkpoint: str | int | None, factory: Any, precision: str
) -> Iterator[Converted]:
    """Its folder must be read within the block. After that, another process may remove it from the cache."""
    version = require("ctranslate2", "runtime.engine=ctranslate2", "'attn-jax[ctranslate2]'").__version__
    path = as_path(name)
    source, identity = str(resolved(path)), identity_of(path)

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
            "source": source,
            "identity": identity,
        }
        write_manifest(folder / _MANIFEST, FORMAT_VERSION, facts)

    root, inputs = cache_root(), [FORMAT_VERSION, version, identity, str(checkpoint), factory is None, precision]
    with in_use(entry_for(root, _KIND, inputs)):
        folder = cached(root, _KIND, inputs, build)
        facts = read_manifest(folder / _MANIFEST, FORMAT_VERSION, ("settings", "origin", "tokenizer"))
        config, tokenizer = from_dict(facts["settings"], folder / _MANIFEST), read_tokenizer(folder, facts["tokenizer"])
        yield Converted(folder, precision, config, tokenizer, facts["origin"])
    evict(root / _KIND, partial(_unwanted, opened=folder, source=source, identity=identity))


def _unwanted(copies: list[Path], *, opened: Path, source: str, identity: dict[str, int]) -> Iterator[Path]:
    """Copies of what `source` held before, and of models that are gone; then those past a limit, by their last use."""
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
        is_past_a_limit = kept_of[its_source] >= _MOST_OF_ONE_MODEL or kept_bytes + size > _MOST_BYTES
        if copy != opened and (is_outdated or is_orphan or is_past_a_limit):
            yield copy
        else:
            kept_of[its_source] += 1
            kept_bytes += size
