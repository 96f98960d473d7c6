"""Data augmentation: subword dropout, and what users send but corpora lack (capitals, typos, numbers, names to copy).

Every choice comes from the caller's generator, so a resumed run sees the same text.
"""

import random
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import regex

from attn_jax.batches.token_store import Sentences, TokenPairs
from attn_jax.corpus.index import Pair
from attn_jax.text.tokenizer import Tokenizer

Partners = Mapping[str, set[str]]  # for a source word, the target words that often translate it

_WORD = regex.compile(r"\w+(?:[-'\u2019]\w+)*")
_NUMBER = re.compile(r"\d+")
_PAIRS_FOR_PARTNERS, _WORDS_FOR_PARTNERS = 30_000, 60
_MIN_DICE, _MIN_COUNT = 0.3, 3
_MAX_DIGITS = 8


class SubwordDropout(NamedTuple):
    """Splits tokens at random, in the manner of BPE-dropout (Provilkov et al., 2020).

    SentencePiece's own sampling does not repeat in another process, so this works on stored tokens, with our own seeds.
    """

    halves: np.ndarray  # for each id, the two that it was merged from, or -1
    rate: float

    @classmethod
    def of(cls, pieces: Sequence[str], rate: float) -> "SubwordDropout":
        """Finds each piece's halves. BPE numbers pieces in merge order, so the earliest possible pair is taken."""
        ids, halves = {piece: index for index, piece in enumerate(pieces)}, np.full((len(pieces), 2), -1, np.int32)
        for index, piece in enumerate(pieces):
            cuts = [(piece[:at], piece[at:]) for at in range(1, len(piece)) if piece[:at] in ids and piece[at:] in ids]
            if cuts and not {piece[0], piece[-1]} & {"<", ">"}:  # those are bytes, tags and special tokens
                halves[index] = [ids[x] for x in min(cuts, key=lambda cut: max(ids[x] * (len(x) > 1) for x in cut))]
        return cls(halves, rate)

    def __call__(self, side: Sentences, indices: np.ndarray, longest: int, rng: np.random.Generator) -> Sentences:
        """Returns these sentences, renumbered from 0. Each token splits with probability `rate`, and so does each half.
        A sentence stops growing at `longest` tokens."""
        tokens, lengths = side.tokens(indices), side.lengths[indices]
        sentence, is_new = np.repeat(np.arange(len(indices)), lengths), np.ones(len(tokens), bool)
        while is_new.any():
            splits = is_new & (self.halves[tokens, 0] >= 0) & (rng.random(len(tokens)) < self.rate)
            grown = lengths + np.bincount(sentence[splits], minlength=len(lengths))
            splits &= (grown <= longest)[sentence]
            lengths, halves = np.where(grown <= longest, grown, lengths), self.halves[tokens[splits]]
            tokens, sentence, is_new = (np.repeat(x, 1 + splits) for x in (tokens, sentence, splits))
            tokens[is_new] = halves.ravel()
        return Sentences([tokens], lengths)


