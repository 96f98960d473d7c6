"""Text made ready for a caller's own loop: a corpus, sentence pairs in memory, or the lines of a language model."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from attn_jax.batches import training_data
from attn_jax.batches.stream import Batch, BatchStream, Cursor, Share
from attn_jax.batches.token_store import Sentences, TokenPairs
from attn_jax.batches.vocabulary import tokenizer_of_texts
from attn_jax.config.schema import Config
from attn_jax.corpus.index import Pair, open_corpora, read_pairs
from attn_jax.corpus.selection import Selection
from attn_jax.corpus.task import as_the_pairs_show
from attn_jax.errors import UserError
from attn_jax.text.tokenizer import Tokenizer, check_text, framed_for

log = logging.getLogger(__name__)


class Prepared:
    """A `tokenizer`, the `batches` of some text, the corpus's `valid` and `test` pairs, and the `config` with the
    task that the text shows."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, stream: BatchStream, pairs_of: Callable[[str], list[Pair]]
    ) -> None:
        self.config, self.tokenizer, self._stream, self._pairs_of = config, tokenizer, stream, pairs_of

    def batches(self, start: Sequence[int] = (), *, devices: int = 1) -> Iterator[tuple[Batch, Cursor]]:
        """Endless packed batches in at most two shapes, each with a cursor: three integers, of which the first is its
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


def prepare(
    config: Config, text: Iterable[tuple[str, str]] | Iterable[str] | None = None, *, tokenizer: Tokenizer | None = None
) -> Prepared:
    """Tokenises `text`, or else the corpus in `config.data`, for batches as `train` would make them.

    `text` holds (source, target) pairs, or plain lines, which become targets with an empty source. A tokenizer is
    learned from it unless one is given, here or as `tokenizer.model`.

        data = attn_jax.prepare(config, [("A dog.", "Ein Hund."), ...])
        for batch, cursor in data.batches():
            ...
    """
    if not isinstance(config, Config):
        raise UserError(f"prepare takes a Config, but got {config!r:.60}. Make one with attn_jax.load_config.")
    if not isinstance(tokenizer, Tokenizer | None):
        raise UserError(f"tokenizer should be a tokenizer, but is {tokenizer!r:.60}. Use attn_jax.load_tokenizer.")
    if text is None:
        data = training_data.prepare(config, tokenizer)
        data.log_report()
        return Prepared(data.config, data.tokenizer, data.stream(data.config), partial(_held_back, data.text))

    pairs = _usable_pairs(text)
    config = as_the_pairs_show(config, pairs)
    tokenizer = tokenizer or training_data.own_tokenizer(config)
    tokenizer = tokenizer or tokenizer_of_texts(config.tokenizer, pairs, config.data.seed)
    tokenizer = framed_for(tokenizer, config)
    sources, targets = zip(*pairs, strict=True)
    tokens = TokenPairs(Sentences.of(tokenizer.encode(sources)), Sentences.of(tokenizer.encode(targets, "target")))
    kept = np.flatnonzero(np.maximum(tokens.source.lengths, tokens.target.lengths) < config.data.max_length)
    if len(kept) < len(pairs):
        count = f"{len(pairs) - len(kept):,} of {len(pairs):,}"
        too_long = f"{count} texts are longer than data.max_length={config.data.max_length} tokens"
        if not len(kept):
            raise UserError(f"{too_long}. Raise it, or split them.")
        log.warning("%s, and are left out", too_long)
    return Prepared(config, tokenizer, training_data.batch_stream(config, tokenizer, tokens, [kept]), lambda split: [])


def _held_back(text: Selection, split: Any) -> list[Pair]:
    return read_pairs(open_corpora(text.config, split)) or (text.held_out_pairs()[split] if text.held_out else [])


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
