import itertools
import json
import pickle
import re
from dataclasses import asdict, replace

import pytest

from attn_jax.config.loading import PRESETS, as_flat_dict, load_config, override, sources_of, with_values
from attn_jax.config.rules import InFineTune, OnResume, setting
from attn_jax.config.schema import RULES, Config, CorpusConfig
from attn_jax.core.model.transformer import Transformer
from attn_jax.errors import UserError
from attn_jax.training.plan.sizing import count_parameters
from tests.helpers import ROOT


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_presets_load_and_survive_being_stored(preset):
    config = load_config(preset, *["train.init_from=model"] * (preset == "finetune"))
    assert config != Config()
    assert override(config, [], allowed=()) == config


def test_words_beat_the_file_which_beats_what_it_extends(tmp_path):
    (tmp_path / "parent.yaml").write_text("extends: demo\nseed: 1\nmodel: {d_ff: 7, dropout: 0.5}\n")
    (tmp_path / "child.yaml").write_text("extends: parent.yaml\nseed: 2\nmodel.d_ff: 8\ntrain:\n")
    config = load_config(tmp_path / "child.yaml", "seed=3")
    assert (config.seed, config.model.d_ff, config.model.dropout) == (3, 8, 0.5)
    assert config.data.train == CorpusConfig(dataset="synthetic", split="train")


