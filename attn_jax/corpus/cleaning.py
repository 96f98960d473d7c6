"""Finds the flaws for which training pairs are dropped. A pair is kept or dropped whole, and never edited."""

import enum
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from attn_jax.config.schema import DataConfig
from attn_jax.corpus.index import Corpus, is_among
from attn_jax.corpus.own_settings import settings_of
from attn_jax.corpus.wrong_language import in_wrong_language
from attn_jax.files.cache import cache_root, cached

_RECIPE_VERSION = 3
_RATIO_SLACK = 10  # bytes added to both sides, since a short reply can rightly be many times its question


class Flaw(enum.IntFlag):
    """A reason to drop a pair. A pair with several flaws is counted under the first."""

    MALFORMED = 1
    EMPTY = 2
    RATIO = 4
    HELD_OUT = 8
    OVERLAP = 16
    COPY = 32
    DUPLICATE = 64
    TOO_LONG = 128  # known only once there is a tokenizer
    WRONG_LANGUAGE = 256  # looked for only if such pairs are to be dropped
    TRUNCATED = 512  # which drops no pair, and is only reported


# The settings of `data` that say whether pairs with these flaws are dropped. Those with any other always are.
SWITCHES = {Flaw.OVERLAP: "drop_overlap", Flaw.COPY: "drop_copies", Flaw.DUPLICATE: "drop_duplicates"}


def dropped_flaws(config: DataConfig) -> Flaw:
    return Flaw(sum(flaw for flaw in ~Flaw.TRUNCATED if flaw not in SWITCHES or getattr(config, SWITCHES[flaw])))


def judge(train: Sequence[Corpus], others: Sequence[Corpus], config: DataConfig) -> np.ndarray:
    """Returns the flaws of all training pairs, corpus after corpus. `others` are the validation and test corpora."""
    are_prompts = [is_prompts(corpus, config) for corpus in (*train, *others)]
    wrong = [
        np.zeros(corpus.size, bool)
        if is_prompts_among_translations(corpus, config)
        else in_wrong_language(corpus, config)
        for corpus in (train if config.drop_wrong_language else ())
    ]

    def build(folder: Path) -> None:
        np.save(folder / "flaws.npy", _find_flaws(train, others, wrong, config))

    fingerprints = [[(x.fingerprint, x.spec.reverse) for x in corpora] for corpora in (train, others)]
    malformed = [int(np.count_nonzero(corpus.index["malformed"])) for corpus in train]  # they read as empty
    inputs = [_RECIPE_VERSION, fingerprints, malformed, config.max_ratio, config.is_translation is False]
    inputs += [are_prompts] if len(set(are_prompts)) > 1 else []
    inputs += [[corpus.origin.templates for corpus in (*train, *others)]] if config.tasks and any(are_prompts) else []
    inputs += [zlib.crc32(np.packbits(flags).data) for flags in wrong]
    return np.load(cached(cache_root(config.cache_dir), "verdicts", inputs, build) / "flaws.npy")


def is_prompts(corpus: Corpus, config: DataConfig) -> bool:
    """Returns whether a corpus is for another task than translation."""
    return settings_of(corpus.spec, config).is_translation is False


def is_prompts_among_translations(corpus: Corpus, config: DataConfig) -> bool:
    """Returns whether the run's filters are for translation, and so must spare this corpus."""
    return config.is_translation is not False and is_prompts(corpus, config)


def telling_keys(corpus: Corpus, config: DataConfig) -> np.ndarray:
    """Returns, for each pair, the two keys by which another pair would leak its answer.

    In translation, they are the keys of its sides. In other tasks many sources may rightly share a target, so they are
    the keys of its source and of the whole pair in its file's order, which a reversed corpus would have too.
    """
    keys = corpus.index["keys"]
    if not is_prompts(corpus, config):
        return keys
    return np.stack([keys[:, 0], _pair_keys(keys[:, ::-1] if corpus.spec.reverse else keys)], axis=1)


def giving_away(train: Sequence[Corpus], keys: np.ndarray, config: DataConfig) -> np.ndarray:
    """Returns, for each training pair, whether one of its `telling_keys` is among `keys`."""
    known = np.unique(keys)
    return np.concatenate([is_among(telling_keys(corpus, config), known).any(1) for corpus in train])


def _find_flaws(
    train: Sequence[Corpus], others: Sequence[Corpus], wrong_language: list[np.ndarray], config: DataConfig
) -> np.ndarray:
    keys, sizes, malformed = (
        np.concatenate([corpus.index[name] for corpus in train]) for name in ("keys", "bytes", "malformed")
    )
    shorter, longer = np.minimum(*sizes.T), np.maximum(*sizes.T)
    flaws = np.zeros(len(keys), np.uint16)
    flaws[malformed] |= Flaw.MALFORMED.value
    flaws[shorter == 0] |= Flaw.EMPTY.value
    if config.max_ratio:
        flaws[longer + _RATIO_SLACK > config.max_ratio * (shorter + _RATIO_SLACK)] |= Flaw.RATIO.value
    flaws[keys[:, 0] == keys[:, 1]] |= Flaw.COPY.value
    spared = np.repeat([is_prompts_among_translations(x, config) for x in train], [corpus.size for corpus in train])
    flaws[spared] &= np.uint16(~(Flaw.RATIO | Flaw.COPY))
    is_repeat = np.ones(len(keys), bool)
    is_repeat[np.unique(_pair_keys(keys), return_index=True)[1]] = False
    flaws[is_repeat] |= Flaw.DUPLICATE.value
    if wrong_language:
        flaws[np.concatenate(wrong_language)] |= Flaw.WRONG_LANGUAGE.value
    if others:
        reserved = np.concatenate([telling_keys(corpus, config) for corpus in others])
        flaws[giving_away(train, reserved, config)] |= Flaw.OVERLAP.value
    return flaws


def _pair_keys(keys: np.ndarray) -> np.ndarray:
    return keys[:, 0] ^ (keys[:, 1] * np.uint64(3))  # the 3 keeps the sides apart
