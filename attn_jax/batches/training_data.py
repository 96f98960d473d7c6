"""From the settings to a stream of batches: all the data work of a run, which the cache keeps."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attn_jax.batches.augmentation import Augmenter, SubwordDropout
from attn_jax.batches.plain_text import PlainText, prepare_text
from attn_jax.batches.shapes import Lengths, choose_row_lengths
from attn_jax.batches.stream import BatchStream
from attn_jax.batches.token_store import Encoding, Sentences, TokenPairs, open_store
from attn_jax.batches.vocabulary import check_coverage, fitted_vocab_size, trained_tokenizer, with_lost_characters
from attn_jax.config.loading import sources_of, switch_off
from attn_jax.config.schema import Config
from attn_jax.corpus.cleaning import Flaw, dropped_flaws, is_prompts, is_prompts_among_translations
from attn_jax.corpus.directions import check_directions
from attn_jax.corpus.formats import UnusedOptionError
from attn_jax.corpus.holding_out import Past
from attn_jax.corpus.index import Corpus, Pair
from attn_jax.corpus.mixing import with_shared_settings, with_tasks
from attn_jax.corpus.origins import check_reading_options
from attn_jax.corpus.own_settings import task_of
from attn_jax.corpus.selection import Selection, open_all, select
from attn_jax.corpus.task import as_the_corpora_show, as_the_settings_show
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root
from attn_jax.files.retrying import retried
from attn_jax.text import appearance
from attn_jax.text.directions import set_to_task
from attn_jax.text.languages import sentence_ends
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import Tokenizer, framed_for, normalize

log = logging.getLogger(__name__)

_SHARE_OF_PARAGRAPHS = 0.3


class TrainingData(NamedTuple):
    config: Config  # with the task filled in, and what follows from it
    text: Selection
    tokenizer: Tokenizer
    tokens: TokenPairs
    text_fingerprint: list[object]  # before pairs were dropped for their length in tokens
    encodings: list[Encoding]  # one for each corpus

    @property
    def files(self) -> list[Path]:
        return self.text.files

    @property
    def fingerprints(self) -> dict[str, object]:
        """What must be the same on every host and in every start, by the name that an error gives it."""
        return {
            "data.train": self.text_fingerprint[0],
            "data.valid": [corpus.fingerprint for corpus in self.text.valid],
            "the pairs that cleaning keeps": self.text_fingerprint[1],
            "the corpora's weights": [corpus.spec.weight for corpus in self.text.corpora],
        }

    def log_report(self) -> None:
        for level, line in self.report():
            log.log(level, "%s", line)

    def report(self) -> Iterator[tuple[int, str]]:
        """Yields lines with their log levels, on what was dropped and what looks wrong with the rest."""
        yield from self.text.report()
        for task in tasks if len(tasks := self.config.data.tasks or ()) > 1 else ():
            asked_by = task.prompt or task.prefix
            yield logging.INFO, f"task {task.name}" + (f", asked for by {asked_by!r}" if asked_by else "")
        for corpus, kept in zip(self.text.corpora, self._kept_by_corpus(), strict=True):
            for role, side in () if is_prompts(corpus, self.config.data) else self.tokens._asdict().items():
                done = appearance.preparation_of(self._sample(side, kept))
                if done and not (done == "tokenised" and self.config.data.tokenized):
                    hint = ", or set data.tokenized=true if a benchmark asks for this" if done == "tokenised" else ""
                    doubt = f"its {role} looks {done}, and so will a model's. Give plain text{hint}"
                    yield logging.WARNING, f"{corpus.name}: {doubt}"

    def clean_pairs(self) -> Iterator[Pair]:
        """Yields all pairs that pass cleaning, whether they are trained on or held out."""
        clean = self.text.flaws & (dropped_flaws(self.config.data) & ~Flaw.HELD_OUT).value == 0
        return ((normalize(source), normalize(target)) for source, target in self.text.pairs(clean))

    def stream(self, config: Config) -> BatchStream:
        weights = [corpus.spec.weight for corpus in self.text.corpora]
        shares = [weight or 1 for weight in weights] if any(weights) else None
        return batch_stream(config, self.tokenizer, self.tokens, self._kept_by_corpus(), shares)

    def familiar_length(self) -> int:
        """Returns the maximum source length, in tokens, that a model of this text can be trusted with. That is one
        and a half times the 99.9th percentile of the training sources' lengths."""
        usual = np.quantile(self.tokens.source.lengths[self._without_prompts(self.text.kept)], 0.999)
        return max(2, min(math.ceil(1.5 * usual), self.text.config.max_length - 1))

    def has_paragraphs(self) -> bool:
        """Returns whether so many sources have several sentences that the model should get such lines whole."""
        sources = self._sample(self.tokens.source, self._without_prompts(self.text.kept))
        several = [bool(sentence_ends(text, self.text.config.source_lang or "")) for text in sources]
        return sum(several) > _SHARE_OF_PARAGRAPHS * len(several)

    def most_extra_tokens(self) -> int:
        """Returns the largest number of tokens by which a training target is longer than its source."""
        return int((self.tokens.target.lengths - self.tokens.source.lengths)[self.text.kept].max())

    def sample_with_copies(self, size: int) -> list[Pair]:
        """Samples from the training pairs, and from those that were dropped only because their sides are equal."""
        rows = self._without_prompts(self.text.flaws & (dropped_flaws(self.config.data) & ~Flaw.COPY).value == 0)
        chosen = np.random.default_rng(0).choice(rows, min(size, len(rows)), replace=False)
        sources, targets = (self._texts(side, chosen) for side in self.tokens)
        return list(zip(sources, targets, strict=True))

    def has_prompts(self) -> bool:
        return any(is_prompts(corpus, self.config.data) for corpus in self.text.corpora)

    def are_summaries(self) -> list[bool]:
        """Returns, for each corpus, whether its answers summarise its prompts, as the model gets them."""
        return [
            is_prompts(corpus, self.config.data)
            and appearance.are_summaries(self._sample(self.tokens.source, kept), self._sample(self.tokens.target, kept))
            for corpus, kept in zip(self.text.corpora, self._kept_by_corpus(), strict=True)
        ]

    def _without_prompts(self, mask: np.ndarray) -> np.ndarray:
        """Returns the rows in `mask`, but none that a run of translations mixes in for another task."""
        are_others = [is_prompts_among_translations(corpus, self.config.data) for corpus in self.text.corpora]
        rows = np.flatnonzero(mask & ~np.repeat(are_others, [corpus.size for corpus in self.text.corpora]))
        return rows if len(rows) else np.flatnonzero(mask)

    def _kept_by_corpus(self) -> list[np.ndarray]:
        sizes = [corpus.size for corpus in self.text.corpora]
        kept = np.flatnonzero(self.text.kept).astype(np.min_scalar_type(-sum(sizes)))
        return np.split(kept, np.searchsorted(kept, np.cumsum(sizes)[:-1]))

    def _sample(self, side: Sentences, among: np.ndarray) -> list[str]:
        return self._texts(side, among[:: max(1, len(among) // appearance.SAMPLE_LINES)])

    def _texts(self, side: Sentences, indices: np.ndarray) -> list[str]:
        frames = [encoding.tokenizer.needed_frame() for encoding in self.encodings]
        framing_ids = [len(frame.source if side is self.tokens.source else frame.target) for frame in frames]
        corpora = np.searchsorted(np.cumsum([corpus.size for corpus in self.text.corpora]), indices, "right")
        return [
            self.tokenizer.decode(ids[framing_ids[x] :]) for x, ids in zip(corpora, side.lists(indices), strict=True)
        ]


def batch_stream(
    config: Config,
    tokenizer: Tokenizer,
    tokens: TokenPairs,
    groups: list[np.ndarray],
    weights: list[float] | None = None,
) -> BatchStream:
    rate, augment = config.train.subword_dropout, None
    if rate and tokenizer.originals:
        raise UserError("train.subword_dropout would break up a published model's prefixes and tags. Set it to 0.")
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
        row_length=config.train.row_length or _row_lengths(config, tokens, np.concatenate(groups)),
        seed=config.seed,
    )


def _row_lengths(config: Config, tokens: TokenPairs, kept: np.ndarray) -> tuple[Lengths, ...]:
    source, target = (side.lengths[kept] + 1 for side in tokens)
    return choose_row_lengths(source, target, config.train.batch_tokens, config.model.d_model)


def check_settings(config: Config) -> None:
    """Refuses settings that are valid each, but not enough to train."""
    data = config.data
    if not data.train:
        raise UserError(
            f"data.train is not set. Add it, as in data.train={'text/' if data.noise_density else 'pairs.tsv'}."
        )
    if data.noise_density:
        return
    if not (data.source_lang and data.target_lang) and (data.source_lang or data.target_lang or data.is_translation):
        missing = "data.target_lang" if data.source_lang else "data.source_lang"
        raise UserError(f"{missing} is not set. Add it for translation, or leave out both languages for another task.")


def own_tokenizer(config: Config) -> Tokenizer | None:
    return SentencePieceTokenizer.read(Path(config.tokenizer.model).expanduser()) if config.tokenizer.model else None


def prepare_either(
    config: Config, tokenizer: Tokenizer | None = None, past: Past | None = None, *, is_resumed: bool = False
) -> TrainingData | PlainText:
    """Prepares pairs or, for pretraining, plain text."""
    if not config.data.noise_density:
        return prepare(config, tokenizer, past, is_resumed=is_resumed)
    check_settings(config)
    return prepare_text(config, tokenizer or own_tokenizer(config), is_resumed=is_resumed)


@retried
def prepare(
    config: Config, tokenizer: Tokenizer | None = None, past: Past | None = None, *, is_resumed: bool = False
) -> TrainingData:
    """Reads and cleans the text, learns a tokenizer unless there is one here or in the settings, and tokenises.

    A run that `is_resumed` looked at its text when it began, and keeps what it chose then.
    """
    check_settings(config := with_shared_settings(config))
    config = config if is_resumed else as_the_settings_show(config)
    tokenizer = tokenizer or own_tokenizer(config)
    try:
        check_reading_options(config.data, "train", "valid", "test")
    except UnusedOptionError as error:
        if not is_resumed:
            raise
        log.warning("%s This run goes on with the text that it began with.", error)
    corpora = open_all(config.data)
    if not is_resumed:
        is_read_as_prompts = config.data.is_translation is False
        config = as_the_corpora_show(config, corpora.train, corpora.valid + corpora.test)
        if config.data.is_translation is False and not is_read_as_prompts:  # whose line breaks stay
            corpora = open_all(config.data)
        config = with_tasks(config, corpora, tokenizer)
    text = select(config.data, corpora, past)
    if tokenizer is None:
        settings = config.tokenizer
        if config.train.fit and "tokenizer.vocab_size" not in sources_of(config).given:
            settings = dataclasses.replace(settings, vocab_size=fitted_vocab_size(text))
        tokenizer = trained_tokenizer(settings, text)
        check_directions(config, corpora, tokenizer)
    else:
        if config.tokenizer.add_characters and not is_resumed:
            tokenizer = with_lost_characters(tokenizer, text.pairs(text.kept))
        (tokenizer := framed_for(tokenizer, config)).needed_frame()
        if not is_resumed:
            check_directions(config, corpora, tokenizer)
            check_coverage(tokenizer, text, can_add=not config.tokenizer.add_characters)
    encodings = [_encoding_of(corpus, tokenizer, config) for corpus in text.corpora]
    if config.train.augment and len({(x.tokenizer.frame, x.limit) for x in encodings}) > 1:
        config = switch_off(config, "train.augment", 0, "cannot tell these corpora's prefixes from text. Leave it out")
    tokens, is_truncated = open_store(text.corpora, encodings, cache_root(config.data.cache_dir))
    longer_side = np.maximum(tokens.source.lengths, tokens.target.lengths)
    if not (is_resumed and past and past.held_out):  # like training, new sets do without pairs that are too long
        fits = longer_side < config.data.max_length
        short = {split: [x for x in rows if fits[x]] for split, rows in text.held_out.items()}
        if short != text.held_out:  # holding out takes a pass over all pairs
            text = text.holding_out(short)
    kept = text.without_long(longer_side, is_truncated)
    return TrainingData(config, kept, tokenizer, tokens, text.fingerprint, encodings)


def _encoding_of(corpus: Corpus, tokenizer: Tokenizer, config: Config) -> Encoding:
    task = task_of(corpus.spec, config.data)
    tag = task.prefix if task and task.prefix in tokenizer.tags else ""
    truncates = config.data.truncate and is_prompts(corpus, config.data)
    return Encoding(
        framed_for(tokenizer, set_to_task(config, task), tag), config.data.max_length if truncates else None
    )
