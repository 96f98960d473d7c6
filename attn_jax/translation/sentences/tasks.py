"""Single sentences on their way through a model: the search, further tries, and putting back what was kept out."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from attn_jax.config.schema import DecodeConfig
from attn_jax.translation.sentences import alignment, placing
from attn_jax.translation.sentences.engine import Engine, Hypothesis, Ids
from attn_jax.translation.sentences.lost_letters import restored
from attn_jax.translation.sentences.numbers import changed_numbers
from attn_jax.translation.sentences.repeats import repeated
from attn_jax.translation.sentences.spans import Kind, Span
from attn_jax.translation.sentences.splitting import Sentence
from attn_jax.translation.sentences.words import ATTEMPTS, WORD, Shown, shown

_SMALL_NUMBER = re.compile("[2-9]|1[0-2]")
_ALIGNED_AT_ONCE = 1024
_MOST_CHARACTERS_OF_A_TOKEN = 32

_Key = tuple[tuple[int, ...], str]  # a source's ids, and its name if it is to have a draw of its own


@dataclass(eq=False)
class Task:
    sentence: Sentence
    tag: str
    name: str
    source: Shown
    hypotheses: list[Hypothesis] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # of those
    results: dict[int, placing.Placed] = field(default_factory=dict)  # by rank, where something was put back
    doubts: list[str] = field(default_factory=list)  # about the best
    failure: str = ""  # if the best is cut off, or stuck
    lost_letter: str = ""  # what became of the unknown token, if the best had one

    def text(self, rank: int, guard: placing.Guard = placing.Guard.NONE) -> str:
        if rank not in self.results and not guard:
            return self.texts[rank]
        result = self.results.get(rank) or placing.Placed(self.unlinked(rank), [])
        return result.text(guard) or self.sentence.text

    def unlinked(self, rank: int) -> list[alignment.Word]:
        return alignment.unlinked_words(self.texts[rank], len(WORD.findall(self.source.text)))

    def adopt(self, attempt: "Task") -> None:
        self.source, self.hypotheses, self.texts = attempt.source, attempt.hypotheses, attempt.texts
        self.lost_letter = attempt.lost_letter

    def missing(self) -> int:
        return placing.missing(self.source, self.unlinked(0))


class Worker:
    def __init__(self, engine: Engine, decode: DecodeConfig, language: str, target_language: str, limit: int) -> None:
        """`limit` is the most tokens of a sentence."""
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._decode, self._language, self._limit = decode, language, limit
        self._target_language = target_language

    def task(self, sentence: Sentence, tag: str, name: str) -> Task:
        return Task(sentence, tag, name, self._shown(sentence))

    def fits(self, sentence: Sentence) -> bool:
        if not sentence.spans and len(sentence.text) > self._limit * _MOST_CHARACTERS_OF_A_TOKEN:
            return False
        return self._is_within_limit(self._shown(sentence))

    def search(self, tasks: list[Task]) -> None:
        """Where the model did not copy each stand-in once, it gets others, and the best attempt is kept."""
        self._search(tasks)
        unlucky = [task for task in tasks if _has(task.source, Kind.KEPT) and task.missing()]
        attempts = [
            (task, replace(task, source=self._shown(task.sentence, attempt)))
            for task in unlucky
            for attempt in range(1, ATTEMPTS)
        ]
        attempts = [(task, other) for task, other in attempts if self._is_within_limit(other.source)]
        self._search([other for _, other in attempts])
        for task, other in attempts:
            if other.missing() < task.missing():
                task.adopt(other)
        if self._decode.keep_numbers:
            self._try_with_numbers_kept(tasks)
        for task in tasks:
            faults = [] if task.hypotheses[0].has_ended else ["reached the length limit, and is cut off"]
            if stuck_on := repeated(task.source.text, task.texts[0]):
                faults.append(f"repeats itself: {stuck_on!r:.60}")
            subject = "the answer" if self._decode.plain else "the translation"
            task.failure = f"{subject} {'; it '.join(faults)}" if faults else ""

    def put_back(self, tasks: list[Task]) -> None:
        """Words are only linked where there is no other way to tell, as that takes another pass."""
        to_link: list[tuple[Task, int, Shown]] = []
        for task in tasks:
            task.doubts = [task.failure] if task.failure else []
            for rank, text in enumerate(task.texts):
                source = placing.with_lost_numbers(task.source, text) if self._decode.keep_numbers else task.source
                if rank == 0 and self._decode.warn:
                    task.doubts += self._doubts(task)
                if not (source.spans or source.in_capitals):
                    continue
                words = task.unlinked(rank)
                if words and (_has(source, Kind.MARK) or placing.missing(source, words)):
                    to_link.append((task, rank, source))
                else:
                    task.results[rank] = placing.placed(source, words)
        for first in range(0, len(to_link), _ALIGNED_AT_ONCE):
            self._link_and_place(to_link[first : first + _ALIGNED_AT_ONCE])

    def _try_with_numbers_kept(self, tasks: list[Task]) -> None:
        """A model spells out a small number, but copies its stand-in. That of 1 would bring a plural with it."""
        attempts = []
        for task in tasks:
            text, spans = task.sentence
            lost = [
                Span(start, end, Kind.KEPT, text[start:end])
                for start, end in changed_numbers(text, task.texts[0]).lost
                if _SMALL_NUMBER.fullmatch(text, start, end) and not any(x.start < end and start < x.end for x in spans)
            ]
            if lost:
                sentence = Sentence(text, sorted(spans + lost, key=lambda span: span.start))
                attempts.append((task, replace(task, source=self._shown(sentence))))
        self._search([other for _, other in attempts if self._is_within_limit(other.source)])
        for task, other in attempts:
            if other.texts is not task.texts and not other.missing():
                task.adopt(other)

    def _doubts(self, task: Task) -> Iterator[str]:
        if self._tokenizer.unk_id in self._tokenizer.encode_one(task.source.text):
            unknown = "".join(self._tokenizer.unknown_text([task.source.text], "source")).replace("▁", "")
            yield f"the model cannot read {''.join(dict.fromkeys(unknown))!r:.60}, which is lost"
        if task.lost_letter:
            yield task.lost_letter
        if self._decode.plain:  # an answer need not have its prompt's numbers
            return
        stand_ins = {span[:2] for span in task.source.spans}
        if lost := [at for at in changed_numbers(task.source.text, task.texts[0]).lost if at not in stand_ins]:
            numbers = ", ".join(task.source.text[start:end][:30] for start, end in lost[:5])
            yield f"the model changed or left out {numbers}" + ", which was put back" * self._decode.keep_numbers
        if _has(task.source, Kind.KEPT) and task.missing():
            yield "a placeholder, link or term may be in the wrong place"

    def _link_and_place(self, work: list[tuple[Task, int, Shown]]) -> None:
        sources = self.encoded([task for task, _, _ in work])
        targets = [task.hypotheses[rank].ids[: self._engine.positions - 1] for task, rank, _ in work]
        frame = self._tokenizer.needed_frame()
        for (task, rank, source), ids, target, attention in zip(
            work, sources, targets, self._engine.attention(sources, targets), strict=True
        ):
            first = len(frame.source) + bool(task.tag)
            forced = len(frame.target) if tuple(target[: len(frame.target)]) == frame.target else 0
            own = attention[forced : len(target), first : len(ids)]
            words = alignment.linked_words(
                source.text, ids[first:], task.texts[rank], target[forced:], own, self._tokenizer
            )
            task.results[rank] = placing.placed(source, words)

    def _shown(self, sentence: Sentence, attempt: int = 0) -> Shown:
        return shown(sentence, self._tokenizer, self._language, self._decode.recase, attempt)

    def _is_within_limit(self, source: Shown) -> bool:
        return len(self._tokenizer.encode_one(source.text)) <= self._limit

    def encoded(self, tasks: list[Task]) -> list[Ids]:
        sentences = self._tokenizer.encode([f"{task.tag} {task.source.text}" for task in tasks])
        return [ids[: self._engine.positions - 1] for ids in sentences]

    def _search(self, tasks: list[Task]) -> None:
        """Equal sentences are searched once, unless each is to have a draw of its own."""
        if not tasks:
            return
        keys = [
            (tuple(ids), task.name * self._decode.sample) for task, ids in zip(tasks, self.encoded(tasks), strict=True)
        ]
        distinct = list(dict.fromkeys(keys))
        found = _searched(self._engine.search, distinct)
        texts = {key: [self._tokenizer.decode(one.ids) for one in found[key]] for key in distinct}
        notes = self._mend_lost_letters(found, texts)
        for task, key in zip(tasks, keys, strict=True):
            task.hypotheses, task.texts, task.lost_letter = found[key], list(texts[key]), notes.get(key, "")

    def _mend_lost_letters(self, found: dict[_Key, list[Hypothesis]], texts: dict[_Key, list[str]]) -> dict[_Key, str]:
        """The unknown token is a letter lost, as in T5's "tes-vous" for "Êtes-vous". Returns the doubts that remain."""
        places = [(key, rank) for key in found for rank, x in enumerate(found[key]) if self._tokenizer.unk_id in x.ids]
        lacks = "the model cannot write a character here"
        if self._decode.plain:
            return {key: f"{lacks}, and left it out" for key, rank in places if rank == 0}
        pairs, notes, unmended = [(list(key[0]), found[key][rank].ids) for key, rank in places], {}, []
        for (key, rank), result in zip(places, restored(pairs, self._engine, self._target_language), strict=True):
            texts[key][rank] = result.text if result else texts[key][rank]
            if rank == 0 and not (result and result.is_sure):
                notes[key] = f"{lacks}, so it was guessed" if result else f"{lacks}, and chose other words"
                unmended += [] if result else [key]
        for key, others in _searched(self._engine.search_without_unknown, unmended).items() if unmended else ():
            found[key], texts[key] = others, [self._tokenizer.decode(one.ids) for one in others]
        return notes


def _searched(search: Callable[..., Any], keys: list[_Key]) -> dict[_Key, list[Hypothesis]]:
    return dict(zip(keys, search([list(ids) for ids, _ in keys], [name for _, name in keys]), strict=True))


def _has(source: Shown, kind: Kind) -> bool:
    return any(span.kind == kind for span in source.spans)
