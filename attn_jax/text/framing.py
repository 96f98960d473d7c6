"""The ids that a published model needs around a text, and which of them ask for which languages."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from attn_jax.config.schema import TaskConfig
from attn_jax.text.languages import primary_language, standard_code, variety

ANY = "*"  # for the source language, where only the target's is named


class Frame(NamedTuple):
    """The ids that go around a pair of texts in one direction."""

    source: tuple[int, ...] = ()  # ids before each source
    target: tuple[int, ...] = ()  # and before each target
    is_forced: bool = False  # whether a search must begin with those


class Framing(NamedTuple):
    """The prefixes and language tokens that a model knows, as they are stored beside its tokenizer in JSON."""

    start: list[int] = []  # noqa: RUF012  # before every source and target, as BART's <s>
    forces_start: bool = False
    prefixes: Mapping[str, Mapping[str, list[int]]] = {}  # by source and target, as T5's "translate English to German:"
    language_ids: Mapping[str, int] = {}  # one names the source, and one is forced to name the target, as in NLLB
    tags_are_languages: bool = False  # all of them, as in OPUS-MT, whose codes may be rare ones
    translating: Mapping[str, Any] = {}  # settings for a model that takes prompts until it is given a direction

    @property
    def sources(self) -> list[str]:
        return list(self.language_ids or self.prefixes)

    def targets(self, source: str) -> list[str]:
        return list(self.language_ids or self.prefixes.get(source) or self.prefixes.get(ANY, {}))

    def frame(self, source_lang: str | None, target_lang: str | None, *, plain: bool) -> Frame | None:
        """Returns the ids for a direction, or None if the model needs other languages. `plain` drops the prefix."""
        source, target = matching(source_lang, self.sources), None
        if source or ANY in self.prefixes:
            target = matching(target_lang, self.targets(source or ANY))
        if self.language_ids:
            return (
                Frame((self.language_ids[source],), (self.language_ids[target],), True) if source and target else None
            )
        prefix = self.prefixes[source or ANY][target] if target and not plain else []
        return Frame((*self.start, *prefix), tuple(self.start), self.forces_start)


def translation_task(tasks: Iterable[TaskConfig] | None, source: str | None, target: str | None) -> TaskConfig | None:
    """Returns the one of a model's tasks that translates between these languages, however they are spelled."""
    directions = {(task.source_lang or "", task.target_lang or ""): task for task in tasks or () if not task.prompt}
    source = matching(source, dict.fromkeys(a for a, _ in directions))
    return directions.get((source or "", matching(target, [b for a, b in directions if a == source]) or ""))


def matching(wanted: str | None, codes: Iterable[str]) -> str | None:
    """Returns the one of a model's `codes` that `wanted` stands for: deu_Latn for de, and zho_Hant for zh-TW."""
    if not wanted:
        return None
    asked = standard_code(wanted)
    same = [code for code in codes if standard_code(code)[0] == asked[0]]

    def merit(code: str) -> tuple[bool | int, ...]:
        offered = standard_code(code)
        ours, theirs = (variety(language, words) for language, *words in (asked, offered))
        has_its_script = bool(ours and theirs and ours.script == theirs.script)
        names_its_script = has_its_script and any(len(word) == 4 for word in offered[1:])
        is_spelled_alike = code.startswith(primary_language(wanted))  # tw and ak are aliases, but NLLB has both
        is_as_specific = offered == asked and len(asked) > 1
        has_no_region = all(len(word) == 4 for word in offered[1:])
        return is_as_specific, ours == theirs, has_its_script, names_its_script, has_no_region, is_spelled_alike

    return wanted if wanted in same else same[0] if len(same) == 1 else max(same, key=merit, default=None)
