"""Whole runs on plain text, and what can be done with their models."""

import json

import numpy as np
import pytest
import torch
import transformers

import attn_jax
from attn_jax.config.loading import load_config
from attn_jax.storage.run_folder import RunFolder
from attn_jax.training.plan import fitting
from attn_jax.training.plan.settings import settle
from attn_jax.training.run.loop import train
from benchmarks.interop import first_losses
from tests.helpers import assert_same_run, ended, free_port, process, read_metrics, stop_after

SIZES = "model.d_model=16 model.d_ff=32 model.num_heads=2 model.encoder_layers=1 model.decoder_layers=1"
BRIEF = """
    tokenizer.vocab_size=800 data.max_length=32 train.batch_tokens=512 train.steps=20 train.warmup_steps=5
    train.learning_rate=0.03 train.log_every=2 train.valid_every=10 train.checkpoint_every=5 decode.extra_length=4
"""
PROMPTS = ["The <extra_id_0> sees a <extra_id_1>.", "<extra_id_0> Kind (<extra_id_1>)  hat 12 Äpfel 🍎 und 狗."]


@pytest.fixture(scope="module")
def text(training_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for name, lines in zip(("en.txt", "de.txt"), training_text, strict=True):
        (folder / name).write_text("\n\n".join(lines), "utf-8")
    return folder


@pytest.fixture(scope="module")
def words(text):
    return "pretrain", f"data.train={text}", *SIZES.split(), *BRIEF.split()


@pytest.fixture(scope="module")
def pretrained(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained") / "run"
    assert train(load_config(*words), folder)
    return folder


def test_it_learns_and_a_resume_is_exact(words, pretrained, run):
    losses = read_metrics(pretrained, "valid_loss")
    assert losses[20] < losses[10] < read_metrics(pretrained, "loss")[1] - 1
    assert not train(load_config(*words), run, should_stop=stop_after(10))
    assert train(load_config(*words), run)
    assert (run / "model/weights.npz").read_bytes() == (pretrained / "model/weights.npz").read_bytes()
    assert_same_run(run, pretrained)
    [listed] = attn_jax.list_runs(run)
    assert (listed.best.step, listed.best.valid_loss) == (20, losses[20])


def test_other_text_cannot_resume_it(words, text, pretrained):
    with pytest.raises(attn_jax.UserError, match=r"data\.train changed"):
        train(load_config(*words, f"data.train={text / 'en.txt'}"), pretrained)


def test_validation_is_the_loss_that_transformers_finds_on_the_held_out_pairs(words, pretrained, tmp_path):
    attn_jax.export(pretrained, tmp_path / "t5", "huggingface")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "t5").eval()
    pairs = attn_jax.prepare_run(config := load_config(*words)).validation_pairs(config)
    sources, targets = ([torch.tensor([[*x, 1]]) for x in side.lists(np.arange(len(side.lengths)))] for side in pairs)
    losses = [model(input_ids=a, labels=b).loss.item() for a, b in zip(sources, targets, strict=True)]
    expected = np.average(losses, weights=pairs.target.lengths + 1)
    assert read_metrics(pretrained, "valid_loss")[20] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        "",
        pytest.param("model.tie_output=false model.activation=relu model.d_k=4 model.d_v=4", marks=pytest.mark.slow),
        pytest.param(
            "model.scale_attention=false model.scale_embeddings=false model.scale_output=true model.activation=swiglu",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_export_is_a_t5_with_the_same_tokens_and_logits(changes, words, tmp_path):
    ours = attn_jax.prepare(load_config(*words, *changes.split())).seq2seq
    attn_jax.export(ours, tmp_path / "t5", "huggingface")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "t5").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "t5")
    answers = ["<extra_id_0> child <extra_id_1> dog", "<extra_id_0> Das"]
    batch, theirs = (
        ours.batch(PROMPTS, answers),
        tokenizer(PROMPTS, text_target=answers, padding=True, return_tensors="pt"),
    )
    assert (theirs["input_ids"].tolist(), theirs["labels"].tolist()) == (batch.source.tolist(), batch.target.tolist())
    assert tokenizer.decode(tokenizer.encode("Zwölf 🍎, 狗."), skip_special_tokens=True) == "Zwölf 🍎, 狗."

    real, logits = batch.target_segments > 0, np.asarray(ours.logits(batch))
    assert isinstance(model, transformers.T5ForConditionalGeneration)
    np.testing.assert_allclose(model(**theirs).logits.detach().numpy()[real], logits[real], atol=1e-4)
    again = attn_jax.pretrained(tmp_path / "t5")
    np.testing.assert_allclose(np.asarray(again.logits(again.batch(PROMPTS, answers)))[real], logits[real], atol=1e-4)


def test_generate_answers_with_sentinels(pretrained, cli):
    model = attn_jax.pretrained(pretrained)
    [answer] = model.decode(attn_jax.generate(model, model.batch(PROMPTS[:1]), beam_size=1))
    assert answer.startswith("<extra_id_0>")
    for engine in ("jax", "ctranslate2"):
        assert cli("generate", pretrained, "decode.beam_size=1", f"runtime.engine={engine}", stdin=PROMPTS[0].encode())[
            :2
        ] == (
            0,
            f"{answer}\n",
        )


