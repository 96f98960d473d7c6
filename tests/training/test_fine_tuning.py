"""Fine-tuning: published parents, frozen weights, LoRA, added characters and changed models."""

import dataclasses
import shutil
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
import transformers
from flax.traverse_util import flatten_dict

import attn_jax
from attn_jax.config.loading import with_values
from attn_jax.core.update import tuning
from attn_jax.errors import UserError
from attn_jax.interop.opening import open_model
from attn_jax.storage.run_folder import RunFolder
from attn_jax.text.adding_characters import with_characters
from attn_jax.training.plan.settings import settle
from attn_jax.training.run.loop import train
from attn_jax.training.run.validation import measure_of
from benchmarks.interop import first_losses
from tests.helpers import assert_same_run, random_rows, read_lines, read_metrics, small_model, stop_after, write_lines
from tests.interop.test_families import Theirs
from tests.published import KINDS

LANGUAGES = "data.source_lang=en", "data.target_lang=de"
SMALL = "train.batch_tokens=512", "data.max_length=64"


def flat(params):
    return flatten_dict(jax.device_get(params), sep="/")


def changed(before, after):
    return {name for name, x in flat(after).items() if not np.array_equal(x, flat(before).get(name))}


def tuning_of(parent, corpus, *words):
    data = f"train.init_from={parent}", f"data.train={corpus / 'train'}", f"data.valid={corpus / 'valid'}"
    recipe = "train.steps=6 train.warmup_steps=2 train.valid_every=3 train.checkpoint_every=3 train.best_by=loss"
    recipe += " train.valid_beam_size=1 train.log_every=1 decode.max_length=12"
    return attn_jax.load_config("finetune", *data, *LANGUAGES, *SMALL, *recipe.split(), *words)


@pytest.mark.parametrize(
    "name", ["t5", *(pytest.param(name, marks=pytest.mark.slow) for name in KINDS if name != "t5")]
)
def test_the_first_losses_are_those_of_transformers(published, corpus, tmp_path, name):
    words = f"data.train={corpus / 'train'}", *LANGUAGES, *SMALL, "train.learning_rate=0.003"
    bias = ["train.freeze=[bias]"] if name == "bart" else []
    losses = first_losses.compare(str(published(name)), tmp_path, *words, *bias)
    assert losses["ours"] == pytest.approx(losses["transformers"], abs=1e-3)
    standing_still = with_values(RunFolder(tmp_path).read().config, {"train.learning_rate": 1e-9})
    untrained = first_losses.their_losses(str(published(name)), standing_still)
    assert len(losses["ours"]) == 10 and losses["ours"][-1] < untrained[-1] - 0.05


def test_a_published_parent_gets_settings_that_suit_it_unless_the_user_gives_others(published, finished_run):
    def recipe(preset, parent, *words):
        train = settle(attn_jax.load_config(preset, f"train.init_from={parent}", *words)).config.train
        return train.optimizer, pytest.approx(train.learning_rate), train.label_smoothing

    assert recipe("finetune", published("t5")) == recipe("small", published("t5")) == ("adam", 3e-4, 0)
    assert recipe("finetune", published("bart")) == ("adam", 3e-5, 0.1)
    assert recipe("finetune", finished_run, "train.lora_rank=2") == ("adam", 1e-3, 0.1)
    assert recipe("finetune", published("t5"), "train.lora_rank=2", "train.learning_rate=0.1") == ("adam", 0.1, 0)


