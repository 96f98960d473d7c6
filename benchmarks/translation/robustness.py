"""How a run's model copes with text as people send it. The inputs are made from the run's validation set."""

import argparse
import logging
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import attn_jax
from attn_jax.cli.process import keep_freed_memory, set_up_jax, split_the_cpu_in_two
from attn_jax.corpus.index import Pair, open_corpora, read_pairs
from attn_jax.evaluation.scores import Scorer
from benchmarks.harness import results

_WORD = re.compile(r"\w+(?:-\w+)*")
_COUNTS = re.compile(r"\b(?:two|three|four|five|six|seven|eight|nine|ten|several)\b", re.IGNORECASE)
_CLEAR_DICE, _GLOSSARY_DICE, _SHORTEST_WORD = 0.7, 0.3, 4

Row = dict[str, float]


class Trials:
    def __init__(self, folder: str, lines: int | None) -> None:
        self.translator = attn_jax.load(folder)
        valid = attn_jax.evaluation_set(self.translator, split="valid")
        data = valid.data
        self.sources, self.references = valid.sources[:lines], valid.references[0][:lines]
        self._language = data.target_lang or ""
        training = read_pairs(open_corpora(data, "train"))
        self._seen_numbers = {number for source, _ in training for number in re.findall(r"\d+", source)}
        self._dice = Dice([*training, *zip(self.sources, self.references, strict=True)])
        self.plain = self.translator.translate(self.sources)

    def as_it_is(self) -> Row:
        bare = self.translator.translate(self.sources, plain=True)
        engine = self.translator.engine
        searching, search = [], engine.search

        def timed(*arguments: Any, **options: Any) -> Any:
            began, found = time.perf_counter(), search(*arguments, **options)
            searching.append(time.perf_counter() - began)
            return found

        with mock.patch.object(engine, "search", timed):
            began = time.perf_counter()
            self.translator.translate(self.sources)
            share = 1 - sum(searching) / (time.perf_counter() - began)
        return {"BLEU": self._bleu(self.plain), "without handling": self._bleu(bare), "% of time": 100 * share}

    def three_sentences(self) -> Row:
        sources, references = _in_threes(self.sources), _in_threes(self.references)
        return {
            "BLEU": self._bleu(self.translator.translate(sources), references),
            "one a line": self._bleu(_in_threes(self.plain), references),
            "without handling": self._bleu(self.translator.translate(sources, plain=True), references),
        }

    def tags(self) -> Row:
        """A tag is right if it holds just the word's one clear translation, where the model writes that at all."""
        words = self._clear_words()
        sources = [_replaced(self.sources[line], word, f"<b>{word}</b>") for line, word, _ in words]
        found = self.translator.translate(sources)
        bare = [re.sub("</?b>", "", text) for text in found]
        right = [
            f"<b>{wanted}</b>" in text
            for (_, _, wanted), text, without in zip(words, found, bare, strict=True)
            if wanted in _WORD.findall(without)
        ]
        references = [self.references[line] for line, _, _ in words]
        return {
            "BLEU": self._bleu(bare, references),
            "untagged": self._bleu([self.plain[line] for line, _, _ in words], references),
            "% kept": _percent([re.findall("</?b>", text) == ["<b>", "</b>"] for text in found]),
            "% right": _percent(right),
            "judged": len(right),
            "lines": len(words),
        }

    def placeholders(self) -> Row:
        """A clear word becomes {name}. The best to hope for is the plain translation, with that word swapped too."""
        words = self._clear_words()
        found = self.translator.translate([_replaced(self.sources[line], word, "{name}") for line, word, _ in words])
        references = [_replaced(self.references[line], wanted, "Name") for line, _, wanted in words]
        return {
            "BLEU": self._bleu([text.replace("{name}", "Name") for text in found], references),
            "at best": self._bleu([_replaced(self.plain[at], wanted, "Name") for at, _, wanted in words], references),
            "% kept": _percent([text.count("{name}") == 1 for text in found]),
        }

    def glossary(self) -> Row:
        """A word's term is its likeliest partner among the words that all its sentences' references have."""
        common: dict[str, set[str]] = {}
        for source, reference in zip(self.sources, self.references, strict=True):
            for word in _long_words(source.lower()):
                common[word] = common.get(word, _long_words(reference)) & _long_words(reference)
        terms = {
            word: target for word in sorted(common) if (target := self._dice.best(word, common[word], _GLOSSARY_DICE))
        }
        found = self.translator.translate(self.sources, glossary=terms)
        wanted = [
            (line, terms[x]) for line, text in enumerate(self.sources) for x in _long_words(text.lower()) if x in terms
        ]
        return {
            "BLEU": self._bleu(found),
            "without": self._bleu(self.plain),
            "% used": _percent([term.lower() in found[line].lower() for line, term in wanted]),
            "% without": _percent([term.lower() in self.plain[line].lower() for line, term in wanted]),
            "terms": len(terms),
        }

    def capitals(self) -> Row:
        def without_case(lines: Sequence[str]) -> float:
            return self._bleu([text.casefold() for text in lines], [text.casefold() for text in self.references])

        sources = [text.upper() for text in self.sources]
        return {
            "BLEU": without_case(self.translator.translate(sources)),
            "as it is": without_case(self.plain),
            "without decode.recase": without_case(self.translator.translate(sources, recase=False)),
        }

    def title_case(self) -> Row:
        sources = [_WORD.sub(lambda word: word[0].capitalize(), text) for text in self.sources]
        return {"BLEU": self._bleu(self.translator.translate(sources)), "as it is": self._bleu(self.plain)}

    def numbers(self) -> Row:
        """Counts such as "two" become numbers of 2 to 6 digits that the training text lacks."""
        dice, sources, numbers = random.Random(0), [], []
        for text in filter(_COUNTS.search, self.sources * 3):
            while (number := str(dice.randrange(10, 10 ** dice.randint(2, 6)))) in self._seen_numbers:
                pass
            sources.append(_COUNTS.sub(number, text, count=1))
            numbers.append(number)
        found = self.translator.translate(sources)
        copied = [number in re.findall(r"\d+", text) for number, text in zip(numbers, found, strict=True)]
        return {"% copied": _percent(copied), "lines": len(sources)}

    def _clear_words(self) -> list[tuple[int, str, str]]:
        """For each line that has any, one word that stands once and has one clear translation, and that."""
        dice, chosen = random.Random(0), []
        for line, (source, reference) in enumerate(zip(self.sources, self.references, strict=True)):
            once = [
                word for word in sorted(_long_words(source)) if _WORD.findall(source.lower()).count(word.lower()) == 1
            ]
            partners = [(word, self._dice.best(word.lower(), _long_words(reference), _CLEAR_DICE)) for word in once]
            if clear := [(line, word, partner) for word, partner in partners if partner]:
                chosen.append(dice.choice(clear))
        return chosen

    def _bleu(self, lines: Sequence[str], references: Sequence[str] | None = None) -> float:
        return Scorer([references or self.references], self._language).bleu(lines)