def test_values_mean_what_was_typed(tmp_path):
    text = "data:\n  source_lang: no\n  dir: 2024\ntrain:\n  adam_epsilon: 1e-8\n  steps: 10_000\n  test_at_end: yes\n"
    (tmp_path / "a.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    words = ["data.target_lang=on", "data.valid=a #1: b=c", "data.train=[x, {source: s, target: t}]", "data.test=null"]
    config = load_config(tmp_path / "a.yaml", *words)
    assert (config.data.source_lang, config.data.target_lang, config.data.dir) == ("no", "on", "2024")
    assert (config.train.adam_epsilon, config.train.steps, config.train.test_at_end) == (1e-8, 10_000, True)
    assert (config.data.train, config.data.valid, config.data.test) == (
        ("x", CorpusConfig(source="s", target="t")),
        "a #1: b=c",
        None,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.num_head=4", "unknown key model.num_head. Did you mean model.num_heads?"),
        ("steps=4", "Did you mean train.steps?"),
        ("train.dropout=0.1", "Did you mean model.dropout?"),
        ("model.dropout=1.5", "model.dropout should be less than 1, but is 1.5."),
        ("model.dropout=nan", "model.dropout should be a finite number"),
        ("model.num_heads=0", "model.num_heads should be greater than or equal to 1, but is 0."),
        ("train.steps=ten", "train.steps should be a valid integer, but is ten."),
        ("train.steps=", "train.steps should be a valid integer, but is empty."),
        ("model.norm=side", "model.norm should be 'post', 'pre' or 'none', but is side."),
        ("model.num_heads=5", "model.num_heads=5 does not divide model.d_model=64"),
        ("model.positions=learned model.max_positions=64", "data.max_length=256 is more than the 64 learned"),
        ("data.train={source:a}", "data.train has no key source:a. Its keys are path, source"),
        ("data.train={source}", "data.train should be a prefix"),
        ("data.train=[a,{path,weight}]", "data.train should be a prefix"),
        ("data.source_lang=../en", "data.source_lang should be a language code"),
        ("cluster.hosts=2", "cluster.hosts and cluster.index go together"),
        ("data.train=[a", "data.train: cannot read [a"),
        ("train.profile=7", "train.profile should be a first and a last step"),
        ("train.profile=[7,6]", "train.profile should be a first and a last step"),
        ("seed", "expected KEY=VALUE"),
    ],
)
def test_a_bad_word_is_refused_by_name(words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("demo", *words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"model:\n  d_modle: 8\n", "a.yaml: unknown key model.d_modle. Did you mean model.d_model?"),
        (b"train:\n  steps: -1\n", "a.yaml: train.steps should be greater than or equal to 1"),
        (b"seed: 1\nmodel:\n\td_ff: 8\n", "a.yaml, line 3"),
        (b"model: {d_ff: 8}\nmodel: {d_model: 8}\n", "a.yaml, line 2: model is given twice"),
        (b"- seed\n", "a.yaml must hold settings"),
        (b"data: {dir: caf\xe9}\n", "a.yaml is not UTF-8"),
        (b"extends: a.yaml\n", "a.yaml extends itself"),
        (b"extends: bass\n", "bass is neither a YAML file nor a preset. The presets are base, big, demo"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "a.yaml").write_bytes(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(tmp_path / "a.yaml")


def test_heads_need_not_divide_d_model_once_their_sizes_are_set():
    model = load_config("demo", "model.num_heads=5", "model.d_k=3", "model.d_v=7").model
    assert (model.key_size, model.value_size) == (3, 7)


def test_the_docs_list_every_setting_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(key for key, _ in rows) == sorted(as_flat_dict(Config()))
    assert override(Config(), [f"{key}={default}" for key, default in rows], allowed=("",)) == Config()


@pytest.mark.parametrize(
    ("row", "millions"),
    {"base": 65, "b_dk16": 58, "b_dk32": 60, "c_layers2": 36, "c_layers4": 50, "c_layers8": 80, "c_dmodel256": 28,
     "c_dmodel1024": 168, "c_dff1024": 53, "c_dff4096": 90, "big": 213}.items(),
)  # fmt: skip
def test_the_presets_have_about_the_parameters_of_table_3(row, millions):
    assert count_parameters(Transformer(load_config(f"table3_{row}").model, 37_000)) / 1e6 == pytest.approx(
        millions, abs=4.5
    )


def test_the_wmt_presets_keep_the_papers_recipe():
    for pair, size in itertools.product(("ende", "enfr"), ("base", "big")):
        config, is_big = load_config(f"wmt14_{pair}_{size}"), size == "big"
        train, decode = config.train, config.decode
        assert (train.batch_tokens, train.patience, train.final_weights) == (25_000, None, "average")
        assert (train.steps, train.average_last) == ((300_000, 20) if is_big else (100_000, 5))
        assert (decode.beam_size, decode.alpha, decode.extra_length) == (4, 0.6, 50)
        assert config.model.dropout == (0.3 if is_big and pair == "ende" else 0.1)
        assert config.tokenizer.vocab_size == {"ende": 37_000, "enfr": 32_000}[pair]
        assert config.data.train.tfds == f"wmt14_translate/{config.data.target_lang}-en"


def test_settings_that_were_replaced_by_hand_count_as_given():
    config = load_config("demo", "seed=1")
    assert sources_of(pickle.loads(pickle.dumps(config))).given == ("seed",)
    assert sources_of(with_values(config, {"train.steps": 7})).given == ("seed",)
    assert "train.steps" in sources_of(replace(config, train=replace(config.train, steps=7))).given
    assert json.loads(json.dumps(asdict(config)))["seed"] == 1


def test_a_setting_must_say_what_it_may_do_and_no_weight_depends_on_one_that_may_change():
    with pytest.raises(TypeError, match="on_resume"):
        setting(1)
    assert list(RULES) == list(as_flat_dict(Config()))
    assert {rules.on_resume for rules in RULES.values() if rules.in_fine_tune is InFineTune.PARENTS} == {OnResume.FIXED}


def test_steps_can_be_left_open_only_under_a_budget():
    assert load_config("demo", "train.steps=null", "train.minutes=1").train.steps is None
    with pytest.raises(UserError, match="without an end"):
        load_config("demo", "train.steps=null")


def test_a_pattern_in_a_list_needs_no_quotes():
    assert load_config("demo", "train.freeze=[embedding,*kernel, */bias]").train.freeze == (
        "embedding",
        "*kernel",
        "*/bias",
    )
