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
from attn_jax.translation.documents.job import Edit, Job, edited, newline_of

_NUMBERS_TRIED = 120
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
    for entry in (entry for entry in found if entry.id not in ("", "translator-credits") and not all(entry.forms)):
        if any(entry.forms):  # marking it fuzzy would turn a person's form off
            job.doubt(f"line {entry.line}", entry.id, "it is left as it is, with only some of its plural forms")
            continue
        sources = [entry.id] if entry.plural is None else _plural_sources(entry, count, form_of)
        forms = [_translate_form(text, entry, job) for text in sources]
        if all(forms):
            names = ["msgstr"] if entry.plural is None else [f"msgstr[{index}]" for index in range(count)]
            lines = [line for name, form in zip(names, forms, strict=True) for line in _format_field(name, form)]
            edits += [Edit(*entry.forms_at, newline.join(lines)), *_fuzzy_flag_edits(entry, source, newline)]
    if not job.has_changed:
        return source

    job.encoding = "utf-8"
    fields = {"Language": stated if stated and is_ours else language.replace("-", "_"), "Plural-Forms": rule}
    fields |= {"Content-Type": "text/plain; charset=UTF-8", "Content-Transfer-Encoding": "8bit", "MIME-Version": "1.0"}
    return edited(source, [*_header_edits(header, fields, newline), *edits])


def _translate_form(text: str, entry: Entry, job: Job) -> str:
    translation = messages.translated(text, f"line {entry.line}", job, is_singular=entry.plural not in (None, text))
    is_a_format = any(flag.endswith("-format") and not flag.startswith("no-") for flag in entry.flags)
    if is_a_format and translation.count("%") != text.count("%"):
        job.doubt(f"line {entry.line}", text, "it is left empty, since its translation would break its format")
        return ""
    return translation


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
        return stated, int(found[1]), [form_of(number) for number in range(_NUMBERS_TRIED)].__getitem__
    except (ValueError, ZeroDivisionError):
        raise UserError(f"{job.name}: its Plural-Forms cannot be worked out. Check it with msgfmt --check.") from None


def _plural_sources(entry: Entry, count: int, form_of: Callable[[int], int]) -> list[str]:
    """Returns each plural form's source. If 21 takes the form of 1, "%d file" will do for it, but not "One file"."""
    plural = entry.plural or ""
    is_for_more = any(form_of(number) == form_of(1) for number in range(2, _NUMBERS_TRIED))
    shows_the_number = all(entry.id.count(sign) == plural.count(sign) for sign in "%{")
    one = entry.id if count > 1 and (shows_the_number or not is_for_more) else plural
    return [one if index == form_of(1) else plural for index in range(count)]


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
