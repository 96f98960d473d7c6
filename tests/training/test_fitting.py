"""`train.fit`, by which `small` suits itself to the corpus and the time."""

import json
import random

import pytest

import attn_jax
from attn_jax.config.loading import load_config
from attn_jax.training.plan import fitting
from attn_jax.training.plan.fitting import Facts, fitted
from attn_jax.training.plan.settings import settle
from attn_jax.training.plan.sizing import count_parameters
from attn_jax.training.run import loop
from tests.helpers import assert_same_run, stop_after, write_lines

LAPTOP = 70e9


def chosen(tokens, *words, speed=LAPTOP):
    return fitted(load_config("small", *words), Facts(tokens, 5000, speed))


@pytest.mark.parametrize("seed", range(20))
def test_more_text_or_more_time_never_gives_a_smaller_model_and_more_text_never_more_dropout(seed):
    dice = random.Random(seed)
    tokens, minutes, speed = int(10 ** dice.uniform(3, 8)), 10 ** dice.uniform(-1, 3), 10 ** dice.uniform(10, 15)
    first = chosen(tokens, f"train.minutes={minutes}", speed=speed).model
    more_time = chosen(tokens, f"train.minutes={minutes * 4}", speed=speed).model
    more_text = chosen(tokens * 4, f"train.minutes={minutes}", speed=speed).model
    assert first.d_model <= min(more_time.d_model, more_text.d_model)
    assert 0 <= more_text.dropout <= first.dropout <= 0.3


@pytest.mark.parametrize("tokens", [450_000, 3_000_000, 30_000_000])
def test_without_a_budget_the_stated_rule_holds(tokens):
    config = chosen(tokens)
    weights = count_parameters(attn_jax.Transformer(config.model, 5000))
    assert config.train.steps == pytest.approx(6 * tokens**0.5, abs=50)
    assert weights < 1.03 * min(6 * tokens, config.train.steps * config.train.batch_tokens / 2.5)
    assert config.model.d_model > fitting.SIZES[0].d_model


def test_what_the_user_sets_stays():
    preset = load_config("small").model
    config = chosen(10**8, "model.d_model=200", "model.dropout=0.42", "train.steps=7", "tokenizer.vocab_size=900")
    assert (config.model.d_model, config.model.d_ff, config.model.num_heads) == (200, preset.d_ff, preset.num_heads)
    assert (config.model.dropout, config.train.steps, config.tokenizer.vocab_size) == (0.42, 7, 900)


def test_a_small_corpus_in_a_script_of_many_characters_gets_room_for_them(tmp_path):
    dice = random.Random(0)
    write_lines(tmp_path / "a.en", [f"this is line number {number}" for number in range(400)])
    write_lines(tmp_path / "a.zh", ["".join(chr(0x4E00 + dice.randrange(3000)) for _ in range(12)) for _ in range(400)])
    config = load_config("small", f"data.train={tmp_path / 'a'}", "data.source_lang=en", "data.target_lang=zh")
    assert attn_jax.prepare(config).tokenizer.vocab_size > 2500


@pytest.mark.slow
def test_a_run_says_what_it_chose_and_keeps_that_on_a_faster_machine(tiny_words, tmp_path, monkeypatch, caplog, cli):
    monkeypatch.setattr(fitting, "SIZES", [fitting.Size(16, 32, 2, 1, 1), fitting.Size(512, 512, 2, 1, 1)])
    words = [word for word in tiny_words if not word.startswith(("model.", "tokenizer."))]
    config = load_config("base", *words, "train.fit=true")
    with caplog.at_level("INFO", "attn_jax"):
        assert loop.train(config, tmp_path / "whole")
        assert not loop.train(config, tmp_path / "broken", should_stop=stop_after(8))
        with monkeypatch.context() as later:
            later.setattr(fitting, "SIZES", [fitting.Size(32, 32, 2, 1, 1)])
            assert loop.train(config, tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert (caplog.text.count("model.d_model=16 model.d_ff=32"), "keeping" in caplog.text) == (2, False)

    vocab_size = json.loads((tmp_path / "whole/run.json").read_text())["settings"]["tokenizer"]["vocab_size"]
    model = attn_jax.load(tmp_path / "whole").model
    shown = cli("info", "base", *words, "train.fit=true")[1]
    assert f"{count_parameters(model):,}, with a vocabulary of {vocab_size:,}" in shown


def test_small_goes_on_from_a_model_of_any_size(finished_run):
    parent = attn_jax.load(finished_run).config.model
    config = settle(load_config("small", f"train.init_from={finished_run}", "model.norm=post")).config
    assert (config.model.d_model, config.model.encoder_layers) == (parent.d_model, parent.encoder_layers)
