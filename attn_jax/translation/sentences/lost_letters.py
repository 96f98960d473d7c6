"""Puts back a letter that a model's vocabulary lacks. T5 writes the unknown token for the Ö of Österreich.

Each letter that could stand there is shown to the model in a spelling that it can read, and the likeliest wins.
"""

import itertools
from typing import NamedTuple

import numpy as np

from attn_jax.batches.token_store import TokenPairs
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.engines.engine import Engine, Ids

# For the languages that T5 translates into: the letters that it lacks, each with the spelling that stands in for it.
_WORD_INITIAL = {
    "de": {"Ä": "ä", "Ö": "ö"},
    "fr": {"À": "à", "Â": "â", "Ç": "ç", "Ê": "ê", "Î": "î", "Ô": "ô", "Œ": "Oe", "œ": "oe"},
    "ro": {"Ă": "ă", "Ş": "ş", "Ţ": "ţ"},
}
_WORD_INTERNAL = {"fr": {"œ": "oe", "ë": "e", "ï": "i"}}
_MIN_MARGIN = 1.0  # in nats, over the next likeliest letter

_Gaps = dict[int, dict[str, str]]  # for each place in a text, the letters that could stand there, and their spellings


class Restored(NamedTuple):
    text: str
    is_sure: bool


def lacking_letters(tokenizer: Tokenizer, language: str) -> set[str]:
    letters = {*_WORD_INITIAL.get(language, ()), *_WORD_INTERNAL.get(language, ())}
    return {letter for letter in letters if tokenizer.unk_id in tokenizer.encode_one(letter)}


def restore_letters(
    pairs: list[tuple[Ids, Ids]], engine: Engine, tokenizer: Tokenizer, language: str
) -> list[Restored | None]:
    """Returns each translation with a letter in place of each unknown token, or None where no letter fits."""
    if not (pairs and (lacking := lacking_letters(tokenizer, language)) and {"a", "o"} <= set(tokenizer.pieces)):
        return [None] * len(pairs)
    found = [_gaps(target, tokenizer, language, lacking) for _, target in pairs]
    trials = [
        (source, text[:place] + spelling + text[place + 1 :])
        for (source, _), (text, gaps) in zip(pairs, found, strict=True)
        for place, spellings in gaps.items()
        for spelling in spellings.values()
    ]
    targets = [ids[: engine.positions - 1] for ids in tokenizer.encode([text for _, text in trials], "target")]
    scores = iter(engine.likelihoods(TokenPairs.of([x for x, _ in trials], targets)).log_probability if trials else ())

    results: list[Restored | None] = []
    for text, gaps in found:
        letters, is_sure = list(text), True
        for place, spellings in gaps.items():
            own = list(itertools.islice(scores, len(spellings)))
            letters[place] = list(spellings)[np.argmax(own)]
            is_sure &= len(own) > 1 and max(own) - sorted(own)[-2] >= _MIN_MARGIN
        results.append(Restored("".join(letters), bool(is_sure)) if gaps else None)
    return results


def _gaps(ids: Ids, tokenizer: Tokenizer, language: str, lacking: set[str]) -> tuple[str, _Gaps]:
    """Returns the text with an a for each unknown token, and those gaps, or no gaps unless a letter fits in each."""
    text, other = (
        " ".join(tokenizer.decode([filler if index == tokenizer.unk_id else index for index in ids]).splitlines())
        for filler in map(tokenizer.pieces.index, "ao")
    )
    gaps = {}
    for place in [at for at, (one, another) in enumerate(zip(text, other, strict=False)) if one != another]:
        is_within, goes_on = text[:place][-1:].isalpha(), text[place + 1 : place + 2].isalpha()
        spellings = (_WORD_INTERNAL if is_within else _WORD_INITIAL).get(language, {})
        may_stand_there = is_within or goes_on or "À" in spellings  # which is a word by itself
        gaps[place] = {x: spellings[x] for x in spellings if x in lacking and may_stand_there}
    return text, gaps if all(gaps.values()) else {}
