"""One SentencePiece vocabulary for both languages."""

import hashlib
import io
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Self

import numpy as np
import sentencepiece

from attn_jax.config.schema import TokenizerConfig
from attn_jax.data.corpus import Corpus
from attn_jax.errors import UserError
from attn_jax.files import cached

log = logging.getLogger(__name__)

_RECIPE_VERSION = 1  # part of the cache's key: raise it when `_train` would give another model


class Tokenizer:
    """Text to ids and back. EOS is for the caller to add."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self.fingerprint = hashlib.sha256(serialized).hexdigest()[:32]
        self._model = sentencepiece.SentencePieceProcessor()
        self._model.load_from_serialized_proto(serialized)
        self.vocab_size: int = self._model.vocab_size()
        self.eos_id: int = self._model.eos_id()

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise UserError(f"the tokenizer {path} does not exist. Check the path.")
        try:
            tokenizer = cls(path.read_bytes())
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model. Give the .model file that it wrote.") from None
        if tokenizer.eos_id < 0:
            raise UserError(f"{path} has no end-of-sentence piece. Train it again with an eos_id.")
        return tokenizer

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Text that is only white space has no tokens."""
        return self._model.encode([_normalize(text) for text in texts], out_type=int)

    def decode(self, ids: Sequence[int]) -> str:
        """Always one line, though byte pieces can spell line breaks."""
        return " ".join(self._model.decode(list(ids)).splitlines()).strip()

    def starts_word(self, token: int) -> bool:
        return self._model.id_to_piece(token).startswith("▁")

    def blank_ids(self) -> np.ndarray:
        """For each id, whether it decodes to nothing visible."""
        return np.array([not text.strip() for text in self._model.decode([[i] for i in range(self.vocab_size)])])


def trained_tokenizer(config: TokenizerConfig, corpora: Sequence[Corpus], seed: int) -> Tokenizer:
    """BPE with byte fallback, learned from both sides of `corpora` on first use and then taken from the cache."""

    def build(folder: Path) -> None:
        log.info("training a tokenizer of %s pieces", f"{config.vocab_size:,}")
        (folder / "tokenizer.model").write_bytes(_train(_sample(corpora, config.sample_size, seed), config.vocab_size))

    inputs = [_RECIPE_VERSION, [corpus.fingerprint for corpus in corpora], config.vocab_size, config.sample_size, seed]
    return Tokenizer.read(cached("tokenizers", inputs, build) / "tokenizer.model")


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _sample(corpora: Sequence[Corpus], size: int, seed: int) -> Iterator[str]:
    """Both sides of `size` pairs from all over the corpora. SentencePiece's own sampling ignores its seed."""
    chosen = np.zeros(sum(corpus.size for corpus in corpora), bool)
    chosen[np.random.default_rng(seed).choice(len(chosen), min(size, len(chosen)), replace=False)] = True
    for pair in compress(chain.from_iterable(corpus.pairs() for corpus in corpora), chosen):
        yield from map(_normalize, pair)


def _train(sentences: Iterator[str], vocab_size: int) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences,
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,  # a small corpus gets a smaller vocabulary
            byte_fallback=True,
            character_coverage=0.9999,
            normalization_rule_name="identity",
            unk_id=0,
            eos_id=1,
            bos_id=-1,
            minloglevel=2,
        )
    except RuntimeError as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"tokenizer.vocab_size={vocab_size} cannot hold this text's characters. Raise it above {needed[1]}."
            ) from None
        if "empty()" in str(error):
            raise UserError("data.train has no sentence to learn a vocabulary from. Put one on each line.") from None
        raise
    return model.getvalue()