class Augmenter:
    """Applies one random change to each of a fraction `rate` of the pairs that it is given."""

    def __init__(self, tokenizer: Tokenizer, pairs: TokenPairs, kept: np.ndarray, rate: float, max_length: int) -> None:
        self._tokenizer, self._rate, self._max_length = tokenizer, rate, max_length
        sample = kept[:: -(-len(kept) // _PAIRS_FOR_PARTNERS)]
        self._partners = partners_in([pair for _, pair in self._texts(pairs, sample)])

    def __call__(self, pairs: TokenPairs, indices: np.ndarray, longest: int, rng: np.random.Generator) -> TokenPairs:
        """Returns these pairs, renumbered from 0. A pair that would grow past `longest` tokens stays unchanged."""
        chosen = np.flatnonzero(rng.random(len(indices)) < self._rate)
        dice, texts = random.Random(int(rng.integers(2**63))), self._texts(pairs, indices[chosen])
        sources, targets = [], []
        for place, (tag, pair) in enumerate(texts):
            [change] = dice.choices(list(_CHANGES), list(_CHANGES.values()))
            other_tag, other = texts[place - 1]
            source, target = change(pair, other if other_tag == tag else pair, self._partners, dice)
            sources.append(f"{tag} {source}")
            targets.append(target)
        changed = [self._tokenizer.encode(sources), self._tokenizer.encode(targets, "target")]

        limit = min(longest, self._max_length - 1)
        fits = np.array([0 < len(a) <= limit and 0 < len(b) <= limit for a, b in zip(*changed, strict=True)], bool)
        order = np.arange(len(indices))
        order[chosen[fits]] = len(indices) + np.flatnonzero(fits)
        sides = []
        for side, new in zip(pairs, map(Sentences.of, changed), strict=True):
            both = Sentences([side.tokens(indices), *new.parts], np.concatenate([side.lengths[indices], new.lengths]))
            sides.append(Sentences([both.tokens(order)], both.lengths[order]))
        return TokenPairs(*sides)

    def _texts(self, pairs: TokenPairs, indices: np.ndarray) -> list[tuple[str, Pair]]:
        """Returns each pair's language tag, if it has one, and its decoded text."""
        tokenizer, texts = self._tokenizer, []
        for source, target in zip(*(side.lists(indices) for side in pairs), strict=True):
            del source[: len(tokenizer.needed_frame().source)]
            tag = tokenizer.pieces[source.pop(0)] if source and tokenizer.pieces[source[0]] in tokenizer.tags else ""
            texts.append((tag, (tokenizer.decode(source), tokenizer.decode(target))))
        return texts


def partners_in(pairs: Sequence[Pair]) -> Partners:
    """Finds the source and target words that mostly occur together, by Dice's coefficient."""
    from scipy.sparse import csr_array

    words, occurs = [], []
    for side in zip(*pairs, strict=True):
        numbers: dict[str, int] = {}
        rows, columns = [], []
        for row, text in enumerate(side):
            for word in dict.fromkeys(_WORD.findall(text.lower())[:_WORDS_FOR_PARTNERS]):
                rows.append(row)
                columns.append(numbers.setdefault(word, len(numbers)))
        words.append(list(numbers))
        occurs.append(csr_array((np.ones(len(rows), np.int32), (rows, columns)), (len(pairs), len(numbers) + 1)))
    together = (occurs[0].T @ occurs[1]).tocoo()
    dice = 2 * together.data / (occurs[0].sum(0)[together.row] + occurs[1].sum(0)[together.col])
    often = (dice >= _MIN_DICE) & (together.data >= _MIN_COUNT)
    partners: dict[str, set[str]] = {}
    for source, target in zip(together.row[often], together.col[often], strict=True):
        partners.setdefault(words[0][source], set()).add(words[1][target])
    return partners


def _uppercase(pair: Pair, _: Pair, partners: Partners, dice: random.Random) -> Pair:
    """Uppercases the whole pair or, half the time, one word, since capitals split into many pieces."""
    if dice.random() < 0.5:
        return pair[0].upper(), pair[1].upper()
    return _change_aligned_words(pair, partners, dice, 1, lambda source, target: (source.upper(), target.upper()))


def _title_case(pair: Pair, _: Pair, partners: Partners, dice: random.Random) -> Pair:
    """Puts only the source in title case, since other languages do not write headings that way."""
    shortest = dice.choice((1, 4))
    return _WORD.sub(lambda word: word[0].capitalize() if len(word[0]) >= shortest else word[0], pair[0]), pair[1]


def _add_typo(pair: Pair, _: Pair, partners: Partners, dice: random.Random) -> Pair:
    """Drops a letter of the source, doubles it, or swaps it with the next."""
    text = pair[0]
    if not (places := [at for at in range(1, len(text) - 1) if text[at - 1 : at + 2].isalpha()]):
        return pair
    at = dice.choice(places)
    first, second = text[at], text[at + 1]
    return text[:at] + dice.choice((second, first + first + second, second + first)) + text[at + 2 :], pair[1]


def _vary_numbers(pair: Pair, _: Pair, partners: Partners, dice: random.Random) -> Pair:
    """Replaces the numbers that both sides share, or else inserts new ones in place of words or before them."""

    def number() -> str:
        digits = dice.randint(1, _MAX_DIGITS)
        return str(dice.randrange(10 ** (digits - 1), 10**digits))

    found = [sorted(_NUMBER.findall(text)) for text in pair]
    if found[0] and found[0] == found[1]:
        others = {old: number() for old in found[0]}
        source, target = (_NUMBER.sub(lambda old: others[old[0]], text) for text in pair)
        return source, target
    return _insert_copies(pair, partners, dice, number)


def _insert_names(pair: Pair, _: Pair, partners: Partners, dice: random.Random) -> Pair:
    """Inserts made-up names and codes, which the model can only copy."""

    def name() -> str:
        if dice.random() < 0.3:
            return "".join(dice.choices(string.ascii_uppercase + string.digits, k=dice.randint(1, 4)))
        sounds = ("bcdfghjklmnpqrstvwxyz", "aeiou")
        first = dice.randrange(2)
        return "".join(dice.choice(sounds[(first + at) % 2]) for at in range(dice.randint(3, 6))).capitalize()

    return _insert_copies(pair, partners, dice, name)


def _concatenate(pair: Pair, other: Pair, partners: Partners, dice: random.Random) -> Pair:
    return f"{pair[0]} {other[0]}", f"{pair[1]} {other[1]}"


def _insert_copies(pair: Pair, partners: Partners, dice: random.Random, make: Callable[[], str]) -> Pair:
    def copied(source: str, target: str) -> Pair:
        new = make()
        return (new, new) if dice.random() < 0.6 else (f"{new} {source}", f"{new} {target}")

    changed = _change_aligned_words(pair, partners, dice, dice.randint(1, 2), copied)
    if changed == pair:  # no word is known to match, as in scripts without spaces
        new = make()
        return f"{new} {pair[0]}", f"{new} {pair[1]}"
    return changed


def _change_aligned_words(
    pair: Pair, partners: Partners, dice: random.Random, count: int, change: Callable[[str, str], Pair]
) -> Pair:
    """Changes up to `count` source words that have exactly one match in the target, and their matches."""
    sources, targets = (_WORD.findall(text) for text in pair)
    matches = [
        (source, target)
        for source in sources
        for target in targets
        if source == target or target.lower() in partners.get(source.lower(), ())
    ]
    lefts, rights = [source for source, _ in matches], [target for _, target in matches]
    certain = [(source, target) for source, target in matches if lefts.count(source) == rights.count(target) == 1]
    new_sources, new_targets = {}, {}
    for source, target in dice.sample(certain, min(count, len(certain))):
        new_sources[source], new_targets[target] = change(source, target)
    return (
        _WORD.sub(lambda word: new_sources.get(word[0], word[0]), pair[0]),
        _WORD.sub(lambda word: new_targets.get(word[0], word[0]), pair[1]),
    )


# How often each is chosen. Copying digit by digit takes the most practice.
_CHANGES = {_vary_numbers: 10, _insert_names: 4, _add_typo: 3, _title_case: 1, _uppercase: 1, _concatenate: 1}
