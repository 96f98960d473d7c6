"""A run is the one that was asked for: by its settings, its code and its parent."""

import json
import shutil
from functools import partial

import pytest

import attn_jax
from attn_jax.errors import UserError
from attn_jax.training.plan.default_folder import default_folder
from attn_jax.training.plan.own_parts import OwnParts
from tests.helpers import contents, read_metrics, stop_after


def scaled_loss(model, params, batch, key, scale):
    sums = model.apply({"params": params}, *batch, method="loss")
    return scale * sums.nll / sums.tokens.astype("float32")


def test_other_settings_get_another_default_folder(changed_presets, tiny_words):
    def folder(*words):
        return default_folder("base", attn_jax.load_config("base", *tiny_words, *words), has_own_code=False)

    first = attn_jax.train("base", *tiny_words, "train.steps=1").folder
    changed_presets("base", {"final_weights: average": "final_weights: last\n  weight_decay: 0.3"})
    assert folder("train.steps=1") == first
    others = [folder("train.steps=1", f"train.weight_decay={x}") for x in (0.1, 0.3)] + [folder()]
    assert len({first, *others}) == 4

    attn_jax.train("base", *tiny_words, "train.steps=2", run=first)  # so it is no longer the first call's run
    assert (folder("train.steps=2"), folder("train.steps=1") == first) == (first, False)


