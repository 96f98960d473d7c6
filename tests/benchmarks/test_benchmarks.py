"""The benchmarks run, and compare like with like. Nothing here asserts a speed."""

import json
import math
import re
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

import attn_jax
from attn_jax.batches.stream import Cursor
from attn_jax.batches.training_data import prepare
from attn_jax.config.loading import load_config, with_values
from attn_jax.core.model.inspection import param_shapes, training_flops
from attn_jax.core.model.transformer import Transformer
from benchmarks import decode, gpu, train
from benchmarks.harness import results, variants, workload
from benchmarks.harness.turns import Record, Turn
from benchmarks.model import ablation_report, ablation_trials
from benchmarks.model.together import Trial, train_together
from tests.helpers import ROOT


def test_the_flops_of_an_update_are_six_for_each_weight_that_a_token_meets():
    config = load_config("base", "model.d_k=16", "model.encoder_layers=3").model
    expected = 0
    for path, array in jax.tree.leaves_with_path(param_shapes(Transformer(config, 1000))):
        names = [part.key for part in path]
        if array.ndim == 2:
            expected += 6 * array.size * (7 if "encoder" in names or "kv" in names else 11)
    assert training_flops(config, 1000, 7, 11) == expected


def test_ratios_are_of_medians_and_leave_compilation_out():
    def record(*seconds):
        return Record(Turn(100, 50), [Turn(100, s, flops=10) for s in seconds], peak_bytes=1)

    records = {results.MATRIX_PRODUCT: record(1), results.OURS: record(2, 9, 1), "peer": record(5, 6, 7)}
    summary = results.summarize(records, {})
    assert summary["ratios"] == {"peer": pytest.approx(3)}
    assert summary["results"][results.OURS]["share_of_matrix_rate"] == 0.5
    assert summary["results"][results.OURS]["compile_seconds"] == 48


@pytest.mark.parametrize("norm", ["post", "pre"])
def test_the_pytorch_peer_has_our_parameters_and_our_dropout_sites(norm):
    torch = pytest.importorskip("torch")
    from benchmarks.harness.torch_training import Model

    config = load_config("multi30k", f"model.norm={norm}")
    peer, ours = Model(config, 500), param_shapes(Transformer(config.model, 500))
    assert sum(weight.numel() for weight in peer.parameters()) == sum(array.size for array in jax.tree.leaves(ours))

    sites = []
    for module in peer.modules():
        if isinstance(module, torch.nn.Dropout):
            module.register_forward_hook(lambda module, *_: sites.append(module.p))
    peer(torch.ones(2, 3).long(), torch.ones(2, 3).long())
    assert sites == [0.15] * (2 + 4 * 2 + 4 * 3)


def run_benchmark(name, words, tmp_path):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, words), "--json", tmp_path / "out.json"]
    subprocess.run(command, cwd=ROOT, check=True)
    return json.loads((tmp_path / "out.json").read_text())


def test_the_gpu_rows_come_in_parts_of_under_eight_minutes_and_try_every_choice():
    parts = [row.part for row in gpu.ROWS.values()]
    assert parts == sorted(parts)
    for part in parts:
        assert sum(row.seconds for row in gpu.ROWS.values() if row.part == part) < 8 * 60
    words = {word for row in gpu.ROWS.values() for word in row.command.split()}
    not_for_one_gpu = {"unstacked-state", "float32", "whole-cpu", "plain-cpu"}
    assert set(variants.VARIANTS) - words == not_for_one_gpu


def test_a_row_that_runs_over_is_stopped():
    assert gpu.run([sys.executable, "-c", "import time; time.sleep(60)"], 0.2).startswith("stopped after")


@pytest.mark.slow
def test_every_gpu_row_runs_on_a_cpu_with_no_data(tmp_path):
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--output", tmp_path], cwd=ROOT, check=True)
    for name, row in gpu.ROWS.items():
        summary = json.loads((tmp_path / "rehearsal" / f"{name}.json").read_text())
        rivals = set(row.command.split()) & {*variants.VARIANTS, *train.PEERS, *decode.PEERS}
        assert rivals <= set(summary.get("ratios", ()))
        assert all(np.isfinite(ratio) and ratio > 0 for ratio in summary.get("ratios", {}).values())


@pytest.mark.slow
def test_the_host_benchmark_runs(tiny_words, tmp_path):
    summary = run_benchmark("training.host", ["base", *tiny_words, "--updates", 20], tmp_path)
    assert summary["mean_ms"] > 0
    assert 0 <= summary["idle_share"] < 1


@pytest.mark.slow
def test_a_steps_memory_grows_with_the_length_of_a_row_and_not_with_its_square(tmp_path):
    sizes = ["d_model=32", "d_ff=64", "encoder_layers=1", "decoder_layers=1", "positions=relative"]
    words = [*(f"model.{x}" for x in sizes), "tokenizer.vocab_size=300", "--layers", 1, "--lengths", 1024, 4096]
    short, long = run_benchmark("training.growth", words, tmp_path)["memory_in_millions"].values()
    assert [2 < long[name] / short[name] < 6 for name in short] == [True] * 3


@pytest.mark.slow
def test_the_data_benchmarks_run(tmp_path):
    [row] = run_benchmark("batches.scale", ["--pairs", 20_000], tmp_path)["rows"]
    assert 20 < row["mean_target_tokens"] < 40
    [row] = run_benchmark("batches.plain_text", ["--gigabytes", 0.002], tmp_path)["rows"]
    assert row["bytes"] == pytest.approx(2e6, rel=0.2)


