"""A key can be renamed or removed, and what was stored with it still opens."""

import json
import shutil

import pytest

import attn_jax
from attn_jax.errors import UserError
from attn_jax.storage import migrations
from attn_jax.storage.run_folder import RunFolder
from tests.helpers import ROOT


def test_runs_and_models_open_and_resume_after_keys_are_renamed_and_removed(copied_run, run_with, monkeypatch):
    expected = RunFolder(copied_run).read()
    for path in (copied_run / "run.json", copied_run / "model/model.json"):  # as if an earlier release had written them
        text = path.read_text().replace("d_ff", "inner_width").replace('"beam_size"', '"gone": 1, "beam_size"')
        path.write_text(text.replace('"given": [', '"given": ["decode.gone", '))
    with pytest.raises(UserError, match=r"unknown key model\.inner_width"):
        attn_jax.load(copied_run / "model")

    monkeypatch.setattr(migrations, "RENAMED", {"model.inner_width": "model.d_ff", "decode.gone": None})
    assert RunFolder(copied_run).read() == expected
    assert attn_jax.load(copied_run / "model").config.model == expected.config.model
    assert run_with("train.steps=21")
    assert "inner_width" not in (copied_run / "run.json").read_text()


def test_a_run_that_was_stopped_before_its_budget_was_planned_is_planned_now(tmp_path):
    run = RunFolder(shutil.copytree(ROOT / "tests/released/second/run", tmp_path / "run"))
    content = json.loads(run.manifest.read_text())
    content["settings"]["train"] |= {"steps": 10**9, "minutes": 5}
    run.manifest.write_text(json.dumps(content))
    assert run.read().config.train.steps is None


NLLB = {"language_ids": {"eng_Latn": 1, "aka_Latn": 2, "twi_Latn": 3, "pes_Arab": 4, "prs_Arab": 5}}
T5 = {"prefixes": {"en": {"de": [1], "ro": [2]}}}


@pytest.mark.parametrize(
    ("framing", "languages", "then"),
    [
        (NLLB, ("twi", "fa-AF"), ("aka_Latn", "pes_Arab")),
        (NLLB, ("en", "fa"), ("en", "fa")),
        (T5, ("en", "mo"), ("en", "")),
        (T5, ("en", "ron"), ("en", "ron")),
        ({}, ("en", "zh"), ("en", "cmn")),
    ],
)
def test_an_older_model_is_told_its_languages_as_1fd8478_told_them(tmp_path, framing, languages, then):
    (tmp_path / "vocabulary.json").write_text(json.dumps({"pieces": [">>cmn_Hans<<", ">>cmn<<"], "framing": framing}))
    stored = dict(zip(("source_lang", "target_lang"), languages, strict=True))
    older = migrations.model_settings({"data": stored}, tmp_path / "model.json").data
    assert tuple(map(older.model_code, languages)) == then
    newer = migrations.model_settings({"data": stored | {"model_codes": None}}, tmp_path / "model.json").data
    assert tuple(map(newer.model_code, languages)) == languages