class Dice:
    """How surely two words occur together, from the text alone, so that no model judges itself."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._sources: Counter[str] = Counter()
        self._targets: Counter[str] = Counter()
        self._both: Counter[tuple[str, str]] = Counter()
        for source, target in pairs:
            sources, targets = _long_words(source.lower()), _long_words(target.lower())
            self._sources.update(sources)
            self._targets.update(targets)
            self._both.update((one, other) for one in sources for other in targets)

    def best(self, word: str, among: set[str], least: float) -> str | None:
        def dice(target: str) -> float:
            return 2 * self._both[word, target.lower()] / (self._sources[word] + self._targets[target.lower()])

        return max((target for target in sorted(among) if dice(target) >= least), key=dice, default=None)


def _long_words(text: str) -> set[str]:
    return {word for word in _WORD.findall(text) if len(word) >= _SHORTEST_WORD}


def _replaced(text: str, word: str, by: str) -> str:
    return _WORD.sub(lambda found: by if found[0] == word else found[0], text)


def _in_threes(lines: Sequence[str]) -> list[str]:
    return [" ".join(lines[first : first + 3]) for first in range(0, len(lines), 3)]


def _percent(outcomes: Sequence[bool]) -> float:
    return 100 * sum(outcomes) / max(1, len(outcomes))


_TRIALS = ("as_it_is", "three_sentences", "tags", "placeholders", "glossary", "capitals", "title_case", "numbers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder, with English sources")
    parser.add_argument("--only", nargs="+", choices=_TRIALS, default=_TRIALS)
    parser.add_argument("--lines", type=int, metavar="N", help="use only the first N")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments, rows = parser.parse_args(), {}
    keep_freed_memory()
    set_up_jax()
    split_the_cpu_in_two()
    logging.getLogger("attn_jax").setLevel(logging.ERROR)
    try:
        trials = Trials(arguments.run, arguments.lines)
    except attn_jax.UserError as error:
        parser.exit(2, f"error: {error}\n")
    for name in arguments.only:
        rows[name] = getattr(trials, name)()
        print(
            f"{name:<18}" + ", ".join(f"{label} {round(value, 2)}" for label, value in rows[name].items()), flush=True
        )
    results.write_json({"sentences": len(trials.sources), "results": rows}, arguments.json)


if __name__ == "__main__":
    main()