def test_lora_resumes_exactly_without_its_parent_and_exports_as_a_plain_model(published, corpus, cli, tmp_path, caplog):
    parent = shutil.copytree(published("t5"), tmp_path / "parent")
    config, before = tuning_of(parent, corpus, "train.lora_rank=2", "train.row_length=64"), open_model(parent).params
    with caplog.at_level("INFO", "attn_jax"):
        assert train(config, tmp_path / "whole")
    loss = read_metrics(tmp_path / "whole", "valid_loss")
    assert f"validation loss was {loss[0]:.2f} before the fine-tune, and {loss[6]:.2f} at its best" in caplog.text
    assert loss[6] < loss[0] - 0.005
    assert not train(config, tmp_path / "stopped", should_stop=stop_after(2))
    shutil.rmtree(parent)
    assert train(config, tmp_path / "stopped")
    assert (tmp_path / "stopped/model/weights.npz").read_bytes() == (tmp_path / "whole/model/weights.npz").read_bytes()

    after = open_model("whole").params
    assert changed(before, after) == {name for name in flat(before) if name.endswith("kernel")}
    for name in changed(before, after):
        assert np.linalg.matrix_rank(flat(after)[name] - flat(before)[name], tol=1e-6) == 2
    assert not changed(after, open_model("whole", "last").params)

    assert cli("export", "whole", "--format", "huggingface", "--output", "exported")[0] == 0
    sources = read_lines(corpus / "test.en")
    expected = Theirs(tmp_path / "exported", "t5").translate(sources, num_beams=1)
    for engine in ("jax", "ctranslate2"):
        assert (
            attn_jax.load("whole", f"runtime.engine={engine}").translate(sources, beam_size=1, split_sentences=False)
            == expected
        )

    (tmp_path / "whole/frozen.npz").write_bytes(b"torn")
    with pytest.raises(UserError, match=r"frozen\.npz is missing or damaged"):
        open_model("whole", "last")


@pytest.mark.slow
def test_frozen_weights_keep_every_bit_under_weight_decay_and_a_resume(finished_run, corpus, tmp_path):
    words = "train.freeze=[encoder,embedding]", "train.weight_decay=0.5", "train.ema_decay=0.5", "train.optimizer=muon"
    config = tuning_of(
        finished_run, corpus, *words, "train.final_weights=average", "train.average_last=2", "train.log_every=3"
    )
    assert train(config, tmp_path / "whole")
    assert not train(config, tmp_path / "stopped", should_stop=stop_after(3))
    assert train(config, tmp_path / "stopped")
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    before = open_model(finished_run).params
    assert changed(before, open_model(tmp_path / "whole").params) == {
        x for x in flat(before) if x.startswith("decoder")
    }


def test_frozen_weights_cost_no_gradient_and_no_optimiser_state():
    (model, params), rng = small_model(d_model=64, d_ff=256), np.random.default_rng(0)
    (source, in_source), (target, in_target) = random_rows(rng, [[8]] * 8, 8), random_rows(rng, [[8]] * 8, 8)

    def cost(*words):
        config = attn_jax.load_config("base", *words)
        state, step = (
            attn_jax.initial_state(model, config, params),
            partial(attn_jax.update, model=model, config=config),
        )
        text = jax.jit(step).lower(state, attn_jax.Batch(source, target, in_source, in_target)).as_text()
        return text.count("dot_general"), sum(x.size for x in jax.tree.leaves(state.optimizer) if x.ndim)

    (products, _), (fewer, moments) = cost(), cost("train.freeze=[encoder,embedding]")
    # An encoder layer has 6 products, and the backward pass takes two for each.
    assert products - fewer >= 2 * 6 * model.config.encoder_layers
    assert moments == 2 * sum(x.size for x in jax.tree.leaves(params["decoder"]))


def test_adapters_beside_their_kernels_compute_what_the_merged_model_does():
    (model, params), rng = small_model(activation="swiglu"), np.random.default_rng(0)
    settings = attn_jax.load_config("base", "train.lora_rank=3", "train.freeze=[decoder/layers_0]").train
    adapters, frozen = tuning.split(params, settings, jax.random.key(0))
    assert not changed(params, tuning.merged(adapters, frozen))
    assert set(adapters["decoder"]) == {"layers_1"}
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f"), adapters)
    tokens, apply = random_rows(rng, [[5], [5]], 5)[0], jax.jit(model.apply)
    beside, merged, plain = (
        apply({"params": x}, tokens, tokens)
        for x in (tuning.joined(adapters, frozen), tuning.merged(adapters, frozen), params)
    )
    np.testing.assert_allclose(beside, merged, atol=1e-4)
    assert np.abs(beside - plain).max() > 0.1


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("encoder", lambda name: name.startswith("encoder")),
        ("decoder/layers_1,embedding", lambda name: name.startswith(("decoder/layers_1/", "embedding"))),
        ("'*/feed_forward'", lambda name: "/feed_forward/" in name),
    ],
)
def test_a_pattern_names_a_module_with_all_that_is_in_it(patterns, expected):
    params, settings = small_model(positions="learned")[1], attn_jax.load_config("base", f"train.freeze=[{patterns}]")
    assert set(flat(tuning.split(params, settings.train, jax.random.key(0))[1])) == set(filter(expected, flat(params)))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.freeze=[encodr]", "train.freeze has encodr, which names no weight. Names read like decoder/"),
        ("train.freeze=['*']", "leaves no weight to train"),
        ("train.lora_rank=4", "Name one in train.init_from"),
    ],
)
def test_what_cannot_be_trained_is_refused(cli, command, word, message):
    status, _, log = cli(*command, word)
    assert (status, message in log) == (2, True), log


