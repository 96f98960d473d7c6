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
    """For each pair, whether it has such a side."""
    languages = _languages(corpus, config)

    def build(folder: Path) -> None:
        judged = _judged(_sample(corpus), languages)
        wrong = np.zeros(corpus.size, bool)
        log.info("identifying the languages of %s", corpus.name)
        with Progress("pair", corpus.size) as progress:
            for index, pair in enumerate(corpus.without_tag().pairs() if any(judged) else ()):
                wrong[index] = _intruder(pair, judged) is not None
                if index % 1000 == 0:
                    progress.update(index, "identified")
        np.save(folder / "wrong.npy", wrong)
        (folder / "judged.json").write_text(json.dumps(judged))

    folder = cached(cache_root(config.cache_dir), "languages", [_VERSION, corpus.fingerprint, languages], build)
    for role, language, judged in zip(_ROLES, languages, json.loads((folder / "judged.json").read_text()), strict=True):
        if not judged:
            log.info("%s: most of its %s is not recognised as %s, so it is not checked", corpus.name, role, language)
    return np.load(folder / "wrong.npy")


def shows_in(sample: list[Pair], languages: list[str]) -> bool:
    """Whether enough of these pairs have such a side that it is worth looking through them all."""
    judged = _judged(sample, languages)
    return sum(_intruder(pair, judged) is not None for pair in sample) > _NEGLIGIBLE_SHARE * len(sample)


def evident_language(texts: Sequence[str], stated: str) -> str | None:
    """The other language that most of these are clearly in, if the identifier knows the `stated` one."""
    import py3langid

    if (code := shortest_code(stated)) not in dict(py3langid.rank("a")):
        return None
    found = Counter(_other_language(text, code) for text in sample_of(texts))
    language, count = found.most_common(1)[0]
    return language if 2 * count > found.total() else None


def _languages(corpus: Corpus, config: DataConfig) -> list[str]:
    languages = [shortest_code(config.source_lang or ""), shortest_code(config.target_lang or "")]
    return languages[::-1] if corpus.spec.reverse else languages


def _sample(corpus: Corpus) -> list[Pair]:
    return list(islice(corpus.without_tag().pairs(), 0, None, -(-corpus.size // _SAMPLE_PAIRS)))


def _judged(sample: list[Pair], languages: list[str]) -> list[str | None]:
    """None for a side that mostly reads as something else: the identifier lacks its language, or its script."""
    import py3langid

    known = {language for language, _ in py3langid.rank("a")}
    judged: list[str | None] = []
    for texts, language in zip(zip(*sample, strict=True), languages, strict=True):
        is_sound = language in known and 2 * sum(bool(_other_language(x, language)) for x in texts) <= len(texts)
        judged.append(language if is_sound else None)
    return judged


def _intruder(pair: Pair, languages: list[str | None]) -> str | None:
    others = (_other_language(text, language) for text, language in zip(pair, languages, strict=True) if language)
    return next(filter(None, others), None)


def _other_language(text: str, language: str) -> str | None:
    """The language that the text is clearly in, unless that is `language`."""
    import py3langid

    likeliest, score = py3langid.classify(text[:_CHARACTERS_READ])
    if likeliest == language:
        return None
    lead = score - dict(py3langid.rank(text[:_CHARACTERS_READ]))[language]
    return likeliest if lead > _CLEAR_LEAD else None
