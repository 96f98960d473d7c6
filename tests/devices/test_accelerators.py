"""Hosts whose GPU or TPU JAX cannot use. A file stands for the hardware, and a made-up plugin for the broken one."""

import os
import subprocess
import sys

import jax
import pytest

import attn_jax
from attn_jax.devices import accelerators
from attn_jax.errors import UserError
from benchmarks import gpu
from tests.helpers import ROOT, ended, process

HAS_A_GPU = "import pathlib, attn_jax.devices.accelerators as a; a._NVIDIA_DRIVER_FILES = [pathlib.Path.cwd()]"
BROKEN_PLUGINS = {
    "import error": "raise ImportError('too old')",
    "other error on import": "raise AttributeError('too old')",
    "fails to initialise": "def initialize(): raise RuntimeError('too old')",
    "fails to start": """
def start(): raise RuntimeError('too old')
def initialize():
    from jax.extend.backend import register_backend_factory
    register_backend_factory('made_up', start, priority=500, fail_quietly=False)
""",
}


@pytest.fixture
def platforms():
    """Sets which platforms the user has asked for. The back end, which has started, stays the CPU."""
    before = jax.devices() and jax.config.jax_platforms
    yield lambda names: jax.config.update("jax_platforms", names)
    jax.config.update("jax_platforms", before)
    accelerators._warn_of_a_fallback.cache_clear()


@pytest.fixture
def idle_gpu(platforms, tmp_path, monkeypatch):
    monkeypatch.setattr(accelerators, "_NVIDIA_DRIVER_FILES", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    accelerators._warn_of_a_fallback.cache_clear()
    platforms(None)


@pytest.fixture
def with_plugin(tmp_path, monkeypatch):
    """Installs one for the processes that the test starts, in which JAX then chooses its own platform."""
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "jax_plugins").mkdir()
    return (tmp_path / "jax_plugins/made_up.py").write_text


def install_metadata(name, folder, monkeypatch):
    (folder / f"{name}-9.0.dist-info").mkdir()
    (folder / f"{name}-9.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.usefixtures("idle_gpu")
@pytest.mark.parametrize("visible", [None, "0", "1,2", "GPU-8932f937"])
def test_training_is_refused_before_it_reads_or_writes_anything(visible, cli, tmp_path, monkeypatch):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    words = "base", "data.train=absent", "train.init_from=absent"
    with pytest.raises(UserError, match=r"NVIDIA GPU.*pip install 'jax\[cuda.*JAX_PLATFORMS=cpu") as refusal:
        attn_jax.train(*words)
    assert cli("train", *words) == (2, "", f"error: {refusal.value}\n")
    assert not (tmp_path / "runs").exists()


@pytest.mark.usefixtures("idle_gpu")
@pytest.mark.parametrize("way", ["platforms", "devices", "", "-1", "NoDevFiles"])
def test_the_cpu_can_be_asked_for(way, platforms, run_with, monkeypatch, caplog):
    if way == "platforms":
        platforms("cpu")
    elif way != "devices":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", way)
    assert run_with("train.steps=1", "data.valid=null", devices=jax.devices() if way == "devices" else None)
    assert "GPU" not in caplog.text


def test_an_idle_tpu_is_refused_too_and_a_plain_host_is_not(platforms, monkeypatch):
    platforms(None)
    monkeypatch.setattr(accelerators, "_NVIDIA_DRIVER_FILES", [])
    accelerators.check_training_devices()
    monkeypatch.setattr(accelerators.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (4, None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # which says nothing of a TPU
    with pytest.raises(UserError, match=r"a TPU.*jax\[tpu\]"):
        accelerators.check_training_devices()


@pytest.mark.usefixtures("idle_gpu")
def test_a_gpu_in_use_is_not_refused(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    accelerators.check_training_devices()


@pytest.mark.usefixtures("idle_gpu")
def test_the_remedy_brings_no_second_cuda(tmp_path, monkeypatch):
    install_metadata("nvidia_cudnn_cu13", tmp_path, monkeypatch)
    assert "pip install 'jax[cuda13]'" in accelerators.fallback_to_the_cpu()


@pytest.mark.parametrize("plugin", BROKEN_PLUGINS)
def test_a_broken_plugin_is_named_in_one_line(plugin, with_plugin, tmp_path):
    with_plugin(BROKEN_PLUGINS[plugin])
    with process("train", "demo", "--run", tmp_path / "run", before=HAS_A_GPU) as child:
        status, log = ended(child)
    assert (status, log.count("\n"), log.startswith("error: this machine"), "too old" in log) == (2, 1, True, True), log


@pytest.mark.parametrize("command", ["translate", "info"])
def test_other_commands_go_on_with_one_warning(command, with_plugin, finished_run, tiny_words):
    with_plugin(BROKEN_PLUGINS["fails to start"])
    words = [finished_run] if command == "translate" else ["base", *tiny_words]
    with process(command, *words, before=HAS_A_GPU, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        output, log = child.communicate("The child sees a dog.\n")
    assert (child.returncode, bool(output), log.count("too old"), "Traceback" in log) == (0, True, 1, False), log


def test_a_tpu_that_does_not_start_leaves_the_command_line_its_cpu(with_plugin):
    code = """if True:
        import jax
        from attn_jax.cli.process import set_up_jax

        jax.config.update("jax_platforms", "tpu,cpu")  # as JAX does on a TPU host
        set_up_jax()
        print(jax.default_backend())
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"cpu\n"


def test_a_platform_that_is_not_there_is_an_error_without_a_traceback(finished_run):
    with process("translate", finished_run, env={"JAX_PLATFORMS": "made_up"}, stdin=subprocess.DEVNULL) as child:
        status, log = ended(child)
    assert (status, log.count("\n"), "JAX_PLATFORMS=made_up" in log) == (2, 1, True), log


def test_the_gpu_benchmarks_refuse_a_fallback_and_two_cudas(with_plugin, tmp_path, monkeypatch):
    with_plugin(BROKEN_PLUGINS["import error"])
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="too old"):
        gpu.check_installation()
    for name in ("nvidia_cudnn_cu12", "nvidia_cudnn_cu13"):
        install_metadata(name, tmp_path, monkeypatch)
    with pytest.raises(SystemExit, match="both installed"):
        gpu.check_installation()