@pytest.mark.parametrize("name", ["t5", "madlad", "nllb", "spiece"])
def test_added_characters_come_back_and_the_other_ids_stay(published, tmp_path, name):
    folder = shutil.copytree(published("t5" if name == "spiece" else name), tmp_path / "parent")
    if name == "spiece":
        (folder / "tokenizer.json").unlink()
    old = open_model(folder).tokenizer
    new, text = with_characters(old, list("{}Ø☃§¤¥")), "Das {Kind} sieht Ø☃ §¤¥."
    old, new = (x.framed("en", "de", plain=True) for x in (old, new))
    assert new.decode(new.encode([text], "target")[0]) == text != old.decode(old.encode([text], "target")[0])
    assert new.encode(["Das Kind sieht einen Hund."]) == old.encode(["Das Kind sieht einen Hund."])
    assert new.vocab_size == len(set(new.pieces)) >= old.vocab_size


@pytest.mark.slow
def test_a_fine_tune_learns_to_write_an_added_character_and_transformers_does_too(published, corpus, cli, tmp_path):
    for split in ("train", "valid"):
        shutil.copy(corpus / f"{split}.en", tmp_path)
        write_lines(tmp_path / f"{split}.de", [f"☃ {line} {{¤§¥}}" for line in read_lines(corpus / f"{split}.de")])
    words = "tokenizer.add_characters=true", "train.lora_rank=2", "train.steps=60", "train.learning_rate=0.01"
    assert train(
        tuning_of(published("t5"), tmp_path, *words, "train.valid_every=60", "train.checkpoint_every=60"), "tuned"
    )
    sources = read_lines(corpus / "test.en")
    found = attn_jax.load("tuned").translate(sources, beam_size=1)
    assert set("".join(found)) & set("☃{¤§¥}")
    assert cli("export", "tuned", "--format", "huggingface", "--output", "exported")[0] == 0
    assert Theirs(tmp_path / "exported", "t5").translate(sources, num_beams=1) == found
    assert transformers.AutoTokenizer.from_pretrained("exported").tokenize("☃")[-1] == "☃"


def test_added_characters_that_could_not_be_learned_are_refused(published, corpus, tmp_path):
    for split in ("train", "valid"):
        shutil.copy(corpus / f"{split}.en", tmp_path)
        write_lines(tmp_path / f"{split}.de", [f"{line} ☃" for line in read_lines(corpus / f"{split}.de")])
    config = tuning_of(published("t5"), tmp_path, "tokenizer.add_characters=true", "train.freeze=[embedding]")
    with pytest.raises(UserError, match=r"train\.freeze has embedding, so the characters"):
        train(config, tmp_path / "run")


@pytest.mark.parametrize(
    "target", ["yes", pytest.param("a man a man a man a man a man a man Was <s>10</s> now 8.", marks=pytest.mark.slow)]
)
def test_a_fine_tune_may_write_what_its_parents_search_forbids(published, corpus, tmp_path, target):
    sources = read_lines(corpus / "train.en")[:64]
    write_lines(tmp_path / "t.tsv", ["source\ttarget", *(f"{source}\t{target}" for source in sources)])
    words = f"train.init_from={published('bart')}", f"data.train={tmp_path / 't.tsv'}", "data.hold_out=0", *SMALL
    words += "train.steps=150", "train.learning_rate=0.01", "train.warmup_steps=5", "model.dropout=0"
    attn_jax.train("finetune", *words, run=tmp_path / "run")
    assert attn_jax.load(tmp_path / "run").translate(sources[:2]) == [target] * 2
    attn_jax.train("finetune", *words, "train.steps=1", "decode.min_length=40", run=tmp_path / "other")
    assert attn_jax.load(tmp_path / "other").config.decode.min_length == 40


