"""Takes single sentences through a model: it searches, retries, and restores the spans that the model did not see."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from attn_jax.config.schema import Config, DecodeConfig
from attn_jax.corpus.own_settings import own_direction
from attn_jax.text.languages import display_width, shortest_code
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.text.truncation import encode_within, prompt_limit
from attn_jax.translation.engines.engine import Engine, Hypothesis, Ids
from attn_jax.translation.sentences import alignment, placing
from attn_jax.translation.sentences.lost_letters import restore_letters
from attn_jax.translation.sentences.numbers import CODE, changed_numbers
from attn_jax.translation.sentences.spans import Kind, Span, overlaid, without_spans
from attn_jax.translation.sentences.splitting import Sentence
from attn_jax.translation.sentences.words import ATTEMPTS, WORD, ModelInput, is_a_common_word, model_input

TRUNCATED = "the prompt was truncated"
_A_COPY = "is a copy of its source"
_SMALL_NUMBER = re.compile("[2-9]|1[0-2]")  # not 1, whose stand-in would make its noun plural
_REPEAT = re.compile(r"(.{2,60}?)\1{2,}|(.{20,120}?)\2")
_SHORTEST_REPEAT = 12  # characters, in all
_MOST_GROWTH, _MOST_ADDED = 2, 16  # from a text to its translation or back: a factor, and characters more
_ALIGNED_AT_ONCE = 1024
_MAX_TOKEN_CHARACTERS = 32

_Key = tuple[tuple[int, ...], str]  # a source's ids, and its name if it is to have a draw of its own


@dataclass
class _Output:
    """What one search found. Equal sentences share one."""

    hypotheses: list[Hypothesis]
    texts: list[str]  # of the hypotheses
    read_unknown: bool = False  # whether the source had the unknown token
    lost_letter: str = ""  # what became of the unknown token, if the best had one


@dataclass(eq=False)
class Task:
    sentence: Sentence
    tag: str
    name: str
    source: ModelInput
    output: _Output = field(default_factory=lambda: _Output([], []))
    results: dict[int, placing.Placed] = field(default_factory=dict)  # by rank, where something was put back
    failure: str = ""  # if the best is cut off, stuck, made up or a copy
    is_reworded: bool = False
    is_truncated: bool = False

    def text(self, rank: int, guard: placing.Guard = placing.Guard.NONE) -> str:
        if rank == 0 and _A_COPY in self.failure and not self.sentence.spans:
            return self.sentence.text  # in its own case
        if rank not in self.results and not guard:
            return self.output.texts[rank]
        result = self.results.get(rank) or placing.Placed(self.unlinked(rank), [], {})
        return result.text(guard) or self.sentence.text

    def unlinked(self, rank: int) -> list[alignment.Word]:
        return alignment.unlinked_words(self.output.texts[rank], len(WORD.findall(self.source.text)))

    def missing(self) -> int:
        return placing.count_missing(self.source, self.unlinked(0))

    def lacks_a_stand_in(self) -> bool:
        return any(span.kind == Kind.KEPT for span in self.source.spans) and self.missing() > 0


class Worker:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, config: Config, n: int) -> None:
        """`tokenizer` is set to the direction in `config`, and `n` is the number of outputs for each sentence."""
        self._engine, self._tokenizer, self._decode, self._n = engine, tokenizer, config.decode, n
        self.language, self.target_language = map(shortest_code, own_direction(config.data))
        self.limit = longest_sentence(config, engine.positions - len(tokenizer.needed_frame().source))
        self.prompt_limit = prompt_limit_of(config, engine.positions)
        is_translation = config.data.is_translation is not False and self.language != self.target_language
        self._is_translating = is_translation and not config.decode.plain
        self.may_retry = not (config.decode.sample or config.decode.split_sentences is False)  # a failed sentence

    def task(self, sentence: Sentence, tag: str, name: str) -> Task:
        return Task(sentence, tag, name, self._input(sentence))

    def fits(self, sentence: Sentence) -> bool:
        if not sentence.spans and len(sentence.text) > self.limit * _MAX_TOKEN_CHARACTERS:
            return False
        return self._is_within_limit(self._input(sentence))

    def search(self, tasks: list[Task]) -> None:
        """Searches each task. If the model did not copy each stand-in once, it gets others, and the best try wins."""
        self._search(tasks)
        failed = [task for task in tasks if task.lacks_a_stand_in()]
        inputs = [(task, self._input(task.sentence, attempt)) for task in failed for attempt in range(1, ATTEMPTS)]
        for task, retry in self._retry(inputs):
            if retry.missing() < task.missing():
                task.source, task.output = retry.source, retry.output
        for task, retry in self._retry(self._with_lost_numbers_masked(tasks)) if self._decode.keep_numbers else ():
            if not retry.missing():
                task.source, task.output = retry.source, retry.output
        for task in tasks:
            task.failure = self._failure(task)
        for ending in ("", ".") if self._is_translating and self.may_retry else ():
            self._retry_reworded([task for task in tasks if task.failure], ending)

    def _retry_reworded(self, tasks: list[Task], ending: str) -> None:
        """Searches again with a capital and this ending, as a model that knows sentences may fail on a fragment."""
        inputs = []
        for task in tasks:
            bare = task.source.text.removesuffix(".")
            if bare[-1:].isalnum() and (text := bare[0].upper()[0] + bare[1:] + ending) != task.source.text:
                inputs.append((task, task.source._replace(text=text)))
        for task, retry in self._retry(inputs):
            is_a_copy = _words(retry.output.texts[0]) == _words(task.source.text)  # which is better than an invention
            if (is_a_copy or not self._failure(retry)) and retry.missing() <= task.missing():
                stop = "." * without_spans(task.sentence.text).rstrip().endswith(".")
                task.output = replace(retry.output, texts=[x.removesuffix(".") + stop for x in retry.output.texts])
                task.source, task.is_reworded = retry.source, True
                task.failure = f"the translation {_A_COPY}" * is_a_copy

    def _failure(self, task: Task) -> str:
        source, text = task.source.text, task.output.texts[0]
        faults = [] if task.output.hypotheses[0].has_ended else ["reached the length limit, and is cut off"]
        if (stuck_on := repeated(text)) and not repeated(source):
            faults.append(f"repeats itself: {stuck_on!r:.60}")
        if self._is_translating and not faults:
            words, widths = _words(source), (display_width(source), display_width(text))
            if max(widths) > _MOST_GROWTH * min(widths) + _MOST_ADDED:
                faults.append(f"is far {'longer' if widths[1] > widths[0] else 'shorter'} than its source")
            elif words == _words(text):
                kept = {span.expected.lower() for span in task.source.spans}
                if sum(is_a_common_word(word, self._tokenizer) for word in set(words) - kept) > 1:
                    faults.append(_A_COPY)
        return f"the {'answer' if self._decode.plain else 'translation'} {'; it '.join(faults)}" if faults else ""

    def restore_spans(self, tasks: list[Task]) -> None:
        """Puts the spans into each translation. Words are aligned only if need be, as that takes another pass."""
        to_link: list[tuple[Task, int, ModelInput]] = []
        for task in tasks:
            for rank, text in enumerate(task.output.texts):
                source = placing.with_lost_numbers(task.source, text) if self._decode.keep_numbers else task.source
                if not (source.spans or source.in_capitals or source.wraps):
                    continue
                words, has_marks = task.unlinked(rank), any(span.kind == Kind.MARK for span in source.spans)
                if words and (has_marks or placing.count_missing(source, words)):
                    to_link.append((task, rank, source))
                else:
                    task.results[rank] = placing.place_spans(source, words)
        for first in range(0, len(to_link), _ALIGNED_AT_ONCE):
            self._link_and_place(to_link[first : first + _ALIGNED_AT_ONCE])

    def _retry(self, inputs: Iterable[tuple[Task, ModelInput]]) -> list[tuple[Task, Task]]:
        """Searches again with each other input that fits the model. Returns each task with its retry."""
        retries = [(task, replace(task, source=source)) for task, source in inputs if self._is_within_limit(source)]
        self._search([retry for _, retry in retries])
        return retries

    def _with_lost_numbers_masked(self, tasks: list[Task]) -> Iterator[tuple[Task, ModelInput]]:
        """Yields inputs with stand-ins for the codes that the model broke and the numbers that it spelled out."""
        for task in tasks:
            text, spans = task.sentence
            lost = [
                Span(start, end, Kind.KEPT, text[start:end])
                for start, end in changed_numbers(text, task.output.texts[0]).lost
                if (_SMALL_NUMBER.fullmatch(text, start, end) or CODE.fullmatch(text, start, end))
                and not any(x.start < end and start < x.end for x in spans)
            ]
            if lost:
                yield task, self._input(Sentence(text, overlaid(spans, lost)))

    def doubts(self, task: Task) -> Iterator[str]:
        """Yields the reasons for a person to check the best translation."""
        if task.failure:
            yield task.failure
        elif task.is_reworded and len(_words(task.source.text)) == 1:
            yield "the translation is a second guess at a word on which the model failed"
        if task.output.read_unknown:
            pieces = self._tokenizer.unknown_text([self._tokenizer.in_template(task.source.text)], "source")
            if unknown := "".join(pieces).replace("▁", ""):
                yield f"the model cannot read {''.join(dict.fromkeys(unknown))!r:.60}, which is lost"
        if task.output.lost_letter:
            yield task.output.lost_letter
        if self._decode.plain:  # an answer need not have its prompt's numbers
            return
        stand_ins = {span[:2] for span in task.source.spans}
        if lost := [at for at in changed_numbers(task.source.text, task.output.texts[0]).lost if at not in stand_ins]:
            numbers = ", ".join(task.source.text[start:end][:30] for start, end in lost[:5])
            yield f"the model changed or left out {numbers}" + ", which was put back" * self._decode.keep_numbers
        if task.lacks_a_stand_in():
            yield "a placeholder, link or term may be in the wrong place"

    def _link_and_place(self, work: list[tuple[Task, int, ModelInput]]) -> None:
        sources = self.encoded([task for task, _, _ in work])
        targets = [task.output.hypotheses[rank].ids[: self._engine.positions - 1] for task, rank, _ in work]
        frame, attentions = self._tokenizer.needed_frame(), self._engine.attention(self._decode, sources, targets)
        for (task, rank, source), ids, target, attention in zip(work, sources, targets, attentions, strict=True):
            first = len(frame.source) + bool(task.tag)
            forced = len(frame.target) if tuple(target[: len(frame.target)]) == frame.target else 0
            own = attention[forced : len(target), first : len(ids)]
            words = alignment.linked_words(
                source.text, ids[first:], task.output.texts[rank], target[forced:], own, self._tokenizer
            )
            task.results[rank] = placing.place_spans(source, words)

    def _input(self, sentence: Sentence, attempt: int = 0) -> ModelInput:
        return model_input(sentence, self._tokenizer, self.language, self._decode.recase, attempt)

    def _is_within_limit(self, source: ModelInput) -> bool:
        return len(self._tokenizer.encode_one(source.text)) <= self.limit

    def encoded(self, tasks: list[Task]) -> list[Ids]:
        if self.prompt_limit:
            sentences, too_long = encode_within(
                self._tokenizer, [x.source.text for x in tasks], "source", self.prompt_limit
            )
            for index in too_long:
                tasks[index].is_truncated = True
            return sentences
        sentences = self._tokenizer.encode([f"{task.tag} {task.source.text}" for task in tasks])
        return [ids[: self._engine.positions - 1] for ids in sentences]

    def _search(self, tasks: list[Task]) -> None:
        """Sets each task's output. Equal sentences are searched once, unless each is to be sampled on its own."""
        sources = self.encoded(tasks) if tasks else []
        keys = [(tuple(ids), task.name * self._decode.sample) for task, ids in zip(tasks, sources, strict=True)]
        outputs = self._outputs(self._decode, list(dict.fromkeys(keys)))
        self._mend_lost_letters(outputs)
        for task, key in zip(tasks, keys, strict=True):
            task.output = outputs[key]

    def _outputs(self, decode: DecodeConfig, keys: list[_Key]) -> dict[_Key, _Output]:
        sources, names = [list(ids) for ids, _ in keys], [name for _, name in keys]
        found = self._engine.search(decode, self._n, sources, names, self._tokenizer.forced_ids()) if keys else []
        return {
            key: _Output(ranked, [self._text(one.ids) for one in ranked], self._tokenizer.unk_id in key[0])
            for key, ranked in zip(keys, found, strict=True)
        }

    def _text(self, ids: Ids) -> str:
        """An answer keeps its line breaks. One in a sentence's translation would break the file around it."""
        text = self._tokenizer.decode(ids)
        return text if self.prompt_limit else " ".join(text.splitlines())

    def _mend_lost_letters(self, outputs: dict[_Key, _Output]) -> None:
        """Restores letters that became the unknown token, as in T5's "tes-vous" for "Êtes-vous", or searches again."""
        unknown, lacks, unmended = self._tokenizer.unk_id, "the model cannot write a character here", []
        places = [(key, at) for key in outputs for at, x in enumerate(outputs[key].hypotheses) if unknown in x.ids]
        pairs = [(list(key[0]), outputs[key].hypotheses[rank].ids) for key, rank in places]
        if self._decode.plain:
            for key in (key for key, rank in places if rank == 0):
                outputs[key].lost_letter = f"{lacks}, and left it out"
            return
        results = restore_letters(pairs, self._engine, self._tokenizer, self.target_language)
        for (key, rank), result in zip(places, results, strict=True):
            if result:
                outputs[key].texts[rank] = result.text
                if rank == 0 and not result.is_sure:
                    outputs[key].lost_letter = f"{lacks}, so it was guessed"
            elif rank == 0:
                unmended.append(key)
        for key, output in self._outputs(replace(self._decode, ban_unknown=True), unmended).items():
            outputs[key] = replace(output, lost_letter=f"{lacks}, and chose other words")


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def repeated(text: str) -> str | None:
    """Returns the phrase that `text` says again and again, as a search that is stuck does, or None."""
    for found in _REPEAT.finditer(re.sub(r"\W+", " ", text.lower()) + " "):
        if len(found[0]) >= _SHORTEST_REPEAT and any(map(str.isalpha, found[0])):
            return (found[1] or found[2]).strip()
    return None


def prompt_limit_of(config: Config, positions: int) -> int | None:
    """Returns the number of tokens to which a source is truncated. It is None in translation, which loses no text."""
    return min(prompt_limit(config), positions) if config.data.is_translation is False and config.decode.plain else None


def longest_sentence(config: Config, positions: int) -> int:
    """Returns the most tokens that a sentence may have before it is split, without a language tag or EOS."""
    return min(config.decode.split_above or config.data.max_length - 1, positions - 1)
