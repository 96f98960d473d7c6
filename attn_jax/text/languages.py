"""Recognises language codes and names as people write them, and finds where sentences end."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

import regex
import sentencex

Role = Literal["source", "target"]  # the two sides of a pair

# Scripts that put no space between words, for a character class of the regex package.
UNSPACED_LETTERS = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# Headers are written in these languages' names for languages, or in each language's own.
_HEADER_LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "ru", "tr", "zh", "ja")
# Codes of published models that CLDR has no alias for: NLLB's choices within a macrolanguage, and two invented ones.
_MORE_ALIASES = {"pob": "pt_BR", "pbt": "ps", "quy": "qu", "fuv": "ff", "prs": "fa_AF", "ns": "nso"}
_QUOTES = regex.compile(r"[\"`<>\p{Pi}\p{Pf}\p{Ps}\p{Pe}]|(?<!\w)'|'(?!\w)")
_BETWEEN_SENTENCES = regex.compile(r"[\"'\p{Pf}\p{Pe}]*(?:\p{Pi}(?=\s))?(?:\s+[\p{Pf}]\s)?\s*")


class Variety(NamedTuple):
    script: str | None
    region: str | None


def sentence_ends(text: str, language: str) -> list[int]:
    """Returns the offset at which each sentence but the last ends, including the space that follows it."""
    ends, end = [], 0
    # sentencex would keep a quotation whole, however many sentences it has, and is slow to pair many marks.
    for sentence in sentencex.segment(shortest_code(language), _QUOTES.sub(" ", text))[:-1]:
        stop, end = end + len(sentence.rstrip()), end + len(sentence)
        cut = _BETWEEN_SENTENCES.match(text, stop).end()  # type: ignore[union-attr]
        is_open = text[stop - 1] != "." or text[stop - 2 : stop] == ".." or text[stop:cut].strip()
        goes_on = is_open and text[cut : cut + 1].islower()  # "Why?" he asked.
        if not goes_on and cut < len(text) and (text[cut - 1].isspace() or not text[stop - 1].isascii()):
            ends.append(cut)
    return ends


def runs_on(line: str, following: str, language: str) -> bool:
    """Returns whether no sentence ends between two lines, if they are read as one."""
    return not {len(line), len(line) + 1} & set(sentence_ends(f"{line} {following}", language))


def display_width(text: str) -> int:
    """Returns the columns that `text` takes: two for each character of Chinese, Japanese or Korean."""
    return len(text) + (0 if text.isascii() else sum(unicodedata.east_asian_width(x) == "W" for x in text))


def primary_language(code: str) -> str:
    return code.lower().replace("_", "-").partition("-")[0]


@functools.lru_cache(maxsize=4096)
def shortest_code(code: str) -> str:
    """Returns the language's two-letter code, if it has one: zh for cmn, zho and zh-Hans."""
    language = primary_language(code)
    return language if len(language) <= 2 else primary_language(_aliases().get(language, language))


def standard_code(code: str) -> list[str]:
    """Returns a code's language, in one spelling for all its aliases, and then its script and region, if any.

    tl, tgl and fil all give ["fil"], no and nob give ["nb"], and pob gives ["pt", "br"].
    """
    language, *words = code.lower().replace("_", "-").split("-")
    language, *implied = _aliases().get(language, language).lower().split("_")
    implied = [word for word in implied if len(word) not in map(len, words)]  # a script has four letters, a region two
    return ["nb" if language == "no" else language, *words, *implied]


def is_same_language(code: str, other: str) -> bool:
    """Returns whether two codes name one language, whatever their spelling, script or region."""
    return standard_code(code)[0] == standard_code(other)[0]


def is_a_group(code: str) -> bool:
    """Returns whether `code` stands for several languages, as OPUS-MT's mul, roa, ROMANCE, sh and en_el_es do."""
    language, *words = code.lower().replace("_", "-").split("-")
    return language in ("mul", "sh", "hbs") or not is_known(language) or variety(language, words) is None


def language_scores(text: str) -> dict[str, float]:
    """Returns the text's log-probability in each language that the identifier knows, keyed by shortest code."""
    import py3langid

    return {shortest_code(language): float(score) for language, score in reversed(py3langid.rank(text))}


def is_code(word: str) -> bool:
    """Returns whether `word` is a two-letter language code, such as fr."""
    from babel import Locale

    return len(word) == 2 and word in Locale("en").languages


def is_well_known(code: str) -> bool:
    """Returns whether `code` is one of the several hundred languages that have a name in CLDR."""
    from babel import Locale

    return shortest_code(code) in Locale("en").languages


def english_name(code: str) -> str:
    """Returns a language's name in English, with its script or region if the code has one."""
    from babel import Locale

    language, *words = standard_code(code)
    name = Locale("en").languages.get(language, language)
    return f"{name} ({', '.join(words)})" if len(code.replace("_", "-").split("-")) > 1 else name


def is_known(code: str) -> bool:
    from babel.core import get_global

    return is_well_known(code) or shortest_code(code) in get_global("likely_subtags")


def spoken_in(country: str) -> str | None:
    """Returns a country's main language, for a country code that was mistaken for a language code: ja for jp."""
    from babel.core import get_global

    likely = get_global("likely_subtags").get(f"und_{country.upper()}")
    return likely and primary_language(likely)


def is_name(word: str) -> bool:
    """Returns whether `word` is a language's name in lower case, such as french or französisch."""
    return any(word in names.values() for names in _names("languages"))


def variety(language: str, words: Sequence[str]) -> Variety | None:
    """Returns the script and region that words such as `tw` or `hant` give a language, or None for other words."""
    from babel.core import get_global

    found: dict[str, str] = {}
    while words:
        lengths = range(min(len(words), 4), 0, -1)
        matches = ((length, *match) for length in lengths if (match := _qualifiers().get(" ".join(words[:length]))))
        if not (first := next(matches, None)):
            return None
        length, kind, part = first
        found[kind], words = part, words[length:]
    code, likely = shortest_code(language), get_global("likely_subtags")
    usual = next(filter(None, (likely.get(f"{code}_{part}") for part in found.values())), likely.get(code, "__"))
    _, script, region = usual.split("_")
    return Variety(found.get("scripts", script), found.get("territories", region))


@functools.cache
def spellings(language: str) -> frozenset[str]:
    """Returns a language's codes of two and three letters, and its name in itself and in the commonest languages."""
    from babel import Locale, localedata

    code = shortest_code(language)
    names = [names.get(code) for names in _names("languages")]
    names.append(Locale(code).language_name if localedata.exists(code) else None)
    others = (alias for alias, meant in _aliases().items() if len(alias) == 3 and primary_language(meant) == code)
    return frozenset({language, code, *others, *(name.casefold() for name in names if name)})


@functools.cache
def _names(kind: str) -> list[dict[str, str]]:
    from babel import Locale

    tables = (getattr(Locale(language), kind) for language in _HEADER_LANGUAGES)
    return [{code: name.casefold() for code, name in table.items()} for table in tables]


@functools.cache
def _qualifiers() -> dict[str, tuple[str, str]]:
    """Maps the codes and names of regions and scripts to their kinds and codes."""
    found = {"uk": ("territories", "GB"), "usa": ("territories", "US")}
    for kind in ("territories", "scripts"):
        for names in _names(kind):
            found |= {word: (kind, code) for code, name in names.items() for word in (code.lower(), name)}
    return found


@functools.cache
def _aliases() -> dict[str, str]:
    from babel.core import get_global

    return {**get_global("language_aliases"), **_MORE_ALIASES}
