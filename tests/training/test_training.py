"""Whole runs of a tiny model."""

import json
import shutil
import struct

import filelock
import jax
import numpy as np
import pytest
import sentencepiece
from tensorboardX.proto.event_pb2 import Event

import attn_jax
from attn_jax.config.loading import with_values
from attn_jax.core.model.inspection import init_params
from attn_jax.errors import UserError
from attn_jax.storage.weights import read_any
from attn_jax.training.run import validation
from tests.helpers import (
    assert_same_run,
    assert_trees_close,
    contents,
    read_lines,
    read_metrics,
    scores_with,
    steps_in,
    stop_after,
    write_lines,
)


def test_a_run_learns_and_logs(finished_run):
    loss, perplexity = read_metrics(finished_run, "loss"), read_metrics(finished_run, "valid_perplexity")
    assert list(loss) == [1, 2, 4, 5, 6, 8, 10, 12, 14, 15, 16, 18, 20]
    assert loss[20] < loss[1] - 1.5
    assert list(perplexity) == [5, 10, 15, 20]
    assert perplexity[20] < perplexity[5] / 2


def test_tensorboard_has_the_same_numbers(finished_run):
    [file] = (finished_run / "tensorboard").iterdir()
    data, found = file.read_bytes(), {}
    while data:  # records of length, checksum, event, checksum
        [size] = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "loss")
    assert found == pytest.approx(read_metrics(finished_run, "loss"))


def test_memory_can_be_released_before_and_after_each_validation_and_at_no_other_stop(run_with):
    events = []
    run_with(
        *("train.steps=4", "train.valid_every=2", "train.checkpoint_every=1"),
        around_validation=lambda: events.append("release"),
        on_record=lambda record: "valid_loss" in record and events.append("validation"),
    )
    assert events == ["release", "validation", "release"] * 2


def test_ten_steps_a_stop_and_ten_more_equal_twenty(run_with, finished_run, tmp_path):
    assert not run_with(should_stop=stop_after(10))
    assert not (tmp_path / "run/model").exists()
    assert attn_jax.load(tmp_path / "run").origin == "the best checkpoint (step 10, EMA weights)"
    assert run_with()
    assert_same_run(tmp_path / "run", finished_run)


def test_a_run_that_died_after_its_last_checkpoint_repeats_those_steps_once(run_with, copied_run, finished_run):
    shutil.rmtree(copied_run / "model")
    (copied_run / "checkpoints/20").rename(copied_run / "checkpoints/.20.partial")
    with (copied_run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert run_with()
    assert_same_run(copied_run, finished_run)


@pytest.mark.slow
def test_a_run_from_four_devices_goes_on_with_three_and_with_one_but_only_if_asked(run_with, copied_run, finished_run):
    assert run_with()
    assert_same_run(copied_run, finished_run)
    assert run_with("train.steps=21", "train.log_every=1", devices=jax.devices()[:3])
    assert run_with("train.steps=22", "train.micro_batches=3", devices=jax.devices()[:1])
    loss, starts = read_metrics(copied_run, "loss"), json.loads((copied_run / "run.json").read_text())["starts"]
    assert [loss[21], loss[22]] == pytest.approx([loss[20]] * 2, abs=0.6)
    assert "22" in attn_jax.load(copied_run).origin
    assert [(start["step"], start["runtime"][:12]) for start in starts[1:]] == [
        (step, f"devices: {count} x") for step, count in ((20, 4), (20, 3), (21, 1))
    ]
    assert starts[-1]["versions"]["jax"] == jax.__version__


def test_a_copied_run_goes_on_with_its_corpus_moved_and_no_cache(run_with, finished_run, corpus, tmp_path, monkeypatch):
    assert not run_with(should_stop=stop_after(10))
    (tmp_path / "run").rename(tmp_path / "elsewhere")
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / "empty"))
    sides = (read_lines(corpus / f"train.{language}") for language in ("en", "de"))
    table = write_lines(tmp_path / "moved.tsv", map("\t".join, zip(*sides, strict=True)))
    assert run_with(f"data.train={table}", name="elsewhere")
    assert_same_run(tmp_path / "elsewhere", finished_run)


def test_one_corpus_gets_sets_of_its_own_in_the_run_folder(cli, tiny_words, corpus, tmp_path):
    words = [*tiny_words, "data.valid=null", "data.test=null", "train.test_at_end=true", "train.steps=5"]
    status, out, _ = cli("train", "base", *words, "--run", "run")
    valid, test = (
        list(zip(*(read_lines(tmp_path / f"run/{split}.{x}") for x in ("en", "de")), strict=True))
        for split in ("valid", "test")
    )
    assert (status, len(valid), len(test), len({*valid, *test})) == (0, 20, 20, 40)
    assert {*valid, *test} < set(zip(read_lines(corpus / "train.en"), read_lines(corpus / "train.de"), strict=True))
    assert f"source      {test[0][0]}" in out
    assert list(read_metrics(tmp_path / "run", "valid_bleu")) == [5]


