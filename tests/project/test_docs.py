"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
import subprocess
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
import typer

import attn_jax
from attn_jax.cli import _COMMANDS
from attn_jax.config.loading import PRESETS
from attn_jax.config.schema import RULES
from tests.helpers import ROOT, nnx_or_skip
from tests.interop.test_families import Theirs

LAST_RELEASE = "1fd8478"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_examples(page, tiny_words, monkeypatch, part=slice(None)):
    """In order and in one namespace, as a reader would, but with each training cut down to seconds."""
    train, names = attn_jax.train, {"__name__": "example"}

    def briefly(*words, **options):
        of_ours = ("train.learning_rate", "train.warmup_steps") if "optimizer" in options else ()
        return train(*words, *(word for word in tiny_words if not word.startswith(of_ours)), **options)

    monkeypatch.setattr(attn_jax, "train", briefly)
    for code in examples(page)[part]:
        if "import nnx" not in code and "import wandb" not in code:  # which need more than an install brings
            exec(compile(code, page.name, "exec"), names)
    return names


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("README.md", slice(None)),
        ("docs/library.md", slice(5)),
        ("docs/prompts.md", slice(None)),
        pytest.param("docs/library.md", slice(-1), marks=pytest.mark.slow),
        ("docs/translating.md", slice(1, None)),  # the first needs the real demo, and runs in test_install.py
    ],
)
@pytest.mark.usefixtures("standard_promotion")  # as a reader has it
def test_examples_run(name, part, finished_run, published, tiny_words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(published("t5"), "google-t5/t5-small")  # a folder comes before the hub
    shutil.copytree(finished_run, "runs/demo")
    assert isinstance(run_examples(ROOT / name, tiny_words, monkeypatch, part)["translator"], attn_jax.Translator)


@pytest.mark.parametrize("name", ["t5", "t5_1_1", "bart"])
def test_the_example_of_a_loss_is_right_for_every_family(name, published):
    code = examples(ROOT / "docs/library.md")[-1]
    exec(re.search(r"def loss.*?\n\n", code, re.DOTALL)[0], names := {"partial": partial, "jnp": jnp})
    ours, theirs = attn_jax.pretrained(published(name)), Theirs(published(name), "t5_1_1")  # which adds no prefix
    model, pair = ours.model.clone(config=replace(ours.model.config, dropout=0.0)), (["A dog."], ["Ein Hund."])
    sums, _ = jax.jit(partial(names["loss"], model))(ours.params, ours.batch(*pair), jax.random.key(0))
    assert float(sums.nll) / int(sums.tokens) == pytest.approx(
        theirs.model(**theirs.batch(*pair)).loss.item(), rel=1e-4
    )


def test_the_example_of_another_task_writes_a_table_that_is_read_as_one(cli):
    exec(examples(ROOT / "docs/data.md")[0], {})
    status, out, log = cli("corpus", "dates.csv", "tokenizer.type=char")
    assert (status, "20,000 pairs read" in out, "no languages are given" in log) == (0, True, True)
    assert re.search(r"^target  \d{4}-\d\d-\d\d$", out, re.MULTILINE)


def test_the_example_of_span_corruption_runs(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(published("t5"), "google-t5/t5-small")
    [code] = examples(ROOT / "docs/pretraining.md")
    exec(code, names := {})
    assert names["t5"].decode(names["target"])[0].startswith("<extra_id_0>")


def test_the_example_of_the_nnx_bridge_runs():
    nnx_or_skip()
    [code] = [code for code in examples(ROOT / "docs/library.md") if "import nnx" in code]
    sizes, x, segments = attn_jax.ModelConfig(d_model=16, d_ff=32), jnp.ones((1, 3, 16)), jnp.array([[1, 1, 0]])
    exec(code, names := {"attn_jax": attn_jax, "sizes": sizes, "x": x, "segments": segments})
    assert names["encoder"](x, segments).shape == x.shape


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_the_loop_learns_on_a_mesh_and_saves_a_model_that_translates(tiny_words, cli, monkeypatch):
    load_config = attn_jax.load_config
    monkeypatch.setattr(attn_jax, "load_config", lambda *words: load_config(*words, *tiny_words, "train.steps=30"))
    run_examples(ROOT / "docs/library.md", tiny_words, monkeypatch, slice(-1, None))
    [score] = (translator := attn_jax.load("models/mine")).score(
        ["The child sees a dog."], ["Das Kind sieht einen Hund."]
    )
    assert score.log_probability / score.tokens > -5  # it starts below -6
    status, output, _ = cli("translate", "models/mine", "runtime.engine=jax", stdin=b"The child sees a dog.\n")
    assert (status, output) == (0, translator.translate("The child sees a dog.") + "\n")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the last release's manual."""
    folder = tmp_path_factory.mktemp("released")
    found = subprocess.run(["git", "archive", LAST_RELEASE, "README.md", "docs"], cwd=ROOT, capture_output=True)
    if found.returncode:
        pytest.skip("this copy lacks the project's history")
    subprocess.run(["tar", "-x"], input=found.stdout, cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", ["../README", "library", "translating", "extending"])
def test_the_last_releases_examples_still_run(name, released, finished_run, tiny_words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run, "runs/demo")
    load_config = attn_jax.load_config
    monkeypatch.setattr(attn_jax, "load_config", lambda *words: load_config(*words, *tiny_words))
    part = slice(1 if name == "translating" else 0, None)  # its first needs the real demo
    names = run_examples(released / "docs" / f"{name}.md", tiny_words, monkeypatch, part)
    assert {"translator", "tokenizer"} & set(names)


@pytest.mark.parametrize("manual", ["today's", "released"])
def test_every_command_line_names_real_commands_flags_keys_and_presets(manual, request):
    app = typer.Typer(add_completion=False)
    for name, (command, _) in _COMMANDS.items():
        app.command(name)(command)
    commands = typer.main.get_command(app).commands
    folder = request.getfixturevalue("released") if manual == "released" else ROOT
    text = "".join(page.read_text(encoding="utf-8") for page in [folder / "README.md", *folder.glob("docs/*.md")])
    shell = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE)).replace("\\\n", " ")
    shell += "".join(f"attn-jax {name} {example}\n" for name, (_, example) in _COMMANDS.items())
    lines = re.findall(r"(?:attn-jax |python (?=\w+\.py))(\w+)(?:\.py)? ([^#\n]*)", shell)
    assert len(lines) > 40
    for name, words in lines:
        flags = {flag for option in commands[name].params for flag in option.opts + option.secondary_opts}
        assert set(re.findall(r"--[\w-]+", words)) <= flags, words
        assert set(re.findall(r"(\w+\.\w+)=", words)) <= set(RULES), words
        if name in ("train", "info", "prepare") and (preset := words.split()[0]).islower() and "." not in preset:
            assert (PRESETS / f"{preset}.yaml").exists(), words
    for module in re.findall(r"-m (benchmarks[\w.]+)", shell) if folder == ROOT else ():
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        without_code = re.sub(r"`[^`\n]+`", "", page.read_text(encoding="utf-8"))
        for target in re.findall(r"\]\((?!http)([^)]+)\)", without_code):
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {target}"


def test_every_command_is_listed():
    table = (ROOT / "docs/settings.md").read_text(encoding="utf-8").partition("| --- |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(_COMMANDS)


def test_every_public_name_is_documented():
    table = (ROOT / "docs/library.md").read_text(encoding="utf-8").partition("| For | Names |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(attn_jax.__all__)
    for name in attn_jax.__all__:
        documentation = getattr(attn_jax, name).__doc__
        assert documentation, name
        assert not documentation.startswith(f"{name}("), f"{name} has only the docstring that Python made up"


def test_the_example_of_serving_an_export_runs(finished_run, cli, capsys):
    assert cli("export", finished_run, "--format", "ctranslate2", "--output", "served")[0] == 0
    [code] = examples(ROOT / "docs/models.md")
    exec(code, names := {})
    assert capsys.readouterr().out.strip() == "".join(names["result"].hypotheses[0]).replace("▁", " ").strip()


@pytest.mark.parametrize("name", _COMMANDS)
def test_a_commands_help_starts_with_an_example_and_fits_two_screens(name, cli):
    text = cli(name, "--help")[1]
    assert text.split("\n\n")[1].startswith(f"  Example: attn-jax {name} ")  # after the line of usage
    assert len(text.splitlines()) <= 48
