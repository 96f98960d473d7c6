"""Which model serves which pair of languages, and which language a text is in."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from babel import Locale

from attn_jax.errors import UserError
from attn_jax.text.languages import is_known, language_scores, shortest_code
from attn_jax.translation.translator import Translator

_CHARACTERS_READ = 1000


class Direction(NamedTuple):
    source: str
    target: str
    model: str
    tag: str  # what a model of several languages needs in front of each text, if anything


class Directions:
    def __init__(self, models: Mapping[str, Translator]) -> None:
        self._all: dict[tuple[str, str], Direction] = {}
        for name, translator in models.items():
            for direction in _directions_of(name, translator):
                other = self._all.setdefault((direction.source.lower(), direction.target.lower()), direction)
                if other.model != name:
                    raise UserError(
                        f"{other.model} and {name} both translate {other.source} to {other.target}. Serve one of them."
                    )

    def __str__(self) -> str:
        return ", ".join(f"{one.source} to {one.target}" for one in self._all.values())

    def listed(self) -> list[dict[str, Any]]:
        """Every language, with those that it can be translated to."""
        codes = sorted({code for one in self._all.values() for code in (one.source, one.target)})
        targets = {code: [one.target for one in self._all.values() if one.source == code] for code in codes}
        return [{"code": code, "name": _name_of(code), "targets": targets[code]} for code in codes]

    def find(self, source: str, target: str) -> Direction:
        """By the very codes, or else by their languages: de-AT is served by de."""
        if exact := self._all.get((source.lower(), target.lower())):
            return exact
        for one in self._all.values():
            if _is_same(one.source, source) and _is_same(one.target, target):
                return one
        raise UserError(f"{source} to {target} is not supported. This server translates {self}.")

    def detect(self, text: str, target: str | None = None) -> list[dict[str, Any]]:
        """The served languages, or those that can be translated to `target`, from the likeliest down."""
        if target is None:
            codes = [entry["code"] for entry in self.listed()]
        else:
            codes = list(dict.fromkeys(one.source for one in self._all.values() if _is_same(one.target, target)))
        if not codes:
            raise UserError(f"{target} is not supported as a target. This server translates {self}.")
        found = language_scores(text[:_CHARACTERS_READ])
        scores = {code: found.get(shortest_code(code), min(found.values())) for code in codes}
        odds = {code: math.exp(score - max(scores.values())) for code, score in scores.items()}
        ranked = sorted(odds, key=lambda code: -odds[code])
        return [{"confidence": round(100 * odds[code] / sum(odds.values()), 1), "language": code} for code in ranked]


def _directions_of(name: str, translator: Translator) -> list[Direction]:
    source, target = translator.config.data.source_lang, translator.config.data.target_lang
    if translator.config.data.is_translation is False:
        return [Direction(source or "source", target or "target", name, "")]
    if not (source and target):
        raise UserError(f"{name} does not name its languages. Import it again, with --source-lang and --target-lang.")
    # Other tags name a domain or a style, and a client may write those itself.
    tags = {tag[2:-2]: tag for tag in translator.tokenizer.tags if is_known(tag[2:-2])}
    if translator.config.decode.needs_tag is False or not tags:
        return [Direction(source, target, name, "")]
    # A model that was trained both ways has its source language among its tags.
    return [Direction(target if _is_same(code, source) else source, code, name, tag) for code, tag in tags.items()]


def _is_same(first: str, second: str) -> bool:
    return shortest_code(first) == shortest_code(second)


def _name_of(code: str) -> str:
    return Locale("en").languages.get(shortest_code(code), code)
