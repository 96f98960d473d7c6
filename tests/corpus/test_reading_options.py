"""A column, header, delimiter or sheet is honoured or refused, and never dropped."""

import json

import pytest

import attn_jax
from attn_jax.batches import training_data
from attn_jax.errors import UserError
from tests.corpus.test_formats import as_tmx, as_xlsx
from tests.helpers import write_lines

LANGUAGES = "data.source_lang=en", "data.target_lang=de"
TEXTS = {"en": "Rain.", "de": "Regen.", "fr": "Pluie."}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.setattr("attn_jax.corpus.tfds.exported", lambda *_: pytest.fail("this would download WMT"))
    for language, text in TEXTS.items():
        write_lines(tmp_path / f"a.{language}", [text])
    write_lines(tmp_path / "a.csv", map(",".join, [TEXTS, TEXTS.values()]))
    write_lines(tmp_path / "a.txt", map("|".join, [TEXTS, TEXTS.values()]))
    write_lines(tmp_path / "a.jsonl", [json.dumps(TEXTS)])
    (tmp_path / "a.tmx").write_bytes(as_tmx([TEXTS]))
    (tmp_path / "a.xlsx").write_bytes(as_xlsx([list(TEXTS), list(TEXTS.values())]))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "--target-column", "fr"], "data.train: the target column fr cannot be chosen in a.en and a.de"),
        (["a.en", "a.csv", "--source-column", "2"], "the source column 2 cannot be chosen"),
        (["a", "--header"], "no header in a.en and a.de"),
        (["a.csv", "--sheet", "Words"], "no sheet in a.csv"),
        (["a.xlsx", "--delimiter", ";"], "no delimiter in a.xlsx"),
        (["a.jsonl", "--header"], "no header in a.jsonl"),
        (["a.tmx", "--sheet", "Words"], "no sheet in a.tmx"),
        (["data.train={dataset: multi30k, split: train, target_column: fr}"], "column fr cannot be chosen"),
        (["data.train={tfds: wmt14_translate/de-en, split: test, target_column: fr}"], "column fr cannot be chosen"),
        (["a.csv", "data.valid={path: a, delimiter: ';'}"], "data.valid: there is no delimiter"),
        (["data.train=a.csv", "--target-column", "fr"], "--target-column needs a FILE"),
    ],
)
def test_an_option_without_a_use_is_refused(cli, words, message):
    status, _, log = cli("corpus", *words, *LANGUAGES)
    assert (status, message in log) == (2, True), log


@pytest.mark.parametrize("words", ["a.en a.csv --header", "a.txt --delimiter |", "a.xlsx --sheet Sheet1", "a.tmx"])
def test_one_with_a_use_is_honoured(cli, words):
    out = cli("corpus", *words.split(), "--target-column", "fr", *LANGUAGES, "--pairs")[1]
    assert json.loads(out) == {"source": "Rain.", "target": "Pluie."}


@pytest.mark.parametrize(
    "words",
    [
        ["score", "--hypothesis", "a.de", "--reference", "a.de", "--target-column", "fr"],
        ["eval", "RUN", "--source", "a.en", "--reference", "a.de", "--target-column", "fr"],
        ["eval", "RUN", "--target-column", "fr"],
        ["eval", "RUN", "data.test={path: a, target_column: fr}"],
        ["translate", "RUN", "--input", "a.en", "--format", "lines", "--column", "fr"],
    ],
)
def test_other_commands_drop_no_column_either(cli, finished_run, words):
    status, _, log = cli(*(finished_run if word == "RUN" else word for word in words))
    assert (status, "column" in log.splitlines()[-1]) == (2, True), log


def test_a_run_that_began_with_such_an_option_resumes_and_is_scored(run_with, corpus, run, monkeypatch, caplog):
    words = [f"data.{split}={{path: {corpus / split}, sheet: Words}}" for split in ("train", "test")]
    with pytest.raises(UserError, match="no sheet"):
        run_with(*words, "data.valid=null", "train.steps=1")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(training_data, "check_reading_options", lambda *_: None)
        run_with(*words, "data.valid=null", "train.steps=1")
    assert run_with(*words, "data.valid=null", "train.steps=2")
    assert "goes on with the text that it began with" in caplog.text
    assert len(attn_jax.evaluation_set(attn_jax.load(run)).sources) == 13
