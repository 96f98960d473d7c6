"""Which model serves which pair of languages, and which language a text is in."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from babel import Locale

from attn_jax.errors import UserError
from attn_jax.text.directions import language_tags, offered
from attn_jax.text.framing import ANY, matching
from attn_jax.text.languages import language_scores, shortest_code
from attn_jax.translation.translator import Translator

_CHARACTERS_READ, _MOST_NAMED = 1000, 40


class Direction(NamedTuple):
    source: str
    target: str
    model: str
    tag: str = ""  # what a model of several languages needs in front of each text, if anything
    is_framed: bool = False  # or whether it must be told the languages


class Directions:
    def __init__(self, models: Mapping[str, Translator]) -> None:
        self._all: dict[tuple[str, str], Direction] = {}
        self._targets: dict[str, list[str]] = {}
        for name, translator in models.items():
            for direction in _directions_of(name, translator):
                other = self._all.setdefault((direction.source.lower(), direction.target.lower()), direction)
                if other.model != name:
                    raise UserError(
                        f"{other.model} and {name} both translate {other.source} to {other.target}. Serve one of them."
                    )
                self._targets.setdefault(direction.source, []).append(direction.target)

    def __str__(self) -> str:
        if len(self._all) > _MOST_NAMED:
            return f"{len(self._all):,} directions, which /languages lists"
        return ", ".join(f"{one.source} to {one.target}" for one in self._all.values())

    def first_of(self, model: str) -> Direction:
        return next(one for one in self._all.values() if one.model == model)

    def listed(self) -> list[dict[str, Any]]:
        """Every language, with those that it can be translated to."""
        codes = sorted({*self._targets, *(code for targets in self._targets.values() for code in targets)})
        return [{"code": code, "name": _name_of(code), "targets": self._targets.get(code, [])} for code in codes]

    def find(self, source: str, target: str) -> Direction:
        """By the very codes, or else by their languages: de-AT is served by de."""
        if exact := self._all.get((source.lower(), target.lower())):
            return exact
        able = [code for code, targets in self._targets.items() if _is_same(code, source) and matching(target, targets)]
        if found := matching(source, able):
            return self._all[found.lower(), str(matching(target, self._targets[found])).lower()]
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
    config, tokenizer = translator.config, translator.tokenizer
    directions, source, target = offered(config, tokenizer), config.data.source_lang, config.data.target_lang
    if tokenizer.framing.sources and not target:  # a published model that nothing has bound to one direction
        pairs = (
            (a, b)
            for code, targets in directions.items()
            for a in (targets if code == ANY else [code])
            for b in targets
        )
        return [Direction(a, b, name, is_framed=True) for a, b in pairs if a != b]
    if config.data.is_translation is False:
        return [Direction(source or "source", target or "target", name)]
    if not source or not (target or directions):
        raise UserError(f"{name} does not name its languages. Import it again, with --source-lang and --target-lang.")
    if not (tags := language_tags(config, tokenizer)):
        return [Direction(source, target or "", name)]
    return [Direction(a, b, name, tags[b]) for a, targets in directions.items() for b in targets if b in tags]


def _is_same(first: str, second: str) -> bool:
    return shortest_code(first) == shortest_code(second)


def _name_of(code: str) -> str:
    return Locale("en").languages.get(shortest_code(code), code)
