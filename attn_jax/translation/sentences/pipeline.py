"""From texts to their translations: cut into sentences, search, put back what was kept out, and join."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from attn_jax.config.schema import SENTENCE_RULES, DataConfig, DecodeConfig
from attn_jax.errors import UserError
from attn_jax.text.languages import shortest_code
from attn_jax.text.tokenizer import Tokenizer, check_text
from attn_jax.translation.sentences import alignment, placing
from attn_jax.translation.sentences.doubts import doubts
from attn_jax.translation.sentences.glossary import Glossary
from attn_jax.translation.sentences.language_tags import with_tags
from attn_jax.translation.sentences.spans import Kind, find_spans, line_breaks, protected_texts
from attn_jax.translation.sentences.splitting import Line, Sentence, Splitter
from attn_jax.translation.sentences.words import ATTEMPTS, WORD, Shown, shown

log = logging.getLogger(__name__)

_UNSPACED = ("zh", "yue", "ja")  # no space stands between their sentences
_MOST_CHARACTERS_OF_A_TOKEN = 32
_ALIGNED_AT_ONCE = 256

Ids = list[int]


class Translation(NamedTuple):
    text: str
    score: float  # log-probability / length penalty


class Hypothesis(NamedTuple):
    ids: Ids
    score: float


class Engine(NamedTuple):
    """All that the handling needs of a model."""

    tokenizer: Tokenizer
    positions: int
    search: Callable[[list[Ids], list[str]], list[list[Hypothesis]]]  # given sources, and names to seed draws with
    log_probs: Callable[[list[Ids], list[Ids]], list[np.ndarray]]  # of each target token, given sources and targets


@dataclass
class _Task:
    """A sentence on its way."""

    sentence: Sentence
    tag: str
    name: str
    source: Shown
    hypotheses: list[Hypothesis] = field(default_factory=list)
    results: list[placing.Placed | None] = field(default_factory=list)  # None where nothing had to be put back


def as_texts(texts: Any, name: str) -> list[str]:
    """What a caller gave as `name`, as a list. A bare string is one text."""
    texts = [texts] if isinstance(texts, str) else texts
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise UserError(f"{name} should be a string or a list of strings, but is {texts!r:.60}.")
    texts = list(texts)
    for index, text in enumerate(texts):
        check_text(text, f"{name}[{index}]")
    return texts


def longest_sentence(data: DataConfig, decode: DecodeConfig, positions: int) -> int:
    """In tokens, without a language tag or EOS. A longer one is cut in parts."""
    return min(decode.split_above or data.max_length - 1, positions - 1)


class Handling:
    def __init__(self, engine: Engine, data: DataConfig, decode: DecodeConfig, glossary: Glossary | None) -> None:
        if decode.plain:
            decode = replace(decode, **dict.fromkeys(SENTENCE_RULES, False))  # type: ignore[arg-type]
        self._engine, self._tokenizer, self._glossary = engine, engine.tokenizer, glossary
        self._data, self._decode = data, decode
        self._limit = longest_sentence(data, decode, engine.positions - len(engine.tokenizer.needed_frame().source))
        self._split = Splitter(
            data.source_lang or "", decode.split_sentences is not False, decode.copy_wordless, self._fits
        )
        self._language = shortest_code(data.source_lang or "")
        self._space = "" if shortest_code(data.target_lang or "") in _UNSPACED else " "

    def __call__(self, texts: Sequence[str], n: int, first_line: int | None) -> list[list[Translation]]:
        """`n` translations of each text. A text's k-th is its sentences' k-th, end to end."""
        if self._decode.plain:
            self._check_each_fits(texts, first_line or 1)
            tagged = [("", text.strip()) for text in texts]
        else:
            tagged = with_tags(texts, self._tokenizer, self._data, self._decode, first_line or 1)
            if self._decode.warn and first_line is not None:
                self._warn_of_missing_tags(tagged, first_line)
        tags, texts = [tag for tag, _ in tagged], [text for _, text in tagged]
        lines = [self._line(text) for text in texts]
        tasks = [
            [_Task(one, tag, f"{number} {place}", self._shown(one)) for place, one in enumerate(line.sentences)]
            for number, (tag, line) in enumerate(zip(tags, lines, strict=True), first_line or 1)
        ]
        all_tasks = [task for own in tasks for task in own]
        self._search(all_tasks)
        self._try_other_stand_ins(all_tasks)
        for first in range(0, len(all_tasks), _ALIGNED_AT_ONCE):
            self._put_back(all_tasks[first : first + _ALIGNED_AT_ONCE])

        translations = []
        for index, (text, line, own) in enumerate(zip(texts, lines, tasks, strict=True)):
            translations.append([self._joined(text, line, own, rank) for rank in range(n)])
            if first_line is not None:
                self._warn(first_line + index, text, line, translations[-1][0].text)
        return translations

    def _line(self, text: str) -> Line:
        spans = find_spans(text) if self._decode.keep_markup else [] if self._decode.plain else line_breaks(text)
        spans = self._glossary.added_to(spans, text) if self._glossary else spans
        if self._decode.plain:
            return Line([Sentence(text, spans)], ["", ""], was_cut=False) if text else Line([], [""], was_cut=False)
        return self._split(text, spans)

    def _warn_of_missing_tags(self, tagged: list[tuple[str, str]], first_line: int) -> None:
        """For an imported model, which does not say whether it needs its tags."""
        bare = [at for at, (tag, text) in enumerate(tagged, first_line) if not tag and any(map(str.isalpha, text))]
        if bare and self._tokenizer.tags and self._decode.needs_tag is None:
            tags = " ".join(self._tokenizer.tags)
            log.warning("line %d has no language tag. Start each line with one of this model's: %s", bare[0], tags)

    def _check_each_fits(self, texts: Sequence[str], first_line: int) -> None:
        for number, ids in enumerate(self._tokenizer.encode(texts), first_line):
            if len(ids) >= self._engine.positions:
                raise UserError(
                    f"line {number:,} has {len(ids):,} tokens, and the model takes {self._engine.positions - 1:,}. "
                    "Shorten it, or set decode.plain=false to have it cut in parts."
                )

    def _shown(self, sentence: Sentence, attempt: int = 0) -> Shown:
        return shown(sentence, self._tokenizer, self._language, self._decode.recase, attempt)

    def _fits(self, sentence: Sentence) -> bool:
        if not sentence.spans and len(sentence.text) > self._limit * _MOST_CHARACTERS_OF_A_TOKEN:
            return False
        return self._is_within_limit(self._shown(sentence))

    def _is_within_limit(self, source: Shown) -> bool:
        return len(self._tokenizer.encode_one(source.text)) <= self._limit

    def _encoded(self, texts: Iterable[tuple[str, str]]) -> list[Ids]:
        """From tags and texts."""
        sentences = self._tokenizer.encode([f"{tag} {text}" for tag, text in texts])
        return [ids[: self._engine.positions - 1] for ids in sentences]

    def _search(self, tasks: list[_Task]) -> None:
        sources = self._encoded((task.tag, task.source.text) for task in tasks)
        found = self._engine.search(sources, [task.name for task in tasks]) if tasks else []
        for task, hypotheses in zip(tasks, found, strict=True):
            task.hypotheses = hypotheses

    def _try_other_stand_ins(self, tasks: list[_Task]) -> None:
        """Where the model did not copy them all, it keeps the attempt in which it copied most."""
        unlucky = [task for task in tasks if _has(task, Kind.KEPT) and self._missing(task, task.hypotheses[0])]
        attempts = [
            (task, replace(task, source=self._shown(task.sentence, attempt)))
            for task in unlucky
            for attempt in range(1, ATTEMPTS)
        ]
        attempts = [(task, other) for task, other in attempts if self._is_within_limit(other.source)]
        self._search([other for _, other in attempts])
        for task, other in attempts:
            if self._missing(other, other.hypotheses[0]) < self._missing(task, task.hypotheses[0]):
                task.source, task.hypotheses = other.source, other.hypotheses

    def _missing(self, task: _Task, hypothesis: Hypothesis) -> int:
        return placing.missing(task.source, self._unlinked(task, hypothesis))

    def _unlinked(self, task: _Task, hypothesis: Hypothesis) -> list[alignment.Word]:
        return alignment.unlinked_words(self._tokenizer.decode(hypothesis.ids), len(WORD.findall(task.source.text)))

    def _put_back(self, tasks: list[_Task]) -> None:
        """Words are only linked where there is no other way to tell, as that takes a pass for each."""
        sources: list[Ids] = []
        targets: list[Ids] = []
        rows: dict[tuple[int, int], slice] = {}
        for index, task in enumerate(tasks):
            for rank, hypothesis in enumerate(task.hypotheses if task.source.spans else []):
                if _has(task, Kind.MARK) or self._missing(task, hypothesis):
                    texts = [task.source.text, *alignment.with_each_word_left_out(task.source.text)]
                    rows[index, rank] = slice(len(sources), len(sources) + len(texts))
                    sources += self._encoded((task.tag, text) for text in texts)
                    targets += [hypothesis.ids[: self._engine.positions - 1]] * len(texts)
        log_probs = self._engine.log_probs(sources, targets) if sources else []

        for index, task in enumerate(tasks):
            for rank, hypothesis in enumerate(task.hypotheses):
                if own := rows.get((index, rank)):
                    words = alignment.linked_words(targets[own.start], np.array(log_probs[own]), self._tokenizer)
                elif task.source.spans or task.source.in_capitals:
                    words = self._unlinked(task, hypothesis)
                else:
                    task.results.append(None)
                    continue
                task.results.append(placing.placed(task.source, words))

    def _joined(self, text: str, line: Line, tasks: list[_Task], rank: int) -> Translation:
        score = sum((task.hypotheses[rank].score for task in tasks), 0.0)
        inner = [self._space if gap in ("", " ") else gap for gap in line.gaps[1:-1]]
        joined = _interleaved(line, inner, [self._text(task, rank) for task in tasks])

        # The guarantee: if the model wrote markup of its own, or its words run into ours, they give way.
        if self._decode.keep_markup and (wanted := protected_texts(text)):
            terms = [span.text for task in tasks for span in task.source.spans if span.kind == Kind.TERM]
            if Counter(protected_texts(joined)) != Counter(wanted + protected_texts(" ".join(terms))):
                guarded = [self._guarded_text(task, rank) for task in tasks]
                joined = _interleaved(line, [gap or " " for gap in inner], guarded)
        return Translation(joined, score)

    def _text(self, task: _Task, rank: int) -> str:
        result = task.results[rank]
        return result.text() if result else self._tokenizer.decode(task.hypotheses[rank].ids)

    def _guarded_text(self, task: _Task, rank: int) -> str:
        result = task.results[rank] or placing.Placed(self._unlinked(task, task.hypotheses[rank]), [])
        return result.text(guarded=True) or task.sentence.text

    def _warn(self, number: int, text: str, line: Line, translation: str) -> None:
        if line.was_cut:
            log.warning(
                "line %d has %d tokens, more than decode.split_above=%d; translating it in %d parts",
                *(number, len(self._tokenizer.encode_one(text)), self._limit, len(line.sentences)),
            )
        if self._decode.warn and line.sentences:
            for doubt in doubts(text, translation):
                log.warning("line %d: %s", number, doubt)


def _interleaved(line: Line, inner_gaps: list[str], sentences: list[str]) -> str:
    after = [*inner_gaps, line.gaps[-1]]
    return line.gaps[0] + "".join(sentence + gap for sentence, gap in zip(sentences, after, strict=False))


def _has(task: _Task, kind: Kind) -> bool:
    return any(span.kind == kind for span in task.source.spans)
