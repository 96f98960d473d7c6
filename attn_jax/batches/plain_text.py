"""From the settings to a stream of batches, for pretraining: what `training_data.py` does for pairs."""

import logging
import random
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attn_jax.batches import vocabulary
from attn_jax.batches.corrupted_stream import Corrupt, CorruptedStream
from attn_jax.batches.shapes import shapes_without_text
from attn_jax.batches.span_corruption import corrupt_spans, noise_and_spans, tokens_for_a_row
from attn_jax.batches.token_store import TokenPairs, token_dtype
from attn_jax.config.loading import sources_of, switch_off, with_values
from attn_jax.config.schema import Config, DataConfig
from attn_jax.corpus.documents import FORMAT_VERSION, Documents, key_of, open_documents, passages
from attn_jax.corpus.task import with_settings_for_the_task
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root, cached
from attn_jax.files.retrying import retried
from attn_jax.progress import Progress
from attn_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_FOR_PAIRS = {
    **dict.fromkeys(("data.source_lang", "data.target_lang", "data.prompt", "data.answer", "data.tasks", "data.test")),
    **{"data.is_translation": False, "train.best_by": "loss", "train.test_at_end": False},
    **{"train.row_length": None, "train.augment": 0, "train.subword_dropout": 0},
}
_PASSAGES_AT_ONCE = 2000
_SENTENCE = 100  # characters, as `tokenizer.sample_size` counts sentences


