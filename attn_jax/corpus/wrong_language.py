"""Finds the pairs that have a side in another language than the corpus's."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from attn_jax.config.schema import DataConfig
from attn_jax.corpus.index import Corpus, Pair
from attn_jax.corpus.own_settings import own_direction, settings_of
from attn_jax.files.cache import cache_root, cached
from attn_jax.progress import Progress
from attn_jax.text.appearance import sample_of
from attn_jax.text.languages import shortest_code

log = logging.getLogger(__name__)

_VERSION = 1  # part of the cache's key
_SAMPLE_PAIRS, _CHARACTERS_READ = 2000, 300
_CLEAR_LEAD = 30.0  # in log-probability: short lines and lists of names stay below it
_NEGLIGIBLE_SHARE = 0.001
_ROLES = ("source", "target")


def in_wrong_language(corpus: Corpus, config: DataConfig) -> np.ndarray:
    """Returns, for each pair, whether one of its sides is clearly in another language."""
    languages = list(map(shortest_code, own_direction(settings_of(corpus.spec, config))))
    languages = languages[::-1] if corpus.spec.reverse else languages

    def build(folder: Path) -> None:
        sample = list(islice(corpus.without_tag().pairs(), 0, None, -(-corpus.size // _SAMPLE_PAIRS)))
        judged = _checkable_languages(sample, languages)
        wrong = np.zeros(corpus.size, bool)
        log.info("identifying the languages of %s", corpus.name)
        with Progress("pair", corpus.size) as progress:
            for index, pair in enumerate(corpus.without_tag().pairs() if any(judged) else ()):
                wrong[index] = _has_wrong_side(pair, judged)
                if index % 1000 == 0:
                    progress.update(index, "identified")
        np.save(folder / "wrong.npy", wrong)
        (folder / "judged.json").write_text(json.dumps(judged))

    folder = cached(cache_root(config.cache_dir), "languages", [_VERSION, corpus.fingerprint, languages], build)
    for role, language, judged in zip(_ROLES, languages, json.loads((folder / "judged.json").read_text()), strict=True):
        if not judged:
            log.info("%s: most of its %s is not recognised as %s, so it is not checked", corpus.name, role, language)
    return np.load(folder / "wrong.npy")


def is_common_in(sample: list[Pair], languages: list[str]) -> bool:
    """Returns whether enough of a sample is in a wrong language to make checking the whole corpus worthwhile."""
    judged = _checkable_languages(sample, languages)
    return sum(_has_wrong_side(pair, judged) for pair in sample) > _NEGLIGIBLE_SHARE * len(sample)


def evident_language(texts: Sequence[str], stated: str) -> str | None:
    """Returns the other language that most texts are clearly in, if the identifier knows the `stated` one."""
    if not _is_identifiable(code := shortest_code(stated)):
        return None
    found = Counter(_other_language(text, code) for text in sample_of(texts))
    language, count = found.most_common(1)[0]
    return language if 2 * count > found.total() else None


def _checkable_languages(sample: list[Pair], languages: list[str]) -> list[str | None]:
    """Returns each side's language, or None if it mostly reads as another: the identifier lacks it, or its script."""

    def is_recognised(texts: Sequence[str], language: str) -> bool:
        return _is_identifiable(language) and 2 * sum(bool(_other_language(x, language)) for x in texts) <= len(texts)

    sides = zip(zip(*sample, strict=True), languages, strict=True)
    return [language if is_recognised(texts, language) else None for texts, language in sides]


def _is_identifiable(language: str) -> bool:
    import py3langid

    return language in dict(py3langid.rank("a"))


def _has_wrong_side(pair: Pair, languages: list[str | None]) -> bool:
    return any(language and _other_language(text, language) for text, language in zip(pair, languages, strict=True))


def _other_language(text: str, language: str) -> str | None:
    """Returns the language that the text is clearly in, unless that is `language`."""
    import py3langid

    likeliest, score = py3langid.classify(text[:_CHARACTERS_READ])
    if likeliest == language:
        return None
    lead = score - dict(py3langid.rank(text[:_CHARACTERS_READ]))[language]
    return likeliest if lead > _CLEAR_LEAD else None
