"""Detects whether a corpus is a translation task, and adjusts the settings to that.

The model maps any sequence to any other. But the filters, the augmentation and the rules around a search assume
translation between human languages, and would spoil dates, sums, spelling or labels.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attn_jax.config.loading import check_rules_can_apply, sources_of, with_values
from attn_jax.config.schema import Config, DataConfig
from attn_jax.corpus import wrong_language
from attn_jax.corpus.cleaning import is_prompts
from attn_jax.corpus.index import Corpus, Pair
from attn_jax.corpus.origins import specs
from attn_jax.corpus.own_settings import own_direction, settings_of, why_not_languages
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root, cached
from attn_jax.text import appearance
from attn_jax.text.languages import is_known, language_scores, shortest_code
from attn_jax.text.tokenizer import TAG

log = logging.getLogger(__name__)

WITHOUT_LANGUAGE_RULES: dict[str, Any] = {
    "data.max_ratio": None,
    "data.drop_copies": False,
    "data.drop_wrong_language": False,
    "train.augment": 0.0,
    "decode.plain": True,
}
_VERSION = 1  # part of the cache's key: raise it when `_inspect_sample` would find something else
_SAMPLE_PAIRS = 2000
_SOURCES_PER_LABEL = 10
_HAS_A_TEMPLATE = "the corpus has a template"


class _Findings(NamedTuple):
    """What a sample of a corpus shows about its task and its languages."""

    why_not_translation: str = ""
    is_swapped: bool = False
    has_other_languages: bool = False


def as_the_settings_show(config: Config) -> Config:
    """Sets the task if that needs no text. The corpora are then read as that task needs them."""
    if reason := why_not_translation(config.data):
        if config.data.is_translation is None:
            return with_task(config, reason)
        if config.data.is_translation and reason == _HAS_A_TEMPLATE:
            raise UserError("a template makes whole prompts, which are no translations. Leave out data.is_translation.")
    return config


def why_not_translation(data: DataConfig) -> str:
    """Returns why the settings leave nothing to translate, or "" if they may."""
    has_templates = [bool(spec.prompt or spec.answer) for spec in specs(data, "train")]
    return _HAS_A_TEMPLATE if data.prompt or data.answer or all(has_templates or [False]) else why_not_languages(data)


def as_the_corpora_show(config: Config, train: Sequence[Corpus], others: Sequence[Corpus]) -> Config:
    """Sets the task from the first training corpus that may be a translation, and refuses any translation whose
    sides are surely swapped."""
    data = config.data
    train, others = ([x for x in corpora if not is_prompts(x, data)] for corpora in (train, others))
    if data.is_translation is None:
        config = with_task(config, _cached_findings(train[0], data).why_not_translation if train else _HAS_A_TEMPLATE)
    if not config.data.is_translation:
        return with_settings_for_the_task(config)

    for corpus in (*train, *others):
        if _has_run_languages(corpus, data) and _cached_findings(corpus, data).is_swapped:
            source, target = own_direction(settings_of(corpus.spec, data))
            raise UserError(
                f"{corpus.origin.name}: its sides are swapped, since it reads as {target} to {source}. "
                "Swap the files or the two languages, or name the columns."
            )
    if data.drop_wrong_language is None:  # the pass over all pairs is slow, so only a corpus that needs it gets it
        can_tell = all(_has_run_languages(corpus, data) for corpus in train)
        found = can_tell and any(_cached_findings(corpus, data).has_other_languages for corpus in train)
        config = with_values(config, {"data.drop_wrong_language": found})
    return config


def as_the_pairs_show(config: Config, pairs: Sequence[Pair]) -> Config:
    """Sets the task from pairs that are in memory."""
    data = config.data
    if data.is_translation is None:
        sample = list(compress(pairs, _sample_mask(len(pairs))))
        config = with_task(config, why_not_translation(data) or _inspect_sample(sample, data).why_not_translation)
    return with_settings_for_the_task(config)


def with_task(config: Config, why_not: str) -> Config:
    if why_not:
        log.info(
            "%s, so the rules, filters and augmentation for translation are off (data.is_translation=false)", why_not
        )
    return with_values(config, {"data.is_translation": not why_not})


def with_settings_for_the_task(config: Config) -> Config:
    """Switches off the settings that assume translation, if the task is another. The user's own values stay."""
    if config.data.is_translation is not False:
        return config
    given = sources_of(config).given
    config = with_values(config, {key: value for key, value in WITHOUT_LANGUAGE_RULES.items() if key not in given})
    check_rules_can_apply(config.decode, given)
    return config


