"""Every kind of preset and option compiles for GPUs. `make test-compiled` runs the slow tests."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from benchmarks.devices.absent_gpus import GPUS
from benchmarks.devices.compiled import summarize
from benchmarks.devices.kernels import read_kernels
from tests.helpers import QUICK_COMPILING, ROOT

PROGRAM = """
%pick (table: f32[1000,8], rows: s32[2,1]) -> f32[2,8] {
  %table = f32[1000,8]{1,0} parameter(0)
  %rows = s32[2,1]{1,0} parameter(1)
  ROOT %picked = f32[2,8]{1,0} gather(%table, %rows), offset_dims={1}
}

%body (x: bf16[7000,1000], w: bf16[1000,5000]) -> bf16[7000,5000] {
  %x = bf16[7000,1000]{1,0} parameter(0)
  %w = bf16[1000,5000]{1,0} parameter(1)
  ROOT %y = (bf16[7000,5000]{1,0}, s8[999]{0}) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul", \
backend_config={"lhs_contracting_dimensions":["1"]}
}

ENTRY %main (a: f32[1000,8], b: s32[2,1]) -> f32[2,8] {
  %a = f32[1000,8]{1,0} parameter(0)
  %b = s32[2,1]{1,0} parameter(1)
  %loop = (f32[]) while(%a), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %c = f32[2,8]{1,0} fusion(%a, %b), kind=kLoop, calls=%pick, metadata={op_name="Transformer.encode/embed/take"}
}
"""
SHALLOW = "model.encoder_layers=1 model.decoder_layers=1"
TODAYS = "model.positions=rotary model.norm_type=rms model.activation=swiglu model.qk_norm=true"
needs_cuda_build = pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs attn-jax[cuda]")


def test_kernels_are_counted_as_on_paper():
    summary = summarize(read_kernels(PROGRAM), GPUS["h100"], 1)
    assert summary["kernels_by_kind"] == {"product": 3, "other": 1}
    assert summary["other_gb_by_part"] == {"embeddings and masks": pytest.approx((64 + 8 + 64) / 1e9)}
    assert summary["modelled_ms"] == pytest.approx(3 * 0.1 + 4 * 0.002, rel=1e-5)  # 70 GFLOP at 700 TFLOP/s


def compiled(words, tmp_path):
    command = [sys.executable, "-m", "benchmarks.devices.compiled", *words.split(), "--json", tmp_path / "out.json"]
    environment = {name: value for name, value in os.environ.items() if name not in QUICK_COMPILING}
    subprocess.run(command, cwd=ROOT, check=True, env=environment)
    return json.loads((tmp_path / "out.json").read_text())


@pytest.mark.slow
@needs_cuda_build
def test_base_keeps_within_its_budget(tmp_path):
    found = compiled("base --gpus h100 --devices 1 --programs step", tmp_path)
    assert (found["cudnn_calls"], "all-reduce" in found["kernels_by_kind"]) == (2 * 18, False)
    assert found["kernels"] <= 1100
    assert found["other_gb"] <= 25
    assert found["modelled_ms"] <= 27


@pytest.mark.slow
@needs_cuda_build
def test_a_padded_vocabulary_costs_the_loss_no_further_pass_over_its_logits(tmp_path):
    words = f"base {SHALLOW} tokenizer.vocab_size=37001 model.output_bias=true --gpus h100 --devices 1 --programs step"
    assert compiled(words, tmp_path)["other_gb"] <= 13


@pytest.mark.slow
@needs_cuda_build
@pytest.mark.parametrize(
    ("words", "calls"),
    [
        ("big --gpus a100", 6),
        ("base --gpus t4", 0),
        ("multi30k_best --gpus h100", 6),  # Muon, R-Drop, clipping, EMA and pre-norm
        ("small train.steps=1000000 --gpus a100 --programs long-step", 6),
        ("wmt14_ende_base_fast runtime.remat=true --gpus h100", 9),
        (f"multi30k {TODAYS} --gpus h100", 6),
        ("base train.micro_batches=3 --gpus h100", 18),
        ("base data.max_length=192 --gpus h100 --programs long-step", 6),
        ("demo model.activation_dropout=0.1 model.residual=concat model.position_merge=concat --gpus h100", 6),
        ("table3_e_learned model.attention_dropout=0.1 --gpus h100", 0),
        ("base model.kv_heads=2 --gpus h100", 6),
        ("base model.positions=relative model.dense_bias=false train.freeze=[encoder] --gpus a100", 6),
        ("table3_b_dk16 --gpus h100", 0),
        ("table3_a_heads1 --gpus h100", 0),  # too wide a head for cuDNN
    ],
)
def test_the_step_calls_cudnn_where_it_can_and_sums_over_devices(words, calls, tmp_path):
    found = compiled(f"--devices 8 --programs step --ensemble 1 {words.replace(' ', f' {SHALLOW} ', 1)}", tmp_path)
    assert found["cudnn_calls"] == calls
    assert found["kernels_by_kind"]["all-reduce"] >= 1


@pytest.mark.slow
@needs_cuda_build
def test_a_short_run_calls_cudnn_in_its_loop_over_layers(tmp_path):
    found = compiled("base train.steps=100 --gpus h100 --devices 8 --programs step", tmp_path)
    assert "in a loop" in found["setup"]
    assert found["cudnn_calls"] == 3 * 18  # forwards, again for the backward pass, and backwards
    assert found["kernels_by_kind"]["all-reduce"] >= 1


@pytest.mark.slow
@needs_cuda_build
@pytest.mark.parametrize(
    ("words", "calls"),
    [
        ("--gpus h100 --ensemble 2", 2),
        ("decode.sample=true decode.top_p=0.9 --gpus a100", 1),
        ("decode.beam_size=1 --gpus t4", 0),
    ],
)
def test_the_search_compiles_and_its_devices_do_not_talk(words, calls, tmp_path):
    found = compiled(f"base {SHALLOW} {words} --devices 8 --programs search", tmp_path)
    assert (found["cudnn_calls"], "all-reduce" in found["kernels_by_kind"]) == (calls, False)


@pytest.mark.slow
@needs_cuda_build
def test_t5_3b_fits_eight_a100s_of_40_gb_with_fused_attention(tmp_path):
    found = compiled("benchmarks/devices/t5_3b.yaml --gpus a100-40gb --devices 8 --programs step", tmp_path)
    assert found["cudnn_calls"] == 3 * 72  # forwards, again under remat, and backwards
    assert found["arguments_gb"] + found["scratch_gb"] < 0.85 * 40


@pytest.mark.slow
@needs_cuda_build
def test_pretrain_base_fits_eight_h100s_in_one_micro_batch(tmp_path):
    found = compiled("pretrain_base --gpus h100 --devices 8 --programs step", tmp_path)
    assert found["setup"].startswith("512 rows of 512 and 120 in 1 micro-batch")
    assert (found["cudnn_calls"], found["kernels_by_kind"]["all-reduce"] >= 1) == (2 * 36, True)


@pytest.mark.slow
@needs_cuda_build
def test_an_imported_model_compiles_for_fine_tuning_and_for_search(tmp_path):
    found = compiled("finetune train.init_from=tests/released/imported --gpus h100 --devices 8", tmp_path)
    assert [row["cudnn_calls"] for row in found["rows"]] == [6, 1]
