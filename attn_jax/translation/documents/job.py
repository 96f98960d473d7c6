"""Holds what the code of every format uses: the user's options, the translations, and edits to a text."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from attn_jax.errors import UserError

DEEPEST = 256  # elements, lists or quotes, one within another
_LONGEST_UNIT = 250_000  # characters, whose sentences are all in memory at once


@dataclass
class Job:
    """One pass over a file. The first has no `translations`, and collects the texts; the second puts them in."""

    name: str
    source_lang: str | None = None
    target_lang: str | None = None
    column: str | None = None
    encoding: str = "utf-8"  # of the output; a format may change it
    translations: dict[str, str] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # where each text is first met
    doubts: list[tuple[str, str, str]] = field(default_factory=list)  # each a place, its text and a reason
    kept: list[tuple[str, str, str]] = field(default_factory=list)  # the same, for what is not to be translated
    looked_up: list[str] = field(default_factory=list)  # the translations that needed no model
    widths: dict[str, int] = field(default_factory=dict)  # of the source's tables
    has_limits: bool = True  # which hold for the source, and not for what is made of it
    has_changed: bool = False
    lacking: int = 0  # how often a text had no translation
    _part: str = ""
    _line_starts: list[int] = field(default_factory=list)

    def reads(self, source: str, part: str = "") -> None:
        """Sets the text that offsets refer to. In an archive, places are named by `part` and not by line."""
        self._part, self._line_starts = part, [found.end() for found in re.finditer(r"\r\n?|\n", source)]

    def place(self, offset: int) -> str:
        return self._part or f"line {bisect_right(self._line_starts, offset) + 1}"

    def translate(self, text: str, place: str) -> str:
        if not any(map(str.isalpha, text)):
            return text
        if len(text) > _LONGEST_UNIT and self.has_limits:
            raise UserError(f"{self.name}, {place}: a paragraph has over {_LONGEST_UNIT:,} characters. Break it up.")
        self.places.setdefault(text, place)
        translation = self.translations.get(text, text)
        self.has_changed |= translation != text
        self.lacking += text not in self.translations
        return translation

    def doubt(self, place: str, text: str, reason: str) -> None:
        self.doubts.append((place, text, reason))

    def keep(self, place: str, text: str, reason: str) -> None:
        if any(map(str.isalpha, text)):
            self.kept.append((place, text.strip(), reason))

    def check_size(self, count: int, most: int, what: str) -> None:
        """Refuses a file by its number of parts, since each takes far more memory than its few bytes."""
        if count > most and self.has_limits:
            raise UserError(f"{self.name} has over {most:,} {what}. Split it into smaller files.")

    def refusal(self, offset: int, fault: str) -> UserError:
        return UserError(f"{self.name}, {self.place(offset)}: {fault}")

    def check_depth(self, depth: int, offset: int) -> None:
        if depth > DEEPEST:
            raise self.refusal(offset, f"nested more than {DEEPEST} deep. Check that it is a real document.")

    def needed_target_lang(self) -> str:
        if not self.target_lang:
            raise UserError(f"{self.name} must name the language of its translations. Give --target-lang.")
        return self.target_lang


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def edited(source: str, edits: list[Edit]) -> str:
    """Returns `source` with the edits applied. They may come in any order, but must not overlap."""
    parts, done = [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        parts += [source[done:start], text]
        done = end
    return "".join([*parts, source[done:]])


def newline_of(source: str) -> str:
    found = re.search(r"\r\n?|\n", source)
    return found[0] if found else "\n"
