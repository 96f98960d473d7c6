"""Takes a file through a model: it translates it whole in its format or a line at a time, or scores its pairs."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import accumulate, groupby, islice
from typing import IO, Any, NamedTuple

from attn_jax.corpus.formats import every_row, read_rows, read_sentences
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.files.paths import Name
from attn_jax.progress import Progress
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.reading import chunks, plain_lines
from attn_jax.text.writing import visible, write_bytes, write_chunks
from attn_jax.translation.documents.document import MOST_BYTES, Document
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.kinds import KINDS, kind_of, refuse_if_not_kept_whole
from attn_jax.translation.documents.review import Review
from attn_jax.translation.sentences.legibility import visible as legible

_UNITS_AT_ONCE, _CHARACTERS_AT_ONCE, _PAIRS_AT_ONCE = 512, 2**17, 8192

Source = File | IO[bytes]


class Work(NamedTuple):
    n_best: Callable[..., Any]  # a translator's, with its `n` given
    review: Review

    def by_lines(self, source: Source, output: Name | None, job: Job, encoding: str | None, is_numbered: bool) -> None:
        """Translates the lines in chunks as they arrive, so that the file's size does not matter."""
        if isinstance(source, File):
            lines = read_sentences(source, Request((Side("source", job.source_lang, job.column),), encoding))
        else:
            lines = plain_lines(source, job.name, encoding)
        write_chunks(self._translated_lines(lines, is_numbered, shows_progress=output is not None), output)

    def whole(self, source: Source, output: Name | None, job: Job, encoding: str | None, kind: str) -> None:
        with open_bytes(source) if isinstance(source, File) else nullcontext(source) as stream:
            document = Document(stream.read(MOST_BYTES + 1), kind, job, encoding)
        with Progress("unit", len(document.places)) as progress:
            result = self.document(document, lambda done: progress.update(done, kind))
        write_bytes(result, output)

    def document(
        self, document: Document, on_progress: Callable[[int], object], characters_at_once: int = _CHARACTERS_AT_ONCE
    ) -> bytes:
        """Translates and reviews a file. `on_progress` is told how many of its `places` are done."""
        texts, translations, reasons = list(document.places), dict[str, str](), dict[str, list[str]]()
        ends = enumerate(accumulate(map(len, texts)))
        for _, group in groupby(ends, lambda end: (end[0] // _UNITS_AT_ONCE, end[1] // characters_at_once)):
            ranked, doubts = self._ranked(chunk := [texts[at] for at, _ in group], len(translations), keep_markup=True)
            translations |= by_source(chunk, [best.text for [best] in ranked])
            reasons |= zip(chunk, doubts, strict=True)
            on_progress(len(translations))
        result = document.bytes_with(translations)
        self.review.add_document(document, translations, reasons)
        return result

    def _translated_lines(self, lines: Iterator[str], is_numbered: bool, shows_progress: bool) -> Iterator[list[str]]:
        done = 0
        with Progress("line", None, shown=shows_progress) as progress:
            for chunk in chunks(lines):
                found, doubts = self._ranked(chunk, done)
                ranked = list(enumerate(found, done + 1))
                for (number, (best, *_)), text, reasons in zip(ranked, chunk, doubts, strict=True):
                    self.review.add(f"line {number}", text, best.text, reasons)
                if is_numbered:
                    yield [f"{number}\t{score:.4f}\t{visible(text)}" for number, best in ranked for text, score in best]
                else:  # some readers would end a line at a CR or a U+2028
                    yield [" ".join(best.text.splitlines()) for _, [best] in ranked]
                done += len(chunk)
                if shows_progress:
                    progress.update(done, "")

    def _ranked(self, texts: list[str], done: int, **settings: Any) -> tuple[list[Any], list[list[str]]]:
        """Returns the translations of each text, and the reasons to check the best."""
        reasons: list[list[str]] = [[] for _ in texts]
        ranked = self.n_best(
            texts, first_line=done + 1, on_doubt=lambda number, why: reasons[number - done - 1].append(why), **settings
        )
        return ranked, reasons


def by_source(texts: list[str], translations: list[str]) -> dict[str, str]:
    """Maps each text to its translation, or to itself if the two differ only in spaces and invisible characters."""
    pairs = zip(texts, translations, strict=True)
    return {old: old if legible(old, []).split() == legible(new, []).split() else new for old, new in pairs}


def chosen_kind(source: Source, wanted: str | None, *, is_plain: bool, is_numbered: bool) -> str:
    """Returns one of `KINDS`, or "lines", which is the default for an n-best list and under `decode.plain`."""
    if wanted not in (None, "lines", *KINDS):
        raise UserError(f"the format {wanted} is not known. Choose from lines, {', '.join(KINDS)}.")
    by_name = None
    if isinstance(source, File) and not wanted:
        by_name = kind_of(str(source), source.suffix)
        refuse_if_not_kept_whole(str(source), source.suffix)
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
