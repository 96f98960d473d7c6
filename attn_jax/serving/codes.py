"""Languages by the codes that clients use, and which of them a text is in."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from babel import Locale

from attn_jax.text.languages import Variety, language_scores, standard_code, variety

_OLD_CODES = {"zt": "zh-Hant", "pb": "pt-BR"}  # LibreTranslate's own
_CHARACTERS_READ = 1000


@functools.lru_cache(maxsize=4096)
def client_code(code: str) -> str:
    """de for deu_Latn, zh-Hans for cmn_Hans, zh-Hant for zh-TW, and pt-BR for pt_BR."""
    code = _OLD_CODES.get(code.lower(), code)
    language, words = _language(code), standard_code(code)[1:]
    own, usual = variety(language, words), variety(language, [])
    if not (own and usual):
        return code
    if language == "zh" or own.script != usual.script:
        return f"{language}-{own.script}"
    return f"{language}-{own.region}" if words and len(words[-1]) != 4 else language


def serving(wanted: str, codes: Iterable[str]) -> str | None:
    """The one of `codes` for `wanted`. de-AT is served by de, but no script by another."""
    wanted = client_code(wanted)
    fitting = [code for code in codes if _written(code) == _written(wanted)]
    return wanted if wanted in fitting else min(fitting, key=len, default=None)


def name_of(code: str) -> str:
    english, (language, _, rest) = Locale("en"), code.partition("-")
    name, detail = english.languages.get(language, language), english.scripts.get(rest) or english.territories.get(rest)
    return f"{name} ({detail})" if detail else name


def detected(text: str, head_starts: Mapping[str, float]) -> list[dict[str, Any]]:
    """The served languages from the likeliest down, behind any other that is likelier still.

    A few words could be in many languages, so each served one has a head start, in nats.
    """
    text, scores = text[:_CHARACTERS_READ], dict[str, float]()
    found = {client_code(code): score for code, score in sorted(language_scores(text).items(), key=lambda x: x[1])}
    if _is_traditional(text):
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
def _written(code: str) -> tuple[str, str | None]:
    return _language(code), (variety(_language(code), code.lower().split("-")[1:]) or Variety(None, None)).script


def _is_traditional(text: str) -> bool:
    """Each script has an old encoding that lacks the characters of the other."""
    return len(text.encode("big5", "ignore")) > len(text.encode("gb2312", "ignore"))
