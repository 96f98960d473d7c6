"""Imports point down this list, never up, and names on one line do not import each other."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

LEVELS = [
    {"cli"},
    {"serving"},
    {"pictures"},
    {"training"},
    {"evaluation"},
    {"translation"},
    {"interop"},
    {"storage"},
    {"batches"},
    {"corpus", "devices"},
    {"text"},
    {"config", "files", "progress"},
    {"core"},
    {"errors"},
]
LEVEL = {name: index for index, names in enumerate(LEVELS) for name in names}
PACKAGE = ROOT / "attn_jax"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path not in (PACKAGE / "__init__.py", PACKAGE / "__main__.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    assert len(MODULES) > 30
    for module, path in MODULES.items():
        importer = module.split(".")[0]
        for name in imports(path):
            if name.split(".")[0] == "attn_jax":
                imported = [*name.split("."), "pictures"][1]  # the bare package stands for all of its API
                assert imported == importer or LEVEL[imported] > LEVEL[importer], f"{module} imports {name}"


@pytest.mark.parametrize("package", ["attn_jax", "benchmarks"])
def test_no_modules_import_each_other_in_a_circle(package):
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / package).rglob("*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    needs = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(path)} - {module, package}
        for module, path in files.items()
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= set(files)


CORE = {module: path for module, path in MODULES.items() if module.startswith("core.")}
CORE_LEVELS = [{"update"}, {"generation"}, {"seq2seq"}, {"model", "decoding"}, {"ops"}, {"batch", "arguments"}]


def test_the_core_imports_nothing_of_the_toolkit_and_nothing_that_has_effects():
    allowed = {"jax", "jaxtyping", "flax", "optax", "numpy", "typing", "types", "functools", "dataclasses"}
    allowed |= {"collections", "math", "fnmatch", "re", "operator", "itertools", "hashlib"}
    level = {name: index for index, names in enumerate(CORE_LEVELS) for name in names}
    assert len(CORE) > 30
    for module, path in CORE.items():
        for name in imports(path):
            if name.startswith("attn_jax.core."):
                importer, imported = module.split(".")[1], name.split(".")[2]
                assert imported == importer or level[imported] > level[importer], f"{module} imports {name}"
            else:
                assert name.split(".")[0] in allowed or name in ("attn_jax.errors.UserError", "os.PathLike"), module


def test_using_the_core_loads_none_of_the_toolkit():
    code = "import sys; from attn_jax import Seq2Seq, generate, update, Transformer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    ours = {name.split(".")[1] for name in loaded.split() if name.startswith("attn_jax.")}
    assert (ours, {"pydantic", "sentencepiece", "orbax"} & set(loaded.split())) == ({"core", "errors"}, set())


def test_the_models_files_know_no_device_and_no_adapter():
    for module, path in CORE.items():
        if module.startswith("core.model."):
            assert not re.search(r"ops\.(fast|meshes)|cudnn|shard|lora|\bgpu\b", path.read_text("utf-8"), re.I), module


def test_a_plan_does_not_depend_on_running_it():
    for module, path in MODULES.items():
        if module.startswith("training.") and not module.startswith(("training.run.", "training.from_python")):
            assert [name for name in imports(path) if name.startswith("attn_jax.training.run")] == [], module


def test_only_devices_knows_pmap_and_only_the_command_line_changes_the_process():
    for module, path in MODULES.items():
        text = path.read_text(encoding="utf-8")
        assert module == "devices.runtime" or "jax.pmap" not in text, module
        for word in ("jax.config.update", "XLA_FLAGS", "signal.signal", "basicConfig", "setLevel"):
            assert module.startswith(("cli.", "devices.cluster")) or word not in text, module


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("attn_jax", {"jax", "numpy", "pydantic"}),
        ("attn_jax.cli", {"jax"}),
        ("attn_jax.batches.training_data", {"jax"}),
        ("attn_jax.translation.sentences.pipeline", {"jax"}),
        ("attn_jax.core.model.transformer", {"pydantic", "orbax", "sentencepiece"}),
    ],
)
def test_importing_is_light(module, absent):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert module in loaded.split()
    assert not absent & set(loaded.split())
