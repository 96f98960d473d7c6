"""From the settings to a stream of batches: all the data work of a run, which the cache keeps."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attn_jax.config.loading import sources_of
from attn_jax.config.schema import Config
from attn_jax.data import appearance
from attn_jax.data.augmentation import Augmenter
from attn_jax.data.batches import BatchStream
from attn_jax.data.languages import sentence_ends
from attn_jax.data.selection import Selection, select
from attn_jax.data.store import Sentences, TokenPairs, open_store
from attn_jax.data.subwords import SubwordDropout
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.data.vocabulary import check_coverage, fitted_vocab_size, trained_tokenizer
from attn_jax.errors import UserError, retried
from attn_jax.files.cache import cache_root, cached

log = logging.getLogger(__name__)

_SHARE_OF_PARAGRAPHS = 0.3
_LOOK_VERSION = 2  # part of the cache's key: raise it when `appearance` would have other doubts


class TrainingData(NamedTuple):
    text: Selection
    tokenizer: Tokenizer
    tokens: TokenPairs
    text_fingerprint: list[object]  # before pairs were dropped for their length in tokens

    def log_report(self) -> None:
        for level, line in self.report():
            log.log(level, "%s", line)

    def report(self) -> Iterator[tuple[int, str]]:
        """Lines with their log levels: what was dropped, and what looks wrong with the rest."""
        yield from self.text.report()
        languages = self.text.config.source_lang or "", self.text.config.target_lang or ""
        for corpus, kept in zip(self.text.corpora, self._kept_by_corpus(), strict=True):
            sides = [self._sample(side, kept) for side in self.tokens]
            for doubt in self._doubts(sides, *(languages[::-1] if corpus.spec.reverse else languages)):
                yield logging.WARNING, f"{corpus.name}: {doubt}"

    def stream(self, config: Config) -> BatchStream:
        weights = [corpus.spec.weight for corpus in self.text.corpora]
        shares = [weight or 1 for weight in weights] if any(weights) else None
        return batch_stream(config, self.tokenizer, self.tokens, self._kept_by_corpus(), shares)

    def familiar_length(self) -> int:
        """The most source tokens that a model of this text can be trusted with: half as many again as all but the
        longest thousandth of the sources have."""
        usual = np.quantile(self.tokens.source.lengths[self.text.kept], 0.999)
        return max(2, min(math.ceil(1.5 * usual), self.text.config.max_length - 1))

    def has_paragraphs(self) -> bool:
        """Whether so many sources have several sentences that a model of them should get such lines whole."""
        sources = self._sample(self.tokens.source, np.flatnonzero(self.text.kept))
        several = [bool(sentence_ends(text, self.text.config.source_lang or "")) for text in sources]
        return sum(several) > _SHARE_OF_PARAGRAPHS * len(several)

    def _doubts(self, sides: list[list[str]], source_lang: str, target_lang: str) -> list[str]:
        """Cached, as the language identifier takes seconds to load."""

        def find() -> list[str]:
            return list(appearance.doubts_about(sides, source_lang, target_lang, config.tokenized))

        def build(folder: Path) -> None:
            (folder / "doubts.json").write_text(json.dumps(find()))

        config = self.text.config
        inputs = [_LOOK_VERSION, sides, source_lang, target_lang, config.tokenized]
        try:
            folder = cached(cache_root(config.cache_dir), "doubts", inputs, build)
        except UserError:  # a cache that is full or read-only
            return find()
        return json.loads((folder / "doubts.json").read_text())

    def _kept_by_corpus(self) -> list[np.ndarray]:
        sizes = [corpus.size for corpus in self.text.corpora]
        kept = np.flatnonzero(self.text.kept).astype(np.min_scalar_type(-sum(sizes)))
        return np.split(kept, np.searchsorted(kept, np.cumsum(sizes)[:-1]))

    def _sample(self, side: Sentences, among: np.ndarray) -> list[str]:
        chosen = among[:: max(1, len(among) // appearance.SAMPLE_LINES)]
        return [self.tokenizer.decode(ids) for ids in side.lists(chosen)]


def batch_stream(
    config: Config,
    tokenizer: Tokenizer,
    tokens: TokenPairs,
    groups: list[np.ndarray],
    weights: list[float] | None = None,
) -> BatchStream:
    rate, augment = config.train.subword_dropout, None
    if config.train.augment:
        augment = Augmenter(tokenizer, tokens, np.concatenate(groups), config.train.augment, config.data.max_length)
    return BatchStream(
        tokens,
        groups,
        weights=weights,
        augment=augment,
        subwords=SubwordDropout.of(tokenizer.pieces, rate) if rate else None,
        eos_id=tokenizer.eos_id,
        batch_tokens=config.train.batch_tokens,
        row_length=config.train.row_length,
        seed=config.seed,
    )


def check_settings(config: Config) -> None:
    """Refuses settings that are valid each, but not enough to train."""
    for name, example in (("train", "data/train"), ("source_lang", "en"), ("target_lang", "de")):
        if not getattr(config.data, name):
            raise UserError(f"data.{name} is not set. Add it, as in data.{name}={example}.")


def own_tokenizer(config: Config) -> Tokenizer | None:
    return Tokenizer.read(Path(config.tokenizer.model).expanduser()) if config.tokenizer.model else None


@retried
def prepare(config: Config, tokenizer: Tokenizer | None = None, *, report_coverage: bool = True) -> TrainingData:
    """Reads and cleans the text, learns a tokenizer unless there is one here or in the settings, and tokenises."""
    check_settings(config)
    tokenizer = tokenizer or own_tokenizer(config)
    text = select(config.data)
    if tokenizer is None:
        settings = config.tokenizer
        if config.train.fit and "tokenizer.vocab_size" not in sources_of(config).given:
            settings = dataclasses.replace(settings, vocab_size=fitted_vocab_size(text))
        tokenizer = trained_tokenizer(settings, text)
    elif report_coverage:
        check_coverage(tokenizer, text)
    tokens = open_store(text.corpora, tokenizer, cache_root(config.data.cache_dir))
    longer_side = np.maximum(tokens.source.lengths, tokens.target.lengths)
    return TrainingData(text.without_long(longer_side), tokenizer, tokens, text.fingerprint)
