"""`attn_jax.train`, as a notebook or a script calls it."""

import _thread
import dataclasses
import signal

import numpy as np
import pytest

import attn_jax
from attn_jax.training.run.meter import Meter
from tests.helpers import assert_trees_close, read_metrics, wait_until


def test_an_interrupt_saves_and_returns_and_the_same_call_ends_as_if_there_had_been_none(
    finished_run, tiny_words, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    add, handler = Meter.add, signal.getsignal(signal.SIGINT)

    def interrupt_at_step_7(meter, step, *rest):
        add(meter, step, *rest)
        if step == 7:
            _thread.interrupt_main()
            wait_until(lambda: "stopping after this update" in caplog.text, seconds=60)

    monkeypatch.setattr(Meter, "add", interrupt_at_step_7)
    first = attn_jax.train("base", *tiny_words)
    assert first.interrupted
    assert first.curve("loss")[0][-1] == 7
    assert "step 7" in attn_jax.load(first.folder, checkpoint="last").origin

    second = attn_jax.train("base", *tiny_words)
    assert (second.folder, second.interrupted) == (first.folder, False)
    assert dict(zip(*second.curve("valid_loss"), strict=True)) == read_metrics(finished_run, "valid_loss")
    assert_trees_close(attn_jax.load(second.folder).params, attn_jax.load(finished_run).params, atol=0)
    assert signal.getsignal(signal.SIGINT) is handler

    assert attn_jax.train("base", *tiny_words) == second
    assert "nothing is trained" in caplog.text


def test_other_settings_get_another_folder(tiny_words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = attn_jax.load_config("base", *tiny_words, "data.valid=null")
    short, long = attn_jax.train(config, "train.steps=1"), attn_jax.train(config, "train.steps=2")
    assert short.folder != long.folder
    np.testing.assert_array_equal(attn_jax.History.read(long.folder).curve("loss")[0], [1, 2])
    with pytest.raises(attn_jax.UserError, match=r"has logged no valid_bleu\. It has step, epoch, loss"):
        long.curve("valid_bleu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("base",), r"data\.train is not set"),
        (("demo", ["train.steps=1"]), "Unpack a list"),
        (({"model": {}},), "but got a dict"),
        ((dataclasses.replace(attn_jax.Config(), model=attn_jax.ModelConfig(dropout=2)),), r"model\.dropout should be"),
        (("demo", "cluster.coordinator=slurm"), "need one folder"),
    ],
)
def test_mistakes_reach_the_caller_and_leave_nothing_behind(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(attn_jax.UserError, match=message):
        attn_jax.train(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_torn_line_of_a_running_run_is_left_out(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.5}\n{"step": 2, "lo')
    assert attn_jax.History.read(tmp_path).records == [{"step": 1, "loss": 2.5}]
