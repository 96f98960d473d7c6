"""What a newcomer does: install the package alone, with whatever pip resolves today, and follow the README."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import QUICK_COMPILING, ROOT, USERS_ENVIRONMENT

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def newest_python():
    """Of those on the PATH and in pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for minor in range(30, sys.version_info.minor, -1):
        for python in [shutil.which(f"python3.{minor}"), *pyenv.glob(f"versions/*/bin/python3.{minor}")]:
            if python and subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
                return python
    return pytest.skip("there is no newer Python than this one")


@pytest.fixture
def outside(tmp_path):
    """As in a shell whose environment is `tmp_path / "env"`."""
    unset = ("PYTHONPATH", "JAX_PLATFORMS", *QUICK_COMPILING)
    own = {"PATH": f"{tmp_path}/env/bin{os.pathsep}{os.environ['PATH']}", "ATTN_JAX_CACHE": str(tmp_path / "cache")}
    return {"cwd": tmp_path, "env": {key: x for key, x in USERS_ENVIRONMENT.items() if key not in unset} | own}


@pytest.mark.parametrize("python", [lambda: sys.executable, newest_python], ids=["this_python", "newest_python"])
def test_a_wheel_alone_runs_the_readmes_first_example_and_the_demo(python, tmp_path, outside):
    call(python(), "-m", "venv", tmp_path / "env")
    call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    call(tmp_path / "env/bin/pip", "install", "--no-compile", next(tmp_path.glob("*.whl")), **outside)

    readme = Path(shutil.copy(ROOT / "README.md", tmp_path)).read_text(encoding="utf-8")
    console = re.search(r"```console\n(.*?)```", readme, re.DOTALL)[1]
    (install, _), *commands = re.findall(r"^\$ (.*)\n([^$]*)", console, re.MULTILINE)
    assert install.startswith("pip install . ")
    assert any(shown for _, shown in commands)
    for command, shown in commands:
        assert call(command, shell=True, **outside).stdout == shown
    assert (tmp_path / "README.fr.md").read_text(encoding="utf-8").count("```") == readme.count("```")

    demo = call("attn-jax", "train", "demo", **outside)
    assert "synthetic" in demo.stderr
    assert float(re.search(r"^BLEU +(\S+)", demo.stdout, re.MULTILINE)[1]) >= 90

    english = "If the teacher has sold forty-two books today, the child sees a dog.\n"
    german = "Wenn der Lehrer heute zweiundvierzig Bücher verkauft hat, sieht das Kind einen Hund.\n"
    assert call("attn-jax", "translate", "runs/demo", input=english, **outside).stdout == german

    example, _ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/translating.md").read_text(encoding="utf-8"), re.DOTALL
    )
    call("python", "-c", example, **outside)  # which asserts what it shows
    shutil.rmtree(tmp_path / "env")  # over a gigabyte, which pytest would keep


def test_the_demo_runs_after_an_install_from_git(tmp_path, outside):
    """Into a new environment that borrows this one's dependencies, but not its link to the checkout."""
    call(sys.executable, "-m", "venv", tmp_path / "env")
    call(tmp_path / "env/bin/pip", "install", "--no-deps", f"git+{ROOT.as_uri()}")
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert "BLEU" in call("attn-jax", "train", "demo", "train.steps=5", **outside).stdout
