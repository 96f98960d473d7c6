"""What each release stored still opens. See tests/released/README.md."""

import json
import shutil
import zlib

import numpy as np
import pytest

import attn_jax
from attn_jax.training.plan.default_folder import default_folder
from tests.helpers import ROOT, read_metrics

RELEASED = ROOT / "tests/released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text(encoding="utf-8"))
SECOND, THIRD = RELEASED / "second", RELEASED / "third"
THIRDS_EXPECTED = json.loads((THIRD / "expected.json").read_text(encoding="utf-8"))


def log_probabilities(translator):
    return [score.log_probability for score in translator.score(EXPECTED["sources"], EXPECTED["targets"])]


def assert_resumes(cli, run, expected, *, loss_tolerance):
    status, _, log = cli("train", *expected["command"], "--run", run)
    log = log.replace("warning: validation loss was", "")  # so tiny a fine-tune gains nothing
    assert (status, "from step 8" in log, "warning" in log) == (0, True, False), log
    assert list(read_metrics(run, "loss").values()) == pytest.approx(expected["losses"], rel=loss_tolerance)
    assert log_probabilities(attn_jax.load(run)) == pytest.approx(expected["log_probabilities"], rel=1e-4)


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_models_and_runs_open_with_the_same_scores(name):
    translator, expected = attn_jax.load(RELEASED / name), EXPECTED["models"][name]
    assert log_probabilities(translator) == pytest.approx(expected["log_probabilities"], rel=1e-5)
    assert translator.translate(EXPECTED["sources"], plain=True) == expected["translations"]


def test_a_run_resumes_by_the_same_command_with_the_same_losses(cli, tmp_path):
    run, expected = shutil.copytree(RELEASED / "adam", tmp_path / "run"), EXPECTED["runs"]["adam"]
    assert_resumes(cli, run, expected, loss_tolerance=1e-5)


def test_so_does_one_from_python(tmp_path):
    run, expected = shutil.copytree(RELEASED / "muon", tmp_path / "run"), EXPECTED["runs"]["muon"]
    history = attn_jax.train(*expected["command"], run=run)
    assert history.curve("loss")[1] == pytest.approx(expected["losses"], rel=1e-4)
    assert log_probabilities(attn_jax.load(run)) == pytest.approx(expected["log_probabilities"], rel=1e-4)


def test_a_call_finds_its_run_in_the_default_folder_which_no_other_call_gets(changed_presets, tmp_path):
    expected = json.loads((SECOND / "expected.json").read_text(encoding="utf-8"))
    run = shutil.copytree(SECOND / "run", tmp_path / "runs/base-0123abcd")
    changed_presets("base", {"final_weights: average": "weight_decay: 0.3"})
    preset, *words = expected["command"]
    for others in (words[:-1], [*words, "train.weight_decay=0.2"]):
        assert default_folder(preset, attn_jax.load_config(preset, *others), has_own_code=False) != f"runs/{run.name}"

    history = attn_jax.train(preset, *words)
    assert history.folder == f"runs/{run.name}" == attn_jax.train(preset, *words).folder
    assert history.curve("loss")[1] == pytest.approx(expected["losses"], rel=1e-4)
    assert log_probabilities(attn_jax.load(run)) == pytest.approx(expected["log_probabilities"], rel=1e-4)


def test_the_second_releases_model_opens_and_its_run_resumes(cli, tmp_path):
    expected = json.loads((SECOND / "expected.json").read_text(encoding="utf-8"))
    scores = expected["log_probabilities"]
    assert log_probabilities(attn_jax.load(SECOND / "model")) == pytest.approx(scores, rel=1e-5)

    run = shutil.copytree(SECOND / "run", tmp_path / "run")
    assert_resumes(cli, run, expected, loss_tolerance=1e-4)


@pytest.mark.parametrize("name", THIRDS_EXPECTED["models"])
def test_the_third_releases_models_open_with_the_same_scores_and_texts(name):
    translator, expected = attn_jax.load(THIRD / name), THIRDS_EXPECTED["models"][name]
    assert log_probabilities(translator) == pytest.approx(expected["log_probabilities"], rel=1e-5)
    assert translator.translate(EXPECTED["sources"], plain=True, max_length=12) == expected["translations"]


@pytest.mark.parametrize("name", THIRDS_EXPECTED["runs"])
def test_the_third_releases_runs_resume(cli, tmp_path, name):
    for needed in ("t5", "text"):
        shutil.copytree(THIRD / needed, tmp_path / needed)
    run = shutil.copytree(THIRD / name, tmp_path / "run")
    assert_resumes(cli, run, THIRDS_EXPECTED["runs"][name], loss_tolerance=1e-4)


def test_a_fine_tune_without_a_prefix_gets_none_in_its_exports_and_its_own_fine_tunes(tmp_path):
    expected = THIRDS_EXPECTED["models"]["alias_model"]["log_probabilities"]
    attn_jax.export(THIRD / "alias_model", tmp_path / "exported", format="huggingface")
    assert log_probabilities(attn_jax.load(tmp_path / "exported")) == pytest.approx(expected, rel=1e-5)

    words = f"train.init_from={THIRD / 'alias_model'}", f"data.train={THIRD / 'text/pairs.csv'}", "data.hold_out=0"
    words += "data.is_translation=true", "train.steps=1", "train.learning_rate=1e-9", "runtime.precision=float32"
    child = attn_jax.load(attn_jax.train("finetune", *words, run=tmp_path / "child").folder)
    assert log_probabilities(child) == pytest.approx(expected, rel=1e-5)
    assert log_probabilities(child.towards("en", "fil")) != pytest.approx(expected, rel=1e-3)


def test_prepared_data_gives_the_same_batches(tmp_path, monkeypatch, caplog):
    from attn_jax.batches.stream import Cursor
    from attn_jax.batches.training_data import prepare

    monkeypatch.chdir(shutil.copytree(RELEASED / "prepared", tmp_path / "prepared"))
    config = attn_jax.load_config(*EXPECTED["prepared"]["command"], "train.row_length=64")  # the default then
    with caplog.at_level("INFO", "attn_jax"):
        batches = [np.stack(batch).astype("<i4") for batch, _ in prepare(config).stream(config).epoch(Cursor())]
    assert zlib.crc32(b"".join(batch.tobytes() for batch in batches)) == EXPECTED["prepared"]["epoch_crc32"]
    assert not [message for message in caplog.messages if "tokenizer" in message or "damaged" in message]