def _inspect_sample(sample: Sequence[Pair], data: DataConfig) -> _Findings:
    """Inspects a sample of pairs. It believes the languages of the settings, unless the text clearly differs."""
    pairs = [(a, b) for a, b in sample if a.strip() and b.strip() and a.casefold().split() != b.casefold().split()]
    if not pairs:
        return _Findings()
    sources, targets = zip(*pairs, strict=True)
    for name, lines in (("sources", sources), ("targets", targets)):
        if not appearance.is_made_of_words(lines):
            return _Findings(f"the {name} are not made of words")
    if _SOURCES_PER_LABEL * len(set(targets)) < len(set(sources)):
        return _Findings("the targets are a few labels")

    codes = [shortest_code(data.source_lang or ""), shortest_code(data.target_lang or "")]
    seen = [appearance.sure_language(sources), appearance.sure_language(targets)]
    if seen[0] and seen[0] == seen[1]:
        return _Findings(f"both sides read as {seen[0]}")
    if any(seen) and not set(seen) & set(codes) and set(codes) & set(language_scores("a")):
        return _Findings(f"neither side reads as {codes[0]} or {codes[1]}")
    # One side is surely in the other's language, and that other side is not.
    is_swapped = (seen[0] == codes[1] and _reads_as_other_language(targets, codes[1])) or (
        seen[1] == codes[0] and _reads_as_other_language(sources, codes[0])
    )
    has_many_languages = any(map(TAG.match, sources))  # on purpose
    return _Findings("", is_swapped, not has_many_languages and wrong_language.is_common_in(pairs, codes))


def _has_run_languages(corpus: Corpus, data: DataConfig) -> bool:
    """Returns whether a corpus is in the languages of its settings, which it is not if its tag names another target."""
    own = settings_of(corpus.spec, data)
    tag, target = corpus.spec.tag, own.source_lang if corpus.spec.reverse else own.target_lang
    return not (tag and is_known(tag)) or shortest_code(tag) == shortest_code(target or "")


def _reads_as_other_language(lines: Sequence[str], language: str) -> bool:
    return appearance.likely_language(lines) not in (None, language)


def _cached_findings(corpus: Corpus, data: DataConfig) -> _Findings:
    """Inspects a corpus, and caches the result, since that reads the corpus and loads the language identifier."""
    data = settings_of(corpus.spec, data)

    def find() -> _Findings:
        as_stored = replace(corpus, spec=replace(corpus.spec, tag=None, reverse=False))
        return _inspect_sample(list(compress(as_stored.pairs(), _sample_mask(corpus.size))), data)

    def build(folder: Path) -> None:
        (folder / "look.json").write_text(json.dumps(find()))

    inputs = [_VERSION, corpus.fingerprint, corpus.spec.reverse, data.source_lang, data.target_lang]
    try:
        folder = cached(cache_root(data.cache_dir), "looks", inputs, build)
    except UserError:  # a cache that is full or read-only
        return find()
    return _Findings(*json.loads((folder / "look.json").read_text()))


def _sample_mask(size: int) -> np.ndarray:
    """Returns the mask of a random sample, since every n-th pair of a generated corpus may be of one kind."""
    chosen = np.zeros(size, bool)
    chosen[np.random.default_rng(0).choice(size, min(size, _SAMPLE_PAIRS), replace=False)] = True
    return chosen
