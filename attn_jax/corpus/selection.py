"""Selects the pairs that a run trains on, validates on and is tested on, and reports what was dropped."""

import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attn_jax.config.schema import DataConfig
from attn_jax.corpus.cleaning import SWITCHES, Flaw, dropped_flaws, giving_away, is_prompts, judge, telling_keys
from attn_jax.corpus.holding_out import SPLITS, Past, Rows, held_out_rows, whole_sets
from attn_jax.corpus.index import Corpus, Pair, open_corpora, read_pairs
from attn_jax.corpus.origins import specs
from attn_jax.errors import UserError
from attn_jax.text.truncation import listed

log = logging.getLogger(__name__)

_DESCRIPTIONS = {  # each must read well after any count, including 1
    Flaw.MALFORMED: "malformed: an error, a control code, a value that is not text, a broken or extra cell",
    Flaw.EMPTY: "with an empty side",
    Flaw.RATIO: "with a length ratio above data.max_ratio={0.max_ratio:g}",
    Flaw.HELD_OUT: "held out for validation and test, or giving those away",
    Flaw.OVERLAP: "standing in the validation or test set",
    Flaw.COPY: "with a copy of the source as the target",
    Flaw.DUPLICATE: "repeating an earlier pair",
    Flaw.TOO_LONG: "longer than data.max_length={0.max_length} tokens",
    Flaw.WRONG_LANGUAGE: "with a side in another language",
    Flaw.TRUNCATED: "longer than data.max_length={0.max_length} tokens, and cut at the end of the longest column",
}


class Corpora(NamedTuple):
    train: list[Corpus]
    valid: list[Corpus]
    test: list[Corpus]


