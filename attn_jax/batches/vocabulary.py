"""Learns a tokenizer from the training text, or checks how well a given one covers it."""

import io
import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from attn_jax.batches.token_store import SIDES
from attn_jax.config.schema import TokenizerConfig
from attn_jax.corpus.selection import Selection
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root, cached
from attn_jax.text.adding_characters import with_characters
from attn_jax.text.languages import Role
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import SOURCE, TAG, Tokenizer, normalize

log = logging.getLogger(__name__)

_RECIPE_VERSION = 1  # part of the cache's key: raise it when `_train` would give another model
_CHECKED_PAIRS, _CHECKED_BYTES, _LOOKED_AT = 50_000, 500_000, 1000
_WARNING_SHARE = 0.001
_MAX_FITTED_PIECES = 8000
_MAX_SENTENCE_BYTES = 4192  # in bytes; SentencePiece passes over a longer one
_LIKE_T5: dict[str, Any] = {"pad_id": 0, "unk_id": 2, "user_defined_symbols": [f"▁<extra_id_{n}>" for n in range(100)]}


def trained_tokenizer(config: TokenizerConfig, text: Selection) -> Tokenizer:
    """Returns a BPE or character tokenizer with byte fallback, trained on both sides once and then cached."""
    tags = _tags(text)

    def sentences() -> Iterator[str]:  # drawn here, since SentencePiece's own sampling ignores its seed
        for source, target in text.sample(config.sample_size):
            yield normalize(source.partition(" ")[2] if source.startswith(tags) else source)
            yield normalize(target)

    def build(folder: Path) -> None:
        pieces = "characters" if config.type == "char" else f"{config.vocab_size:,} pieces"
        log.info("training a tokenizer of %s", pieces)
        is_laid_out = text.config.is_translation is False and any("\n" in "".join(x) for x in text.sample(_LOOKED_AT))
        (folder / SOURCE).write_bytes(_train(sentences(), config, tags, keeps_spaces=is_laid_out))

    inputs = [_RECIPE_VERSION, text.fingerprint, config.vocab_size, config.sample_size, text.config.seed]
    inputs += ["digits"] if config.split_digits else []
    inputs += ["characters"] if config.type == "char" else []
    inputs += [tags] if tags and text.config.tasks else []
    folder = cached(cache_root(text.config.cache_dir), "tokenizers", inputs, build, _looks_whole)
    return SentencePieceTokenizer.read(folder / SOURCE)


def tokenizer_with_sentinels(config: TokenizerConfig, sample: list[str], identity: Any, cache: Path) -> Tokenizer:
    """Does the same for pretraining, with T5's special tokens. `identity` tells the cache which text `sample` is."""

    def build(folder: Path) -> None:
        log.info("training a tokenizer of %s pieces", f"{config.vocab_size:,}")
        (folder / SOURCE).write_bytes(_train(iter(sample), config, (), **_LIKE_T5))

    inputs = [_RECIPE_VERSION, identity, config.type, config.vocab_size, config.sample_size, config.split_digits]
    return SentencePieceTokenizer.read(cached(cache, "tokenizers", inputs, build) / SOURCE)


def fitted_vocab_size(text: Selection) -> int:
    return vocab_size_for(_kept_bytes(text), map("".join, text.sample(_CHECKED_PAIRS)))


def vocab_size_for(corpus_bytes: int, sample: Iterable[str]) -> int:
    """Returns a size that grows with the square root of the corpus, and leaves room for words in large scripts."""
    characters = {character for text in sample for character in text}
    size = max(min(2.4 * math.sqrt(corpus_bytes), _MAX_FITTED_PIECES), 2 * len(characters) + 500)
    return 500 * math.ceil(size / 500)


def _kept_bytes(text: Selection) -> int:
    corpora = zip(text.corpora, text.by_corpus(text.kept), strict=True)
    return sum(int(corpus.index["bytes"][kept].sum()) for corpus, kept in corpora)


def tokenizer_of_texts(config: TokenizerConfig, pairs: Sequence[tuple[str, str]], seed: int) -> Tokenizer:
    """Trains a tokenizer as `trained_tokenizer` does, but on pairs in memory and without the cache."""
    chosen = np.sort(np.random.default_rng(seed).permutation(len(pairs))[: config.sample_size])
    sentences = (normalize(text) for index in chosen for text in pairs[index] if text.strip())
    is_laid_out = any("\n" in text.strip() for index in chosen for text in pairs[index])
    return SentencePieceTokenizer({SOURCE: _train(sentences, config, (), keeps_spaces=is_laid_out)})


