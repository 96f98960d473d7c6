"""Text to ids and back: what every tokenizer does. The two kinds are in `sentencepieces.py` and `json_tokenizer.py`."""

import abc
import copy
import functools
import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from attn_jax.config.schema import Config
from attn_jax.errors import UserError
from attn_jax.files.paths import Name, as_path
from attn_jax.files.writing import write_bytes
from attn_jax.text.framing import Frame, Framing
from attn_jax.text.languages import Role

SOURCE, TARGET, JSON, VOCABULARY = "tokenizer.model", "target.model", "tokenizer.json", "vocabulary.json"
TOKENIZER_FILES = (SOURCE, TARGET, JSON, VOCABULARY)
TAG = re.compile(r">>\S+?<<")
LANGUAGE_TOKEN = re.compile(r"__[a-z]{2,3}__|[a-z]{3}_[A-Z][a-z]{3}")  # M2M-100's and NLLB's
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer(abc.ABC):
    """One vocabulary for both languages. EOS is for the caller to add.

    A published model's has `vocabulary.json` among its `files`: the pieces in the order of their ids, the special ones,
    its framing, and its maker's JSON files, for an export.
    """

    def __init__(self, files: Mapping[str, bytes], vocabulary: Mapping[str, Any]) -> None:
        self.files, self.fingerprint = dict(files), fingerprint_of(files)
        self.pieces: list[str] = vocabulary["pieces"]
        self.vocab_size = len(self.pieces)
        self.eos_id: int = vocabulary["eos_id"]
        self.unk_id: int = vocabulary["unk_id"]
        self.pad_id: int | None = vocabulary["pad_id"]  # we pad without it, and never write it
        self.originals: dict[str, Any] = vocabulary.get("originals", {})
        self.framing = Framing(**vocabulary.get("framing", {}))
        self.frame = self.framing.frame(None, None, plain=True)
        self.unframed = self  # which all its directions share
        # Such as >>de<< at the start of a source: one token, which says what to do with the rest.
        self.tags = {piece: index for index, piece in enumerate(self.pieces) if TAG.fullmatch(piece)}

    def framed(self, source_lang: str | None, target_lang: str | None, *, plain: bool) -> Self:
        """The same tokenizer, with the ids that ask its model for this direction."""
        if (frame := self.framing.frame(source_lang, target_lang, plain=plain)) == self.frame:
            return self
        framed = copy.copy(self)
        framed.frame = frame
        return framed

    def needed_frame(self) -> Frame:
        if self.frame is None:
            raise UserError(
                "this model must be told both languages. Give --source-lang and --target-lang or, in training, "
                f"data.source_lang and data.target_lang. It has {', '.join(self.framing.sources)}."
            )
        return self.frame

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
        """Behind the frame's ids, if it has any. Text that is only white space has no tokens, even behind a tag."""
        texts, tags, before = list(map(normalize, texts)), [""] * len(texts), getattr(self.needed_frame(), role)
        if self.tags and role == "source":
            tags = list(map(self.leading_tag, texts))
            texts = [text[len(tag) :].lstrip() for tag, text in zip(tags, texts, strict=True)]
        sentences = self._encode(texts, role)
        sentences = [[self.tags[tag], *ids] if tag and ids else ids for tag, ids in zip(tags, sentences, strict=True)]
        return [[*before, *ids] for ids in sentences] if before else sentences

    def decode(self, ids: Sequence[int]) -> str:
        """Always one line, though byte pieces can spell line breaks."""
        return " ".join(self._text(list(map(int, ids))).splitlines()).strip()

    def leading_tag(self, text: str) -> str:
        """The one of `tags` that `text` starts with, if any."""
        return match[0] if (match := TAG.match(text)) and match[0] in self.tags else ""

    def is_blank(self, ids: Sequence[int]) -> bool:
        """Whether these decode to nothing visible."""
        return not self._text(list(ids)).strip()

    @functools.cached_property
    def blank_ids(self) -> np.ndarray:
        return np.array([self.is_blank([index]) for index in range(self.vocab_size)])

    @property
    def has_only_characters(self) -> bool:
        """Apart from bytes, tags and special tokens."""
        return all(len(piece) == 1 or piece[0] in "<>" for piece in self.pieces)

    def piece_names(self, ids: Sequence[int]) -> list[str]:
        """For people to read, with ▁ for a space."""
        return [self.pieces[index] for index in ids]

    def byte_counts(self, ids: Sequence[int]) -> list[int]:
        """How many bytes of text each token spells, apart from spaces. An unknown one counts as one."""
        pieces = (
            "?" if index == self.unk_id or _BYTE.fullmatch(self.pieces[index]) else self.pieces[index] for index in ids
        )
        return [len(piece.replace("▁", "").encode()) for piece in pieces]

    @abc.abstractmethod
    def encode_one(self, text: str) -> list[int]:
        """A source without a tag or a frame. For one text this is much faster than `encode`, which starts threads."""

    @abc.abstractmethod
    def unknown_text(self, texts: Sequence[str], role: Role) -> list[str]:
        """Each stretch of `texts` that becomes the unknown token, and so is lost."""

    @abc.abstractmethod
    def _encode(self, texts: list[str], role: Role) -> list[list[int]]: ...

    @abc.abstractmethod
    def _text(self, ids: list[int]) -> str: ...


def framed_for(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    source, target = map(config.data.model_code, (config.data.source_lang, config.data.target_lang))
    return tokenizer.framed(source, target, plain=config.decode.plain)


def is_control(piece: str) -> bool:
    """Whether a published model's token frames a text. Such a token is never read from text, nor written to it."""
    return piece in ("<s>", "</s>", "<pad>", "<unk>") or bool(LANGUAGE_TOKEN.fullmatch(piece))


def fingerprint_of(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()[:32]


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise UserError(f'{name} should be a string, but is {text!r:.60}. Give "" for a missing one.')
    if not text.isascii() and _SURROGATE.search(text):  # how Python passes on bytes that it could not read
        raise UserError(f"{name} is not valid Unicode. Read it again, with its own encoding.")


def normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()
