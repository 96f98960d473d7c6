"""Translates a program's message: each of its plural forms and ICU branches, and its label without the access key."""

import re

import regex

from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.plurals import all_forms, needs_more_than_two
from attn_jax.translation.sentences.spans import AMPERSAND, find_spans, without_spans
from attn_jax.translation.sentences.words import is_a_count

CHOICE = re.compile(r"\{\s*[\w.]+\s*,\s*(plural|selectordinal|select)\s*,(?:\s*offset:\s*\d+)?")
_BRANCH = regex.compile(r"(\s*+)([^\s{}]++)(\s*+)(\{(?:[^{}]++|(?4))*+\})")
# The forms of Vue, Laravel and Symfony stand between bars, and may each start with their range.
_RANGE = r"(?:\{[\d, ]++\}|[\[\]][\d*Inf -]++,[\d*Inf +]++[\[\]])"
_BRACES = r"\{(?:[^{}]++|\{[^{}]*+\})*+\}"
_BETWEEN_FORMS = regex.compile(rf"(^{_RANGE}(?=.*\|)|\|\s*+{_RANGE}?)|(?:{_BRACES}|\[\[[^\[\]]++\]\])(*SKIP)(*FAIL)")
# As in "Save &As" or "_Open", but not "R&D" or "user_name".
_ACCESS_KEY = regex.compile(r"(?:&(?!\w+;|(?<=\p{Lu}&)\p{Lu})|(?<=^\p{Lu}.*(?<!\w)|^|^\p{Lu}\p{Ll}{0,2})_)(?=[^\W_])")
_DATE_FIELD = r"(?:y++|Y++|M++o?|d++|D++o?|H++|h++|m++|s++|S++|E++|LTS?|L++|z++|Z++|[aA])"
_DATE_PATTERN = re.compile(
    rf"(?=.*(?:yy|YY|MM|\bdd|DD|HH|:mm|EEE|\b[Md]/[Md]\b))(?:(?:'[^']*'|\[[^\]]*\]|{_DATE_FIELD}\b|\W|T)++|[yYMdDHmsT_-]+)"
    r"|(?:[dDjlFmMnNYyGgHhisPaA]\b[ ,./:-]*+){2,}+"  # PHP's and Django's
)
_ARGUMENT = re.compile(r"\$\d\b(?![.,]\d)|(?<!\[)\[[a-z_]++\](?!\(|[^\[]*\[/)")  # outside a message, these are prose
_COUNT = "{ count }"  # for #; the spaces tell it from an argument of that name
_MAX_DEPTH, _LONGEST_LABEL = 16, 200


def translated(text: str, place: str, job: Job, count: int | None = None, depth: int = 0) -> str:
    """Translates a message for this `count`. A choice is a word of its sentence, and each branch a text apart."""
    if _DATE_PATTERN.fullmatch(text[:_LONGEST_LABEL]):
        job.keep(place, text, "it is the pattern of a date")
        return text
    choices: dict[str, str] = {}
    outer, done = [], 0
    while depth < _MAX_DEPTH and (choice := CHOICE.search(text, done)):
        branches = list(iter(_BRANCH.scanner(text, choice.end()).match, None))
        if not (branches and (end := re.compile(r"\s*\}").match(text, branches[-1].end()))):
            break
        stand_in = f"{{ choice {len(choices)} }}"
        choices[stand_in] = choice[0] + _branches(choice[1], branches, place, job, depth + 1) + end[0]
        outer += [text[done : choice.start()], stand_in]
        done = end.end()
    parts = _BETWEEN_FORMS.split(source := "".join([*outer, text[done:]]))
    if [bar.strip() for bar in parts[1::2]] == ["|"] and needs_more_than_two(job.target_lang):
        job.doubt(place, source, "if these are plural forms, the target language needs more")
    result = "".join(part if at % 2 else _with_arguments(part, place, job, count) for at, part in enumerate(parts))
    if "'{" not in source:  # to ICU, l'{name} would be a quotation
        result = result.replace("'{", "\u2019{")
    for stand_in, choice_text in choices.items():
        result = result.replace(stand_in, choice_text)
    return result


def _branches(kind: str, branches: list[regex.Match[str]], place: str, job: Job, depth: int) -> str:
    by_name, parts = {branch[2]: branch for branch in branches}, []
    given = {name: branch[4][1:-1] for name, branch in by_name.items()}
    forms = all_forms(given, job.target_lang) if kind == "plural" else {name: (x, None) for name, x in given.items()}
    for name, (text, count) in forms.items():
        before, _, after, _ = by_name.get(name, branches[-1]).groups()
        translation = translated(text if kind == "select" else text.replace("#", _COUNT), place, job, count, depth)
        parts.append(f"{before}{name}{after}{{{translation.replace(_COUNT, '#')}}}")
    return "".join(parts)


def _with_arguments(form: str, place: str, job: Job, count: int | None) -> str:
    """Translates a form with its arguments in braces, and with && as the sign that it stands for."""
    is_escaped = "&&" in form and AMPERSAND not in form
    text = _ARGUMENT.sub(r"{ argument=\g<0> }", form.replace("&&", AMPERSAND) if is_escaped else form)
    translation = re.sub(r"\{ argument=(\S+) \}", r"\1", _translate_form(text, place, job, count))
    return translation.replace(AMPERSAND, "&&") if is_escaped else translation


def _translate_form(form: str, place: str, job: Job, count: int | None) -> str:
    if not any(map(str.isalpha, prose := without_spans(text := form.strip()))):
        return form
    if count is not None and (span := next((span for span in find_spans(text) if is_a_count(span.text)), None)):
        known = f"{{ count={count} }}"
        translation = job.translate(text[: span.start] + known + text[span.end :], place).replace(known, span.text)
    elif len(text) <= _LONGEST_LABEL and len(keys := list(_ACCESS_KEY.finditer(prose))) == 1:
        mark, at = keys[0][0], keys[0].start()
        label = job.translate(source := text[:at] + text[at + 1 :], place)
        # The mark goes before the same letter if the new label has it, or else before its first.
        letters = without_spans(label)
        at = (re.search(source[at], letters, re.IGNORECASE) or re.search(r"\w|$", letters)).start()  # type: ignore[union-attr]
        translation = text if label == source else label[:at] + mark + label[at:]
    else:
        translation = job.translate(text, place)
    return form.replace(text, translation, 1)
