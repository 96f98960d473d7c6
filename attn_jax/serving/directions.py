"""Finds the model that serves a pair of languages, by the codes that clients use, and detects a text's language."""

import functools
import math
from collections.abc import Iterable, Mapping
from itertools import chain, product
from typing import Any, NamedTuple

from babel import Locale

from attn_jax.errors import UserError
from attn_jax.text.directions import language_tags, offered
from attn_jax.text.framing import ANY
from attn_jax.text.languages import Variety, language_scores, standard_code, variety
from attn_jax.translation.translator import Translator

_OLD_CODES = {"zt": "zh-Hant", "pb": "pt-BR"}  # LibreTranslate's own
_CHARACTERS_READ = 1000
_MOST_NAMED = 40
_SOURCE_PRIOR, _TARGET_PRIOR = 12, 6  # head starts in detection, in nats


class Direction(NamedTuple):
    """A pair of languages that a model translates between, in the model's own codes."""

    source: str
    target: str
    model: str
    tag: str = ""  # what a model of several languages needs in front of each text, if anything
    is_framed: bool = False  # or whether it must be told the languages
    takes_any_source: bool = False  # as a model of a group of languages does


class Directions:
    def __init__(self, models: Mapping[str, Translator]) -> None:
        self._all: dict[tuple[str, str], Direction] = {}
        self._targets: dict[str, list[str]] = {}
        for name, translator in models.items():
            for direction in _directions_of(name, translator):
                source, target = client_code(direction.source), client_code(direction.target)
                other = self._all.setdefault((source, target), direction)
                if other.model != name:
                    raise UserError(f"{other.model} and {name} both translate {source} to {target}. Serve one of them.")
                if other is direction:
                    self._targets.setdefault(source, []).append(target)
        self._codes = sorted({code for pair in self._all for code in pair})

    def __str__(self) -> str:
        if len(self._all) > _MOST_NAMED:
            return f"{len(self._all):,} directions, which /languages lists"
        return ", ".join(f"{source} to {target}" for source, target in self._all)

    def first_of(self, model: str) -> Direction:
        return next(one for one in self._all.values() if one.model == model)

    def listed(self) -> list[dict[str, Any]]:
        """Returns every language, with those that it can be translated to."""
        return [{"code": code, "name": _name_of(code), "targets": self._targets.get(code, [])} for code in self._codes]

    def default(self) -> dict[str, dict[str, str]]:
        """Returns the direction that a client should offer first."""
        first = zip(("source", "target"), next(iter(self._all)), strict=True)
        return {role: {"code": code, "name": _name_of(code)} for role, code in first}

    def find(self, source: str, target: str) -> Direction | None:
        """Returns the direction that serves these codes, or None if the text is in the target language already."""
        if found := match_code(source, self._sources_for(target)):
            return self._all[found, str(match_code(target, self._targets[found]))]
        if match_code(source, [client_code(target)]) and match_code(target, self._codes):
            return None
        for (_, code), direction in self._all.items():
            if direction.takes_any_source and match_code(target, [code]):
                return direction
        names = " to ".join(f"{_name_of(client_code(code))} ({code})" for code in (source, target))
        raise UserError(f"{names} is not supported. This server translates {self}.")

    def detect(self, text: str, target: str | None = None) -> list[dict[str, Any]]:
        """Ranks the languages of `text`, favouring those that can be translated, to `target` if it is given."""
        sources = self._sources_for(target) if target else self._targets
        return detect_languages(text, {x: _SOURCE_PRIOR if x in sources else _TARGET_PRIOR for x in self._codes})

    def _sources_for(self, target: str) -> list[str]:
        return [code for code, targets in self._targets.items() if match_code(target, targets)]


