"""Translates message catalogues. Strings are replaced in place, so keys, order and comments stay."""

import re
from collections.abc import Callable, Iterable, Iterator

from attn_jax.core.arguments import SURROGATE
from attn_jax.text.languages import is_same_language
from attn_jax.translation.documents import messages
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited, newline_of
from attn_jax.translation.documents.plurals import CATEGORIES, all_forms, locale_of, needs_more_than_two
from attn_jax.translation.documents.strings import String

Reader = Callable[[str, Job], Iterable[String]]

_PLURAL_KEY = re.compile(rf"((?!.*_ordinal_).*[_.]|)({'|'.join(CATEGORIES)})")  # i18next's item_one, and Rails's one
# In the catalogues of Chrome, FormatJS and Transifex, each entry has its text under one key, and notes beside it.
_TEXT_KEYS = {"message", "defaultMessage", "string"}
_NOTE_KEYS = {"description", "placeholders", "id", "file", "context", "developer_comment", "comment", "meaning"}
_METADATA_KEY = re.compile(r"@|\$schema|(?:_+|developer_|translator_)(?:comment|note)")
_SETTING_KEY = re.compile(
    r"(?i:format|pattern|mode|order|locale|lang(uage)?|dir(ection)?|icon|type|class|style|colou?r|layout|align)s?$"
    r"|(?i:(?:^|_)(?:id|key|variant|target|size|theme|position|href|src|url|slug|class_?name))$"
)
_SETTING = re.compile(r"[a-z-]+|[A-Z-]+|/.*|[a-z ]+-[a-z\d -]+")  # under such a key, a label would be in mixed case
_IDENTIFIER = re.compile(
    r"[:@#][\w.:-]+|_[a-z]+|[\w./-]*(?:\w_\w|[a-z][A-Z]|\w\.\w\w)[\w./-]*|[a-z]{2}-[A-Z]{2}"
    r"|\.*/[\w./-]+|[a-z-]+(?:/[a-z-]+){2,}|(?:text|image|audio|video|application)/[\w.+-]+",
    re.ASCII,
)


def rewritten(read: Reader, source: str, job: Job) -> str:
    strings = list(read(source, job))
    tops = {string.keys[0] for string in strings if len(string.keys) > 1}
    if len(tops) == 1 and is_same_language(top := tops.pop(), job.source_lang or "?"):
        job.doubt(job.place(0), top, "the top key still names the source's language. Rename it")
    return edited(source, list(edits(strings, source, job)))


def outline(read: Reader, source: str, job: Job) -> Outline:
    return (part for string in read(source, job) for part in (string.keys, string.text))


def edits(strings: list[String], source: str, job: Job) -> Iterator[Edit]:
    fields, plurals = dict[str, set[str]](), dict[tuple[str, ...], dict[str, String]]()
    for string in strings:
        fields.setdefault(string.keys[0] if string.keys else "", set()).update(string.keys[1:2])
    paths = {".".join(string.keys) for string in strings}
    has_notes = all(names & _TEXT_KEYS and names <= _TEXT_KEYS | _NOTE_KEYS for names in fields.values())
    has_notes |= any(x.keys[1::2] == ("placeholders", "content") for x in strings)  # as only Chrome has
    for string in strings:
        is_described = len(string.keys) > 1 and (has_notes or "defaultMessage" in fields[string.keys[0]])
        if reason := _reason_to_keep(string, is_described):
            job.keep(job.place(string.start), string.text, reason)
        elif string.keys and (key := _PLURAL_KEY.fullmatch(string.keys[-1])):
            plurals.setdefault((*string.keys[:-1], key[1]), {})[key[2]] = string
        else:
            count = 1 if ".".join(string.keys) + "_plural" in paths else None  # as in old versions of i18next
            if count and needs_more_than_two(job.target_lang):
                job.doubt(job.place(string.start), string.text, "the target language needs more plural forms")
            yield from _edit(string, _calendar_name(string, job) or _translated(string, string.text, count, job))
    for forms in plurals.values():
        yield from _plural_edits(forms, source, job)


def _reason_to_keep(string: String, has_notes: bool) -> str | None:
    names, text = [key for key in string.keys if not key.isdecimal()] or [""], string.text[:200]
    if any(map(_METADATA_KEY.match, names)) or (has_notes and string.keys[1] not in _TEXT_KEYS):
        return "it is a note for translators"
    is_a_setting = _SETTING_KEY.search(names[-1]) and _SETTING.fullmatch(text) and text.lower() != names[-1].lower()
    is_no_prose = is_a_setting or _IDENTIFIER.fullmatch(text) or SURROGATE.search(string.text)
    return "a program reads it" if is_no_prose else None


def _calendar_name(string: String, job: Job) -> str | None:
    """Looks up the name of a day or a month, since a model would take Sun for the star and May for the verb."""
    keys, locales = " ".join(string.keys).lower(), [locale_of(x or "") for x in (job.source_lang, job.target_lang)]
    for unit in (unit for unit in ("day", "month") if unit in keys and all(locales)):
        for width in sorted(("wide", "abbreviated"), reverse=not re.search("abbr|short", keys)):
            ours, theirs = (getattr(locale, f"{unit}s")["format"][width] for locale in locales)
            for number in (number for number, name in ours.items() if name == string.text):
                job.looked_up.append(theirs[number])
                return theirs[number]
    return None


def _plural_edits(given: dict[str, String], source: str, job: Job) -> Iterator[Edit]:
    """Translates a message that has a key for each form, and adds the keys that the target language needs."""
    texts = {name: string.text for name, string in given.items()}
    forms = (
        all_forms(texts, job.target_lang) if "one" in given else {name: (text, None) for name, text in texts.items()}
    )
    for name, (text, count) in forms.items():
        string = given.get(name) or given["other"]
        translation = _translated(string, text, count, job)
        if name in given:
            yield from _edit(string, translation)
            continue
        key = name.join(source[string.key_start : string.start].rsplit("other", 1))
        before = source[max(0, string.key_start - 1000) : string.key_start]
        indent = re.split("[\r\n]", space := before[len(before.rstrip()) :])[-1]
        gap = "," * string.is_in_brackets + newline_of(space) * (indent != space) + indent
        yield Edit(string.key_start, string.key_start, key + string.write(translation) + gap)


def _translated(string: String, text: str, count: int | None, job: Job) -> str:
    return messages.translated(text, job.place(string.start), job, count)


def _edit(string: String, translation: str) -> list[Edit]:
    return [] if translation == string.text else [Edit(string.start, string.end, string.write(translation))]