def check_coverage(tokenizer: Tokenizer, text: Selection, *, can_add: bool) -> None:
    """Logs how much of the text an existing tokenizer maps to the unknown token, and refuses a tag that it lacks."""
    if missing := [tag for tag in _tags(text) if tag not in tokenizer.tags]:
        tags, remedy = ", ".join(tokenizer.tags) or "none", "To name a corpus's language, give it target_lang instead"
        raise UserError(f"the tokenizer has no tag {missing[0]}. Its tags are: {tags}. {remedy}.")
    sample = text.sample(math.ceil(_CHECKED_BYTES * np.count_nonzero(text.kept) / _kept_bytes(text)))
    for role, texts in zip(SIDES, zip(*sample, strict=True), strict=True):
        log_coverage(tokenizer, texts, role, can_add=can_add)


def log_coverage(tokenizer: Tokenizer, texts: Sequence[str], role: Role, *, can_add: bool) -> None:
    unknown = tokenizer.unknown_text(texts, role)
    share = len(unknown) / max(1, sum(map(len, tokenizer.encode(texts, role))))
    commonest = Counter("".join(unknown).replace("▁", "")).most_common(10)
    lost = ", ".join(f"{character!r} ({count:,})" for character, count in commonest)
    message = f"{share:.2%} of {role} tokens are unknown"
    if lost:
        message += f"; the commonest lost characters are {lost}"
        message += ". tokenizer.add_characters=true adds them" if can_add else ""
    log.log(logging.WARNING if share > _WARNING_SHARE else logging.INFO, "%s", message)


def with_lost_characters(tokenizer: Tokenizer, pairs: Iterator[tuple[str, str]]) -> Tokenizer:
    """Gives a token to each character of the training text that would become the unknown token."""
    lost = set[str]()
    while some := list(itertools.islice(pairs, _LOOKED_AT)):
        for role, texts in zip(SIDES, zip(*some, strict=True), strict=True):
            lost.update(*tokenizer.unknown_text(texts, role))
    if not (added := sorted(character for character in lost if character != "▁" and not character.isspace())):
        return tokenizer
    log.info("adding %d characters to the vocabulary: %.200s", len(added), " ".join(added))
    return with_characters(tokenizer, added)


def _looks_whole(folder: Path) -> bool:
    try:
        model = SentencePieceTokenizer.read(folder / SOURCE).files[SOURCE]
    except UserError:
        return False
    return b"identity" in model[-100:]  # the normaliser's name, which comes after all the pieces


def _tags(text: Selection) -> tuple[str, ...]:
    tags = {task.prefix for task in text.config.tasks or () if task.prefix and TAG.fullmatch(task.prefix)}
    return tuple(sorted(tags | {f">>{corpus.spec.tag}<<" for corpus in text.corpora if corpus.spec.tag}))


def _train(
    sentences: Iterator[str],
    config: TokenizerConfig,
    tags: tuple[str, ...],
    *,
    keeps_spaces: bool = False,
    **others: Any,
) -> bytes:
    model, vocab_size = io.BytesIO(), config.vocab_size
    options: dict[str, Any] = {"character_coverage": 0.9999, "unk_id": 0} | (
        {"control_symbols": list(tags)} if tags else {}
    )
    if config.split_digits:
        options["split_digits"] = True
    if keeps_spaces:  # as texts of several lines may be indented
        options |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
    if config.type == "char":  # every character is one token, and so is every space
        options |= {"character_coverage": 1.0, "add_dummy_prefix": False, "remove_extra_whitespaces": False}
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.encode()[:_MAX_SENTENCE_BYTES].decode(errors="ignore") for text in sentences),
            model_writer=model,
            model_type=config.type,
            vocab_size=vocab_size,
            hard_vocab_limit=False,  # a small corpus gets a smaller vocabulary
            byte_fallback=True,
            normalization_rule_name="identity",
            eos_id=1,
            bos_id=-1,
            minloglevel=2,
            **options | others,
        )
    except RuntimeError as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"tokenizer.vocab_size={vocab_size} cannot hold this text's characters. Raise it above {needed[1]}."
            ) from None
        raise
    return model.getvalue()
