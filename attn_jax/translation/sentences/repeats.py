"""Whether a translation has got stuck, and says the same again and again."""

import re

_REPEAT = re.compile(r"(.{2,60}?)\1{2,}|(.{20,120}?)\2")
_SHORTEST_REPEAT = 12  # characters, in all


def repeated(source: str, translation: str) -> str | None:
    """What it repeats, unless the source repeats something too."""
    found = _repeated(translation)
    return None if not found or _repeated(source) else found


def _repeated(text: str) -> str | None:
    for found in _REPEAT.finditer(re.sub(r"\W+", " ", text.lower()) + " "):
        if len(found[0]) >= _SHORTEST_REPEAT and any(map(str.isalpha, found[0])):
            return (found[1] or found[2]).strip()
    return None
