"""Works out, from the settings alone, which languages, templates and task each corpus has."""

from dataclasses import replace
from pathlib import Path

from attn_jax.config.schema import CorpusConfig, DataConfig, TaskConfig
from attn_jax.config.templates import BARE_PROMPT, parse_template
from attn_jax.corpus.formats.sides import Side, fit, is_language, is_role
from attn_jax.text.archives import File
from attn_jax.text.framing import translation_task
from attn_jax.text.languages import is_known, is_name, is_well_known, shortest_code

Direction = tuple[str, str]  # the source's language and the target's
OWN_KEYS = ("source_lang", "target_lang", "prompt", "answer")  # of `data`, which one corpus may overrule


def settings_of(spec: CorpusConfig, data: DataConfig) -> DataConfig:
    """Returns the settings as they hold for one corpus. With a template, it is no translation."""
    own = replace(data, **{key: getattr(spec, key) for key in OWN_KEYS if getattr(spec, key)})
    has_no_languages = own_direction(own) != own_direction(data) and why_not_languages(own)
    return replace(own, is_translation=False) if own.prompt or own.answer or has_no_languages else own


def states_its_task(spec: CorpusConfig) -> bool:
    return any(getattr(spec, key) for key in OWN_KEYS)


def task_of(spec: CorpusConfig, data: DataConfig) -> TaskConfig | None:
    """Returns the one of `data.tasks` that a corpus belongs to. Its prompt may name other columns than the task's."""
    own, tasks = settings_of(spec, data), data.tasks or ()
    if own.is_translation is not False:
        found = (translation_task(tasks, *direction(spec, own)) for direction in (stated_direction, given_direction))
        return next(filter(None, found), None)
    prompt = own.prompt or BARE_PROMPT
    alike = [
        task
        for task in tasks
        if task.prompt
        and (task.source_lang, task.target_lang) == (own.source_lang, own.target_lang)
        and parse_template(task.prompt).words == parse_template(prompt).words
    ]
    return max(alike, key=lambda task: task.prompt == prompt, default=None)


def why_not_languages(data: DataConfig) -> str:
    """Returns why the settings do not name two human languages, or "" if they do."""
    if not (data.source_lang and data.target_lang):
        return "no languages are given"
    for code in (data.source_lang, data.target_lang):
        if is_role(code) or not (is_known(code) or is_name(code.casefold())):
            return f"{code} is no language's code"
    if shortest_code(data.source_lang) == shortest_code(data.target_lang):
        return "both sides are in one language"
    return ""


def own_direction(data: DataConfig) -> Direction:
    return data.source_lang or "", data.target_lang or ""


def given_direction(spec: CorpusConfig, data: DataConfig) -> Direction:
    """Returns a corpus's languages by its own keys, its `reverse` and its tag, or else the run's."""
    return _turned(spec, own_direction(settings_of(spec, data)))


def stated_direction(spec: CorpusConfig, data: DataConfig) -> Direction:
    """Works like `given_direction`, but also goes by the names of the corpus's columns and its files' suffixes."""
    source, target = (
        name if name and names_a_language(name) and not matches_language(name, language) else language
        for name, language in zip(side_names(spec), own_direction(settings_of(spec, data)), strict=True)
    )
    return _turned(spec, (source, target))


def language_tag(spec: CorpusConfig) -> str | None:
    """Returns the corpus's tag if it names a language, rather than a domain or a style."""
    return spec.tag if spec.tag and is_well_known(spec.tag) else None


def is_same_direction(found: Direction, wanted: Direction) -> bool:
    return all(map(matches_language, found, wanted))


def side_names(spec: CorpusConfig) -> list[str]:
    """Returns the name that the settings give each side: its column, or the suffix of its file."""
    suffixes = (File(Path(path)).suffix[1:] if path else "" for path in (spec.source, spec.target))
    return [column or suffix for column, suffix in zip((spec.source_column, spec.target_column), suffixes, strict=True)]


def names_a_language(name: str) -> bool:
    return not is_role(name) and (is_language(name) or is_well_known(name))


def matches_language(name: str, language: str) -> bool:
    return name == language or (bool(name and language) and fit(name, Side("target", language)) > 2)


def _turned(spec: CorpusConfig, stored: Direction) -> Direction:
    source, target = stored[::-1] if spec.reverse else stored
    tag = language_tag(spec)
    return source, tag if tag and not matches_language(tag, target) else target
