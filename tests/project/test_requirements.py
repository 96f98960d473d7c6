"""What the package, the Makefile and the manual have people install."""

import importlib.metadata
import re
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def brought_by(extras):
    for requirement in (Requirement(line) for extra in extras for line in EXTRAS[extra]):
        yield from brought_by(requirement.extras) if requirement.name == "attn-jax" else [requirement]


def cudas_of(text):
    """Those that the extras in this text bring. JAX's `cuda` is CUDA 12, and our PyTorch has CUDA 13."""
    extras = [name for names in re.findall(r"(?:\.|attn-jax|\.whl)\[([\w,-]+)\]", text) for name in names.split(",")]
    brought = list(brought_by(extras))
    found = {13 if "13" in extra else 12 for x in brought if x.name == "jax" for extra in x.extras if "cuda" in extra}
    return found | {13 for x in brought if x.name == "torch"}


def commands_of(target):
    return subprocess.check_output(["make", "--dry-run", "--always-make", target], cwd=ROOT, text=True)


def test_no_dependency_may_reach_its_next_major_version():
    needed = list(map(Requirement, PROJECT["dependencies"]))
    assert [x.name for x in (*needed, *brought_by(EXTRAS)) if "99999" in x.specifier] == []
    for requirement in needed:
        major = int(importlib.metadata.version(requirement.name).partition(".")[0])
        assert str(major + 1) not in requirement.specifier, requirement
    assert "0.11.1" not in next(x for x in needed if x.name == "jax").specifier


@pytest.mark.parametrize("target", ["test-gpu", "test-compiled"])
def test_the_gpu_tests_get_what_users_get_and_no_other_cuda(target):
    [install] = [line for line in commands_of(target).splitlines() if "pip install" in line]
    assert (cudas_of(install), "jax" in install, ".venv-cuda/" in install) == ({12}, False, True)


def test_no_extra_and_no_line_of_the_manual_brings_two_cudas():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    lines = [line for page in pages for line in page.read_text(encoding="utf-8").splitlines() if "pip install" in line]
    assert [line for line in [*lines, *(f".[{extra}]" for extra in EXTRAS)] if len(cudas_of(line)) > 1] == []
    assert any(x.name == "jax" and x.extras for x in brought_by(["benchmarks-cuda"]))


def test_colabs_recipe_upgrades_jaxs_plugin_along_with_jax():
    recipe = (ROOT / "docs/training.md").read_text(encoding="utf-8").partition("## Colab")[2]
    [install] = re.findall(r"^%pip install .*", recipe, re.MULTILINE)
    assert cudas_of(install) == {12}
