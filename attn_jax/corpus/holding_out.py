"""Draws a validation set and a test set from a training corpus, as a fair sample of its distinct sources."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from attn_jax.config.schema import DataConfig, TaskConfig
from attn_jax.config.templates import content_of
from attn_jax.corpus.index import Corpus, Pair, is_among, keys_of
from attn_jax.corpus.own_settings import settings_of, task_of

SPLITS = ("valid", "test")
_LARGEST_SHARE = 20  # each set gets at most a 20th of the distinct sources

Rows = dict[str, list[int]]  # the row numbers of each set, by its name


class Past(NamedTuple):
    """The training sources and held-out sets of the weights that a run starts from."""

    trained_on: np.ndarray = np.zeros(0, np.uint64)  # the sorted keys of their sources
    held_out: Mapping[str, Sequence[Pair]] = {}  # their sets, which may be from this corpus
    is_on_record: bool = False  # whether `trained_on` is known to be complete
    may_draw: bool = True


def set_names(split: str, config: DataConfig) -> dict[str, TaskConfig | None]:
    """Names the held-out set of each task: "valid" for the first, "valid.2" for the second, and so on."""
    tasks: Sequence[TaskConfig | None] = config.tasks or [None]
    return {split if number == 1 else f"{split}.{number}": task for number, task in enumerate(tasks, 1)}


def held_out_rows(corpora: Sequence[Corpus], is_sound: np.ndarray, config: DataConfig, past: Past) -> Rows:
    """Draws each task's sets from its first corpus. Rows are numbered straight through the corpora."""
    tasks, rows = [task_of(corpus.spec, config) for corpus in corpora], Rows()
    for name, task in set_names("", config).items():
        at = tasks.index(task) if task in tasks else 0
        corpus, first = corpora[at], sum(corpus.size for corpus in corpora[:at])
        own = _rows_of(corpus, is_sound[first : first + corpus.size], settings_of(corpus.spec, config), past)
        rows |= {split + name: [first + row for row in found] for split, found in own.items()}
    return rows


def whole_sets(sets: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Keeps the sets of those tasks that have both a validation and a test set."""
    return {name: x for name, x in sets.items() if all(sets.get(split + _ending(name)) for split in SPLITS)}


def _ending(name: str) -> str:
    return "".join(name.partition(".")[1:])


def _rows_of(corpus: Corpus, is_sound: np.ndarray, config: DataConfig, past: Past) -> Rows:
    """Returns the rows of both sets, or none for a tiny corpus. Earlier sets stay unless a safe draw gives as many."""
    endings = dict.fromkeys(map(_ending, past.held_out))
    earlier = (_find_earlier_sets(corpus, {x: past.held_out[x + ending] for x in SPLITS}) for ending in endings)
    rows = {x: found[:: -(-len(found) // config.hold_out)] for x, found in next(filter(None, earlier), {}).items()}
    if past.may_draw and (past.is_on_record or not rows):
        drawn = _draw_sets(corpus.index["keys"], is_sound, config, past.trained_on)
        rows = max(drawn, rows, key=lambda sets: sum(map(len, sets.values())))
    return rows if all(rows.values()) else {}


def _draw_sets(keys: np.ndarray, is_sound: np.ndarray, config: DataConfig, trained_on: np.ndarray) -> Rows:
    """Ranks the sources by a hash of their text and the seed. The lowest ranks are for validation and the highest
    for test, so a corpus that has grown or been reordered keeps most of its sets."""
    shuffled = np.random.default_rng(config.seed).permutation(np.flatnonzero(is_sound))
    _, by_rank = np.unique(_random_ranks(keys[shuffled, 0], config.seed), return_index=True)
    rows, most = shuffled[by_rank], len(by_rank) // _LARGEST_SHARE
    drawn = {}
    for split, candidates in zip(SPLITS, (rows[:most], rows[::-1][:most]), strict=True):
        is_known = is_among(keys[candidates], trained_on)  # a target, if the weights learned the other direction
        unseen = candidates[~(is_known[:, 0] if config.is_translation is False else is_known.any(1))]
        drawn[split] = sorted(unseen[: config.hold_out].tolist())
    return drawn


def _random_ranks(keys: np.ndarray, seed: int) -> np.ndarray:
    """Hashes keys with the seed. Multiplying by an odd number permutes 64-bit numbers, so distinct keys stay so."""
    factor, offset = np.random.default_rng(seed).integers(2**64, size=2, dtype=np.uint64)
    return keys * (factor | np.uint64(1)) + offset


def _find_earlier_sets(corpus: Corpus, sets: Mapping[str, Sequence[Pair]]) -> Rows:
    """Returns the rows that hold the pairs of each set, or nothing unless most of each set is in this corpus."""
    found, keys, tag = {}, corpus.index["keys"], f">>{corpus.spec.tag}<< "
    for split, pairs in sets.items():
        wanted = keys_of(content_of(text).removeprefix(tag) for pair in pairs for text in pair).reshape(-1, 2)
        near = np.flatnonzero(is_among(keys[:, 0], np.unique(wanted[:, 0])))[::-1]  # so that the first of equals wins
        rows = dict(zip(map(tuple, keys[near].tolist()), near.tolist(), strict=True))
        found[split] = sorted({rows[pair] for pair in map(tuple, wanted.tolist()) if pair in rows})
        if 2 * len(found[split]) <= len(pairs):
            return {}
    return found
