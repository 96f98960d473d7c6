"""The notebooks run from top to bottom in a real kernel, on the public API alone."""

import ast
import re

import jax
import nbformat
import pytest
from nbclient import NotebookClient

import attn_jax
from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=[path.stem for path in NOTEBOOKS])


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.fixture
def execute(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    return lambda notebook: NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_draws_the_plots_that_it_stores(path, execute, on_the_hub):
    if path.name.startswith("5"):
        on_the_hub("google-t5/t5-small")
    notebook = nbformat.read(path, as_version=4)
    stored = plots(notebook)
    for cell in notebook.cells:
        cell.source = re.sub(r"STEPS = \d+", "STEPS = 10", cell.source)
    shown = outputs(execute(notebook))
    assert plots(notebook) == stored > 0
    assert [output.text for output in shown if output.get("name") == "stderr" and "Warning:" in output.text] == []
    if path.name.startswith("1"):
        assert any('<progress value="10" max="10">' in output.get("data", {}).get("text/html", "") for output in shown)


@each_notebook
def test_a_notebook_is_small_and_keeps_to_the_public_api(path):
    assert path.stat().st_size < 300_000
    cells = nbformat.read(path, as_version=4).cells
    nodes = list(ast.walk(ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "attn_jax"}
    assert set() < used <= set(attn_jax.__all__)
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "attn_jax" in line] == ["import attn_jax"]


def test_the_loop_that_fine_tunes_t5_is_one_cell_of_under_40_lines():
    [cell] = [cell.source for cell in nbformat.read(NOTEBOOKS[4], as_version=4).cells if "jax.pmap" in cell.source]
    assert all(word in cell for word in ("import optax", "import orbax", "attn_jax.pretrained"))
    assert len(cell.splitlines()) < 40


@pytest.mark.slow
def test_the_stop_button_returns_the_history(execute, tiny_words):
    code = f"""
import os, signal, threading, time, pathlib
import attn_jax

def press_stop():
    while not pathlib.Path("run/checkpoints/5").exists():
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGINT)  # as Jupyter does

threading.Thread(target=press_stop).start()
history = attn_jax.train("base", *{tiny_words}, "train.steps=100000", run="run")
print(history.interrupted, history.curve("loss")[0][-1])
print(attn_jax.load("run", checkpoint="last").origin)
"""
    notebook = execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]))
    printed = "".join(output.text for output in outputs(notebook) if output.get("name") == "stdout")
    assert re.fullmatch(r"True (\d+)\nthe last checkpoint \(step \1, EMA weights\)\n", printed)
