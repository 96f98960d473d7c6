"""Lists the directions and prompts that a run's corpora mix, and chooses how the model is asked for each."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count

from attn_jax.config.loading import sources_of, with_values
from attn_jax.config.schema import Config, TaskConfig
from attn_jax.config.templates import BARE_PROMPT, parse_template
from attn_jax.corpus.directions import detected_direction
from attn_jax.corpus.index import Corpus
from attn_jax.corpus.origins import specs
from attn_jax.corpus.own_settings import (
    given_direction,
    is_same_direction,
    language_tag,
    own_direction,
    settings_of,
    stated_direction,
    states_its_task,
    task_of,
)
from attn_jax.corpus.selection import Corpora
from attn_jax.errors import UserError
from attn_jax.text.directions import tag_languages
from attn_jax.text.framing import matching, translation_task
from attn_jax.text.languages import english_name, is_same_language, is_well_known
from attn_jax.text.tokenizer import Tokenizer


def with_shared_settings(config: Config) -> Config:
    """Fills in the run's languages from its first corpus, and its templates if all training corpora share them."""
    data, corpora, values = config.data, specs(config.data, "train"), {}
    for key in ("prompt", "answer"):
        if len(templates := {getattr(spec, key) for spec in corpora}) == 1 and not getattr(data, key):
            values[f"data.{key}"] = templates.pop()
    translations = [spec for spec in corpora if not (spec.prompt or spec.answer)] or corpora
    for key in ("source_lang", "target_lang"):
        own = [getattr(spec, key) for spec in translations]
        if any(own) and (not getattr(data, key) or (all(own) and f"data.{key}" not in sources_of(config).given)):
            values[f"data.{key}"] = next(filter(None, own))
    return with_values(config, values) if any(values.values()) else config


def with_tasks(config: Config, corpora: Corpora, tokenizer: Tokenizer | None) -> Config:
    """Replaces `data.tasks`, which may be a parent's, with those of the training corpora. One plain task needs none.

    Without a `tokenizer`, the run is to learn one, which can have any tags.
    """
    found: list[tuple[TaskConfig, Corpus]] = []
    for corpus in corpora.train:
        task = _task(corpus, config, may_detect=len(corpora.train) > 1)
        if not any(_is_same(task, other) for other, _ in found):
            names = (task.name if number == 1 else f"{task.name}-{number}" for number in count(1))
            found.append((replace(task, name=next(x for x in names if all(x != y.name for y, _ in found))), corpus))
    tasks = [
        task
        if task.prompt
        else replace(task, prefix=_prefix(task, corpus, config, tokenizer, is_alone=len(found) == 1))
        for task, corpus in found
    ]
    is_plain = len(tasks) == 1 and not (tasks[0].prefix or tasks[0].answer) and tasks[0].prompt in (None, BARE_PROMPT)
    if any(states_its_task(corpus.spec) for corpus in corpora.train):
        _check_each_has_a_task(with_values(config, {"data.tasks": list(map(asdict, tasks))}), corpora)
    return with_values(config, {"data.tasks": None if is_plain else list(map(asdict, tasks))})


def _task(corpus: Corpus, config: Config, *, may_detect: bool) -> TaskConfig:
    own = settings_of(corpus.spec, config.data)
    if own.is_translation is False:
        prompt, answer = own.prompt or BARE_PROMPT, own.answer
        columns = parse_template(answer or "").columns or [corpus.spec.target_column or "target"]
        name = re.sub(r"\W+", "-", " ".join(columns)).strip("-") or "answer"
        languages = {"source_lang": own.source_lang, "target_lang": own.target_lang}
        return TaskConfig(name=name, prompt=prompt, answer=answer, **languages)
    direction, stated = given_direction(corpus.spec, own), stated_direction(corpus.spec, own)
    # A suffix such as .mt or .tok may look like a language's code, so the text must bear it out.
    is_other = may_detect and stated != direction and all(map(is_well_known, stated))
    source, target = stated if is_other and is_same_direction(detected_direction(corpus, config), stated) else direction
    return TaskConfig(name=f"{source}-{target}", source_lang=source, target_lang=target)


def _is_same(task: TaskConfig, other: TaskConfig) -> bool:
    languages = [(x.source_lang or "", x.target_lang or "") for x in (task, other)]
    both = zip(*languages, strict=True)  # de is deu, but pt-BR is not pt-PT
    is_alike = all(a == b or (a.isalpha() and b.isalpha() and is_same_language(a, b)) for a, b in both)
    return task.prompt == other.prompt and is_alike


def _prefix(
    task: TaskConfig, corpus: Corpus, config: Config, tokenizer: Tokenizer | None, *, is_alone: bool
) -> str | None:
    """Returns the tag or the words that are to ask for a direction, or None if the model has its own way."""
    data, source, target = config.data, task.source_lang or "", task.target_lang or ""
    if (parents := translation_task(data.tasks, source, target)) and parents.prefix:
        return parents.prefix
    if is_alone:
        return None
    if tokenizer is None:
        return f">>{language_tag(corpus.spec) or target}<<"
    framing = tokenizer.framing

    def is_known(x: TaskConfig) -> bool:
        frame = framing.frame(data.model_code(x.source_lang), data.model_code(x.target_lang), plain=False)
        return frame is None or frame.source != tuple(framing.start)

    if is_known(task):
        return None
    if code := matching(target, tag_languages(tokenizer)):
        return f">>{code}<<"
    unasked: Sequence[str] = [
        x.target_lang or "" for x in data.tasks or () if not (x.prompt or x.prefix or is_known(x))
    ]
    return None if matching(target, unasked) else f"translate {english_name(source)} to {english_name(target)}:"


def _check_each_has_a_task(config: Config, corpora: Corpora) -> None:
    data, tasks = config.data, config.data.tasks or ()
    names = ", ".join(task.name for task in tasks)
    if data.is_translation and not translation_task(tasks, *own_direction(data)):
        raise UserError(
            f"no training corpus goes from data.source_lang={data.source_lang} to data.target_lang={data.target_lang}. "
            f"Leave those out, or choose one of {names}."
        )
    for corpus in (*corpora.valid, *corpora.test):
        if not task_of(corpus.spec, data):
            raise UserError(
                f"{corpus.name} belongs to none of the run's tasks, which are {names}. Give it the source_lang and "
                "target_lang, or the prompt, of a training corpus."
            )
    targets: dict[str | None, set[str | None]] = {}
    for corpus in corpora.train:
        if corpus.spec.tag and (task := task_of(corpus.spec, data)) and task.prefix == f">>{task.target_lang}<<":
            targets.setdefault(corpus.spec.tag, set()).add(task.target_lang)
    if tag := next((tag for tag in targets if len(targets[tag]) > 1), None):
        raise UserError(
            f"tag: {tag} stands for several target languages, and a source takes one tag. Give each its own."
        )
