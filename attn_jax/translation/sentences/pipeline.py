"""Translates texts: it splits them into sentences, searches, restores the protected spans, and joins the results."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from attn_jax.config.schema import SENTENCE_RULES, Config
from attn_jax.config.templates import Filled, content_of
from attn_jax.errors import UserError
from attn_jax.text.directions import with_tags
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.engines.engine import Engine, Ids
from attn_jax.translation.sentences.glossary import Glossary
from attn_jax.translation.sentences.joints import with_joints, with_wraps
from attn_jax.translation.sentences.legibility import is_tidy, visible, with_unreadable
from attn_jax.translation.sentences.placing import Guard
from attn_jax.translation.sentences.spans import Kind, find_spans, line_breaks, protected_texts
from attn_jax.translation.sentences.splitting import Line, Sentence, Splitter
from attn_jax.translation.sentences.tasks import TRUNCATED, Task, Worker

_UNSPACED = ("zh", "yue", "ja")  # no space stands between their sentences
_CAN_BE_HALVED = re.compile(r"[,;:.!?] |.{40}|[\u3001\uff0c]")
_PROSE_IN_BRACES = re.compile(r"(?<!\{)\{(?![{%\\])[^{}]*?[^\W\d]{2} [^\W\d]{2}[^{}]*+[{}]")
_PERCENTAGE = re.compile(r"%\d+")  # as Turkish writes it

OnDoubt = Callable[[int, str], object]  # is told a text's number, and why a person should look at its translation


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length penalty


class _Text(NamedTuple):
    tasks: list[Task]
    gaps: list[str]  # before each, and after the last
    was_cut: bool = False


class Handling:
    """Translates texts with an engine, in the direction that `tokenizer` and `config` are set to."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, config: Config, n: int, glossary: Glossary | None) -> None:
        off: Any = dict.fromkeys(SENTENCE_RULES, False) if config.decode.plain else {}
        self._config, self._decode = config, replace(config.decode, **off)
        self._positions, self._tokenizer, self._n, self._glossary = engine.positions, tokenizer, n, glossary
        self._worker = worker = Worker(engine, tokenizer, replace(config, decode=self._decode), n)
        by_sentence = self._decode.split_sentences is not False
        self._split = Splitter(worker.language, by_sentence, self._decode.copy_wordless, worker.fits)
        self._space = "" if worker.target_language in _UNSPACED else " "

    def __call__(self, sources: Sequence[str], first_line: int, on_doubt: OnDoubt) -> list[list[Translation]]:
        """Returns `n` translations of each text. The k-th joins the k-th translations of the text's sentences."""
        if self._worker.prompt_limit:
            tagged = [("", self._prompt(source)) for source in sources]
        elif self._decode.plain:
            self._check_each_fits(sources, first_line)
            tagged = [("", source.strip()) for source in sources]
        else:
            tagged = with_tags(sources, self._tokenizer, self._config, first_line)
        texts = [
            self._text(self._line(text), tag, str(number)) for number, (tag, text) in enumerate(tagged, first_line)
        ]
        self._worker.search([task for text in texts for task in text.tasks])
        self._retry_in_halves(texts)
        self._worker.restore_spans([task for text in texts for task in text.tasks])

        for number, text in enumerate(texts, first_line):
            if text.was_cut:
                too_long = f"a sentence has more than decode.split_above={self._worker.limit} tokens"
                on_doubt(number, f"{too_long}, so the text was translated in {len(text.tasks)} parts")
            if self._worker.prompt_limit and any(task.is_truncated for task in text.tasks):
                is_a_setting = self._worker.prompt_limit < self._positions
                whose = "decode.max_prompt_length" if is_a_setting else "the model's limit"
                on_doubt(number, f"{TRUNCATED} to {self._worker.prompt_limit:,} tokens ({whose})")
            doubts = [doubt for task in text.tasks for doubt in self._worker.doubts(task)] if self._decode.warn else []
            if self._decode.warn and self._decode.keep_markup and _PROSE_IN_BRACES.search(sources[number - first_line]):
                doubts.append("the words in braces are taken for a placeholder, and are not translated")
            for doubt in dict.fromkeys(doubts):
                on_doubt(number, doubt)
        return [
            [self._join(source, text, rank) for rank in range(self._n)]
            for (_, source), text in zip(tagged, texts, strict=True)
        ]

    def pass_at(self, source: str, cursor: int) -> tuple[Ids, Ids, list[tuple[str, str]]] | None:
        """Returns the source ids, target ids and stand-ins of the sentence at character `cursor`, if there is one."""
        [(tag, rest)] = [("", source)] if self._decode.plain else with_tags([source], self._tokenizer, self._config)
        task, cursor = _task_at(self._text(self._line(rest), tag, "1"), cursor - len(source) + len(rest))
        if task:
            self._worker.search([task])
            self._retry_in_halves([alone := _Text([task], ["", ""])])
            task, _ = _task_at(alone, cursor)
        if not task:
            return None
        kept = [span for span in task.source.spans if span.kind == Kind.KEPT]
        stand_ins = [(task.source.text[span.start : span.end], span.text) for span in kept]
        return self._worker.encoded([task])[0], task.output.hypotheses[0].ids, stand_ins

    def _prompt(self, source: str) -> str:
        """A blank text stays blank, whatever its template."""
        if not content_of(source).strip():
            return ""
        return source if isinstance(source, Filled) else source.strip()

    def _line(self, text: str) -> Line:
        if self._decode.plain:
            terms = self._glossary.added_to([], text) if self._glossary else []
            return Line([Sentence(text, terms)], ["", ""], was_cut=False) if text else Line([], [""], was_cut=False)
        spans_of = find_spans if self._decode.keep_markup else line_breaks
        text = text if is_tidy(text) else visible(text, spans_of(text))
        spans = with_wraps(with_joints(spans_of(text), text, self._tokenizer), text, self._worker.language)
        spans = self._glossary.added_to(spans, text) if self._glossary else spans
        return self._split(text, with_unreadable(spans, text, self._tokenizer) if self._decode.keep_markup else spans)

    def _text(self, line: Line, tag: str, name: str) -> _Text:
        tasks = [self._worker.task(sentence, tag, f"{name} {place}") for place, sentence in enumerate(line.sentences)]
        return _Text(tasks, line.gaps, line.was_cut)

    def _retry_in_halves(self, texts: list[_Text]) -> None:
        """Halves each sentence whose translation failed. The halves replace it if neither fails."""
        may_cut = self._worker.may_retry
        failed = [((text, at), x) for text in texts for at, x in enumerate(text.tasks) if x.failure and may_cut]
        failed = [(at, x) for at, x in failed if _CAN_BE_HALVED.search(x.source.text)]
        retries = [(*at, self._text(self._split(*x.sentence, in_parts=True), x.tag, x.name)) for at, x in failed]
        self._worker.search([half for *_, halves in retries if len(halves.tasks) > 1 for half in halves.tasks])
        for text, at, (halves, gaps, _) in reversed(retries):  # from the end, so that the other indices hold
            if len(halves) > 1 and not any(half.failure for half in halves):
                if halves[0].sentence.text[-1].isalnum():  # a cut between words may change the meaning
                    halves[0].failure = f"{text.tasks[at].failure}, so it was made in two parts"
                text.tasks[at : at + 1] = halves
                text.gaps[at : at + 2] = [text.gaps[at] + gaps[0], *gaps[1:-1], gaps[-1] + text.gaps[at + 1]]

    def _check_each_fits(self, texts: Sequence[str], first_line: int) -> None:
        for number, ids in enumerate(self._tokenizer.encode(texts), first_line):
            if len(ids) >= self._positions:
                raise UserError(
                    f"line {number:,} has {len(ids):,} tokens, and the model takes {self._positions - 1:,}. "
                    "Shorten it, or set decode.plain=false to have it cut in parts."
                )

    def _join(self, source: str, text: _Text, rank: int) -> Translation:
        """Joins a text's sentences, under a stricter `Guard` each time, until the markup is exactly the source's."""
        if not text.tasks:
            return Translation(source, 0.0)
        wanted = Counter(protected_texts(source) if self._decode.keep_markup else ())
        if wanted:
            terms = [span.text for task in text.tasks for span in task.source.spans if span.kind == Kind.TERM]
            wanted += Counter(protected_texts(" ".join(terms)))
        for guard in Guard:
            inner = [self._space if gap in ("", " ") else gap for gap in text.gaps[1:-1]]
            after = [*(gap or " " * (guard == Guard.SPACES) for gap in inner), text.gaps[-1]]
            joined = text.gaps[0] + "".join(x.text(rank, guard) + gap for x, gap in zip(text.tasks, after, strict=True))
            if not wanted or _has_exactly(wanted, source, joined):
                break
        return Translation(joined, sum((task.output.hypotheses[rank].score for task in text.tasks), 0.0))


def _task_at(text: _Text, cursor: int) -> tuple[Task | None, int]:
    """Returns the task at `cursor`, or the last if the cursor is past it, and the cursor's offset in that task."""
    for task, before in zip(text.tasks, text.gaps, strict=False):
        cursor -= len(before)
        if cursor <= len(task.sentence.text) or task is text.tasks[-1]:
            return task, cursor
        cursor -= len(task.sentence.text)
    return None, 0


def _has_exactly(wanted: Counter[str], source: str, translation: str) -> bool:
    """Returns whether `translation` has the `wanted` markup and no other, not even as part of a word."""
    found = Counter(x for x in protected_texts(translation) if x in wanted or not _PERCENTAGE.fullmatch(x))
    return found == wanted and all(
        translation.count(x) == source.count(x) for x in wanted if len(x) > 2 and x in source
    )
