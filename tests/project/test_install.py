"""The demo, from an installed copy and outside the checkout."""

import os
import re
import site
import subprocess
import sys

import pytest

from tests.helpers import QUICK_COMPILING, ROOT

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def install(requirement, folder):
    """Into a new environment that borrows this one's dependencies, but not its link to the checkout."""
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/pip", "install", "--no-deps", requirement)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin/attn-jax"


@pytest.fixture
def outside(tmp_path):
    unset = ("PYTHONPATH", *QUICK_COMPILING)
    return {"cwd": tmp_path, "env": {key: value for key, value in os.environ.items() if key not in unset}}


def test_the_demo_from_a_wheel_learns_its_grammar(tmp_path, outside):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    command = install(next(tmp_path.glob("*.whl")), tmp_path / "env")
    demo = call(command, "train", "demo", **outside)
    assert "synthetic" in demo.stderr
    assert float(re.search(r"^BLEU +(\S+)", demo.stdout, re.MULTILINE)[1]) >= 90

    english = "If the teacher has sold forty-two books today, the child sees a dog.\n"
    german = "Wenn der Lehrer heute zweiundvierzig Bücher verkauft hat, sieht das Kind einen Hund.\n"
    assert call(command, "translate", "runs/demo", input=english, **outside).stdout == german

    example, _ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/translating.md").read_text(encoding="utf-8"), re.DOTALL
    )
    call(command.with_name("python"), "-c", example, **outside)  # which asserts what it shows


def test_the_demo_runs_after_an_install_from_git(tmp_path, outside):
    command = install(f"git+{ROOT.as_uri()}", tmp_path / "env")
    assert "BLEU" in call(command, "train", "demo", "train.steps=5", **outside).stdout
