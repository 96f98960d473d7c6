"""Templates such as "Summarise: {dialogue}", which make a prompt or an answer of a record's columns."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from attn_jax.errors import UserError

BARE_PROMPT = "{source}"
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\\\n": "\\n"}
_SYNTAX = re.compile(r"(\{\{|\}\}|\\\\n|\\n|\{[^{}]*\}|[{}])")


class Template(NamedTuple):
    """`words` has the template's own text before each of its `fields`, and after the last."""

    text: str
    words: tuple[str, ...]
    fields: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.fields))

    def fill(self, record: Mapping[str, str]) -> "Filled":
        """Puts in each column's value as it stands, so braces in a value are text."""
        values = {column: record[column] for column in self.columns}
        filled = Filled(
            self.words[0] + "".join(values[x] + y for x, y in zip(self.fields, self.words[1:], strict=True))
        )
        filled.template, filled.values = self, values
        return filled

    def around(self, text: str) -> str:
        """Fills a template of one column with `text`. Under any other, and if it is filled already, it stays."""
        return text if isinstance(text, Filled) or len(self.columns) != 1 else self.fill({self.fields[0]: text})


class Filled(str):
    """A text that remembers its template, so that truncation can spare the template's own words."""

    template: Template
    values: dict[str, str]

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yields where each field's value starts and ends."""
        end = 0
        for before, field in zip(self.template.words, self.template.fields, strict=False):
            start = end + len(before)
            yield start, (end := start + len(self.values[field]))


@functools.lru_cache(maxsize=256)
def parse_template(text: str, name: str = "the template") -> Template:
    """`{column}` is a field, `{{` and `}}` are braces, and `\\n` is a line break, which is hard to type in a shell."""
    words, fields = [""], []
    for place, part in enumerate(_SYNTAX.split(text)):
        if place % 2 == 0 or part in _ESCAPES:
            words[-1] += _ESCAPES[part] if place % 2 else part
        elif column := part[1:-1].strip():
            words.append("")
            fields.append(column)
        else:
            fault = "{} without a column's name" if len(part) > 1 else f"a {part} without its partner"
            raise UserError(f"{name} has {fault}: {text!r:.200}. Write {{column}}, or {{{{ and }}}} for braces.")
    return Template(text, tuple(words), tuple(fields))


def parse_prompt(text: str, name: str = "the prompt") -> Template:
    if not (template := parse_template(text, name)).fields:
        raise UserError(f"{name} names no column: {text!r:.200}. Add one where the text belongs, as in {{text}}.")
    return template


def content_of(text: str) -> str:
    """Returns a text without its template's own words. Leaks and empty texts are judged by that."""
    return " ".join(text.values.values()) if isinstance(text, Filled) and text.values else text


def prefixed(words: str, text: str) -> str:
    """Puts `words`, which have no braces, before a text and before its template."""
    return parse_template(words + text.template.text).fill(text.values) if isinstance(text, Filled) else words + text
