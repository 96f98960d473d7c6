"""A program's message, in which ICU's plurals and choices have branches to translate."""

import re

from attn_jax.translation.documents.job import Job

_CHOICE = re.compile(r"\{\s*[\w.]+\s*,\s*(plural|selectordinal|select)\s*,")
_BRACE = re.compile("[{}]")
_COUNT = "{ count }"  # for #; the spaces tell it from an argument of that name
_DEEPEST = 16


def translated(text: str, place: str, job: Job, depth: int = 0) -> str:
    """Each choice is one word of the sentence around it, and each of its branches is a text."""
    choices: dict[str, str] = {}
    outer, done = [], 0
    while depth < _DEEPEST and (choice := _CHOICE.search(text, done)) and (branches := _branches(text, choice.end())):
        *inner, (_, end) = branches
        parts, at = [], choice.start()
        for start, stop in inner:
            branch = text[start:stop] if choice[1] == "select" else text[start:stop].replace("#", _COUNT)
            parts += [text[at:start], translated(branch, place, job, depth + 1).replace(_COUNT, "#")]
            at = stop
        stand_in = f"{{ choice {len(choices)} }}"
        choices[stand_in] = "".join([*parts, text[at:end]])
        outer += [text[done : choice.start()], stand_in]
        done = end
    source = "".join([*outer, text[done:]])
    # Vue's plural forms stand side by side.
    result = " | ".join(_form(form, place, job) for form in source.split(" | "))
    if "'{" not in source:  # to ICU, l'{name} would be a quotation
        result = result.replace("'{", "\u2019{")
    for stand_in, choice_text in choices.items():
        result = result.replace(stand_in, choice_text)
    return result


def _form(text: str, place: str, job: Job) -> str:
    translation = job.translate(text, place) if _has_words(text) else text
    if any(translation.count(brace) != text.count(brace) for brace in "{}"):
        job.doubt(place, text, "it is not translated, since the model wrote braces of its own")
        return text
    return translation


def _has_words(text: str) -> bool:
    """A pattern for dates has letters, but no words."""
    return any(map(str.isalpha, re.sub(r"%[-_^]?[A-Za-z]\b|\{ (?:count|choice \d+) \}", "", text)))


def _branches(text: str, start: int) -> list[tuple[int, int]]:
    """Where each branch's text is and, last, the whole choice. None of them if it never ends."""
    found, depth, opened = [], 0, start
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 1 and brace[0] == "{":
            opened = brace.end()
        elif depth == 0:
            found.append((opened, brace.start()))
        elif depth < 0:
            return [*found, (start, brace.end())]
    return []
