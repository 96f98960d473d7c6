"""Streams plain text to pretrain on, and chooses the documents to hold out. Nothing here grows with the corpus."""

import dataclasses
import hashlib
import heapq
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.corpus import tfds
from attn_jax.corpus.formats import check_options, every_row, is_plain_side, rows_as_written
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.corpus.origins import Origin, Split, specs
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root, cached
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.text.archives import File, files_below, open_bytes
from attn_jax.text.reading import decode_pieces
from attn_jax.text.tokenizer import normalize

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_USABLE_KEYS = ("path", "tfds", "split", "encoding", "source_column", "header", "delimiter", "sheet")
_LONGEST_PARAGRAPH = 2000  # characters, after which the next line starts another
_LONGEST_RECORD = 2**26  # characters, which hold any book
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 500_000  # of the characters
_PASSAGE = re.compile(r"\S(?:.{0,999}(?= |$)|.{999})")


class Documents(NamedTuple):
    """The text of `data.train` or `data.valid`, and what one pass over it has found."""

    origins: list[Origin]
    fingerprint: str  # of the text alone: moving or compressing the files does not change it
    size: int
    characters: int
    sample: list[int]  # the keys of the documents that suit a validation set

    @property
    def name(self) -> str:
        return " and ".join(origin.name for origin in self.origins)

    def texts(self) -> Iterator[str]:
        return _texts(self.origins)


def open_documents(config: DataConfig, split: Split) -> Documents:
    origins = [_locate(spec, config, f"data.{split}") for spec in specs(config, split)]
    inputs = [FORMAT_VERSION, [origin.identity() for origin in origins], config.hold_out, config.seed]
    folder = cached(cache_root(config.cache_dir), "documents", inputs, lambda x: _survey(origins, config, x))
    documents = Documents(origins, **read_manifest(folder / "survey.json", FORMAT_VERSION, Documents._fields[1:]))
    if not documents.size:
        raise UserError(f"data.{split}: {documents.name} has no text. Check the path, or the column.")
    return documents


def key_of(text: str, seed: int) -> int:
    """Returns a hash of a document. Its copies share it, so they are held out together."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8, salt=seed.to_bytes(4)).digest())


def passages(text: str) -> list[str]:
    """Cuts a document between words into parts that a tokenizer can take. What spells a sentinel stays text."""
    return _PASSAGE.findall(text.replace("<extra_id_", "< extra_id_"))


def _locate(spec: CorpusConfig, config: DataConfig, key: str) -> Origin:
    if others := [name for name, value in dataclasses.asdict(spec).items() if value and name not in _USABLE_KEYS]:
        raise UserError(f"{key}: plain text has no use for {others[0]}. Its keys are {', '.join(_USABLE_KEYS)}.")
    files = [tfds.exported_table(spec.tfds, spec.split or "", config)] if spec.tfds else files_below(spec.path or "")
    if not files:
        raise UserError(f"{key}: there is no file at {spec.path}. Give a file of text, or a folder of them.")
    side = Side("source", None, spec.source_column)
    request = Request((side,), spec.encoding or config.encoding, spec.header, spec.delimiter, spec.sheet)
    kinds = list({file.suffix: file for file in files}.values())
    check_options(kinds, request._replace(sides=(side,) * len(kinds)))
    sides = (side._replace(column=side.column or "text"),)
    request = request._replace(sides=sides, keeps_line_breaks=True, longest=_LONGEST_RECORD)
    return Origin(spec.path or f"{spec.tfds}, split {spec.split}", files, request)


def _texts(origins: list[Origin]) -> Iterator[str]:
    """Yields each document, with one space for all that lies between two words, as T5 reads it."""
    for origin in origins:
        for file in origin.files:
            if is_plain_side(file):
                texts = _paragraphs(file, origin.request.encoding)
            else:
                texts = (text for (text,) in every_row(rows_as_written([file], origin.request), file))
            yield from filter(None, (" ".join(normalize(text).split()) for text in texts))


def _paragraphs(file: File, encoding: str | None) -> Iterator[str]:
    paragraph = ""
    with open_bytes(file) as stream:
        for line in decode_pieces(stream, file, encoding, newline=""):
            paragraph += line.strip() + " "
            if not line.strip() or len(paragraph) > _LONGEST_PARAGRAPH:
                yield paragraph
                paragraph = ""
    yield paragraph


def _survey(origins: list[Origin], config: DataConfig, folder: Path) -> None:
    log.info("reading %s", " and ".join(origin.name for origin in origins))
    digest, size, characters, lengths = hashlib.sha256(), 0, 0, dict[int, int]()
    for text in _texts(origins):
        key, size, characters = key_of(text, config.seed), size + 1, characters + len(text)
        digest.update(key.to_bytes(8))
        lengths[key] = lengths.get(key, 0) + len(text)  # with its copies
        if len(lengths) > 2 * config.hold_out:  # the smallest keys are a random sample
            lengths = dict(heapq.nsmallest(config.hold_out, lengths.items()))
    room, sample = min(_HELD_OUT_SHARE * characters, _MOST_HELD_OUT), []
    for key, length in heapq.nsmallest(config.hold_out, lengths.items()):
        if length <= room:
            room -= length
            sample.append(key)
    content = {"fingerprint": digest.hexdigest()[:32], "size": size, "characters": characters, "sample": sample}
    write_manifest(folder / "survey.json", FORMAT_VERSION, content)