def _directions_of(name: str, translator: Translator) -> list[Direction]:
    config, tokenizer = translator.config, translator.tokenizer
    directions, source, target = offered(config, tokenizer), config.data.source_lang, config.data.target_lang
    if tokenizer.framing.sources and not target:  # a published model that nothing has bound to one direction
        pairs = (product(targets if code == ANY else [code], targets) for code, targets in directions.items())
        return [Direction(a, b, name, is_framed=True) for a, b in chain(*pairs) if a != b]
    if config.data.is_translation is False:
        return [Direction(source or "source", target or "target", name)]
    if len(tasks := [x for x in config.data.tasks or () if not x.prompt]) > 1:
        tasks.sort(key=lambda x: (x.source_lang, x.target_lang) != (source, target))
        return [Direction(x.source_lang or "", x.target_lang or "", name, is_framed=True) for x in tasks]
    if not source or not (target or directions):
        raise UserError(f"{name} does not name its languages. Import it again, with --source-lang and --target-lang.")
    if not (tags := language_tags(config, tokenizer)):
        return [Direction(source, target or "", name, takes_any_source=ANY in directions)]
    return [
        Direction(source if a == ANY else a, b, name, tags[b], takes_any_source=a == ANY)
        for a, targets in directions.items()
        for b in targets
        if b in tags
    ]


def real_code(code: str) -> str:
    """Returns `code`, or the standard one in its place if only LibreTranslate knows it."""
    return _OLD_CODES.get(code.lower(), code)


@functools.lru_cache(maxsize=4096)
def client_code(code: str) -> str:
    """Returns the code that clients use: de for deu_Latn, zh-Hans for cmn_Hans, zh-Hant for zh-TW, pt-BR for pt_BR."""
    code = real_code(code)
    language, words = _language(code), standard_code(code)[1:]
    own, usual = variety(language, words), variety(language, [])
    if not (own and usual):
        return code
    if language == "zh" or own.script != usual.script:
        return f"{language}-{own.script}"
    return f"{language}-{own.region}" if words and len(words[-1]) != 4 else language


def match_code(wanted: str, codes: Iterable[str]) -> str | None:
    """Returns the one of `codes` that serves `wanted`, if any. de serves de-AT, but no script serves another."""
    wanted = client_code(wanted)
    fitting = [code for code in codes if _language_and_script(code) == _language_and_script(wanted)]
    return wanted if wanted in fitting else min(fitting, key=len, default=None)


def _name_of(code: str) -> str:
    english, (language, _, rest) = Locale("en"), code.partition("-")
    name, detail = english.languages.get(language, language), english.scripts.get(rest) or english.territories.get(rest)
    return f"{name} ({detail})" if detail else name


def detect_languages(text: str, head_starts: Mapping[str, float]) -> list[dict[str, Any]]:
    """Ranks the served languages by how likely `text` is to be in each, after any other that is likelier still.

    A few words could be in many languages, so each served one has a head start, in nats.
    """
    text, scores = text[:_CHARACTERS_READ], dict[str, float]()
    found = {client_code(code): score for code, score in sorted(language_scores(text).items(), key=lambda x: x[1])}
    # Each script of Chinese has an old encoding that lacks the characters of the other.
    if len(text.encode("big5", "ignore")) > len(text.encode("gb2312", "ignore")):
        found["zh-Hant"] = found["zh-Hans"] + 1
    by_language = {_language(code): score for code, score in sorted(found.items(), key=lambda x: x[1])}
    for code, head_start in head_starts.items():
        scores[code] = found.get(code, by_language.get(_language(code), min(found.values())) - 1) + head_start
    if found[other := max(found, key=found.__getitem__)] > max(scores.values()):
        scores[other] = found[other]
    odds = {code: math.exp(score - max(scores.values())) for code, score in scores.items()}
    ranked = sorted(odds, key=lambda code: -odds[code])
    return [{"confidence": round(100 * odds[code] / sum(odds.values()), 1), "language": code} for code in ranked]


def _language(code: str) -> str:
    return "tl" if (language := standard_code(code)[0]) == "fil" else language  # as LibreTranslate has it


@functools.lru_cache(maxsize=4096)
def _language_and_script(code: str) -> tuple[str, str | None]:
    return _language(code), (variety(_language(code), code.lower().split("-")[1:]) or Variety(None, None)).script