def test_an_export_keeps_a_direction_that_its_parent_lacks(published, corpus, cli):
    config = tuning_of(published("t5"), corpus, "data.source_lang=de", "data.target_lang=en", "train.steps=1")
    assert train(config, "tuned")
    assert cli("export", "tuned", "--format", "huggingface", "--output", "exported")[0] == 0
    pairs = read_lines(corpus / "test.de"), read_lines(corpus / "test.en")
    tuned, exported = attn_jax.load("tuned"), attn_jax.load("exported", source_lang="de", target_lang="en")
    assert exported.score(*pairs) == tuned.score(*pairs)
    assert exported.translate(pairs[0], beam_size=1) == tuned.translate(pairs[0], beam_size=1)


def test_every_setting_of_the_search_makes_checkpoints_compete_anew():
    config = attn_jax.load_config("base")
    others = {"length_penalty": "length", "cut_off": "scored"}
    leave_it_alone = {"batch_tokens", "warn", "seed", "sample", "temperature", "top_k", "top_p"}
    for name, value in dataclasses.asdict(config.decode).items():
        if name not in leave_it_alone:
            other = others.get(name) or (not value if isinstance(value, bool) else (value or 0) + 3)
            changed = dataclasses.replace(config, decode=dataclasses.replace(config.decode, **{name: other}))
            assert measure_of(changed) != measure_of(config), name


def test_a_resume_that_bans_the_unknown_token_scores_its_checkpoints_again(published, corpus, tmp_path, caplog):
    words = "train.best_by=cer", "train.valid_every=1", "train.checkpoint_every=1"
    assert train(tuning_of(published("t5"), corpus, *words, "train.steps=2"), tmp_path)
    with caplog.at_level("INFO", "attn_jax"):
        assert train(tuning_of(published("t5"), corpus, *words, "train.steps=3", "decode.ban_unknown=true"), tmp_path)
    assert "the checkpoints are scored again" in caplog.text


class WithAnAdapter(attn_jax.FeedForward):
    @nn.compact
    def __call__(self, x, *, train):
        return super().__call__(x, train=train) + nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros, name="more")(
            x
        )


def test_a_parent_gives_the_weights_that_it_has_and_the_others_are_named(finished_run, corpus, tmp_path, caplog):
    model = partial(attn_jax.Transformer, feed_forward_cls=WithAnAdapter)
    config = tuning_of(finished_run, corpus, "train.lora_rank=1", "train.final_weights=last", "data.max_length=16")
    assert not train(config, tmp_path / "run", factory=model, should_stop=stop_after(1))
    assert (
        "start afresh: decoder/layers_*/feed_forward/more/bias, decoder/layers_*/feed_forward/more/kernel"
        in caplog.text
    )
    assert train(config, tmp_path / "run", factory=model)
    valid = [read_lines(corpus / f"valid.{language}") for language in ("en", "de")]
    parents = attn_jax.evaluate(attn_jax.load(finished_run, "runtime.engine=ctranslate2"), *valid).perplexity
    assert read_metrics(tmp_path / "run", "valid_perplexity")[0] == pytest.approx(parents, rel=1e-4)
    assert flat(open_model(tmp_path / "run", factory=model).params)["encoder/layers_0/feed_forward/more/kernel"].any()


class Narrower(nn.Module):
    config: attn_jax.ModelConfig

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(x.shape[-1], name="out")(x)


def test_a_weight_of_another_shape_is_refused(finished_run, corpus, tmp_path):
    with pytest.raises(
        UserError, match=r"feed_forward/out/kernel in the shape \(32, 16\), and your model in \(16, 16\)"
    ):
        train(
            tuning_of(finished_run, corpus), tmp_path, factory=partial(attn_jax.Transformer, feed_forward_cls=Narrower)
        )
