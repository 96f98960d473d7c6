"""Takes a file through a model: it translates it whole in its format or a line at a time, or scores its pairs."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import IO, Any, NamedTuple

from attn_jax.corpus.formats import every_row, read_rows, read_sentences
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.files.paths import Name
from attn_jax.progress import Progress
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.reading import chunks, plain_lines
from attn_jax.text.writing import visible, write_bytes, write_chunks
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.kinds import KINDS, MOST_BYTES, Document, kind_of
from attn_jax.translation.sentences.legibility import visible as legible
from attn_jax.translation.sentences.spans import without_markup

log = logging.getLogger(__name__)

_UNITS_AT_ONCE, _PAIRS_AT_ONCE = 512, 8192
_FEWEST_WORDS_TO_CHANGE = 4

Source = File | IO[bytes]


class Review:
    """Collects the units that a person should check. Without a report to keep them for, it logs warnings."""

    def __init__(self, *, is_kept: bool) -> None:
        self.lines: list[str] = []
        self._is_kept = is_kept

    def add(self, place: str, source: str, translation: str, reasons: list[str]) -> None:
        source, translation = without_markup(source), without_markup(translation)
        if not self._is_kept:
            for reason in reasons:
                log.warning("%s: %s", place, reason)
            return
        if translation == source and not reasons and sum(map(str.isalpha, source.split())) >= _FEWEST_WORDS_TO_CHANGE:
            reasons = ["it came back unchanged"]
        if reasons:
            entry = {"place": place, "reason": "; ".join(reasons), "source": source, "translation": translation}
            self.lines.append(json.dumps(entry, ensure_ascii=False))


class Work(NamedTuple):
    n_best: Callable[..., Any]  # a translator's, with its `n` given
    job: Job
    encoding: str | None
    review: Review

    def by_lines(self, source: Source, output: Name | None, *, is_numbered: bool) -> None:
        """Translates the lines in chunks as they arrive, so that the file's size does not matter."""
        if isinstance(source, File):
            lines = read_sentences(
                source, Request((Side("source", self.job.source_lang, self.job.column),), self.encoding)
            )
        else:
            lines = plain_lines(source, self.job.name, self.encoding)
        write_chunks(self._translated_lines(lines, is_numbered, shows_progress=output is not None), output)

    def whole(self, source: Source, output: Name | None, kind: str) -> None:
        with open_bytes(source) if isinstance(source, File) else nullcontext(source) as stream:
            content = stream.read(MOST_BYTES + 1)
        document = Document(content, kind, self.job, self.encoding)
        texts, translations = list(document.places), dict[str, str]()
        with Progress("unit", len(texts)) as progress:
            for first in range(0, len(texts), _UNITS_AT_ONCE):
                chunk = texts[first : first + _UNITS_AT_ONCE]
                ranked = self._ranked(chunk, first, [document.places[text] for text in chunk], keep_markup=True)
                translations |= by_source(chunk, [best.text for [best] in ranked])
                progress.update(len(translations), kind)
        result = document.bytes_with(translations)
        for place, text, reason in document.doubts:
            self.review.add(place, text, text, [reason])
        write_bytes(result, output)
        log.info("distinct texts translated: %s", f"{len(texts):,}")

    def _translated_lines(self, lines: Iterator[str], is_numbered: bool, shows_progress: bool) -> Iterator[list[str]]:
        done = 0
        with Progress("line", None, shown=shows_progress) as progress:
            for chunk in chunks(lines):
                places = [f"line {done + at + 1}" for at in range(len(chunk))]
                ranked = enumerate(self._ranked(chunk, done, places), done + 1)
                if is_numbered:
                    yield [f"{number}\t{score:.4f}\t{visible(text)}" for number, best in ranked for text, score in best]
                else:  # some readers would end a line at a CR or a U+2028
                    yield [" ".join(best.text.splitlines()) for _, [best] in ranked]
                done += len(chunk)
                if shows_progress:
                    progress.update(done, "")

    def _ranked(self, texts: list[str], done: int, places: list[str], **settings: Any) -> list[Any]:
        reasons: list[list[str]] = [[] for _ in texts]
        ranked = self.n_best(
            texts, first_line=done + 1, on_doubt=lambda number, why: reasons[number - done - 1].append(why), **settings
        )
        for place, text, (best, *_), own in zip(places, texts, ranked, reasons, strict=True):
            self.review.add(place, text, best.text, own)
        return ranked


def by_source(texts: list[str], translations: list[str]) -> dict[str, str]:
    """Maps each text to its translation, or to itself if the two differ only in spaces and invisible characters."""
    pairs = zip(texts, translations, strict=True)
    return {old: old if legible(old, []).split() == legible(new, []).split() else new for old, new in pairs}


def chosen_kind(source: Source, wanted: str | None, *, is_plain: bool, is_numbered: bool) -> str:
    """Returns one of `KINDS`, or "lines", which is the default for an n-best list and under `decode.plain`."""
    if wanted not in (None, "lines", *KINDS):
        raise UserError(f"the format {wanted} is not known. Choose from lines, {', '.join(KINDS)}.")
    by_name = kind_of(str(source), source.suffix) if isinstance(source, File) and not wanted else None
    kind = wanted or (by_name if by_name != "text" and not (is_plain or is_numbered) else None) or "lines"
    if kind != "lines" and is_plain:
        raise UserError(f"--format {kind} needs the rules that decode.plain=true turns off. Set it to false.")
    if kind != "lines" and is_numbered:
        raise UserError(f"a {kind} file has room for one translation. With --n-best, give --format lines.")
    return kind


def scored_lines(score: Callable[..., Any], files: list[File], request: Request) -> Iterator[list[str]]:
    """Scores a file's pairs in chunks, so that its size does not matter."""
    pairs, done = every_row(read_rows(files, request), files[0]), 0
    while chunk := list(islice(pairs, _PAIRS_AT_ONCE)):
        scores = score(*zip(*chunk, strict=True), name=" and ".join(map(str, files)), first_line=done + 1)
        yield [f"{found.score:.4f}\t{found.log_probability:.4f}\t{found.tokens}" for found in scores]
        done += len(chunk)
