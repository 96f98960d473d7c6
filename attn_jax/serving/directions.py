"""Which model serves which pair of languages, and which language a text is in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attn_jax.errors import UserError
from attn_jax.serving.codes import client_code, detected, name_of, serving
from attn_jax.text.directions import language_tags, offered
from attn_jax.text.framing import ANY
from attn_jax.translation.translator import Translator

_MOST_NAMED = 40
_HEAD_START_OF_A_SOURCE, _OF_A_TARGET = 12, 6  # in nats


class Direction(NamedTuple):
    """In the model's own codes."""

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
        """Every language, with those that it can be translated to."""
        return [{"code": code, "name": name_of(code), "targets": self._targets.get(code, [])} for code in self._codes]

    def usual(self) -> dict[str, dict[str, str]]:
        """The direction that a client should offer first."""
        first = zip(("source", "target"), next(iter(self._all)), strict=True)
        return {role: {"code": code, "name": name_of(code)} for role, code in first}

    def find(self, source: str, target: str) -> Direction | None:
        """None if the text is in the target language already."""
        if found := serving(source, self._sources_for(target)):
            return self._all[found, str(serving(target, self._targets[found]))]
        if serving(source, [client_code(target)]) and serving(target, self._codes):
            return None
        for (_, code), direction in self._all.items():
            if direction.takes_any_source and serving(target, [code]):
                return direction
        names = " to ".join(f"{name_of(client_code(code))} ({code})" for code in (source, target))
        raise UserError(f"{names} is not supported. This server translates {self}.")

    def detect(self, text: str, target: str | None = None) -> list[dict[str, Any]]:
        """From the likeliest language down. Those that can be translated, to `target` if it is given, come first."""
        sources = self._sources_for(target) if target else self._targets
        return detected(text, {x: _HEAD_START_OF_A_SOURCE if x in sources else _OF_A_TARGET for x in self._codes})

    def _sources_for(self, target: str) -> list[str]:
        return [code for code, targets in self._targets.items() if serving(target, targets)]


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
        return [Direction(source, target or "", name, takes_any_source=ANY in directions)]
    return [
        Direction(source if a == ANY else a, b, name, tags[b], takes_any_source=a == ANY)
        for a, targets in directions.items()
        for b in targets
        if b in tags
    ]
