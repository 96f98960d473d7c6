"""Checks on the texts that callers pass, and the ranges of their settings."""

import dataclasses
import re
from collections.abc import Iterable, Sized
from typing import Any

from attn_jax.errors import UserError

SURROGATE = re.compile("[\ud800-\udfff]")


def bounded(default: Any, **bounds: Any) -> Any:
    """Declares a setting with a range, such as `ge=1`, which is checked when settings are loaded."""
    return dataclasses.field(default=default, metadata=bounds)


def as_texts(texts: Any, name: str) -> list[str]:
    """Returns the argument `name` as a list of checked texts. A bare string is one text."""
    texts = [texts] if isinstance(texts, str) else texts
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise UserError(f"{name} should be a string or a list of strings, but is {texts!r:.60}.")
    texts = list(texts)
    for index, text in enumerate(texts):
        check_text(text, f"{name}[{index}]")
    return texts


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise UserError(f'{name} should be a string, but is {text!r:.60}. Give "" for a missing one.')
    if not text.isascii() and SURROGATE.search(text):  # how Python passes on bytes that it could not read
        raise UserError(f"{name} is not valid Unicode. Read it again, with its own encoding.")


def check_one_for_each(sources: Sized, targets: Sized) -> None:
    if len(sources) != len(targets):
        raise UserError(f"there are {len(sources):,} sources but {len(targets):,} targets. Give one for each.")


def token_ids(tokenizer: Any, texts: Any, role: str, limit: int, reason: str = "the model takes") -> list[list[int]]:
    """Returns the ids of a caller's sources or targets, each with EOS. A text of over `limit` tokens is refused."""
    sentences = [[*ids, tokenizer.eos_id] for ids in tokenizer.encode(as_texts(texts, f"{role}s"), role)]
    for index, ids in enumerate(sentences):
        if len(ids) > limit:
            raise UserError(f"{role}s[{index}] has {len(ids):,} tokens, and {reason} {limit:,}. Shorten it.")
    return sentences
