"""What the command line does to its process: the cache of compiled programs, and the allocator."""

import os
import platform
import subprocess
import sys

import pytest

from tests.helpers import ROOT

COMPILE_THREE = """
import os, jax
from attn_jax.cli.process import set_up_jax
from attn_jax.cli.log import set_up_logging

set_up_logging()
set_up_jax()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(*(jax.jit(function)(3.0) for function in (jax.lax.neg, jax.lax.abs, jax.lax.square)))
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
# Modes do not stop root, so the refusal is made here.
READ_ONLY = """
import os, sys
def refuse(event, details):
    is_writing = event == "os.remove" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
    if is_writing and "compiled" in str(details[0]):
        raise OSError(30, "Read-only file system")
sys.addaudithook(refuse)
"""


def python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    environment = inherited | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.parametrize("setting", ["ATTN_JAX_CACHE", "JAX_COMPILATION_CACHE_DIR"])
@pytest.mark.parametrize("before", [FULL_DISK, READ_ONLY, ""], ids=["full", "read-only", "a file"])
def test_a_cache_that_cannot_be_written_is_one_warning(before, setting, tmp_path):
    if not before:
        (tmp_path / "compiled").touch()
    output, log = python(before + COMPILE_THREE, **{setting: tmp_path / "compiled"})
    assert output == "-3.0 3.0 9.0\n"
    assert (log.count("\n"), log.startswith("warning: cannot keep"), setting in log) == (1, True, True), log


def test_a_cache_works_again_once_the_disk_has_room(tmp_path):
    python(FULL_DISK + COMPILE_THREE, ATTN_JAX_CACHE=tmp_path)
    assert not list(tmp_path.glob("compiled/*-cache"))
    assert python(COMPILE_THREE, ATTN_JAX_CACHE=tmp_path)[1] == ""
    assert len(list(tmp_path.glob("compiled/*-cache"))) == 3


@pytest.mark.parametrize("setting", ["ATTN_JAX_CACHE", "JAX_COMPILATION_CACHE_DIR"])
def test_xla_is_given_no_file_of_its_own_to_write_on_a_gpu(setting, tmp_path):
    code = """
from jax._src.compiler import get_compile_options
owner = get_compile_options(1, 1)  # whose memory the options below point into
options = owner.executable_build_options.debug_options
print(repr(options.xla_gpu_per_fusion_autotune_cache_dir + options.xla_gpu_kernel_cache_file))
"""
    assert python(COMPILE_THREE + code, **{setting: tmp_path})[0].splitlines()[-1] == "''"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("command", "keeps"), [("train", True), ("serve", False), ("translate", False)])
def test_only_training_keeps_the_memory_that_it_frees(command, keeps):
    code = f"""
import sys
from attn_jax import cli

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) // 256

sys.argv = ["attn-jax", "{command}", "missing.yaml"]
try:
    cli.main()
except SystemExit:
    before = megabytes()
    len(b"x" * 2**27)
    print(megabytes() - before > 64)
"""
    output, log = python(code, JAX_PLATFORMS="cpu")
    assert (output, "missing.yaml" in log) == (f"{keeps}\n", True), log
