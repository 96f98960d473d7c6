"""Reads a corpus through once, checks it, and keeps an index of its pairs in the cache."""

import hashlib
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.config.templates import content_of, prefixed
from attn_jax.corpus.filling import filled_rows
from attn_jax.corpus.formats import every_row, rows_as_written
from attn_jax.corpus.formats.sides import Row
from attn_jax.corpus.origins import Origin, Split, locate, specs
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root, cached
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.text.tokenizer import TAG

log = logging.getLogger(__name__)

Pair = tuple[str, str]
FORMAT_VERSION = 1
_READING = 2  # goes up when a reader finds other rows in a file than before, so that it is indexed again
# All that cleaning needs of a pair. A key is the same for texts that differ only in letter case and spacing.
_INDEX = np.dtype([("keys", "<u8", 2), ("bytes", "<u4", 2), ("line", "<u4"), ("malformed", "?")])
_ROWS_AT_ONCE, _ROWS_BETWEEN_REPORTS = 20_000, 1_000_000


@dataclass(frozen=True)
class Corpus:
    origin: Origin
    spec: CorpusConfig
    index: np.ndarray
    fingerprint: str  # of the text alone: moving, compressing or converting the files does not change it

    @property
    def name(self) -> str:
        name = f"{self.origin.name}, reversed" if self.spec.reverse else self.origin.name
        return f"{name}, tagged {self.spec.tag}" if self.spec.tag else name

    @property
    def size(self) -> int:
        return len(self.index)

    def without_tag(self) -> "Corpus":
        return replace(self, spec=replace(self.spec, tag=None))

    def pairs(self, *, strict: bool = False) -> Iterator[Pair]:
        """Streams the pairs, with the tag before each source. A malformed one is empty, or refused if `strict`."""
        rows = _rows(self.origin, self.spec)
        texts = every_row(rows, self.origin.name) if strict else (texts or ("", "") for _, texts in rows)
        tag = f">>{self.spec.tag}<< " if self.spec.tag else ""
        return ((prefixed(tag, source) if tag else source, target) for source, target in texts)


def open_corpora(config: DataConfig, split: Split) -> list[Corpus]:
    """Opens and indexes the corpora of `data.train`, `data.valid` or `data.test`."""
    cache = cache_root(config.cache_dir)
    return [_open_corpus(locate(spec, config, f"data.{split}"), spec, cache) for spec in specs(config, split)]


def read_pairs(corpora: Sequence[Corpus], *, as_written: bool = False) -> list[Pair]:
    """Reads all pairs into memory, which suits a validation or test set. Unless `as_written`, they are in NFC."""
    if as_written:
        corpora = [replace(x, origin=x.origin._replace(read=rows_as_written)) if x.origin.files else x for x in corpora]
    return [pair for corpus in corpora for pair in corpus.pairs(strict=True)]


def keys_of(texts: Iterable[str]) -> np.ndarray:
    """Returns the keys that these texts would have in an index."""
    return _hash_keys([_normalise(unicodedata.normalize("NFC", content_of(text))) for text in texts])


def keys_among(texts: Sequence[str], known: np.ndarray) -> np.ndarray:
    """Returns the keys of texts that may start with a tag. An index has the tags that stand in its file, but not
    the one that its settings add, so a text's tag is dropped unless the key with it is among `known`."""
    texts = list(map(content_of, texts))
    whole, bare = keys_of(texts), keys_of(text[tag.end() :] if (tag := TAG.match(text)) else text for text in texts)
    return np.where(is_among(whole, known), whole, bare)


def is_among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns whether each key is in the sorted `known`. `np.isin` would sort `keys` too, which may be very many."""
    if not len(known):
        return np.zeros(keys.shape, bool)
    return known.take(np.searchsorted(known, keys), mode="clip") == keys


def _normalise(text: str) -> bytes:
    return " ".join(text.casefold().split()).encode()


def _hash_keys(texts: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts]), "<u8")


def _open_corpus(origin: Origin, spec: CorpusConfig, cache: Path) -> Corpus:
    inputs = [FORMAT_VERSION, _READING, origin.identity(), spec.reverse]
    folder = cached(cache, "indexes", inputs, lambda folder: _write_index(origin, spec, folder))
    manifest = read_manifest(folder / "index.json", FORMAT_VERSION, ("fingerprint", "notes"))
    for level, note in manifest["notes"]:
        log.log(level, "%s: %s", origin.name, note)
    return Corpus(origin, spec, np.memmap(folder / "index", _INDEX, "r"), manifest["fingerprint"] + (spec.tag or ""))


def _rows(origin: Origin, spec: CorpusConfig) -> Iterator[Row]:
    rows = filled_rows(origin.read, origin.files, origin.request, origin.templates)
    return ((number, texts and texts[::-1]) for number, texts in rows) if spec.reverse else rows


def _write_index(origin: Origin, spec: CorpusConfig, folder: Path) -> None:
    notes: list[tuple[int, str]] = []
    rows = _rows(origin._replace(request=origin.request._replace(note=lambda *note: notes.append(note))), spec)
    digest, size = hashlib.sha256(), 0
    with (folder / "index").open("wb") as file:
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            texts = [text for _, pair in chunk for text in pair or ("", "")]
            digest.update("\n".join([*texts, ""]).encode())
            plain = list(map(_normalise, map(content_of, texts) if any(origin.templates) else texts))
            index = np.empty(len(chunk), _INDEX)
            index["keys"] = _hash_keys(plain).reshape(-1, 2)
            index["bytes"] = np.reshape(list(map(len, plain)), (-1, 2))
            index["line"], index["malformed"] = [number for number, _ in chunk], [not pair for _, pair in chunk]
            file.write(index.tobytes())
            if (size := size + len(chunk)) % _ROWS_BETWEEN_REPORTS == 0:
                log.info("read %s pairs of %s", f"{size:,}", origin.name)
    if not size:
        raise UserError(f"{origin.files[0]} is empty. It should have one sentence a line.")
    write_manifest(folder / "index.json", FORMAT_VERSION, {"fingerprint": digest.hexdigest()[:32], "notes": notes})