def test_own_code_starts_a_new_run_unless_the_run_is_named(tiny_words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, held = ("base", *tiny_words, "data.valid=null", "train.steps=1"), {"weight": 0.1}

    def loss(*arguments):
        assert 0 <= held["weight"] < 1
        return scaled_loss(*arguments, held["weight"])

    first = attn_jax.train(*words, loss=loss)
    held["weight"] = 0.5
    second = attn_jax.train(*words, loss=partial(loss))  # a new object, as the tests share compiled steps
    assert second.curve("loss")[1] == pytest.approx(5 * first.curve("loss")[1], rel=1e-4)
    with_remat = attn_jax.train(*words, model=partial(attn_jax.Transformer, remat=True))
    assert len({first.folder, second.folder, with_remat.folder, attn_jax.train(*words).folder}) == 4
    resumed = attn_jax.train(*words, "train.steps=2", loss=loss, run=first.folder)
    assert (resumed.records[0], resumed.records[-1]["step"]) == (first.records[0], 2)


def test_a_run_that_stored_a_digest_resumes_by_name_and_is_no_plain_calls_run(
    run_with, tiny_words, tmp_path, monkeypatch
):
    own, name = OwnParts(partial(scaled_loss, scale=1)), "runs/base-0123abcd"
    assert not run_with(own=own, name=name, should_stop=stop_after(1))
    stored = json.loads((path := tmp_path / name / "run.json").read_text())
    stored["settings"]["train"]["custom_loss"] += "#1a2b3c4d"
    path.write_text(json.dumps(stored | {"format_version": 3, "model_code": "5e6f7a8b"}))
    monkeypatch.chdir(tmp_path)
    assert default_folder("base", attn_jax.load_config("base", *tiny_words), has_own_code=False) != name
    assert not run_with(own=own, name=name, should_stop=stop_after(1))
    assert list(read_metrics(tmp_path / name, "loss")) == [1, 2]


def test_a_resume_needs_the_loss_that_the_run_was_trained_with(run_with, tmp_path):
    own = partial(scaled_loss, scale=1)
    assert not run_with(own=OwnParts(own), should_stop=stop_after(1))
    assert not run_with(name="plain", should_stop=stop_after(1))
    before = contents(tmp_path)
    for name, loss in (("run", None), ("run", lambda *x: scaled_loss(*x, 2)), ("plain", own)):
        with pytest.raises(UserError, match=r"was trained with the (loss scaled_loss|paper's loss)"):
            run_with(name=name, own=OwnParts(loss))
    assert contents(tmp_path) == before
    assert not run_with(own=OwnParts(own), should_stop=stop_after(1))


@pytest.mark.parametrize(
    "word", ["train.weight_decay=0.1", "train.learning_rate=0.001", "train.steps=10", "train.label_smoothing=0"]
)
def test_a_finished_run_is_not_handed_to_other_settings(run_with, copied_run, word):
    before = contents(copied_run)
    with pytest.raises(UserError, match=f"has been trained to step 20 with {word.partition('=')[0]}="):
        run_with(word)
    assert contents(copied_run) == before


def test_it_takes_what_needs_no_training_and_records_what_changed_on_going_on(run_with, copied_run):
    assert run_with("train.final_weights=last", "decode.beam_size=2")
    assert "last checkpoint" in attn_jax.load(copied_run).origin
    assert run_with("train.final_weights=last", "train.steps=21", "train.max_skipped=5")
    changes = json.loads((copied_run / "run.json").read_text())["starts"][-1]["changed_from"]
    assert changes == {"train.steps": 20, "train.max_skipped": 10}


def test_a_fine_tune_keeps_to_its_parent(cli, run_with, finished_run, tmp_path):
    parent = shutil.copytree(finished_run, tmp_path / "parent")
    assert cli("save", parent, "--checkpoint", "10", "--output", "other")[0] == 0

    def tune(name, **options):
        return run_with(f"train.init_from={name}", "train.steps=3", **options)

    assert not tune(parent, should_stop=stop_after(1))
    recorded = json.loads((tmp_path / "run/run.json").read_text())["parent"]
    assert (recorded["path"], recorded["step"], "steps 10 to 20" in recorded["origin"]) == (str(parent), 20, True)
    for name in ("other", "absent", "null"):
        with pytest.raises(UserError, match=r"started from .*parent: the average of 3 snapshots"):
            tune(name)
    assert not tune(finished_run / "model", should_stop=stop_after(1))  # the same weights, elsewhere

    assert run_with("train.steps=21", name="parent")
    assert tune(parent)
    with pytest.raises(UserError, match="not from the weights that are there now"):
        tune(parent)
    shutil.rmtree(parent)
    assert tune(parent)
    with pytest.raises(UserError, match="started from random weights"):
        run_with("train.init_from=other", name=shutil.copytree(finished_run, tmp_path / "scratch"))


@pytest.mark.parametrize("more", [[], ["train.steps=4"], ["train.checkpoint_every=1", "train.valid_every=1"]])
def test_a_run_that_diverges_at_once_starts_anew(cli, tiny_words, finished_run, tmp_path, more):
    command = "train", "base", *tiny_words, "--run", "run"
    status, _, log = cli(*command, "train.learning_rate=100", *more)
    assert (status, log.endswith("and it starts anew.\n"), max(map(len, log.split())) < 120) == (2, True, True), log
    assert cli(*command)[0] == 0
    assert read_metrics(tmp_path / "run", "loss") == read_metrics(finished_run, "loss")


def test_one_that_diverges_later_goes_back_to_a_sound_checkpoint(run_with, finished_run, tmp_path):
    assert not run_with(should_stop=stop_after(10))
    assert not run_with("train.learning_rate=100", should_stop=stop_after(1))  # which saves ruined weights
    assert not run_with("train.learning_rate=100", should_stop=stop_after(3))
    with pytest.raises(UserError, match="goes on from step 10, which was sound"):
        run_with("train.learning_rate=100")
    assert (tmp_path / "run/checkpoints/11.diverged").exists()
    assert run_with()
    assert read_metrics(tmp_path / "run", "loss") == read_metrics(finished_run, "loss")


def test_a_start_without_a_checkpoint_keeps_all_weights(run_with, copied_run):
    shutil.rmtree(copied_run / "model")
    for step in list((copied_run / "checkpoints").iterdir()):
        step.rename(f"{step}.damaged")
    damaged, snapshots = contents(copied_run / "checkpoints"), sorted(contents(copied_run / "snapshots").values())
    tokenizer = (copied_run / "tokenizer.model").read_bytes()
    assert run_with("train.steps=1", "tokenizer.vocab_size=600")
    assert damaged.items() <= contents(copied_run / "checkpoints").items()
    assert sorted(contents(copied_run / "earlier-1/snapshots").values()) == snapshots
    assert attn_jax.load(copied_run / "earlier-1", checkpoint="average").tokenizer.files["tokenizer.model"] == tokenizer
    assert "(step 1," in attn_jax.load(copied_run).origin


def test_a_corpus_too_small_to_validate_on_says_so(cli, tiny_words, corpus):
    words = f"data.train={corpus / 'valid'}", "data.valid=null", "data.test=null"
    assert "warning: there is no validation, as too few" in cli("prepare", "base", *tiny_words, *words)[2]
