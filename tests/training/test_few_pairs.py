"""The recipe that a fine-tune on few summaries gets."""

import json

import pytest

import attn_jax
from attn_jax.storage.run_folder import RunFolder
from attn_jax.training.plan import few_pairs
from attn_jax.training.run.loop import train
from tests.helpers import assert_same_run, stop_after, write_lines

USUAL = 0.0, 4096


@pytest.fixture
def words(published, training_text, tmp_path):
    english, german = training_text
    records = [{"text": " ".join(english[at : at + 4]), "first": english[at], "de": german[at]} for at in range(30)]
    file = write_lines(tmp_path / "documents.jsonl", map(json.dumps, records))
    data = f"data.train={file}", "data.prompt={text}", "data.answer={first}", "data.hold_out=0", "data.max_length=64"
    return "finetune", f"train.init_from={published('t5')}", *data


def recipe(config):
    return config.train.r_drop, config.train.batch_tokens


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], (2.0, 2048)),
        (["train.batch_tokens=4096"], (2.0, 4096)),
        (["train.r_drop=0"], USUAL),
        (["model.dropout=0"], USUAL),  # under which the two passes would be equal
        (["data.prompt={first}", "data.answer={de}"], USUAL),
    ],
)
def test_only_summaries_get_it_and_the_users_values_hold(words, more, expected):
    assert recipe(attn_jax.estimate(attn_jax.load_config(*words, *more)).config) == expected


def test_many_summaries_do_not_get_it(words, monkeypatch):
    monkeypatch.setattr(few_pairs, "_FEW_PAIRS", 29)
    assert recipe(attn_jax.estimate(attn_jax.load_config(*words)).config) == USUAL


def test_a_run_stores_it_and_resumes_without_applying_it_again(words, tmp_path):
    config = attn_jax.load_config(*words, "train.steps=3", "train.log_every=1")
    assert train(config, tmp_path / "whole")
    assert not train(config, tmp_path / "run", should_stop=stop_after(1))
    assert train(config, tmp_path / "run")
    assert recipe(RunFolder(tmp_path / "run").read().config) == (2.0, 2048)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
