"""Finds what a model cannot read: invisible characters, and letters and signs that its vocabulary lacks."""

import functools
import unicodedata
from collections import Counter

import regex

from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.sentences.spans import Kind, Span, overlaid, stretches_between
from attn_jax.translation.sentences.words import WORD

# Joiners are part of the spelling in Persian and Indic scripts, and of emoji.
_INVISIBLE = regex.compile(
    r"[\u00ad\u034f\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"
    r"|(?<=^|[\p{Latin}\p{Cyrillic}\p{Greek}\p{N}\p{P}\p{Cf}\s])[\u200c\u200d]"
)
_ODD_SPACE = regex.compile(r"[\u00a0\u2000-\u200a\u202f\u205f]")
_WITHIN_A_PHRASE = regex.compile(r"[ ,'\u2019\u3001\uff0c-]*")
_WORD_OR_FORMULA = regex.compile(rf"[A-Za-z0-9]++(?:[<>^~\\][A-Za-z0-9]++)++[\^~]?|{WORD.pattern}")  # such as x<y
_PIECES_OF_A_KNOWN_SCRIPT, _SHARE_OF_A_KNOWN_SCRIPT = 100, 0.01  # either will do; noise in a corpus gives a few


def visible(text: str, spans: list[Span]) -> str:
    """Normalises spaces and accents, and removes invisible characters such as soft hyphens, except in `spans`."""
    prose = [_tidied(text[start:end]) for start, end in stretches_between(spans, len(text))]
    return "".join(before + span.text for before, span in zip(prose, spans, strict=False)) + prose[-1]


def is_tidy(text: str) -> bool:
    return text.isascii() or _tidied(text) == text


def _tidied(text: str) -> str:
    return unicodedata.normalize("NFC", _ODD_SPACE.sub(" ", _INVISIBLE.sub("", text)))


def with_unreadable(spans: list[Span], text: str, tokenizer: Tokenizer) -> list[Span]:
    """Adds a span for each phrase or sign between `spans` that the model would lose, or invent something for."""
    if not (unreadable := {one for one in set(text) if not _can_read(tokenizer.unframed, one)}):
        return spans
    found: list[Span] = []
    for start, end in stretches_between(spans, len(text)):
        for word in _WORD_OR_FORMULA.finditer(text, start, end):
            if not unreadable.isdisjoint(word[0]):
                kind, first = Kind.KEPT if any(map(str.isalnum, word[0])) else Kind.MARK, word.start()
                goes_on = found and found[-1].start >= start and found[-1].kind == kind == Kind.KEPT
                if goes_on and _WITHIN_A_PHRASE.fullmatch(text, found[-1].end, first):
                    first = found.pop().start
                found.append(Span(first, word.end(), kind, "", opens=text[word.end() : word.end() + 1].isalnum()))
    return overlaid(spans, [x._replace(text=text[x.start : x.end]) for x in found])


@functools.lru_cache(maxsize=2**14)
def _can_read(tokenizer: Tokenizer, character: str) -> bool:
    if character.isspace() or unicodedata.category(character) in ("Mn", "Mc", "Cf"):  # they go with a letter
        return True
    ids = tokenizer.encode_one(character)
    if not ids or tokenizer.unk_id in ids:
        return False
    # Any letter can be spelled in bytes, but they mean nothing to a model that never met its script.
    return not character.isalpha() or character.isascii() or _script(character) in _known_scripts(tokenizer)


@functools.lru_cache(maxsize=8)
def _known_scripts(tokenizer: Tokenizer) -> set[str]:
    names = tokenizer.piece_names(range(tokenizer.vocab_size))
    counts = Counter(_script(name[-1]) for name in names if name[-1:].isalpha())
    least = min(_PIECES_OF_A_KNOWN_SCRIPT, _SHARE_OF_A_KNOWN_SCRIPT * len(names))
    return {script for script, count in counts.items() if count >= least}


@functools.lru_cache(maxsize=2**14)
def _script(letter: str) -> str:
    """Returns the name of a letter's script, such as LATIN, CYRILLIC or CJK."""
    return unicodedata.name(unicodedata.normalize("NFKC", letter)[0], "?").replace("-", " ").split()[0]
