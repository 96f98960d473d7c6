"""A program's message, in which ICU's plurals and choices have branches to translate."""

import re

from attn_jax.translation.documents.job import Job
from attn_jax.translation.sentences.spans import find_spans
from attn_jax.translation.sentences.words import ONE, is_a_count

_CHOICE = re.compile(r"\{\s*[\w.]+\s*,\s*(plural|selectordinal|select)\s*,")
_FOR_ONE = re.compile(r"(?:\bone|=1)\s*\{$")
# A menu's label, such as "Save &As" or "_Open", but not "R&D" or "user_name".
_WITH_AN_ACCESS_KEY = re.compile(
    r"(?P<before>(?:[A-Z][A-Za-z ]{0,30})?)(?P<mark>&|(?<![a-z])_|(?<=^[A-Z])_|(?<=^[A-Z][a-z])_|(?<=^[A-Z][a-z]{2})_)"
    r"(?!(?<=[A-Z]&)[A-Z])(?P<after>[A-Za-z][A-Za-z ]{0,30}[.\u2026:]{0,3})"
)
_BRACE = re.compile("[{}]")
_COUNT = "{ count }"  # for #; the spaces tell it from an argument of that name
_DEEPEST = 16


def translated(text: str, place: str, job: Job, depth: int = 0, *, is_singular: bool = False) -> str:
    """Each choice is one word of the sentence around it, and each of its branches is a text."""
    choices: dict[str, str] = {}
    outer, done = [], 0
    while depth < _DEEPEST and (choice := _CHOICE.search(text, done)) and (branches := _branches(text, choice.end())):
        *inner, (_, end) = branches
        parts, at = [], choice.start()
        for start, stop in inner:
            branch = text[start:stop] if choice[1] == "select" else text[start:stop].replace("#", _COUNT)
            is_for_one = choice[1] == "plural" and bool(_FOR_ONE.search(text, at, start))
            parts += [
                text[at:start],
                translated(branch, place, job, depth + 1, is_singular=is_for_one).replace(_COUNT, "#"),
            ]
            at = stop
        stand_in = f"{{ choice {len(choices)} }}"
        choices[stand_in] = "".join([*parts, text[at:end]])
        outer += [text[done : choice.start()], stand_in]
        done = end
    source = "".join([*outer, text[done:]])
    # Vue's plural forms stand side by side.
    result = " | ".join(_form(form, place, job, is_singular) for form in source.split(" | "))
    if "'{" not in source:  # to ICU, l'{name} would be a quotation
        result = result.replace("'{", "\u2019{")
    for stand_in, choice_text in choices.items():
        result = result.replace(stand_in, choice_text)
    return result


def _form(text: str, place: str, job: Job, is_singular: bool) -> str:
    count = next((span for span in find_spans(text) if is_a_count(span.text)), None) if is_singular else None
    if not _has_words(text):
        return text
    if count:
        translation = job.translate(text[: count.start] + ONE + text[count.end :], place).replace(ONE, count.text)
    elif key := _WITH_AN_ACCESS_KEY.fullmatch(text):
        label = key["before"] + key["after"]
        translation = (
            text if (found := job.translate(label, place)) == label else _with_key(found, key["mark"], key["after"][0])
        )
    else:
        translation = job.translate(text, place)
    if any(translation.count(brace) != text.count(brace) for brace in "{}"):
        job.doubt(place, text, "it is not translated, since the model wrote braces of its own")
        return text
    return translation


def _with_key(label: str, mark: str, letter: str) -> str:
    """Before the same letter if the label has it, or else before its first."""
    found = re.search(letter, label, re.IGNORECASE) or re.search(r"\w|$", label)
    return label[: found.start()] + mark + label[found.start() :]  # type: ignore[union-attr]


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
