"""A run folder holds one run's files, answers with its present best, and resumes with the settings it began with."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attn_jax
from attn_jax.errors import UserError
from attn_jax.files import retrying
from attn_jax.files.writing import partial_of
from attn_jax.storage.run_folder import RunFolder
from attn_jax.training.run import validation
from tests.helpers import assert_same_run, read_lines, read_metrics, scores_with, steps_in, stop_after

ONE_CORPUS = "data.valid=null", "data.test=null"


def settings_of(run):
    return json.loads((run / "run.json").read_text())["settings"]


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def zero_half_of_the_arrays(step):
    for file in step.glob("**/d/*"):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.fixture
def losses(monkeypatch):
    """Makes the validations give these losses, one after another."""

    def use(*values):
        scores = (scores_with(loss=value) for value in values)
        monkeypatch.setattr(validation.Validator, "_scores", lambda *_: next(scores))

    return use


def test_any_legal_path_gives_a_model(run_with, finished_run, tmp_path):
    name = "Thesis [2026]/en\\de *? #1 100% ü"
    assert not run_with(name=name, should_stop=stop_after(10))
    assert run_with(name=name)
    assert_same_run(tmp_path / name, finished_run)


def test_checkpoints_that_the_first_release_left_without_an_index_open(copied_run, finished_run, tmp_path):
    for index in copied_run.glob("*/*/*/manifest.ocdbt"):
        index.unlink()
        shutil.rmtree(index.parent / "d")
    moved = copied_run.rename(tmp_path / "run [v2]")
    ours, whole = (attn_jax.load(run, checkpoint="last").params["embedding"] for run in (moved, finished_run))
    assert (ours == whole).all()


def test_a_disk_that_spoils_checkpoints_is_found_out_before_the_first_update(run_with, monkeypatch):
    from orbax.checkpoint import Checkpointer

    def save_badly(checkpointer, folder, save=Checkpointer.save, **options):
        save(checkpointer, folder, **options)
        zero_half_of_the_arrays(Path(folder))

    monkeypatch.setattr(Checkpointer, "save", save_badly)
    with pytest.raises(UserError, match="did not read back"):
        run_with(on_progress=lambda: pytest.fail("it began to train"))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_that_was_given_more_steps_answers_with_its_present_best(run_with, copied_run, is_old):
    if is_old:
        edit(copied_run / "model/model.json", lambda content: content.pop("step", None))
    assert "steps 10 to 20" in attn_jax.load(copied_run).origin
    assert not run_with("train.steps=40", should_stop=stop_after(5))
    assert attn_jax.load(copied_run).origin == "the best checkpoint (step 25, EMA weights)"


def test_a_start_that_does_not_resume_leaves_nothing_of_an_earlier_one(cli, run_with, corpus, tmp_path):
    run = tmp_path / "run"
    assert not run_with(*ONE_CORPUS, should_stop=stop_after(5))
    shutil.rmtree(run / "checkpoints")
    (run / "notes.txt").write_text("mine")
    assert run_with("data.test=null", "train.steps=2")
    assert not list(run.glob("test.*")) + list(run.glob("valid.*"))
    assert (steps_in(run / "snapshots"), len(list((run / "tensorboard").iterdir()))) == ([2], 1)
    assert (run / "notes.txt").exists()

    for language in ("en", "de"):  # as the first release left them
        shutil.copy(corpus / f"train.{language}", run / f"test.{language}")
    assert "this model has no data.test" in cli("eval", run)[2]


def test_but_keeps_the_left_overs_that_it_is_told_to_read(run_with, tmp_path):
    assert not run_with(*ONE_CORPUS, should_stop=stop_after(1))
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert run_with(f"data.valid={tmp_path / 'run/valid'}", "train.steps=1")
    assert len(read_lines(tmp_path / "run/valid.en")) == 20


def test_a_damaged_best_gives_way_to_the_next_best(run_with, losses, tmp_path, caplog):
    run, words = tmp_path / "run", ("train.final_weights=best", "train.steps=25")
    losses(5, 1, 2, 3)
    assert not run_with(*words, should_stop=stop_after(20))
    zero_half_of_the_arrays(run / "checkpoints/10")
    assert "best checkpoint (step 15" in attn_jax.load(run).origin

    caplog.clear()
    losses(2, 3, 4)
    warned_in_time = []
    assert run_with(*words, on_progress=lambda: warned_in_time.append("checkpoints/10 is damaged" in caplog.text))
    assert all(warned_in_time)
    assert "best checkpoint (step 15" in attn_jax.load(run).origin


def test_a_damaged_snapshot_is_left_out_of_the_average(run_with, tmp_path, caplog):
    assert not run_with(should_stop=stop_after(15))
    zero_half_of_the_arrays(tmp_path / "run/snapshots/15")
    assert "2 snapshots (steps 5 to 10" in attn_jax.load(tmp_path / "run", checkpoint="average").origin
    assert run_with()
    assert "3 snapshots (steps 5 to 20" in attn_jax.load(tmp_path / "run").origin


@pytest.mark.parametrize(
    ("measure", "change"),
    [
        ("loss", "train.label_smoothing=0.3"),
        ("bleu", "decode.plain=true"),
        ("bleu", "train.valid_beam_size=2"),
        ("bleu", "decode.extra_length=1"),
    ],
)
def test_scores_of_another_kind_are_not_compared(run_with, tmp_path, monkeypatch, measure, change):
    def scored(*values):
        scores = (scores_with(loss=100 - value, bleu=value) for value in values)
        monkeypatch.setattr(validation.Validator, "_scores", lambda *_: next(scores))

    words = f"train.best_by={measure}", "train.final_weights=best", "train.steps=10"
    scored(50)
    assert not run_with(*words, should_stop=stop_after(5))
    scored(10, 20)
    assert run_with(*words, change)
    assert "best checkpoint (step 10" in attn_jax.load(tmp_path / "run").origin


@pytest.mark.parametrize(("measure", "name", "best"), [("exact", "exact_match", 15), ("cer", "cer", 10)])
def test_the_best_has_the_most_exact_matches_or_the_fewest_errors(run_with, tmp_path, monkeypatch, measure, name, best):
    scores = (scores_with(**{name: value}) for value in (20, 10, 40, 30))
    monkeypatch.setattr(validation.Validator, "_scores", lambda *_: next(scores))
    assert run_with(f"train.best_by={measure}", "train.final_weights=best")
    assert f"best checkpoint (step {best}" in attn_jax.load(tmp_path / "run").origin


def test_a_step_is_saved_before_its_validation_which_a_resume_makes_up_for(run_with, finished_run, tmp_path):
    def fail_at_step_10(validator, weights, mark, log, validate=validation.Validator.__call__):
        result = validate(validator, weights, mark, log)
        if mark.step == 10:
            raise SystemExit  # as a kill does, this leaves no time to save
        return result

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(validation.Validator, "__call__", fail_at_step_10)
        run_with()
    assert steps_in(tmp_path / "run/checkpoints") == [5, 10]
    assert run_with()
    assert_same_run(tmp_path / "run", finished_run)


def test_an_error_between_checkpoints_loses_no_step(run_with, tmp_path):
    is_time = stop_after(8)
    with pytest.raises(ZeroDivisionError):
        run_with(on_progress=lambda: 1 / (not is_time()))
    assert steps_in(tmp_path / "run/checkpoints") == [5, 7]


def test_reports_that_fail_do_not_end_a_run(cli, tiny_words, copied_run, corpus, tmp_path, monkeypatch):
    shutil.rmtree(copied_run / "tensorboard")
    (copied_run / "tensorboard").write_text("in the way")
    (copied_run / "metrics.jsonl").unlink()
    (copied_run / "metrics.jsonl").symlink_to("/dev/null/nowhere")
    monkeypatch.setattr("attn_jax.evaluation.evaluate.load", lambda *_, **__: 1 / 0)
    words = "train.steps=22", "train.profile=[21,21]", "train.test_at_end=true"
    status, _, log = cli("train", "base", *tiny_words, *words, "--run", copied_run)
    assert (status, steps_in(copied_run / "checkpoints")[-1]) == (0, 22), log
    assert all(
        f"{name} failed, which does the run no harm" in log for name in ("metrics.jsonl", "tensorboard", "repeats,")
    )


@pytest.mark.parametrize("method", ["save", "restore"])
@pytest.mark.parametrize(("failures", "expected"), [(2, 0), (10**6, 75)])
def test_a_disk_that_fails_is_tried_again_and_is_no_damage(
    cli, tiny_words, copied_run, monkeypatch, method, failures, expected
):
    from orbax.checkpoint import Checkpointer

    left, real = iter(range(failures)), getattr(Checkpointer, method)

    def flaky(*arguments, **options):
        if next(left, None) is not None:
            raise ValueError(f"UNAVAILABLE: Error reading local file [os_error_code='{errno.EIO}']")
        return real(*arguments, **options)

    monkeypatch.setattr(Checkpointer, method, flaky)
    monkeypatch.setattr(retrying, "_FIRST_PAUSE_SECONDS", 0.001)
    status, _, log = cli("train", "base", *tiny_words, "train.steps=21", "--run", copied_run)
    assert (status, "damaged" in log, list(copied_run.glob("*/*.damaged"))) == (expected, False, []), log


def test_what_the_user_gives_wins_over_the_parent_even_at_the_default(cli, finished_run, corpus, tmp_path):
    parent = shutil.copytree(finished_run / "model", tmp_path / "parent")
    edit(parent / "model.json", lambda content: content["settings"]["decode"].update(beam_size=6, alpha=1.0))
    words = f"train.init_from={parent}", f"data.train={corpus / 'train'}", "data.hold_out=0", "train.steps=1"
    words += "train.batch_tokens=512", "train.patience=null"
    for _ in ("start", "resume"):
        assert cli("train", "finetune", *words, "decode.beam_size=4", "--run", "run")[0] == 0
        decode = attn_jax.load("run").config.decode
        assert (decode.beam_size, decode.alpha) == (4, 1.0)
    assert "has model.d_model=16, not 512" in cli("train", "finetune", *words, "model.d_model=512")[2]


def test_runs_that_differ_in_seed_share_their_split_and_tokenizer(cli, run_with, tmp_path):
    words = *ONE_CORPUS, "train.steps=1", "tokenizer.sample_size=100"
    for name, word in (("a", "seed=0"), ("b", "seed=1"), ("c", "data.seed=1")):
        assert run_with(*words, word, name=name)
    for file in ("test.en", "valid.de", "tokenizer.model"):
        a, b, c = ((tmp_path / name / file).read_bytes() for name in "abc")
        assert a == b != c
    assert read_metrics(tmp_path / "a", "loss") != read_metrics(tmp_path / "b", "loss")


def test_an_older_run_keeps_the_split_that_its_seed_drew(run_with, tmp_path):
    words = *ONE_CORPUS, "seed=3", "train.steps=2"
    assert not run_with(*words, "data.seed=3", should_stop=stop_after(1))
    held_out = (tmp_path / "run/test.en").read_bytes()
    edit(tmp_path / "run/run.json", lambda run: [run["settings"]["data"].pop("seed"), run.pop("given")])
    assert run_with(*words)
    assert (settings_of(tmp_path / "run")["data"]["seed"], (tmp_path / "run/test.en").read_bytes()) == (3, held_out)


def test_a_resume_keeps_what_a_changed_preset_would_change_but_obeys_the_user(run_with, changed_presets, tmp_path):
    assert not run_with("train.adam_beta1=0.8", should_stop=stop_after(1))
    changed_presets("base", {"final_weights: average": "final_weights: last\n  optimizer: muon\n  max_skipped: 3"})
    assert not run_with("train.max_skipped=7", should_stop=stop_after(1))
    train = settings_of(tmp_path / "run")["train"]
    assert (train["final_weights"], train["optimizer"]) == ("average", "adam")
    assert (train["max_skipped"], train["adam_beta1"]) == (7, 0.9)


def test_weights_from_another_run_are_named(copied_run, tmp_path):
    from attn_jax.storage.saved_model import write_model
    from attn_jax.storage.weights import read_any

    write_model(tmp_path / "other", read_any(copied_run, 10))
    shutil.copy(tmp_path / "other/weights.npz", copied_run / "model")
    with pytest.raises(UserError, match=r"weights\.npz does not match model\.json"):
        attn_jax.load(copied_run)


def test_a_start_removes_what_a_killed_one_was_writing_but_not_what_a_live_process_is(tmp_path):
    code = (
        "import os, pathlib, sys; from attn_jax.files.writing import partial_of\n"
        "with partial_of(pathlib.Path(sys.argv[1])) as partial: partial.touch(); os._exit(0)"
    )
    for name in (".probe", "valid.en", "vocabulary.json"):
        subprocess.run([sys.executable, "-c", code, tmp_path / name], check=True)
    assert len(list(tmp_path.glob("*.partial"))) == 3
    with partial_of(tmp_path / "translations.de") as being_written:
        being_written.touch()
        with RunFolder(tmp_path).claim():
            assert list(tmp_path.glob("*.partial")) == [being_written]