class PlainText(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    documents: Documents  # for training, and those that are held out of it
    valid: Documents | None
    folder: Path  # in the cache, with the tokens

    @property
    def files(self) -> list[Path]:
        return [file.path for x in filter(None, (self.documents, self.valid)) for y in x.origins for file in y.files]

    @property
    def fingerprints(self) -> dict[str, object]:
        return {"data.train": [self.documents.fingerprint], "data.valid": self.valid and self.valid.fingerprint}

    @property
    def tokens(self) -> int:
        return (self.folder / "train.tokens").stat().st_size // np.dtype(token_dtype(self.tokenizer)).itemsize

    def log_report(self) -> None:
        counts = sum(len(origin.files) for origin in self.documents.origins), self.documents.size, self.tokens
        log.info("%s: %s file(s), %s documents, %s tokens", self.documents.name, *(f"{x:,}" for x in counts))
        if self.config.data.holds_out and self.documents.sample:
            log.info("%s documents are held out for validation", f"{len(self.documents.sample):,}")
        elif self.config.data.holds_out:
            log.warning("there is no validation, as there are too few documents to hold one out. Set data.valid.")

    def stream(self, config: Config) -> CorruptedStream:
        if self.tokens < (length := _row_tokens(config.data)):
            raise UserError(
                f"{self.documents.name} has {self.tokens:,} tokens to train on, and one row takes {length:,}. "
                "Give more text, or lower data.max_length."
            )
        how = length, self._corrupt(config.data), shapes_without_text(config)[0], config.seed
        return CorruptedStream(self.folder / "train.tokens", token_dtype(self.tokenizer), *how)

    def validation_pairs(self, config: Config) -> TokenPairs:
        """Corrupts the held-out text, with masks that depend on `data.seed` alone."""
        data, tokens = config.data, np.fromfile(self.folder / "valid.tokens", token_dtype(self.tokenizer))
        corrupt, length = self._corrupt(data), _row_tokens(data)
        rows = [row for row in np.split(tokens, range(length, len(tokens), length)) if len(row) > 1]
        pairs = [corrupt(row, [data.seed, number]) for number, row in enumerate(rows)]
        return TokenPairs.of(*([pair[side][:-1].tolist() for pair in pairs] for side in (0, 1)))

    def _corrupt(self, data: DataConfig) -> Corrupt:
        corrupt = partial(corrupt_spans, sentinels=self.tokenizer.sentinels, eos_id=self.tokenizer.eos_id)
        return partial(corrupt, noise_density=data.noise_density or 0, span_length=data.span_length)


@retried
def prepare_text(config: Config, tokenizer: Tokenizer | None, *, is_resumed: bool = False) -> PlainText:
    """Reads the text, learns a tokenizer unless there is one, and tokenises. The cache keeps each of these."""
    if config.train.custom_metric:
        raise UserError("pretraining is validated by its loss, and has no outputs for a metric. Leave out metric=.")
    if not is_resumed:
        for key, off in _FOR_PAIRS.items():
            config = switch_off(config, key, off, "is for pairs, and this run pretrains on plain text. Leave it out")
        config = with_settings_for_the_task(config)
    if tokenizer:
        _check_sentinels(tokenizer, config)
    data = config.data
    documents, valid = open_documents(data, "train"), open_documents(data, "valid") if data.valid else None
    held_out = {key_of(text, data.seed) for text in valid.texts()} if valid else set(documents.sample)
    identity = [FORMAT_VERSION, data.seed, documents.fingerprint, valid.fingerprint if valid else documents.sample]
    passed_over: dict[str, None] = {}

    def training_text() -> Iterator[str]:
        for text in documents.texts():
            if key_of(text, data.seed) in held_out:
                passed_over[text] = None
            else:
                yield from passages(text)

    if not any(training_text()):
        raise UserError(f"all of {documents.name} is in data.valid too. Give other text there, or leave it out.")
    if tokenizer is None:
        tokenizer = _learned_tokenizer(config, training_text(), documents.characters, identity)
        _check_sentinels(tokenizer, config)
    elif not is_resumed:
        if config.tokenizer.add_characters:
            tokenizer = vocabulary.with_lost_characters(tokenizer, ((text, "") for text in training_text()))
        first = list(islice(training_text(), _PASSAGES_AT_ONCE))
        vocabulary.log_coverage(tokenizer, first, "source", can_add=not config.tokenizer.add_characters)
    tokenizer = tokenizer.framed(None, None, plain=True)

    def build(folder: Path) -> None:
        _write_tokens(training_text(), tokenizer, folder / "train.tokens", documents.characters)
        texts = list(valid.texts() if valid else passed_over)
        _write_tokens(chain(*map(passages, texts)), tokenizer, folder / "valid.tokens", sum(map(len, texts)))

    folder = cached(cache_root(data.cache_dir), "tokens", [*identity, tokenizer.fingerprint], build)
    if not held_out:
        config = switch_off(config, "train.patience", None, "needs a validation set. Give data.valid")
    return PlainText(config, tokenizer, documents, valid, folder)


def _learned_tokenizer(config: Config, texts: Iterator[str], characters: int, identity: object) -> Tokenizer:
    share, rng = _SENTENCE * config.tokenizer.sample_size / characters, random.Random(config.data.seed)
    sample = [text for number, text in enumerate(texts) if rng.random() < share or not number]
    if config.train.fit and "tokenizer.vocab_size" not in sources_of(config).given:
        size = vocabulary.vocab_size_for(characters, sample[:: 1 + len(sample) // _PASSAGES_AT_ONCE])
        config = with_values(config, {"tokenizer.vocab_size": size})
    return vocabulary.tokenizer_with_sentinels(config.tokenizer, sample, identity, cache_root(config.data.cache_dir))


def _row_tokens(data: DataConfig) -> int:
    return tokens_for_a_row(data.max_length, data.noise_density or 0, data.span_length)


def _check_sentinels(tokenizer: Tokenizer, config: Config) -> None:
    data, count = config.data, len(tokenizer.sentinels)
    if not count:
        raise UserError(
            f"{config.train.init_from or config.tokenizer.model} has no sentinels such as <extra_id_0>, which stand "
            "for the hidden spans in pretraining. Start from a T5 or from a run of pretrain, or leave it out."
        )
    _, spans = noise_and_spans(_row_tokens(data), data.noise_density or 0, data.span_length)
    if spans > count:
        raise UserError(
            f"a row has {spans:,} spans, but the tokenizer has {count} sentinels. "
            "Lower data.max_length, or raise data.span_length."
        )


def _write_tokens(texts: Iterator[str], tokenizer: Tokenizer, path: Path, characters: int) -> None:
    with path.open("wb") as file, Progress("tokenising", characters) as progress:
        done = 0
        while chunk := list(islice(texts, _PASSAGES_AT_ONCE)):
            file.write(np.fromiter(chain.from_iterable(tokenizer.encode(chunk)), token_dtype(tokenizer)).tobytes())
            progress.update(done := min(characters, done + sum(map(len, chunk))), "characters")
