"""Which languages a model translates between, and the settings that choose one direction."""

from collections.abc import Mapping, Sequence

from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config, TaskConfig
from attn_jax.errors import UserError
from attn_jax.text.framing import ANY, matching, translation_task
from attn_jax.text.languages import is_well_known
from attn_jax.text.tokenizer import TAG, Tokenizer

_MOST_NAMED = 12  # directions in a message


def offered(config: Config, tokenizer: Tokenizer) -> dict[str, list[str]]:
    """Returns the target languages of each source language, or of `ANY`."""
    framing, source, target = tokenizer.framing, config.data.source_lang, config.data.target_lang
    found = {code: framing.targets(code) for code in framing.sources}
    if config.data.is_translation is False:
        return found
    tasks = [task for task in config.data.tasks or () if not task.prompt]
    has_other_tags = ANY not in found and (not tasks or tokenizer.framing.tags_are_languages)
    for code in language_tags(config, tokenizer) if has_other_tags else ():
        # A model that was trained both ways has its source language among its tags.
        found.setdefault((target if matching(source, [code]) else source) or ANY, []).append(code)
    for a, b in [(source, target), *((task.source_lang, task.target_lang) for task in tasks)]:
        if a and b and not matching(b, found.get(matching(a, found) or ANY, ())):
            found.setdefault(matching(a, found) or a, []).append(b)
    return found


def language_tags(config: Config, tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the language tags by their codes, unless the model needs none."""
    return {} if config.decode.needs_tag is False else {code: f">>{code}<<" for code in tag_languages(tokenizer)}


def tag_languages(tokenizer: Tokenizer) -> list[str]:
    """Returns the codes in the tags that name a language. Other tags name a domain or a style."""
    codes = (tag[2:-2] for tag in tokenizer.tags)
    return [code for code in codes if tokenizer.framing.tags_are_languages or is_well_known(code)]


def default_tag(tokenizer: Tokenizer, config: Config) -> str | None:
    """Returns the tag for a source that has none. It is "" if none is needed, and None if the user must choose."""
    tags, data, decode = list(tokenizer.tags), config.data, config.decode
    if decode.needs_tag is False or not tags:
        return ""
    if (task := translation_task(data.tasks, data.source_lang, data.target_lang)) and task.prefix:
        return task.prefix if task.prefix in tags else ""
    if code := matching(data.model_code(data.target_lang), [tag[2:-2] for tag in tags]):
        return f">>{code}<<"
    if decode.needs_tag and len(tags) == 1:
        return tags[0]
    return None if decode.needs_tag or len(tag_languages(tokenizer)) > 1 else ""


def with_direction(config: Config, tokenizer: Tokenizer, source_lang: str | None, target_lang: str | None) -> Config:
    """Refuses a direction that the model lacks. A language may be left out if it is its own, or the only one."""
    if not (source_lang or target_lang):
        return config
    directions = offered(config, tokenizer)
    if not directions and config.data.is_translation is not False:  # it does not say which its languages are
        return with_languages(config, source_lang, target_lang)

    sources = [matching(source_lang, directions) or ANY] if source_lang else list(directions)
    found = [(source, target) for source in sources for target in _targets(directions.get(source, []), target_lang)]
    if not found:
        asked = " ".join(f"{word} {code}" for word, code in (("from", source_lang), ("into", target_lang)) if code)
        raise UserError(f"this model does not translate {asked}. {described(directions)}")
    if len(found) > 1:  # the model's own language fills the gap
        side, own = (0, config.data.source_lang) if target_lang else (1, config.data.target_lang)
        own = matching(own, [pair[side] for pair in found])
        if not (found := [pair for pair in found if pair[side] == own]):
            raise UserError(f"this model must be told both languages. Give --{('source', 'target')[side]}-lang too.")
    source, target = found[0]

    values = dict(tokenizer.framing.translating) if config.data.is_translation is False else {}
    if values:
        values |= {"data.prompt": None, "data.answer": None}
    if target in language_tags(config, tokenizer):
        values["decode.needs_tag"] = True
    return with_languages(with_values(config, values), source_lang or source.strip(ANY), target_lang or target)


def set_to_task(config: Config, task: TaskConfig | None) -> Config:
    """Returns the settings for one of a model's tasks. None stands for the one that they are set to already."""
    if task is None:
        return config
    values = {f"data.{key}": getattr(task, key) for key in ("source_lang", "target_lang", "prompt", "answer")}
    if task.prompt or config.data.is_translation is False:
        values |= {"data.is_translation": not task.prompt, "decode.plain": bool(task.prompt)}
    return with_values(config, values)


def described(directions: Mapping[str, list[str]]) -> str:
    pairs = [f"{'any language' if a == ANY else a} to {b}" for a, targets in directions.items() for b in targets]
    if len(pairs) <= _MOST_NAMED:
        return f"It translates {', '.join(pairs)}." if pairs else "It names no languages, so leave them out."
    return f"Its languages are {', '.join(dict.fromkeys(x for targets in directions.values() for x in targets))}."


def _targets(codes: list[str], wanted: str | None) -> list[str]:
    return [code for code in [matching(wanted, codes)] if code] if wanted else codes


def with_languages(config: Config, source_lang: str | None, target_lang: str | None) -> Config:
    languages = {"data.source_lang": source_lang, "data.target_lang": target_lang}
    return with_values(config, {key: code for key, code in languages.items() if code})


def with_tags(
    texts: Sequence[str], tokenizer: Tokenizer, config: Config, first_line: int = 1, name: str = ""
) -> list[tuple[str, str]]:
    """Splits each text into its tag and the rest. If the model needs a tag, a text without gets the default one."""
    known, usual, found = list(tokenizer.tags), default_tag(tokenizer, config), []
    for number, text in enumerate(texts, first_line):
        tag = match[0] if known and (match := TAG.match(text.lstrip())) else ""
        rest = text.lstrip().removeprefix(tag).removeprefix(" ") if tag else text
        is_missing = usual is None and not tag and any(map(str.isalpha, rest))
        if is_missing or (tag and tag not in known):
            fault = "no language tag" if is_missing else f"the unknown tag {tag!r:.40}"
            raise UserError(f"{name}line {number:,} has {fault}. Start it with one of this model's: {' '.join(known)}")
        found.append((tag or usual or "", rest))
    return found