@pytest.mark.slow
def test_a_fine_tune_of_it_gets_the_recipe_for_a_new_task_and_keeps_that_on_a_resume(pretrained, corpus, run):
    words = (
        f"finetune train.init_from={pretrained} data.train={corpus / 'train'} data.source_lang=en data.target_lang=de"
    )
    words += " data.hold_out=10 train.steps=6 train.warmup_steps=2 train.batch_tokens=512 train.row_length=32"
    asked = load_config(*words.split(), "train.best_by=loss", "train.valid_beam_size=1", "decode.extra_length=4")
    assert not train(asked, run, should_stop=stop_after(3))
    config = RunFolder(run).read().config
    assert (config.data.is_translation, config.data.noise_density, config.decode.plain) == (True, None, False)
    assert (config.train.optimizer, config.train.valid_every, config.model.d_model) == ("muon", 2, 16)
    assert train(asked, run)
    assert RunFolder(run).read().config == config
    assert read_metrics(run, "valid_loss")[6] < read_metrics(run, "valid_loss")[0]
    assert settle(load_config("finetune", f"train.init_from={run}")).config.train.optimizer == "adam"


def test_going_on_from_a_t5_gives_transformers_losses(published, text, run):
    words = f"data.train={text}", "data.max_length=32", "train.batch_tokens=256", "train.learning_rate=0.003"
    losses = first_losses.compare(str(published("t5")), run, *words, preset="pretrain")
    np.testing.assert_allclose(losses["ours"], losses["transformers"], atol=1e-3)
    assert len(losses["ours"]) == 10


def test_a_published_parent_keeps_its_architecture_and_may_gain_letters(published, tmp_path):
    (tmp_path / "notes.txt").write_text("Der Hund sieht das Ø.\n\n" * 50 + "Das Kind.", "utf-8")
    words = f"train.init_from={published('t5')}", f"data.train={tmp_path / 'notes.txt'}"
    data = attn_jax.prepare_run(load_config("pretrain", *words, "data.max_length=32", "tokenizer.add_characters=true"))
    assert data.config.model == attn_jax.pretrained(published("t5")).config.model
    assert (data.config.train.optimizer, data.config.train.patience) == ("adam", 5)
    assert "das Ø." in data.tokenizer.decode(np.fromfile(data.folder / "train.tokens", "<u2"))


def test_going_on_from_a_run_keeps_its_rows_and_the_presets_recipe(pretrained):
    config = settle(load_config("pretrain_base", f"train.init_from={pretrained}", "data.train=more")).config
    assert (config.data.max_length, config.model.d_model, config.model.tie_output) == (32, 16, True)
    assert (config.train.optimizer, config.train.learning_rate) == ("adam", 1e-4)


def test_a_metric_is_refused(words, run):
    with pytest.raises(attn_jax.UserError, match="Leave out metric"):
        attn_jax.train(*words, run=run, metric=lambda *texts: 0.0)


@pytest.mark.slow
def test_a_t5_that_went_on_pretraining_is_still_asked_to_translate_by_its_prefix(published, text, corpus, run):
    parent = attn_jax.pretrained(published("t5"), target_lang="de")
    config = load_config("pretrain", f"train.init_from={published('t5')}", f"data.train={text}", "data.max_length=32")
    attn_jax.prepare(config).seq2seq.save(run)
    words = f"train.init_from={run}", f"data.train={corpus / 'train'}", "data.source_lang=en", "data.target_lang=de"
    for model in (
        attn_jax.prepare(load_config("finetune", *words)).seq2seq,
        attn_jax.pretrained(run, target_lang="de"),
    ):
        assert model.batch("A dog.").source.tolist() == parent.batch("A dog.").source.tolist()


def test_a_parent_without_sentinels_is_refused(published, finished_run, text, cli, run):
    for parent in (published("bart"), finished_run):
        status, _, log = cli("train", "pretrain", f"data.train={text}", f"train.init_from={parent}", "--run", run)
        assert (status, f"{parent} has no sentinels" in log, run.exists()) == (2, True, False), log


def test_the_size_follows_the_text_and_the_time():
    def width(tokens, minutes):
        config = load_config("pretrain", f"train.minutes={minutes}")
        return fitting.fitted(config, fitting.Facts(tokens, 8000, 2e11)).model.d_model

    assert width(10**5, 6000) == width(10**9, 3) < width(10**9, 60) < width(10**9, 6000)


def test_pretrain_base_has_the_weights_of_t5_1_1_base():
    assert attn_jax.estimate(load_config("pretrain_base")).parameters == 247_577_856


@pytest.mark.slow
@pytest.mark.parametrize("shards", ["false", "true"])
def test_two_hosts_get_the_losses_of_one(shards, words, run, tmp_path):
    words = *words, "model.dropout=0"  # whose masks depend on the devices
    assert train(load_config(*words), tmp_path / "alone")
    cluster = f"cluster.coordinator=127.0.0.1:{free_port()}", "cluster.hosts=2", f"runtime.shard_state={shards}"
    command = "train", *words, *cluster, "--run", run
    with process(*command, "cluster.index=0", devices=2) as a, process(*command, "cluster.index=1", devices=2) as b:
        statuses, logs = zip(ended(a), ended(b), strict=True)
    assert statuses == (0, 0), logs
    for name in ("loss", "tokens", "valid_loss"):
        assert read_metrics(run, name) == pytest.approx(read_metrics(tmp_path / "alone", name), rel=2e-3)
    assert "2 hosts" in json.loads((run / "run.json").read_text())["starts"][0]["runtime"]
