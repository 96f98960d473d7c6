"""Markup that a text carries: one private-use character stands for each tag, code or field of a document.

No pattern has to find these again, and no text of a user's can be mistaken for one.
"""

import enum
import re

_FIRST, _COUNT = 0x100000, 2**16 - 2
CARRIED = re.compile("[\U00100000-\U0010fffd]")


class Use(enum.IntEnum):
    WORD = 0  # stands for a word, as inline code does
    LONE = 1  # stands between words, as a picture does
    BREAK = 2  # ends a sentence
    OPENS = 3
    CLOSES = 4  # what the character of the same number opened


MOST_IN_A_TEXT = _COUNT // len(Use)


def character(use: Use, number: int) -> str:
    return chr(_FIRST + number * len(Use) + use)


def meaning(carried: str) -> tuple[Use, int]:
    number, use = divmod(ord(carried) - _FIRST, len(Use))
    return Use(use), number


def without_markup(text: str) -> str:
    """For people to read."""
    shown = {Use.WORD: "\u2026", Use.BREAK: " "}
    return CARRIED.sub(lambda found: shown.get(meaning(found[0])[0], ""), text)
