"""Takes records through a model: it picks their template, fills it, and reports what was truncated or looks wrong."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import IO, Any

from attn_jax.config.templates import BARE_PROMPT, Template, parse_prompt
from attn_jax.core.arguments import check_text
from attn_jax.corpus.filling import missing_column
from attn_jax.corpus.formats.records import flatten_record, value_text
from attn_jax.corpus.formats.sides import some_names
from attn_jax.errors import UserError
from attn_jax.files.paths import Name
from attn_jax.progress import Progress
from attn_jax.text.archives import File, one_file
from attn_jax.text.reading import chunks
from attn_jax.text.truncation import listed
from attn_jax.text.writing import check_outputs, write_lines
from attn_jax.translation.prompts.reading import (
    TEXT_COLUMN,
    Record,
    Table,
    can_fill,
    column_named,
    open_table,
    surveyed,
)
from attn_jax.translation.prompts.writing import new_column, output_kind, write_answers
from attn_jax.translation.sentences.tasks import TRUNCATED

log = logging.getLogger(__name__)

_FIRST_CHUNK, _SECONDS_A_CHUNK = 128, 10
_MOST_WARNINGS = 10

Answer = Callable[..., list[Any]]  # a translator's `n_best`, for one output each
Choices = Mapping[str, tuple[Template, Answer]]  # by the task's name


def answer_values(inputs: Any, choices: Choices) -> list[str]:
    """Answers a caller's texts or records, which may be a data frame's rows."""
    items = inputs.to_dict("records") if hasattr(inputs, "columns") and hasattr(inputs, "to_dict") else inputs
    if isinstance(items, bytes) or not isinstance(items, Iterable):
        raise UserError(f"inputs should be a text, a record or a list of those, but is {inputs!r:.60}.")
    items = list(items)
    are_records = bool(items) and isinstance(items[0], Mapping)
    for index, item in enumerate(items):
        if not are_records:
            check_text(item, f"inputs[{index}]")
        elif not isinstance(item, Mapping):
            raise UserError(f"inputs[{index}] should be a record like the first, but is {item!r:.60}.")
    cells = ({str(key): x[key] for key in x} if are_records else {TEXT_COLUMN: x} for x in items)
    records = [Record(number, own) for number, own in enumerate(cells, 1)]
    table = Table("the input", "json" if are_records else "lines", iter(records))
    if not records:
        return []
    template, answer = _chosen(choices, surveyed(table, records))
    work = _Work(table, template, answer, is_reported=False)
    work.check(records)
    return [text for chunk in work.answered(len(records), shown=len(records) > _FIRST_CHUNK) for _, text in chunk]


def answer_file(
    source: Name | IO[bytes],
    output: Name | None,
    choices: Choices,
    *,
    format: str | None,
    encoding: str | None,
    report: Name | None,
) -> None:
    file = one_file(source) if isinstance(source, str | os.PathLike) else source
    is_a_file = isinstance(file, File) and file.path.is_file()
    check_outputs([output, report], [file.path] if isinstance(file, File) else [])
    templates = [template for template, _ in choices.values()]
    table = open_table(file, format, encoding, templates)
    output_kind(table, output)
    first = list(islice(table.records, 1))
    table = table._replace(records=chain(first, table.records))
    # A file can be read twice, so a fault on its last line shows before any work.
    table = surveyed(table, open_table(file, format, encoding, templates).records if is_a_file else first)
    work, total = _Work(table, *_chosen(choices, table), is_reported=report is not None), None
    if is_a_file:
        total = work.check(open_table(file, format, encoding, templates).records)
    if (column := new_column(table.columns)) != new_column([]):
        log.warning("%s has a column output, so the answers go in %s", table.name, column)
    is_shown = table.kind != "text" and (output is not None or not sys.stdout.isatty())
    write_answers(work.answered(total, shown=is_shown), table, file, output)
    if report is not None:
        write_lines(work.doubts, report)
        log.info("places to check, in %s: %d", report, len(work.doubts))


def check_file(source: Name | None, prompt: str, *, format: str | None, encoding: str | None) -> None:
    """Refuses a malformed template, or a file whose first record cannot fill it. That needs no model."""
    template = parse_prompt(prompt)
    if source and (file := one_file(source)).path.is_file():
        table = open_table(file, format, encoding, [template])
        _Work(table, *_chosen({"": (template, list)}, table), is_reported=False).check(islice(table.records, 1))


def _chosen(choices: Choices, table: Table) -> tuple[Template, Answer]:
    """Picks the one task whose template the input can fill."""

    def fits(template: Template) -> bool:
        if table.kind in ("text", "lines"):
            return len(template.columns) == 1
        return can_fill(table.columns, template)

    fitting = [name for name, (template, _) in choices.items() if len(choices) == 1 or fits(template)]
    if len(fitting) != 1:
        tasks = "; ".join(f"{name}, {template.text!r:.80}" for name, (template, _) in choices.items())
        problem = "could fill the templates of several" if fitting else "has the columns for none"
        raise UserError(f"{table.name} {problem} of this model's tasks: {tasks}. Choose with --task, or give --prompt.")
    template, answer = choices[fitting[0]]
    if table.kind in ("text", "lines") and not fits(template):
        raise UserError(
            f"{table.name} has no columns, but the template names {', '.join(template.columns)}. Give a table or "
            "records that have those, or another --prompt. For a table on standard input, add --format."
        )
    return template, answer


class _Work:
    def __init__(self, table: Table, template: Template, answer: Answer, *, is_reported: bool) -> None:
        self._table, self._template, self._answer, self._is_reported = table, template, answer, is_reported
        self.doubts: list[str] = []  # as lines of JSON, if they are reported
        self._truncated: dict[str, list[int]] = {}  # the records' numbers, by what was said of them
        self._warnings = 0

    def check(self, records: Iterable[Record]) -> int:
        """Refuses a record that cannot fill the template, and returns how many there are."""
        return sum(1 for _ in map(self._prompt, records))

    def answered(self, total: int | None, *, shown: bool) -> Iterator[list[tuple[Record, str]]]:
        """Yields records with their answers, in chunks. Those grow while they are quick, as larger ones sort better."""
        size, done = _FIRST_CHUNK, 0
        prompts = ((record, self._prompt(record)) for record in self._table.records)
        with Progress("prompt", total, shown=shown) as progress:
            for waiting in chunks(prompts, lambda one: len(one[1])):
                while waiting:
                    chunk, waiting, began = waiting[:size], waiting[size:], time.monotonic()
                    yield self._answers(chunk, done)
                    size *= 2 if len(chunk) == size and time.monotonic() - began < _SECONDS_A_CHUNK else 1
                    progress.update(done := done + len(chunk), "")
        self._sum_up(done)

    def _prompt(self, record: Record) -> str:
        table, template = self._table, self._template
        if table.kind in ("text", "lines"):
            return template.around(record.cells[TEXT_COLUMN].strip())
        cells, values = record.cells | flatten_record(record.cells, table.name, record.number), {}
        for column in template.columns:
            if (name := column_named(column, list(cells))) is None:
                place = table.name if table.head else table.place(record.number)
                if column == "source":
                    longest = max(cells, key=lambda name: len(str(cells[name])), default="text")[:40]
                    example = template.text.replace(BARE_PROMPT, f"{{{longest}}}")
                    raise UserError(
                        f"{place} has the columns {some_names(list(cells))}. Name one, as in --prompt {example!r}."
                    )
                raise missing_column(place, column, list(cells))
            if (text := value_text(cells[name])) is None:
                place = table.place(record.number)
                raise UserError(f"{place}: the column {name} holds {cells[name]!r:.40}, which is not text. Correct it.")
            values[column] = text
        return template.fill(values)

    def _answers(self, chunk: Sequence[tuple[Record, str]], done: int) -> list[tuple[Record, str]]:
        reasons: list[list[str]] = [[] for _ in chunk]
        prompts = [prompt for _, prompt in chunk]
        found = self._answer(prompts, first_line=done + 1, on_doubt=lambda at, why: reasons[at - done - 1].append(why))
        answered = [(record, best.text) for (record, _), [best] in zip(chunk, found, strict=True)]
        for (record, answer), own in zip(answered, reasons, strict=True):
            self._note(record, answer, own)
        return answered

    def _note(self, record: Record, answer: str, reasons: list[str]) -> None:
        place = self._table.place(record.number)
        if reasons and self._is_reported:
            entry = {"place": f"{self._table.unit} {record.number}", "reason": "; ".join(reasons), "output": answer}
            self.doubts.append(json.dumps(entry, ensure_ascii=False))
        for reason in reasons:
            if reason.startswith(TRUNCATED):
                self._truncated.setdefault(reason, []).append(record.number)
            elif not self._is_reported:
                self._warnings += 1
                if self._warnings <= _MOST_WARNINGS:
                    log.warning("%s: %s", place, reason)

    def _sum_up(self, total: int) -> None:
        for reason, numbers in self._truncated.items():
            if total == 1:
                log.warning("%s", reason)
            else:
                log.warning(
                    "%s of %s (%s): %s", f"{len(numbers):,}", f"{total:,}", listed(numbers, self._table.unit), reason
                )
        if self._warnings > _MOST_WARNINGS:
            log.warning("%s more warnings like those. --report FILE lists all.", f"{self._warnings - _MOST_WARNINGS:,}")
