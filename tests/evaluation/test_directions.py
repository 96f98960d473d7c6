"""A model of several directions is scored in the one that is asked for."""

import json
import math
import shutil

import pytest
import sacrebleu

import attn_jax
from attn_jax.errors import UserError
from attn_jax.storage.run_folder import RunFolder
from tests.helpers import TINY, read_lines, write_lines

BACKWARDS = "--source-lang", "de", "--target-lang", "en"


@pytest.fixture(scope="module")
def both_ways(corpus, tmp_path_factory):
    run, path = tmp_path_factory.mktemp("both") / "run", corpus / "train"
    train = f"data.train=[{{path: {path}, tag: de}}, {{path: {path}, tag: en, reverse: true}}]"
    attn_jax.train("base", *TINY, train, "train.valid_every=20", run=run)
    return run


def pairs_of(translator, *words):
    test = attn_jax.evaluation_set(translator, *words)
    return [source.removeprefix(">>en<< ") for source in test.sources], test.references[0]


@pytest.mark.parametrize("name", ["test.2", "test"], ids=["its own", "swapped, as in a run of an earlier release"])
def test_eval_and_compare_take_the_held_out_set_of_the_direction(both_ways, cli, tmp_path, name):
    if name == "test":
        RunFolder(both_ways := shutil.copytree(both_ways, tmp_path / "run")).change_settings({"data.tasks": None})
    english = [line.removeprefix(">>de<< ") for line in read_lines(both_ways / f"{name}.en")]
    german = [f">>en<< {line.removeprefix('>>en<< ')}" for line in read_lines(both_ways / f"{name}.de")]
    translator = attn_jax.load(both_ways)
    translations, fit = translator.translate(german, source_lang="de"), translator.score(german, english)
    perplexity = math.exp(-sum(x.log_probability for x in fit) / sum(x.tokens for x in fit))

    for files in ([], ["--source", both_ways / f"{name}.de", "--reference", write_lines(tmp_path / "ref", english)]):
        assert cli("eval", both_ways, *BACKWARDS, *files, "--json", "s.json")[0] == 0
        scores = json.loads((tmp_path / "s.json").read_text())
        assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(translations, [english]).score)
        assert scores["perplexity"] == pytest.approx(perplexity)
    compared = attn_jax.compare([both_ways, tmp_path / "ref"], source_lang="de", target_lang="en")
    assert (compared.scorer.references, compared.translations[str(both_ways)]) == ([english], translations)


@pytest.mark.parametrize(
    "test",
    [
        {"source": "test.en", "target": "test.de"},
        {"path": "test", "tag": "de"},
        {"path": "test", "tag": "en", "reverse": True},
        [{"path": "test", "tag": "de"}, {"path": "test", "tag": "en", "reverse": True}],
        "bare.tsv",
    ],
)
def test_each_form_of_a_test_set_follows_the_direction(both_ways, corpus, tmp_path, monkeypatch, test):
    monkeypatch.chdir(shutil.copytree(corpus, tmp_path / "data"))
    english, german = read_lines("test.en"), read_lines("test.de")
    write_lines(tmp_path / "data/bare.tsv", map("\t".join, zip(english, german, strict=True)))
    RunFolder(run := shutil.copytree(both_ways, tmp_path / "run")).change_settings({"data.test": test})
    assert pairs_of(attn_jax.load(run, source_lang="de", target_lang="en")) == (german, english)
    assert pairs_of(attn_jax.load(run, source_lang="en", target_lang="de"))[1] == german


def test_a_direction_that_cannot_be_scored_is_refused(finished_run, tmp_path, corpus):
    with pytest.raises(UserError, match="does not translate from de into en"):
        attn_jax.compare([finished_run, corpus / "test.en"], source_lang="de", target_lang="en")
    with pytest.raises(UserError, match="Give --source-lang de"):
        pairs_of(attn_jax.load(finished_run), "data.source_lang=de", "data.target_lang=en")


def test_a_fine_tune_of_t5_is_given_the_languages_of_its_prompt(published, corpus, tmp_path):
    english, german = read_lines(corpus / "test.en"), read_lines(corpus / "test.de")
    write_lines(table := tmp_path / "t.tsv", map("\t".join, zip(german, english, strict=True)))
    words = f"train.init_from={published('t5')}", "data.source_lang=de", "data.target_lang=en"
    words += f"data.train={corpus}/valid", f"data.test={table}", "train.batch_tokens=256", "data.max_length=64"
    attn_jax.train("finetune", *words, "train.steps=1", run=tmp_path / "run")
    translator = attn_jax.load(tmp_path / "run")
    assert pairs_of(translator.towards("en", "de")) == (english, german)
    with pytest.raises(UserError, match="has no test set from en to fr"):
        pairs_of(translator.towards("en", "fr"))
    write_lines(table, ["fr\tde\ten", "Pluie.\tRegen.\tRain."])
    assert pairs_of(translator.towards("en", "fr")) == (["Rain."], ["Pluie."])