def test_the_model_is_the_mean_of_the_last_snapshots(finished_run):
    assert steps_in(finished_run / "snapshots") == [10, 15, 20]
    snapshots = [attn_jax.load(finished_run, checkpoint=step).params for step in (10, 15, 20)]
    final = attn_jax.load(finished_run)
    assert final.origin == "the average of 3 snapshots (steps 10 to 20, EMA weights)"
    assert_trees_close(final.params, jax.tree.map(lambda *arrays: np.mean(arrays, axis=0), *snapshots), atol=1e-6)
    assert not np.allclose(snapshots[0]["embedding"], snapshots[2]["embedding"], atol=0.01)


@pytest.mark.parametrize(("fourth", "best"), [(3.5, 4), (3.0, 8)], ids=["worse", "tied"])
def test_early_stopping_counts_across_a_resume_and_keeps_the_best(run_with, tmp_path, monkeypatch, fourth, best):
    losses = iter([5.0, 3.0, 4.0, fourth, 3.1, 3.2])
    monkeypatch.setattr(validation.Validator, "_scores", lambda *_: scores_with(loss=next(losses)))
    words = "train.valid_every=2", "train.checkpoint_every=3", "train.patience=4", "train.final_weights=best"
    assert not run_with(*words, should_stop=stop_after(8))
    assert run_with(*words)
    assert max(read_metrics(tmp_path / "run", "loss")) == 12
    assert steps_in(tmp_path / "run/checkpoints") == [best, 9, 12]
    assert attn_jax.load(tmp_path / "run").origin == f"the best checkpoint (step {best}, EMA weights)"


def test_own_tokenizer_without_validation_or_ema(run_with, corpus, tmp_path):
    files = [str(corpus / "train.en"), str(corpus / "train.de")]
    options = {"vocab_size": 150, "model_type": "bpe", "pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3}
    sentencepiece.SentencePieceTrainer.train(input=files, model_prefix=str(tmp_path / "own"), minloglevel=2, **options)
    words = "data.valid=null", "train.ema_decay=null", "train.steps=2", "train.final_weights=best"
    assert run_with(f"tokenizer.model={tmp_path / 'own.model'}", *words)
    translator = attn_jax.load(tmp_path / "run")
    assert (translator.model.vocab_size, translator.tokenizer.eos_id) == (150, 3)
    assert translator.origin == "the last checkpoint (step 2)"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.d_ff=8", "trained with model.d_ff=32, not 8"),
        ("tokenizer.vocab_size=500", "trained with tokenizer.vocab_size=700, not 500"),
        ("train.batch_tokens=64", "trained with train.batch_tokens=512, not 64"),
        ("data.train=[{corpus}/train, {corpus}/train]", "other data: data.train changed"),
        ("data.max_ratio=1.1", "the pairs that cleaning keeps changed"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused_and_changes_nothing(run_with, copied_run, corpus, word, message):
    before = contents(copied_run)
    with pytest.raises(UserError, match=message):
        run_with(word.format(corpus=corpus))
    assert contents(copied_run) == before


def test_a_folder_with_other_things_in_it_is_left_alone(run_with, tmp_path):
    (tmp_path / "run").mkdir()
    notes = write_lines(tmp_path / "run/metrics.jsonl", ["mine"])
    with pytest.raises(UserError, match="is not a run folder"):
        run_with()
    assert list((tmp_path / "run").iterdir()) == [notes]


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(run_with, copied_run):
    shutil.rmtree(copied_run / "checkpoints")
    with pytest.raises(UserError, match="has a model, but no checkpoint"):
        run_with()


def test_a_second_trainer_is_refused(run_with, copied_run):
    with filelock.FileLock(copied_run / ".lock"), pytest.raises(UserError, match="another process"):
        run_with()


@pytest.mark.parametrize("manifest", ["run.json", "model/model.json", "checkpoints/20/step.json"])
def test_a_newer_format_is_refused_by_name(copied_run, manifest):
    path = copied_run / manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=f"{manifest} has format version 99"):
        attn_jax.load(copied_run, checkpoint=None if manifest == "model/model.json" else "last")


@pytest.mark.slow
def test_a_student_starts_from_its_teachers_first_and_last_decoder_layers(finished_run, corpus, tmp_path):
    teacher = read_any(finished_run)
    config = with_values(teacher.config, {"model.decoder_layers": 4})
    model = attn_jax.Transformer(config.model, teacher.tokenizer.vocab_size)
    params = init_params(model, jax.random.key(0))
    attn_jax.save(tmp_path / "teacher", model, params, teacher.tokenizer, config)

    words = [f"train.init_from={tmp_path / 'teacher'}", f"data.train={corpus / 'train'}", "data.hold_out=0"]
    words += ["train.learning_rate=1e-9", "train.optimizer=adam", "train.batch_tokens=128"]
    for steps in (1, 2):  # the second start resumes
        attn_jax.train("student", *words, f"train.steps={steps}", run=tmp_path / "student")
    decoder = params["decoder"]
    expected = params | {"decoder": {"layers_0": decoder["layers_0"], "layers_1": decoder["layers_3"]}}
    assert_trees_close(read_any(tmp_path / "student").params, expected, atol=1e-6)
