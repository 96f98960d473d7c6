"""Translates a program's message, with each branch of its ICU plurals and choices."""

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
_NOT_WORDS = re.compile(r"%[-_^]?[A-Za-z]\b|\{ (?:count|choice \d+) \}")  # the fields of a date, and our stand-ins
_BRACE = re.compile("[{}]")
_COUNT = "{ count }"  # for #; the spaces tell it from an argument of that name
_MAX_DEPTH = 16


def translated(text: str, place: str, job: Job, depth: int = 0, *, is_singular: bool = False) -> str:
    """Translates a message. Each choice counts as one word of its sentence, and each branch as a text of its own."""
    choices: dict[str, str] = {}
    outer, done = [], 0
    while depth < _MAX_DEPTH and (choice := _CHOICE.search(text, done)) and (branches := _branches(text, choice.end())):
        *inner, (_, end) = branches
        parts, at = [], choice.start()
        for start, stop in inner:
            branch = text[start:stop] if choice[1] == "select" else text[start:stop].replace("#", _COUNT)
            is_for_one = choice[1] == "plural" and bool(_FOR_ONE.search(text, at, start))
            translation = translated(branch, place, job, depth + 1, is_singular=is_for_one)
            parts += [text[at:start], translation.replace(_COUNT, "#")]
            at = stop
        stand_in = f"{{ choice {len(choices)} }}"
        choices[stand_in] = "".join([*parts, text[at:end]])
        outer += [text[done : choice.start()], stand_in]
        done = end
    source = "".join([*outer, text[done:]])
    # Vue's plural forms stand side by side.
    result = " | ".join(_translate_form(form, place, job, is_singular) for form in source.split(" | "))
    if "'{" not in source:  # to ICU, l'{name} would be a quotation
        result = result.replace("'{", "\u2019{")
    for stand_in, choice_text in choices.items():
        result = result.replace(stand_in, choice_text)
    return result


def _translate_form(text: str, place: str, job: Job, is_singular: bool) -> str:
    if not any(map(str.isalpha, _NOT_WORDS.sub("", text))):
        return text
    if is_singular and (count := next((span for span in find_spans(text) if is_a_count(span.text)), None)):
        translation = job.translate(text[: count.start] + ONE + text[count.end :], place).replace(ONE, count.text)
    elif key := _WITH_AN_ACCESS_KEY.fullmatch(text):
        label = job.translate(source := key["before"] + key["after"], place)
        # The mark goes before the same letter if the new label has it, or else before its first.
        at = (re.search(key["after"][0], label, re.IGNORECASE) or re.search(r"\w|$", label)).start()  # type: ignore[union-attr]
        translation = text if label == source else label[:at] + key["mark"] + label[at:]
    else:
        translation = job.translate(text, place)
    if any(translation.count(brace) != text.count(brace) for brace in "{}"):
        job.doubt(place, text, "it is not translated, since the model wrote braces of its own")
        return text
    return translation


def _branches(text: str, start: int) -> list[tuple[int, int]]:
    """Returns the range of each branch's text and, last, that of the whole choice, or nothing if it never ends."""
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
