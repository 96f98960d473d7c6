"""Text made ready for a caller's own loop: a corpus, sentence pairs in memory, or the lines of a language model."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from attn_jax.batches import training_data
from attn_jax.batches.plain_text import PlainText
from attn_jax.batches.stream import Cursor, Share, Stream
from attn_jax.batches.token_store import Encoding, TokenPairs
from attn_jax.batches.vocabulary import tokenizer_of_texts
from attn_jax.config.schema import Config, DataConfig
from attn_jax.config.templates import parse_template
from attn_jax.core.arguments import check_text
from attn_jax.core.batch import Batch
from attn_jax.corpus.index import Pair, open_corpora, read_pairs
from attn_jax.corpus.task import as_the_pairs_show
from attn_jax.errors import UserError
from attn_jax.text.tokenizer import Tokenizer, framed_for

if TYPE_CHECKING:  # `attn-jax corpus` prepares text without JAX
    from attn_jax.core.seq2seq import Seq2Seq
    from attn_jax.training.plan.parents import Parent

log = logging.getLogger(__name__)


@dataclass
class Prepared:
    """A `tokenizer`, the `batches` of some text, the corpus's `valid` and `test` pairs, and a `seq2seq` to train.

    `config` has the task that the text shows, and what it inherits from `train.init_from`.
    """

    config: Config
    tokenizer: Tokenizer
    _stream: Stream
    _pairs_of: Callable[[str], list[Pair]]
    _parent: "Parent | None"
    _factory: Any

    @cached_property
    def seq2seq(self) -> "Seq2Seq":
        """The model before its first update: that of `train.init_from`, or else one with fresh weights."""
        from attn_jax.training.plan.first_weights import untrained

        return untrained(self.config, self.tokenizer, self._parent and self._parent.seq2seq, self._factory)

    def batches(self, start: Sequence[int] = (), *, devices: int = 1) -> Iterator[tuple[Batch, Cursor]]:
        """Yields endless packed batches in a few shapes, each with a cursor: three integers, starting with its
        `epoch`, from 0. As `start`, a cursor resumes after its batch. The rows are a multiple of `devices`."""
        if np.shape(start) not in ((0,), (3,)) or devices < 1:
            raise UserError("batches takes a cursor that it has yielded, or none, and 1 or more devices.")
        return self._stream.from_cursor(Cursor(*map(int, start)), Share(parts=devices))

    @property
    def valid(self) -> list[Pair]:
        return self._pairs_of("valid")

    @property
    def test(self) -> list[Pair]:
        return self._pairs_of("test")


def prepare_run(config: Config, *, model: Any = None) -> training_data.TrainingData | PlainText:
    """Fills the cache, as `attn-jax prepare` does. `model` is as in `train`.

    The result's `report()` and `clean_pairs()` are what `attn-jax corpus` shows.
    """
    config, parent = _with_parent(config, model)
    return training_data.prepare_either(config, parent and parent.seq2seq.tokenizer, parent and parent.past)


def prepare(
    config: Config,
    text: Iterable[tuple[str, str]] | Iterable[str] | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    model: Any = None,
) -> Prepared:
    """Tokenises `text`, or else the corpus in `config.data`, for batches as `train` would make them.

    `text` holds (source, target) pairs, or plain lines, which become targets with an empty source. A tokenizer is
    learned from it unless one is given: here, as `tokenizer.model`, or by `train.init_from`. `model` is as in `train`.

        data = attn_jax.prepare(config, [("A dog.", "Ein Hund."), ...])
        for batch, cursor in data.batches():
            ...
    """
    if not isinstance(config, Config):
        raise UserError(f"prepare takes a Config, but got {config!r:.60}. Make one with attn_jax.load_config.")
    if not isinstance(tokenizer, Tokenizer | None):
        raise UserError(f"tokenizer should be a tokenizer, but is {tokenizer!r:.60}. Use attn_jax.load_tokenizer.")
    config, parent = _with_parent(config, model)
    if parent and tokenizer:
        raise UserError("train.init_from brings its own tokenizer. Leave out tokenizer=.")
    tokenizer = parent.seq2seq.tokenizer if parent else tokenizer
    if text is None:
        data = training_data.prepare_either(config, tokenizer, parent and parent.past)
        data.log_report()
        return Prepared(data.config, data.tokenizer, data.stream(data.config), partial(_held_back, data), parent, model)
    if config.data.noise_density:
        raise UserError("pretraining reads files. Set data.train or, for text in memory, use attn_jax.corrupt_spans.")

    pairs = _usable_pairs(text)
    config = as_the_pairs_show(config, pairs)
    tokenizer = tokenizer or training_data.own_tokenizer(config)
    tokenizer = tokenizer or tokenizer_of_texts(config.tokenizer, pairs, config.data.seed)
    tokenizer = framed_for(tokenizer, config)
    tokens = _tokens_of(pairs, tokenizer, config.data)
    kept = np.flatnonzero(np.maximum(tokens.source.lengths, tokens.target.lengths) < config.data.max_length)
    if len(kept) < len(pairs):
        count = f"{len(pairs) - len(kept):,} of {len(pairs):,}"
        too_long = f"{count} texts are longer than data.max_length={config.data.max_length} tokens"
        if not len(kept):
            raise UserError(f"{too_long}. Raise it, or split them.")
        log.warning("%s, and are left out", too_long)
    stream = training_data.batch_stream(config, tokenizer, tokens, [kept])
    return Prepared(config, tokenizer, stream, lambda split: [], parent, model)


def _tokens_of(pairs: list[Pair], tokenizer: Tokenizer, data: DataConfig) -> TokenPairs:
    has_prompts = data.is_translation is False and bool(pairs[0][0])  # a language model's lines have none
    encoding = Encoding(tokenizer, data.max_length if data.truncate and has_prompts else None)
    sources, long_sources = encoding.encode([source for source, _ in pairs], "source")
    targets, long_targets = encoding.encode([parse_template(data.answer or "").around(x) for _, x in pairs], "target")
    if truncated := {*long_sources, *long_targets}:
        count = f"{len(truncated):,} of {len(pairs):,}"
        log.warning("%s pairs are longer than data.max_length=%d tokens, and are truncated", count, data.max_length)
    return TokenPairs.of(sources, targets)


def _with_parent(config: Config, factory: Any) -> tuple[Config, "Parent | None"]:
    """Opens the model in `train.init_from`, if any, and settles what the settings inherit from it."""
    if not config.train.init_from:
        return config, None
    from attn_jax.training.plan.settings import settle

    return (settle(config, factory=factory) if factory else settle(config))[:2]


def _held_back(data: training_data.TrainingData | PlainText, split: Any) -> list[Pair]:
    if isinstance(data, PlainText):
        rows = np.arange(len((pairs := data.validation_pairs(data.config)).source.lengths) * (split == "valid"))
        sources, targets = (map(data.tokenizer.decode, side.lists(rows)) for side in pairs)
        return list(zip(sources, targets, strict=True))
    text = data.text
    sets = text.held_out_pairs() if text.held_out else {}
    return read_pairs(open_corpora(text.config, split)) or [x for name in sets if split in name for x in sets[name]]


def _usable_pairs(text: Any) -> list[Pair]:
    if (
        isinstance(text, str | bytes | os.PathLike | Mapping)
        or hasattr(text, "columns")
        or not isinstance(text, Iterable)
    ):
        raise UserError(
            f"text should be a list of (source, target) pairs or of lines, not a {type(text).__name__}. "
            "For a corpus in files, set data.train and leave it out."
        )
    items = list(text)
    is_one_sided, pairs = bool(items) and isinstance(items[0], str), []
    for index, item in enumerate(items):
        if not is_one_sided and not (isinstance(item, tuple | list | np.ndarray) and len(item) == 2):
            raise UserError(f"text[{index}] should be a (source, target) pair, but is {item!r:.60}.")
        sides = [item] if is_one_sided else list(item)
        for side in sides:
            check_text(side, f"text[{index}]")
        sides = [side.removeprefix("\ufeff") for side in sides]  # a file's first line may bring that along
        if all(side.strip() for side in sides):
            pairs.append(("" if is_one_sided else sides[0], sides[-1]))
    if not pairs:
        raise UserError("text has nothing to train on. Give pairs with both sides, or lines that are not blank.")
    if len(pairs) < len(items) and not is_one_sided:
        log.warning(
            "%s of %s pairs have an empty side, and are left out", f"{len(items) - len(pairs):,}", f"{len(items):,}"
        )
    return pairs
