"""Reading a published model's weights: in little memory, and never another model's."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from attn_jax.errors import UserError
from attn_jax.interop import tensors
from attn_jax.interop.opening import open_model
from attn_jax.interop.published import _COPIES_IN_MEMORY
from tests.helpers import ROOT
from tests.interop.test_families import Theirs, load
from tests.published import change_json

# The kernel's own count of the peak. A first, tiny model brings all the imports.
PEAK_OF_LOAD = """
import re, sys, attn_jax
def megabytes(key): return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
attn_jax.load(sys.argv[1])
before = megabytes("VmRSS")
attn_jax.load(sys.argv[2])
print(megabytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("sizes", [{"vocab_size": 40_000}, {"encoder_ffn_dim": 8192, "decoder_ffn_dim": 8192}])
def test_loading_takes_no_more_memory_than_the_guard_expects(published, tmp_path, file, sizes):
    folder = shutil.copytree(published("nllb"), tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    config = transformers.M2M100Config.from_pretrained(folder, d_model=768, encoder_layers=2, **sizes)
    model = transformers.M2M100ForConditionalGeneration(config)
    config.save_pretrained(folder)
    if file.endswith(".bin"):
        torch.save(model.state_dict(), folder / file)
    else:  # with the shared matrix stored under each of its names
        safetensors.torch.save_file({key: x.clone() for key, x in model.state_dict().items()}, folder / file)
    peak = subprocess.check_output([sys.executable, "-c", PEAK_OF_LOAD, published("nllb"), folder], cwd=ROOT)
    assert float(peak) < _COPIES_IN_MEMORY * 4 * model.num_parameters() / 2**20


@pytest.mark.parametrize("as_zip", [True, False])
def test_tensors_of_any_layout_are_read_in_blocks_as_pytorch_has_them(tmp_path, monkeypatch, as_zip):
    monkeypatch.setattr(tensors, "_BLOCK", 7)
    base = torch.randn(9, 6, 4, generator=torch.Generator().manual_seed(0))
    saved = {"whole": base, "turned": base.permute(2, 0, 1), "part": base[2:8:2, 1:, 3], "half": base[3].bfloat16()}
    torch.save(saved, path := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=as_zip)
    np.testing.assert_equal(tensors.read_tensors(tmp_path), {key: x.float().numpy() for key, x in saved.items()})
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="is damaged"):
        tensors.read_tensors(tmp_path)


@pytest.mark.parametrize(
    "names", [("I8", "int8"), ("U8", "uint8"), ("I16", "int16"), ("I32", "int32"), ("BOOL", "bool")]
)
@pytest.mark.parametrize(
    ("save", "name"), [(safetensors.torch.save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")]
)
def test_quantised_weights_are_named_as_such_and_other_integers_are_passed_over(tmp_path, save, name, names):
    dtype, shown = getattr(torch, names[1]), names[1] if save is torch.save else names[0]
    save({"fc.weight": torch.ones(2, 2), "position_ids": torch.ones(1, 2, dtype=dtype)}, tmp_path / name)
    assert list(tensors.read_tensors(tmp_path)) == ["fc.weight"]
    save({"fc.weight": torch.ones(2, 2, dtype=dtype)}, tmp_path / name)
    with pytest.raises(UserError, match=rf"has fc\.weight in {shown}\. Give a model whose weights are not quantised"):
        tensors.read_tensors(tmp_path)


@pytest.mark.parametrize("in_place", [False, True])
def test_other_weights_of_the_same_size_and_time_are_converted_anew(published, text, tmp_path, in_place):
    def score(folder, engine):
        for file in folder.iterdir():
            os.utime(file, (0, 0))
        return load(folder, "t5", f"runtime.engine={engine}").score(*text)[0].log_probability

    first = shutil.copytree(published("t5"), tmp_path / "first")
    before = score(first, "ctranslate2")
    second = first if in_place else shutil.copytree(first, tmp_path / "second")
    weights = {key: x * 0.9 for key, x in safetensors.torch.load_file(second / "model.safetensors").items()}
    (second / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    assert before != pytest.approx(score(second, "ctranslate2"), rel=1e-3)
    assert score(second, "ctranslate2") == pytest.approx(score(second, "jax"), rel=1e-4)


def test_t5s_activation_is_the_one_that_transformers_takes(published, text, tmp_path):
    folder = shutil.copytree(published("t5"), tmp_path / "t5")
    change_json(folder / "config.json", dense_act_fn="silu")  # beside feed_forward_proj=relu
    theirs = Theirs(folder, "t5")
    [ours] = load(folder, "t5").score(text[0][:1], text[1][:1])
    expected = theirs.model(**theirs.batch(text[0][:1], text[1][:1])).loss.item()
    assert -ours.log_probability / ours.tokens == pytest.approx(expected, rel=1e-4)
    assert open_model(folder).config.model.activation == "swish"