@dataclass(frozen=True)
class Selection:
    config: DataConfig
    corpora: list[Corpus]  # for training
    flaws: np.ndarray  # of their pairs, numbered straight through
    valid: list[Corpus]
    test: list[Corpus]
    held_out: Rows

    @property
    def files(self) -> list[Path]:
        """The paths of all the training, validation and test files."""
        return [file.path for corpus in self.corpora + self.valid + self.test for file in corpus.origin.files]

    @property
    def kept(self) -> np.ndarray:
        return self.flaws & dropped_flaws(self.config).value == 0

    @property
    def fingerprint(self) -> list[object]:
        return [[corpus.fingerprint for corpus in self.corpora], zlib.crc32(np.packbits(self.kept).data)]

    def pairs(self, chosen: np.ndarray) -> Iterator[Pair]:
        """Streams the training pairs at which the mask `chosen` is true."""
        wanted = chosen[: len(chosen) - int(chosen[::-1].argmax())]  # reading ends with the last
        return compress(chain.from_iterable(corpus.pairs() for corpus in self.corpora), wanted.data)

    def sample(self, size: int) -> Iterator[Pair]:
        """Streams a random sample of up to `size` kept pairs, drawn from all the corpora."""
        kept, chosen = np.flatnonzero(self.kept), np.zeros(len(self.flaws), bool)
        chosen[np.random.default_rng(self.config.seed).choice(kept, min(size, len(kept)), replace=False)] = True
        return self.pairs(chosen)

    def held_out_pairs(self) -> dict[str, list[Pair]]:
        indices, chosen = sorted(chain.from_iterable(self.held_out.values())), np.zeros(len(self.flaws), bool)
        chosen[indices] = True
        found = dict(zip(indices, self.pairs(chosen), strict=False))
        return {split: [found[index] for index in members] for split, members in self.held_out.items()}

    def source_keys(self) -> np.ndarray:
        """Returns the sorted keys of the sources that are trained on."""
        return np.unique(np.concatenate([corpus.index["keys"][:, 0] for corpus in self.corpora])[self.kept])

    def holding_out(self, rows: Rows) -> "Selection":
        """Returns a selection that keeps these rows, and pairs that leak them, from training."""
        rows = whole_sets(rows)
        flaws = self.flaws & np.uint16(~Flaw.HELD_OUT)
        if rows:
            chosen = np.zeros(len(flaws), bool)
            chosen[list(chain.from_iterable(rows.values()))] = True
            parts = zip(self.corpora, self.by_corpus(chosen), strict=True)
            keys = np.concatenate([telling_keys(corpus, self.config)[own] for corpus, own in parts if own.any()])
            flaws[giving_away(self.corpora, keys, self.config)] |= Flaw.HELD_OUT.value
        return replace(self, flaws=flaws, held_out=rows)

    def without_long(self, longer_side: np.ndarray, is_truncated: np.ndarray) -> "Selection":
        """Returns a selection without pairs that are too long. `longer_side` counts tokens, without EOS."""
        too_long = (longer_side >= self.config.max_length) * np.uint8(Flaw.TOO_LONG)
        return _check_not_empty(replace(self, flaws=self.flaws | too_long | is_truncated * np.uint16(Flaw.TRUNCATED)))

    def by_corpus(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum([corpus.size for corpus in self.corpora])[:-1])

    def report(self) -> Iterator[tuple[int, str]]:
        """Yields the log level and text of each line of the report on what was kept and dropped."""
        dropped = dropped_flaws(self.config)
        # In other tasks than translation, a target may well equal its source.
        noted = ~dropped & ~Flaw.COPY if self.config.is_translation is False else ~dropped
        for corpus, left in zip(self.corpora, self.by_corpus(self.flaws), strict=True):
            read, used = corpus.size, np.count_nonzero(left & dropped.value == 0)
            yield logging.INFO, f"{corpus.name}: {read:,} pairs read, {used:,} kept, {read - used:,} dropped"
            too_long = int(np.count_nonzero(left & Flaw.TOO_LONG.value))
            for flaw in (*dropped, *noted):
                if not len(found := np.flatnonzero(left & flaw.value)):
                    continue
                lines = listed(corpus.index["line"][found[:100]].tolist())
                text = f"{len(found):,} {_DESCRIPTIONS[flaw].format(self.config)} ({lines})"
                if flaw in dropped:
                    text, left = f"dropped: {text}", np.where(left & flaw.value, 0, left)
                elif flaw == Flaw.TRUNCATED:
                    text = f"truncated: {text}"
                else:
                    text = f"kept: {text}; data.{SWITCHES[flaw]}=true drops them"
                is_serious = flaw in Flaw.MALFORMED | Flaw.TRUNCATED
                yield (logging.WARNING, text) if is_serious else (logging.INFO, f"  {text}")
            if 2 * used < read:
                remedy = "Check its columns, alignment and languages"
                if is_prompts(corpus, self.config):
                    remedy = "Raise data.max_length" if 2 * too_long > read else "Check its columns"
                elif 2 * too_long > read:
                    remedy = "Raise data.max_length or, if it is no translation, set data.is_translation=false"
                yield logging.WARNING, f"most of {corpus.name} was dropped. {remedy}."
        if self.held_out:
            valid, test = (sum(len(rows) for x, rows in self.held_out.items() if x.startswith(y)) for y in SPLITS)
            yield logging.INFO, f"{valid:,} pairs are held out for validation, and {test:,} for test"
        elif self.config.holds_out:
            yield logging.WARNING, "there is no validation, as too few new pairs are there to hold out. Set data.valid."
        elif not self.valid:
            yield logging.INFO, "there is no validation, as data.valid is not set"


def open_all(config: DataConfig) -> Corpora:
    train, valid = open_corpora(config, "train"), open_corpora(config, "valid")
    try:
        test = open_corpora(config, "test")
    except UserError:  # a wrong path should show now, but a run need not wait for a download that it can spare
        if config.drop_overlap or not all(spec.dataset for spec in specs(config, "test")):
            raise
        test = []
    read_pairs([corpus for corpus in valid + test if corpus.index["malformed"].any()])  # refuses them by their line
    return Corpora(train, valid, test)


def select(config: DataConfig, corpora: Corpora | None = None, past: Past | None = None) -> Selection:
    train, valid, test = corpora or open_all(config)
    text = Selection(config, train, judge(train, valid + test, config), valid, test, {})
    if config.holds_out:
        text = text.holding_out(held_out_rows(train, text.kept, config, past or Past()))
    return _check_not_empty(text)


def _check_not_empty(selection: Selection) -> Selection:
    if not selection.kept.any():
        lines = (text.strip() for _, text in selection.report())
        reasons = "; ".join(line for line in lines if "dropped" in line and "most of" not in line)
        switches = [name for flaw, name in SWITCHES.items() if (selection.flaws & flaw.value).all()]
        remedy = f", or set data.{switches[0]}=false" if switches else " and those settings"
        raise UserError(f"no pair is left to train on. {reasons}. Check data.train{remedy}.")
    return selection
