"""Translates gettext's PO and POT files. Empty entries are filled and marked fuzzy, and all else stays."""

import gettext
import re
from collections.abc import Callable

from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from attn_jax.corpus.formats.po import Entry, entries, header_field
from attn_jax.errors import UserError
from attn_jax.text.languages import is_same_language
from attn_jax.translation.documents import messages
from attn_jax.translation.documents.checks import Outline
from attn_jax.translation.documents.job import Edit, Job, edited, newline_of
from attn_jax.translation.documents.plurals import NUMBERS, form_for

_ESCAPES = str.maketrans({'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_PLURAL_FORMS = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+);?")


def rewritten(source: str, job: Job) -> str:
    found, newline, language = list(entries(source, job.name)), newline_of(source), job.needed_target_lang()
    header = next((entry for entry in found if entry.is_header), None)
    stated = header_field(header, "Language")
    is_ours = not stated or is_same_language(stated, language)
    has_translations = any(any(entry.forms) for entry in found if entry.id)
    if has_translations and not is_ours:
        raise UserError(
            f"{job.name} holds translations into {stated}, not {language}. Give --target-lang {stated}, or a .pot file."
        )
    has_its_rule = is_ours and (stated or has_translations)
    rule, count, form_of = _plural_rule(header_field(header, "Plural-Forms") if has_its_rule else "", language, job)

    edits = []
    for entry in (entry for entry in found if entry.id not in ("", "translator-credits")):
        if all(entry.forms):
            job.keep(f"line {entry.line}", entry.id, "it has a translation")
            continue
        if any(entry.forms):  # marking it fuzzy would turn a person's form off
            job.doubt(f"line {entry.line}", entry.id, "it is left as it is, with only some of its plural forms")
            continue
        lacking = job.lacking
        numbers = [[n for n in NUMBERS if form_of(n) == index] for index in range(count)]
        sources = [(entry.id, None)] if entry.plural is None else [form_for(x, entry.id, entry.plural) for x in numbers]
        forms = [messages.translated(text, f"line {entry.line}", job, number) for text, number in sources]
        if job.lacking == lacking:
            names = ["msgstr"] if entry.plural is None else [f"msgstr[{index}]" for index in range(count)]
            lines = [line for name, form in zip(names, forms, strict=True) for line in _format_field(name, form)]
            edits += [Edit(*entry.forms_at, newline.join(lines)), *_fuzzy_flag_edits(entry, source, newline)]
    if not job.has_changed:
        return source

    job.encoding = "utf-8"
    fields = {"Language": stated if stated and is_ours else language.replace("-", "_"), "Plural-Forms": rule}
    fields |= {"Content-Type": "text/plain; charset=UTF-8", "Content-Transfer-Encoding": "8bit", "MIME-Version": "1.0"}
    return edited(source, [*_header_edits(header, fields, newline), *edits])


def outline(source: str, job: Job) -> Outline:
    for number, entry in enumerate(entry for entry in entries(source, job.name) if entry.id):
        yield number, entry.id, entry.plural
        yield "" if all(entry.forms) or entry.id == "translator-credits" else entry.id


def _plural_rule(stated: str, language: str, job: Job) -> tuple[str, int, Callable[[int], int]]:
    """Returns the file's plural rule, or else the language's, as text, a count of forms and a function."""
    if not (found := _PLURAL_FORMS.match(stated)):
        try:
            usual = get_plural(language.replace("-", "_"))
        except (ValueError, UnknownLocaleError):
            usual = get_plural("en")
        return str(usual), usual.num_plurals, gettext.c2py(usual.plural_expr)
    try:
        form_of = gettext.c2py(found[2])
        return stated, int(found[1]), {number: form_of(number) for number in NUMBERS}.__getitem__
    except (ValueError, ZeroDivisionError):
        raise UserError(f"{job.name}: its Plural-Forms cannot be worked out. Check it with msgfmt --check.") from None


def _format_field(keyword: str, text: str) -> list[str]:
    parts = [f'"{part.translate(_ESCAPES)}"' for part in re.findall(r".*\n|.+", text) or [""]]
    return [f"{keyword} {parts[0]}"] if len(parts) == 1 else [f'{keyword} ""', *parts]


def _fuzzy_flag_edits(entry: Entry, source: str, newline: str) -> list[Edit]:
    if "fuzzy" in entry.flags:
        return []
    start, end = entry.comments
    if flags := re.search(r"(?m)^#,", source[start:end]):
        return [Edit(start + flags.end(), start + flags.end(), " fuzzy,")]
    at = start + previous.start() if (previous := re.search(r"(?m)^#\|", source[start:end])) else end
    return [Edit(at, at, f"#, fuzzy{newline}")]


def _header_edits(header: Entry | None, fields: dict[str, str], newline: str) -> list[Edit]:
    text = before = header.forms[0] if header else ""
    for name, value in fields.items():
        if header_field(header, name).lower() != value.lower():
            lines = [line for line in text.splitlines() if not line.lower().startswith(f"{name.lower()}:")]
            text = "".join(f"{line}\n" for line in [*lines, f"{name}: {value}"])
    written = newline.join(_format_field("msgstr", text))
    if header is None:
        return [Edit(0, 0, f'msgid ""{newline}{written}{newline}{newline}')]
    return [] if text == before else [Edit(*header.forms_at, written)]
