"""What the rules for real text cost and keep, with one model on one test set.

python -m benchmarks.translation.rules MODEL --source F --reference F --target-lang de
"""

import argparse
import random
import re
import time
from pathlib import Path
from typing import Any

import sacrebleu

import attn_jax
from attn_jax.config.schema import SENTENCE_RULES
from attn_jax.corpus.formats import read_columns
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.text.archives import File
from attn_jax.translation.sentences.numbers import changed_numbers

_LONG_WORD = re.compile(r"(?<= )[A-Za-z]{4,}(?= )")
_AT_ONCE = 500


def with_a_word_replaced(lines: list[str], form: str) -> list[str]:
    dice, changed = random.Random(0), []
    for line in lines:
        word = dice.choice(list(_LONG_WORD.finditer(line)) or list(re.finditer(r"\S+", line)))
        changed.append(line[: word.start()] + form.replace("@", word[0]) + line[word.end() :])
    return changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("--source", "--reference", "--target-lang"):
        parser.add_argument(name, required=True)
    parser.add_argument("--every", type=int, default=1, help="take every n-th line")
    given = parser.parse_args()
    translator = attn_jax.load(given.model, "runtime.engine=auto", target_lang=given.target_lang)
    request = Request((Side("source", None), Side("target", None)))
    columns = read_columns([File(Path(given.source)), File(Path(given.reference))], request)
    sources, references = (column[:: given.every] for column in columns)

    rules_off = dict.fromkeys(SENTENCE_RULES, False)
    cases: dict[str, tuple[list[str], Any]] = {
        "without the rules": (sources, rules_off),
        "with them": (sources, {}),
        "a pair of tags in each": (with_a_word_replaced(sources, "<b>@</b>"), {}),
        "a placeholder in each": (with_a_word_replaced(sources, "{name}"), {}),
    }
    found: dict[str, list[str]] = {name: [] for name in cases}
    seconds = dict.fromkeys(cases, 0.0)
    for first in range(0, len(sources), _AT_ONCE):  # in turns, so that a busy machine slows all alike
        for name, (lines, settings) in cases.items():
            start = time.perf_counter()
            ranked = translator.n_best(lines[first : first + _AT_ONCE], 1, first_line=None, **settings)
            seconds[name] += time.perf_counter() - start
            found[name] += [best.text for [best] in ranked]

    print("| Input | BLEU | Time | Lines that lose a number | Lines that lose a tag or a placeholder |")
    for name, (lines, _) in cases.items():
        pairs = list(zip(lines, found[name], strict=True))
        bleu = sacrebleu.corpus_bleu([re.sub("</?b>", "", text) for text in found[name]], [references]).score
        numbers = sum(bool(changed_numbers(*pair).lost) for pair in pairs)
        markup = sum(re.findall(r"</?b>|\{name\}", a) != re.findall(r"</?b>|\{name\}", b) for a, b in pairs)
        print(f"| {name} | {bleu:.2f} | {seconds[name] / seconds['without the rules']:.2f} | {numbers} | {markup} |")
    print(f"{len(sources):,} lines, {seconds['without the rules']:.0f} s without the rules")


if __name__ == "__main__":
    main()