@pytest.mark.slow
def test_pretraining_is_timed_beside_transformers(corpus, tmp_path):
    sizes = "model.d_model=16 model.d_ff=32 model.encoder_layers=1 model.decoder_layers=1 tokenizer.vocab_size=700"
    words = f"pretrain data.train={corpus / 'train.en'} {sizes} train.batch_tokens=1024 --rounds 1 --steps 2"
    assert list(run_benchmark("train", [*words.split(), "--peers", "torch-float32"], tmp_path)["ratios"]) == [
        "torch-float32"
    ]


@pytest.mark.slow
def test_the_benchmarks_of_a_trained_model_run(finished_run, corpus, tmp_path):
    source, engine = corpus / "test.en", "runtime.engine=ctranslate2"
    served = run_benchmark("serving.clients", [finished_run, engine, "--source", source, "--seconds", 1], tmp_path)
    assert (served["errors"], served["requests"] >= 16) == (0, True)
    peers = ["our-ctranslate2", "ctranslate2-int8"]
    words = [f"data.train={corpus / 'test'}", "--model", finished_run, "--rounds", 1, "--peers", *peers]
    assert list(run_benchmark("decode", words, tmp_path)["ratios"]) == peers


def test_without_multi30k_a_benchmark_says_that_it_times_synthetic_text(tmp_path, capsys):
    work = workload._workload(load_config("multi30k", "tokenizer.vocab_size=900"), tmp_path)
    assert ("synthetic" in work.text, work.tokenizer().vocab_size, work.config.train.optimizer) == (True, 900, "adam")
    assert "warning: timing synthetic sentences" in capsys.readouterr().err


def test_a_probe_is_judged_by_its_end_and_one_that_diverged_never_wins():
    assert ablation_trials.final_loss([9.0] * 18 + [3.0, 2.0]) == 2.5
    assert min(ablation_trials.final_loss([1.0, end]) for end in (float("nan"), 7.0)) == 7.0


@pytest.mark.parametrize("count", [2, 5, 6])
@pytest.mark.parametrize("beyond_the_best", [1.0, math.inf])
def test_the_probes_find_the_best_rate_wherever_it_lies(count, beyond_the_best):
    rates = [2.0**power for power in range(count)]
    for best in rates:
        tried = []

        def losses_at(some, best=best, tried=tried):
            tried += some
            return {rate: best - rate if rate <= best else beyond_the_best * rate for rate in some}

        assert ablation_trials.best_rate(ablation_trials.downhill(rates, losses_at)) == best
        assert len(set(tried)) == len(tried) <= 4


def test_no_learning_curve_leaves_its_panel():
    losses = {"paper": [8.0, 1.5], "far above": [190.0, 25.0], "far below": [0.9, 0.01], "diverged": [1e4, math.nan]}
    results = {name: {"trials": [{"steps": 10, "curve": curve}]} for name, curve in losses.items()}
    panels = ablation_report.curves(results).axes
    assert [axes.get_title() for axes in panels] == list(losses)[1:]
    for axes in panels:
        low, high = axes.get_ylim()
        shown = losses["paper"] + losses[axes.get_title()]
        assert low < np.nanmin(shown) < np.nanmax(shown) < high


@pytest.mark.slow
def test_the_ablations_resume_and_refuse_other_settings(tiny_words, tmp_path):
    def ablations(*words):
        options = ["--variants", "paper", "concat-residual", "--seeds", "1", "--rates", "1e-6", "0.02"]
        options += ["--output", tmp_path]
        command = [
            sys.executable,
            "-m",
            "benchmarks.model.ablations",
            *tiny_words,
            "data.max_length=9",
            *options,
            *words,
        ]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    second_seed = ablations("--variants", "paper", "--seeds", "2")
    first, again, other = ablations(), ablations(), ablations("train.steps=70")
    assert first.returncode == again.returncode == 0, first.stderr
    paper, concat = json.loads((tmp_path / "results.json").read_text()).values()
    assert concat["parameters"] - paper["parameters"] == 5 * (32 * 16 + 16)
    assert re.search(rf"\| paper \| {paper['parameters']:,} \| \d+ \| 0.01 \|", first.stdout)
    assert list(paper["gradient_norms"]) == ["encoder 0", "decoder 0"]
    assert paper["trials"][0]["long"]["pairs"] > 0
    assert [[trial["seed"] for trial in result["trials"]] for result in (paper, concat)] == [[0, 1], [0]]
    assert [run.stderr.count("== ") for run in (second_seed, first, again)] == [2 + 2, 2 + 1, 0]  # probes + seeds
    assert (other.returncode, "another train.steps" in other.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_trials_that_train_together_learn_as_each_does_alone(tiny_words):
    config = load_config("base", *tiny_words, "train.steps=5")
    data, trials = prepare(config), [Trial(0.02, 0), Trial(0.002, 1)]
    model = Transformer(config.model, data.tokenizer.vocab_size)
    for trial, together in zip(trials, train_together(model, config, data.stream(config), trials), strict=True):
        own = with_values(config, {"seed": trial.seed, "train.learning_rate": trial.learning_rate})
        state, update = attn_jax.initial_state(model, own), jax.jit(partial(attn_jax.update, model=model, config=own))
        for loss, (batch, _) in zip(together.losses, data.stream(config).from_cursor(Cursor()), strict=False):
            state, metrics = update(state, batch)
            assert loss == pytest.approx(float(metrics.loss.nll) / int(metrics.loss.tokens), rel=1e-4)


@pytest.mark.slow
def test_the_robustness_benchmark_finds_the_guarantees_kept(finished_run, tmp_path):
    rows = run_benchmark("translation.robustness", [finished_run], tmp_path)["results"]
    assert rows["tags"]["% kept"] == rows["placeholders"]["% kept"] == rows["glossary"]["% used"] == 100
    assert rows["glossary"]["% without"] < 50
    assert rows["three_sentences"]["BLEU"] == rows["three_sentences"]["one a line"]
