"""Text to ids and back."""

import functools
import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import sentencepiece

from attn_jax.errors import UserError
from attn_jax.files.paths import AnyPath, Name, as_path
from attn_jax.files.writing import write_bytes
from attn_jax.text.languages import Role

SOURCE, TARGET, VOCABULARY = "tokenizer.model", "target.model", "vocabulary.json"
TAG = re.compile(r">>\S+?<<")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """One vocabulary for both languages. EOS is for the caller to add.

    `files` holds a SentencePiece model. An imported tokenizer also has one for the target, and a list of the pieces
    of both in the order of their ids, with the special ones named.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)
        self.fingerprint = fingerprint_of(files)
        source = _processor(files[SOURCE])
        self._models = {"source": source, "target": _processor(files[TARGET]) if TARGET in files else source}
        self._table: dict[str, int] | None = None
        if VOCABULARY in files:
            vocabulary = json.loads(files[VOCABULARY])
            self.pieces: list[str] = vocabulary["pieces"]
            self._table = {piece: index for index, piece in enumerate(self.pieces)}
            self.eos_id, self.unk_id, self.pad_id = (vocabulary[name] for name in ("eos_id", "unk_id", "pad_id"))
        else:
            self.pieces = source.id_to_piece(list(range(source.vocab_size())))
            self.eos_id, self.unk_id = source.eos_id(), source.unk_id()
            self.pad_id = source.pad_id() if source.pad_id() >= 0 else None  # we pad without it, and never write it
        self.vocab_size = len(self.pieces)
        # Such as >>de<< at the start of a source: one token, which says what to do with the rest.
        self.tags = {piece: index for index, piece in enumerate(self.pieces) if TAG.fullmatch(piece)}

    @classmethod
    def read(cls, path: AnyPath) -> Self:
        """From one SentencePiece model."""
        if not path.exists() or path.is_dir():
            raise UserError(f"the tokenizer {path} does not exist. Check the path.")
        try:
            tokenizer = cls({SOURCE: path.read_bytes()})
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model. Give the .model file that it wrote.") from None
        if tokenizer.eos_id < 0:
            raise UserError(f"{path} has no end-of-sentence piece. Train it again with an eos_id.")
        return tokenizer

    def save(self, path: Name) -> None:
        """As one SentencePiece model, for `load_tokenizer` or for `tokenizer.model=`."""
        if set(self.files) != {SOURCE}:
            raise UserError("an imported tokenizer is more than one file. Give load_tokenizer the model's folder.")
        try:
            write_bytes(as_path(path), self.files[SOURCE])
        except OSError as error:
            raise UserError(
                f"cannot write {path}: {error.strerror or error}. Name a file in a folder that exists."
            ) from None

    def encode(self, texts: Sequence[str], role: Role = "source") -> list[list[int]]:
        """Text that is only white space has no tokens, even behind a tag."""
        texts, tags = list(map(normalize, texts)), [""] * len(texts)
        if self.tags and role == "source":
            tags = list(map(self.leading_tag, texts))
            texts = [text[len(tag) :].lstrip() for tag, text in zip(tags, texts, strict=True)]
        if self._table is None:
            sentences = self._models[role].encode(texts, out_type=int)
        else:
            pieces = self._models[role].encode(texts, out_type=str)
            sentences = [[self._table.get(piece, self.unk_id) for piece in sentence] for sentence in pieces]
        return [[self.tags[tag], *ids] if tag and ids else ids for tag, ids in zip(tags, sentences, strict=True)]

    def encode_one(self, text: str) -> list[int]:
        """A source without a tag. For one text this is much faster than `encode`, which starts threads."""
        if self._table is None:
            return self._models["source"].encode(normalize(text))
        pieces = self._models["source"].encode(normalize(text), out_type=str)
        return [self._table.get(piece, self.unk_id) for piece in pieces]

    def decode(self, ids: Sequence[int]) -> str:
        """Always one line, though byte pieces can spell line breaks."""
        return " ".join(self._text(list(map(int, ids))).splitlines()).strip()

    def leading_tag(self, text: str) -> str:
        """The one of `tags` that `text` starts with, if any."""
        return match[0] if (match := TAG.match(text)) and match[0] in self.tags else ""

    @functools.cached_property
    def blank_ids(self) -> np.ndarray:
        """For each id, whether it decodes to nothing visible."""
        return np.array([not self._text([index]).strip() for index in range(self.vocab_size)])

    @property
    def has_only_characters(self) -> bool:
        """Apart from bytes, tags and special tokens."""
        return all(len(piece) == 1 or piece[0] in "<>" for piece in self.pieces)

    def unknown_text(self, texts: Sequence[str], role: Role) -> list[str]:
        """Each stretch of `texts` that becomes the unknown token, and so is lost."""
        known = self._table or set(self.pieces)
        bare = [text.removeprefix(self.leading_tag(text)) for text in map(normalize, texts)]
        return [
            piece for pieces in self._models[role].encode(bare, out_type=str) for piece in pieces if piece not in known
        ]

    def known_share(self, role: Role) -> float:
        """Of the pieces that this side's text can be cut into, those that have an id."""
        model = self._models[role]
        return len(set(model.id_to_piece(list(range(model.vocab_size())))) & set(self.pieces)) / model.vocab_size()

    def _text(self, ids: list[int]) -> str:
        if self._table is None:
            return self._models["target"].decode(ids) if ids else ""
        pieces = [self.pieces[index] for index in ids if index not in (self.eos_id, self.unk_id, self.pad_id)]
        # A piece that only the source's model has comes back as it is.
        return self._models["target"].decode_pieces(pieces).replace("▁", " ") if pieces else ""


def fingerprint_of(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()[:32]


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise UserError(f'{name} should be a string, but is {text!r:.60}. Give "" for a missing one.')
    if not text.isascii() and _SURROGATE.search(text):  # how Python passes on bytes that it could not read
        raise UserError(f"{name} is not valid Unicode. Read it again, with its own encoding.")


def normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _processor(serialized: bytes) -> sentencepiece.SentencePieceProcessor:
    processor = sentencepiece.SentencePieceProcessor()
    processor.load_from_serialized_proto(serialized)
    return processor
