"""Which pairs training gets, and what it says of the others."""

import dataclasses
import json
import random

import pytest

from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.corpus.selection import select
from attn_jax.errors import UserError
from tests.helpers import write_lines

FLAWED = [
    "en\tde",
    "A good pair.\tEin gutes Paar.",
    " \tLeer.",
    "Hi\t" + "Hallo " * 30,
    "a GOOD  pair.\tEin gutes Paar.",
    "Berlin\tberlin",
    "A leak.\tEin Leck.",
    "A\tstray\ttab.",
    "so " * 70 + "\t" + "ja " * 70,
    "Another.\tNoch eins.",
]
LANGUAGES = "--source-lang", "en", "--target-lang", "de"


@pytest.fixture
def flawed(tmp_path):
    write_lines(tmp_path / "test.tsv", ["Something else.\tein leck."])
    return write_lines(tmp_path / "flawed.tsv", FLAWED), *LANGUAGES, "data.test=test.tsv", "data.max_length=60"


def test_the_report_counts_each_reason_with_its_lines(cli, flawed):
    status, out, _ = cli("corpus", *flawed)
    assert status == 0
    for line in (
        "9 pairs read, 3 kept, 6 dropped",
        "dropped: 1 with an empty side (line 3)",
        "dropped: 1 with a length ratio above data.max_ratio=9 (line 4)",
        "kept: 1 repeating an earlier pair (line 5); data.drop_duplicates=true",
        "dropped: 1 with a copy of the source as the target (line 6)",
        "dropped: 1 standing in the validation or test set (line 7)",
        "a broken or extra cell (line 8)",
        "dropped: 1 longer than data.max_length=60 tokens (line 9)",
        "source  A good pair.\ntarget  Ein gutes Paar.",
        "1 to 4 ",
    ):
        assert line in out
    assert "warning: most of" in out


def test_the_options_keep_or_drop_the_rest(cli, flawed):
    _, out, log = cli(
        "corpus", *flawed, "--pairs", "data.drop_duplicates=true", "data.drop_copies=false", "data.drop_overlap=false"
    )
    assert [json.loads(line)["source"] for line in out.splitlines()] == [
        "A good pair.",
        "Berlin",
        "A leak.",
        "Another.",
    ]
    assert "kept: 1 standing in the validation or test set (line 7)" in log


def test_a_corpus_with_nothing_left_is_refused_with_the_reasons(tmp_path):
    for language, lines in (("en", ["a", ""]), ("de", ["", "b"])):
        write_lines(tmp_path / f"a.{language}", lines)
    with pytest.raises(UserError, match=r"no pair is left .* 2 with an empty side \(lines 1, 2\)"):
        select(DataConfig(source_lang="en", target_lang="de", train=str(tmp_path / "a")))


@pytest.mark.parametrize("seed", range(5))
def test_held_out_sets_follow_the_seed_and_share_no_sentence_with_training(tmp_path, seed):
    rng = random.Random(seed)
    pairs = [
        (f"{rng.choice(['Source', 'SOURCE'])} {rng.randrange(600)}.", f"Ziel {rng.randrange(2000)}.")
        for _ in range(1500)
    ]
    config = DataConfig(
        source_lang="en",
        target_lang="de",
        train=str(write_lines(tmp_path / "a.tsv", map("\t".join, pairs))),
        hold_out=15,
        seed=seed,
    )
    text = select(config)
    sets = {"train": list(text.pairs(text.kept)), **text.held_out_pairs()}

    sentences = {name: {side.lower() for pair in members for side in pair} for name, members in sets.items()}
    assert len({source.lower() for source, _ in sets["valid"] + sets["test"]}) == 30 == 2 * len(sets["test"])
    held = sentences["valid"] | sentences["test"]
    assert sets["train"] == [pair for pair in pairs if not held & {side.lower() for side in pair}]
    assert {*sets["valid"], *sets["test"]} < set(pairs)
    assert select(dataclasses.replace(config, seed=seed + 1)).held_out != text.held_out
    assert set(text.sample(10**6)) == set(sets["train"])  # the tokenizer does not see them either


INTRUDERS = [
    "Pemerintah harus segera mengambil tindakan untuk mengurangi kemiskinan di daerah pedesaan.\tSie muss nun handeln.",
    "The children were playing.\tLes enfants jouaient dans le jardin pendant que leurs parents préparaient le dîner.",
]
INNOCENT = ["Paris, Madrid, Rome\tParis, Madrid, Rom", "OK\tOK!", "José Saramago wrote it.\tJosé Saramago schrieb es."]


@pytest.fixture
def mixed(corpus, tmp_path):
    english, german = ((corpus / f"train.{side}").read_text().splitlines()[:40] for side in ("en", "de"))
    lines = ["en\tde", *INTRUDERS, *INNOCENT, *map("\t".join, zip(english, german, strict=True))]
    return write_lines(tmp_path / "mixed.tsv", lines)


def test_pairs_in_another_language_are_dropped_unless_they_are_to_stay(cli, mixed):
    words = "corpus", mixed, *LANGUAGES, "data.hold_out=0"
    assert "45 pairs read, 45 kept" in cli(*words, "data.drop_wrong_language=false")[1]
    out = cli(*words)[1]
    assert "43 kept" in out
    assert "dropped: 2 with a side in another language (lines 2, 3)" in out


def test_each_side_is_held_to_its_own_language_when_reversed_and_tagged(mixed):
    train = CorpusConfig(path=str(mixed), reverse=True, tag="en")
    config = DataConfig(source_lang="en", target_lang="de", train=train, hold_out=0, drop_wrong_language=True)
    assert list(select(config).kept) == [False, False] + [True] * 43


def test_a_language_that_the_identifier_lacks_loses_no_pairs(mixed, caplog):
    caplog.set_level("INFO", "attn_jax")
    train = CorpusConfig(path=str(mixed), source_column="1", target_column="2", header=True)
    config = DataConfig(source_lang="en", target_lang="tlh", train=train, hold_out=0, drop_wrong_language=True)
    assert list(select(config).kept) == [False] + [True] * 44
    assert "not recognised as tlh, so it is not checked" in caplog.text
