"""Signs that a translation has gone wrong."""

import re
import unicodedata
from collections.abc import Iterator

_NUMBER = re.compile(r"\d+(?:(?:[.,:'\u2019]|\s(?=\d{3}\b))\d+)*")
_DIGITS = re.compile(r"\d+")
_REPEAT = re.compile(r"(.{2,60}?)\1{2,}|(.{20,120}?)\2")
_SHORTEST_REPEAT = 12  # characters, in all


def doubts(source: str, translation: str) -> Iterator[str]:
    if lost := _lost_numbers(source, translation):
        yield f"a number changed: the translation lacks {', '.join(number[:30] for number in lost[:5])}"
    if (repeated := _repeated(translation)) and not _repeated(source):
        yield f"the translation repeats itself: {repeated!r:.60}"


def _lost_numbers(source: str, translation: str) -> list[str]:
    """1,500.5 may become 1 500,5, and the parts of a date may change places."""
    if not (numbers := _NUMBER.findall(source)):
        return []
    whole = {"".join(_groups(number)) for number in _NUMBER.findall(translation)}
    parts = set(_groups(translation))
    return [
        number for number in numbers if "".join(_groups(number)) not in whole and not parts.issuperset(_groups(number))
    ]


def _groups(text: str) -> list[str]:
    """Its runs of digits, of whatever script."""
    return ["".join(str(unicodedata.digit(digit)) for digit in run) for run in _DIGITS.findall(text)]


def _repeated(text: str) -> str | None:
    for found in _REPEAT.finditer(re.sub(r"\W+", " ", text.lower()) + " "):
        if len(found[0]) >= _SHORTEST_REPEAT and any(map(str.isalpha, found[0])):
            return (found[1] or found[2]).strip()
    return None
