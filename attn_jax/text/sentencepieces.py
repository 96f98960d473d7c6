"""The tokenizer of our own models, and of published ones that come with SentencePiece models."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Self

import sentencepiece

from attn_jax.errors import UserError
from attn_jax.files.paths import AnyPath
from attn_jax.text.languages import Role
from attn_jax.text.tokenizer import SOURCE, TARGET, VOCABULARY, Tokenizer, normalize

_BEFORE_SENTINEL = re.compile(r"(?<=[^ ])(?=<extra_id_\d+>)")


class SentencePieceTokenizer(Tokenizer):
    """`files` holds a SentencePiece model. A published one may have another for the target, and ids of its own."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        source = processor_of(files[SOURCE])
        self._models = {"source": source, "target": processor_of(files[TARGET]) if TARGET in files else source}
        self._table: dict[str, int] | None = None
        if VOCABULARY in files:
            vocabulary = json.loads(files[VOCABULARY])
            self._table = {piece: index for index, piece in enumerate(vocabulary["pieces"])}
        else:
            vocabulary = {"pieces": pieces_of(source), "eos_id": source.eos_id(), "unk_id": source.unk_id()}
            vocabulary["pad_id"] = source.pad_id() if source.pad_id() >= 0 else None
        super().__init__(files, vocabulary)
        self._hidden = {self.eos_id, self.unk_id, self.pad_id, *vocabulary.get("hidden_ids", ())}
        # Sentinels and other tokens that were added to the model's own. Each is read whole, the longest first.
        self._added = sorted(vocabulary.get("added", ()), key=len, reverse=True)
        self._at_added = re.compile(f"({'|'.join(map(re.escape, self._added))})")

    @classmethod
    def read(cls, path: AnyPath) -> Self:
        """Reads a tokenizer that is one SentencePiece model."""
        if not path.exists() or path.is_dir():
            raise UserError(f"the tokenizer {path} does not exist. Check the path.")
        try:
            tokenizer = cls({SOURCE: path.read_bytes()})
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model. Give the .model file that it wrote.") from None
        if tokenizer.eos_id < 0:
            raise UserError(f"{path} has no end-of-sentence piece. Train it again with an eos_id.")
        return tokenizer

    def encode_one(self, text: str) -> list[int]:
        if self._table is None:
            return self._models["source"].encode(self._spaced(normalize(text)))
        return [self._table.get(piece, self.unk_id) for piece in self._pieces_in(normalize(text), "source")]

    def unknown_text(self, texts: Sequence[str], role: Role) -> list[str]:
        known = self._table or set(self.pieces)
        bare = [text.removeprefix(self.leading_tag(text)) for text in map(normalize, texts)]
        return [piece for pieces in self._pieces_in_each(bare, role) for piece in pieces if piece not in known]

    def known_share(self, role: Role) -> float:
        """Returns the share of this side's pieces that have an id in the vocabulary."""
        model = self._models[role]
        return len(set(pieces_of(model)) & set(self.pieces)) / model.vocab_size()

    def _encode(self, texts: list[str], role: Role) -> list[list[int]]:
        if self._table is None:
            return self._models[role].encode(list(map(self._spaced, texts)), out_type=int)
        return [[self._table.get(piece, self.unk_id) for piece in x] for x in self._pieces_in_each(texts, role)]

    def _spaced(self, text: str) -> str:
        """Puts a space before each sentinel that lacks one, as its piece starts with that."""
        return _BEFORE_SENTINEL.sub(" ", text) if "<extra_id_" in text and self.sentinels else text

    def _pieces_in_each(self, texts: list[str], role: Role) -> list[list[str]]:
        if self._added and any(map(self._at_added.search, texts)):
            return [self._pieces_in(text, role) for text in texts]
        return self._models[role].encode(texts, out_type=str)

    def _pieces_in(self, text: str, role: Role) -> list[str]:
        pieces: list[str] = []
        for place, part in enumerate(self._at_added.split(text) if self._added else [text]):
            pieces += [part] if place % 2 else self._models[role].encode(part, out_type=str)
        return pieces

    def _text(self, ids: list[int]) -> str:
        if self._table is None:
            return self._models["target"].decode(ids) if ids else ""
        pieces = [self.pieces[index] for index in ids if index not in self._hidden]
        pieces = [f"▁{piece}" if piece in self._added else piece for piece in pieces]
        # A piece that only the source's model has comes back as it is.
        return self._models["target"].decode_pieces(pieces).replace("▁", " ") if pieces else ""


def processor_of(serialized: bytes) -> sentencepiece.SentencePieceProcessor:
    processor = sentencepiece.SentencePieceProcessor()
    processor.load_from_serialized_proto(serialized)
    return processor


def pieces_of(processor: sentencepiece.SentencePieceProcessor) -> list[str]:
    return processor.id_to_piece(list(range(processor.vocab_size())))
