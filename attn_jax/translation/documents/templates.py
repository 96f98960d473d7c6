"""Hides the code of templates from the parsers of HTML and Markdown, as a site's builder runs it before they do."""

from collections.abc import Callable

import regex

from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.units import Unit
from attn_jax.translation.sentences.spans import EXPRESSION, STATEMENT, masked

MASK = regex.compile("\\{[\ue000\ue001]++\\}")  # of a word, or of a statement
_OPENS = r"\{(?:\{[<%]|%-?)\s*+"
_SHORTCODE = regex.compile(r"\{\{[<%]\s*+(/?)\s*+([\w/.-]+)")
_WITH_TEXT = regex.compile(r'\{(?:\{[<%](?!/\*)|% include)[^}]*"\p{Lu}[\p{Ll} ]')
# A shortcode or tag that encloses code is hidden with it. Its name or its language tells.
_WITH_CODE = (
    rf"{_OPENS}(?P<name>[\w-]*?(?:highlight|code|comment|mermaid|[lk]atex|math|chart|plantuml)[\w-]*+|\w++(?=[^}}]*lang=))"
    rf"(?s:(?!{_OPENS}(?P=name)\s).)*?{_OPENS}(?:/\s*|end)(?P=name)\b[^}}]*+\}}\}}?"
)
IN_HTML = regex.compile(rf"{_WITH_CODE}|(?P<statement>{STATEMENT})|{EXPRESSION}")
IN_MARKDOWN = regex.compile(
    rf"`[^`\n]++`(*SKIP)(*FAIL)|(?=\{{)(?:{IN_HTML.pattern})|\\\[(?=\s*\n)(?s:(?!\\\[|```).)*?\\\]"  # and a formula
    r"|(?m:^import\s++(?:[^'\"{}\n]++|\{[\w\s,]++\})*+['\"][^'\"\n]++['\"];?(?=\s*?$)"  # and MDX's code
    r"|^export\s++(?:const|default|function|\{)[^\r\n]*+(?:\r?\n(?![ >]*(?:```|~~~))[^\r\n]++)*+)"
)


def hidden(source: str, pattern: regex.Pattern[str] = IN_HTML) -> str:
    """Returns `source` at the same length, with a `MASK` over each template. A shortcode with an end is a statement."""
    ended = {shortcode[2] for shortcode in _SHORTCODE.finditer(source) if shortcode[1]}

    def mask(found: regex.Match[str]) -> tuple[int, int, str]:
        shortcode = not found["name"] and _SHORTCODE.match(found[0])
        is_a_statement = found["statement"] or (shortcode and shortcode[2] in ended)
        return *found.span(), "{" + ("\ue001" if is_a_statement else "\ue000") * (len(found[0]) - 2) + "}"

    return masked(source, map(mask, pattern.finditer(source)))


def add_text(unit: Unit, raw: str, add_prose: Callable[[Unit, str], None]) -> None:
    done = 0
    for mask in MASK.finditer(hidden(raw)):
        add_prose(unit, raw[done : mask.start()])
        (unit.word if mask[0][1] == "\ue000" else unit.line_break)(raw[mask.start() : (done := mask.end())])
    add_prose(unit, raw[done:])


def account_for(source: str, without: str, start: int, end: int, job: Job) -> None:
    """Notes the hidden text that a reader may see. Only the site knows which arguments of a shortcode it shows."""
    for mask in MASK.finditer(without, start, end):
        if _WITH_TEXT.match(code := source[mask.start() : mask.end()]):
            job.doubt(job.place(mask.start()), code, "the text in a shortcode is not translated")
        elif "\n" in code:
            job.keep(job.place(mask.start()), code, "it is code")


def outline(source: str, without: str) -> list[tuple[object, ...]]:
    """Returns the templates that are hidden in `without`, each with the number of statements before it."""
    found, statements = list[tuple[object, ...]](), 0
    for mask in MASK.finditer(without):
        found.append((statements := statements + (mask[0][1] == "\ue001"), source[mask.start() : mask.end()]))
    return found
