"""Exact match, character error rate, and references that are blank."""

import functools
import json
import logging
import random

import pytest
import sacrebleu

from attn_jax.errors import UserError
from attn_jax.evaluation.scores import Scorer, bleu_by_length, paired_bootstrap, paired_bootstrap_of_fractions
from tests.helpers import write_lines

FOUND = ["A cat.", "The old man rides his bike down the road.", "Two girls play."]
WHOLE = ["A small grey cat walks over the roof.", FOUND[1], "Two girls play in the garden behind the house."]
PARTLY = ["", "The old man cycles down the road.", " "]


@functools.cache
def edits(a, b):
    if not (a and b):
        return len(a + b)
    return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))


@pytest.mark.parametrize("seed", range(5))
def test_exact_match_and_cer_follow_their_definitions(seed):
    dice = random.Random(seed)
    found, first, second = ([("".join(dice.choices("aAü", k=dice.randint(1, 4)))) for _ in range(60)] for _ in range(3))
    apart = [f" {line.replace('ü', 'u' + chr(0x308))}\r" for line in found]
    assert Scorer([first], "").percentages(apart) == pytest.approx(
        {
            "exact_match": 100 * sum(a == b for a, b in zip(found, first, strict=True)) / 60,
            "cer": 100 * sum(map(edits, found, first)) / sum(map(len, first)),
        }
    )
    either = sum(line in others for line, *others in zip(found, first, second, strict=True))
    assert Scorer([first, second], "").percentages(found)["exact_match"] == pytest.approx(100 * either / 60)


@pytest.mark.parametrize("references", [[WHOLE, PARTLY], [PARTLY, WHOLE]])
def test_a_blank_reference_counts_as_none(cli, tmp_path, references):
    files = [write_lines(tmp_path / f"ref{index}", lines) for index, lines in enumerate(references)]
    command = "score", "--hypothesis", write_lines(tmp_path / "hyp", FOUND), "--target-lang", "en", "--json", "s"
    status, _, log = cli(*command, "--reference", *files)
    scores, without = json.loads((tmp_path / "s").read_text()), [WHOLE, [x.strip() or None for x in PARTLY]]
    assert (status, "blank references: 2" in log) == (0, True)
    assert (
        scores["bleu"] == sacrebleu.corpus_bleu(FOUND, without).score < sacrebleu.corpus_bleu(FOUND, references).score
    )
    assert scores["chrf"] == sacrebleu.corpus_chrf(FOUND, without).score


def test_a_line_without_any_reference_is_not_scored(caplog):
    caplog.set_level(logging.INFO, "attn_jax")
    scorer, padded = Scorer([[*WHOLE, ""]], "en"), [*FOUND, "words that would make up for the short lines"]
    expected = Scorer([WHOLE], "en")
    assert "1 of 4 lines are not scored" in caplog.text
    assert scorer(padded) == expected(FOUND)
    assert scorer.percentages(padded) == expected.percentages(FOUND)
    assert paired_bootstrap(scorer, {"a": padded})[0]["bleu"] == expected.bleu(FOUND)
    assert bleu_by_length(scorer, ["a"] * 4, padded)[0]["bleu"] == expected.bleu(FOUND)
    with pytest.raises(UserError, match="all references are blank"):
        Scorer([["", " "]], "en")


def test_the_bootstrap_of_exact_match_has_the_binomial_interval_and_tells_luck_from_skill():
    wanted = list(map(str, range(400)))

    def right_on(lines):
        return [text if index in lines else "x" for index, text in enumerate(wanted)]

    systems = {"first": right_on(range(200)), "as good": right_on(range(100, 302)), "better": right_on(range(260))}
    first, as_good, better = paired_bootstrap_of_fractions(Scorer([wanted], ""), systems)
    assert first["exact_match_interval"] == pytest.approx(196 * (0.25 / 400) ** 0.5, rel=0.15)
    assert as_good["exact_match_p"] > 0.5 > 0.01 > better["exact_match_p"]
