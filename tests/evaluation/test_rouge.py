import gzip
import json
import random
from collections import Counter
from itertools import combinations

import pytest
from rouge_score.rouge_scorer import RougeScorer

import attn_jax
from tests.helpers import write_lines

KEYS = "rouge1", "rouge2", "rougeL"


def rouge(*arguments):
    scores = attn_jax.score(*arguments, metrics=["rouge"])
    return [scores[key] for key in KEYS]


def by_definition(found, wanted):
    def f1(shared, size):
        return 200 * shared / (len(found) + len(wanted) + 2 - 2 * size) if shared else 0

    def runs(words, size):
        return Counter(tuple(words[at : at + size]) for at in range(len(words) + 1 - size))

    longest = max(n for n in range(len(found) + 1) if set(combinations(found, n)) & set(combinations(wanted, n)))
    return [*(f1((runs(found, size) & runs(wanted, size)).total(), size) for size in (1, 2)), f1(longest, 1)]


@pytest.mark.parametrize(
    ("words", "space"),
    [
        ("кот пёс дом лес", " "),
        ("猫 犬 の ネ", ""),
        ("कि की कु के", " "),  # which differ only in their vowel signs
        ("ก่ ก้ ข ค", ""),
        ("قطة كلب بيت ٣", ", "),
        ("Bär Bar Bør 고양이", " "),
    ],
)
def test_rouge_follows_its_definition_in_any_script(words, space):
    dice = random.Random(0)
    for _ in range(20):
        found, wanted = (dice.choices(words.split(), k=dice.randint(1, 7)) for _ in range(2))
        assert rouge([space.join(found).upper()], [space.join(wanted)]) == pytest.approx(by_definition(found, wanted))


def test_turkish_capitals_keep_their_dots():
    found, wanted = ["\u0130stanbul I\u015f\u0131k sik"], ["istanbul \u0131\u015f\u0131k s\u0131k"]
    assert attn_jax.score(found, wanted, target_lang="tr", metrics=["rouge"])["rouge1"] == pytest.approx(200 / 3)


def test_english_gets_the_librarys_own_scores_against_the_nearest_reference():
    dice, theirs = random.Random(0), RougeScorer(KEYS, use_stemmer=True)
    words = ["runs", "Running", "dog's", "dogs,", "#Person1#", "3.5", "was", "a_b", "\n"]
    lines = [[" ".join(dice.choices(words, k=9)) for _ in range(30)] for _ in range(3)]
    each = [theirs.score_multi(wanted, found) for found, *wanted in zip(*lines, strict=True)]
    assert rouge(lines[0], lines[1:]) == pytest.approx([100 * sum(x[key].fmeasure for x in each) / 30 for key in KEYS])


def test_only_english_is_stemmed_and_a_blank_reference_does_not_count():
    assert rouge(["Autos", "x"], ["Auto", ""])[0] == 100
    assert rouge(["Autos", "x"], ["Auto", ""], "de")[0] == 0


def test_score_and_compare_read_what_generate_wrote(cli, tmp_path):
    for name, answer in (("good", "the dog runs home"), ("poor", "a dog")):
        write_lines(tmp_path / f"{name}.jsonl", [json.dumps({"target": "the dog runs home", "output": answer})] * 30)
    status, out, _ = cli("score", "--hypothesis", "poor.jsonl", "--reference", "poor.jsonl", "--metric", "rouge")
    assert (status, "ROUGE-1     33.33" in out) == (0, True)
    words = "poor.jsonl", "good.jsonl", "--reference", "good.jsonl", "--metric", "rouge", "--json", "c.json"
    assert "ROUGE-L" in cli("compare", *words)[1]
    poor, good = json.loads((tmp_path / "c.json").read_text())["systems"]
    assert (round(poor["rouge1"], 2), good["rouge2"], good["rougeL_p"] < 0.01) == (33.33, 100, True)


def test_the_published_scores_of_dialogsums_baseline(real_data):
    with gzip.open(real_data / "summaries/dialogsum.test.jsonl.gz", "rt", encoding="utf-8") as file:
        wanted = [json.loads(line)["summary1"] for line in file]
    found = (real_data / "summaries/dialogsum.test.bart-large.txt").read_text("utf-8").split("\n")
    assert rouge(found, wanted) == pytest.approx([45.95, 21.36, 38.72], abs=0.05)
