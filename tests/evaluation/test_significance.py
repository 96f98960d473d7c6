import json

import numpy as np
import pytest
import sacrebleu

from attn_jax.evaluation.scores import Scorer, bleu_by_length, paired_bootstrap
from tests.helpers import write_lines

RNG = np.random.default_rng(0)
REFERENCES = [" ".join(f"w{word}" for word in RNG.integers(0, 500, RNG.integers(5, 20))) for _ in range(80)]


def noisy(share, seed):
    rng = np.random.default_rng(seed)
    return [" ".join("x" if rng.random() < share else word for word in line.split()) for line in REFERENCES]


def test_the_interval_is_that_of_resampling_the_sentences():
    found, rng = noisy(0.2, 0), np.random.default_rng(1)
    draws = (rng.integers(0, 80, 80) for _ in range(150))
    scores = [sacrebleu.corpus_bleu([found[i] for i in x], [[REFERENCES[i] for i in x]]).score for x in draws]
    [row] = paired_bootstrap(Scorer([REFERENCES], "de"), {"system": found})
    assert row["bleu_interval"] == pytest.approx(1.96 * np.std(scores), rel=0.2)


def test_bleu_by_length_shows_where_a_system_fails():
    found = [line if len(line.split()) < 16 else "x" for line in REFERENCES]
    groups = bleu_by_length(Scorer([REFERENCES], "de"), REFERENCES, found)
    assert sum(group["sentences"] for group in groups) == 80
    assert [round(groups[index]["bleu"]) for index in (0, -1)] == [100, 0]
    assert groups[-1]["from"] >= 16


def test_compare_tells_a_real_difference_from_chance_and_shows_the_largest(cli, tmp_path):
    better = noisy(0.3, 0)
    better[7:40] = REFERENCES[7:40]
    systems = {"base": noisy(0.3, 0), "better": better, "luck": noisy(0.3, 1), "same": noisy(0.3, 0)}
    for name, lines in (systems | {"ref": REFERENCES}).items():
        write_lines(tmp_path / name, lines)
    _, out, _ = cli(
        "compare", *systems, "--reference", "ref", "--target-lang", "de", "--json", "scores", "--examples", 1
    )
    rows = json.loads((tmp_path / "scores").read_text())["systems"]
    assert [row["bleu"] for row in rows] == [
        sacrebleu.corpus_bleu(lines, [REFERENCES]).score for lines in systems.values()
    ]
    assert [row["bleu_p"] < 0.05 for row in rows[1:]] == [True, False, False]
    worst = min(range(7, 40), key=lambda i: sacrebleu.sentence_chrf(systems["base"][i], [REFERENCES[i]]).score)
    assert f"line {worst + 1}: better has +" in out
