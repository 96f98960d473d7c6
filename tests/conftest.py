import dataclasses
import functools
import gc
import io
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

import huggingface_hub
import jax
import pytest

from attn_jax.cli import main
from attn_jax.config import loading
from attn_jax.config.loading import load_config
from attn_jax.corpus import synthetic
from attn_jax.corpus.datasets import DATASETS
from attn_jax.errors import UserError
from attn_jax.interop.opening import locate
from attn_jax.training.run import meter, starting
from attn_jax.training.run.loop import train
from tests.helpers import TINY, USERS_ENVIRONMENT, read_lines, write_lines

# Tests expect float32 on four CPU devices, in the processes that they start too. `make test-gpu` asks for CUDA.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")  # or bfloat16 could turn into float32 unseen
if os.environ["JAX_PLATFORMS"] == "cpu":  # tiny models spend their time compiling, not running
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # its older code generator takes a third less time; later ones lack the flag
        os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
gc.set_threshold(100_000)  # tracing makes many objects, and little garbage
# A background job, and all that it starts, inherits an ignored SIGINT; the tests of interrupts need it heard.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test touches the user's cache or the network, and no program is compiled twice."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    jax.config.update("jax_compilation_cache_dir", str(shared_by_workers / "compiled"))
    jax.config.update("jax_compilation_cache_max_size", 2**30)  # with a limit, JAX also locks the cache
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        patch.setenv("NO_PROXY", "127.0.0.1")
        for dataset in DATASETS.values():
            patch.setattr(dataset, "url", "unreachable://")
        yield


@pytest.fixture(scope="session", autouse=True)
def _shared_work():
    """Runs in this process trace each distinct update once, and time the devices' peak once."""
    make_update, made = starting.make_update, {}
    for_the_loop_alone = "log_every valid_every checkpoint_every patience final_weights best_by valid_beam_size"
    for_the_loop_alone += " test_at_end profile max_skipped"

    def make_update_once(model, config, runtime, loss, optimizer):
        settings = dataclasses.replace(config.train, **dict.fromkeys(for_the_loop_alone.split()))
        if not settings.decays_to_zero:
            settings = dataclasses.replace(settings, steps=None)
        key = model, config.seed, settings, runtime, loss, optimizer
        return made.setdefault(key, make_update(model, config, runtime, loss, optimizer))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(starting, "make_update", make_update_once)
        patch.setattr(meter, "matrix_rate", functools.cache(meter.matrix_rate))
        yield


@pytest.fixture(scope="session")
def real_data():
    if "ATTN_JAX_TEST_DATA" not in os.environ:
        pytest.skip("ATTN_JAX_TEST_DATA is not set")
    return Path(os.environ["ATTN_JAX_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder with short synthetic sentences as train, valid and test, each .en and .de."""
    folder = tmp_path_factory.mktemp("corpus")
    for split, size in (("train", 400), ("valid", 13), ("test", 13)):
        pairs = zip(synthetic.sentences(split, "en"), synthetic.sentences(split, "de"), strict=True)
        short = [pair for pair in pairs if "," not in pair[1]][:size]
        for language, lines in zip(("en", "de"), zip(*short, strict=True), strict=True):
            write_lines(folder / f"{split}.{language}", lines)
    return folder


@pytest.fixture(scope="session")
def tiny_words(corpus):
    """KEY=VALUE words that make the `base` preset a run of seconds."""
    return [*TINY, *(f"data.{split}={corpus / split}" for split in ("train", "valid", "test"))]


@pytest.fixture(scope="session")
def finished_run(tiny_words, tmp_path_factory):
    """Twenty steps on all devices. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert train(load_config("base", *tiny_words), folder)
    return folder


@pytest.fixture
def standard_promotion():
    """For Optax, and for JAX's own gradient of a bfloat16 product with a float32 result. Neither runs under strict."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def run_with(tiny_words, tmp_path):
    """Trains in `tmp_path / "run"`."""

    def run(*words, name="run", **options):
        return train(load_config("base", *tiny_words, *words), tmp_path / name, **options)

    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(tiny_words, run):
    return "train", "base", *tiny_words, "--run", run


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs `attn-jax` in this process, in `tmp_path`, and returns its status, output and log."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    logger = logging.getLogger("attn_jax")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["attn-jax", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    yield run
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def changed_presets(monkeypatch, tmp_path):
    """Stands for a later release: replaces text in a preset. The working directory becomes `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "PRESETS", shutil.copytree(loading.PRESETS, tmp_path / "presets"))

    def change(name, replacements):
        path = loading.PRESETS / f"{name}.yaml"
        for old, new in replacements.items():
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))

    return change


@pytest.fixture(scope="session")
def training_text(corpus):
    return read_lines(corpus / "train.en"), read_lines(corpus / "train.de")


@pytest.fixture(scope="session")
def published(training_text, tmp_path_factory):
    """Gives the folder of one of `published.KINDS`. Copy it before changing it."""
    from tests.published import save_tiny  # PyTorch is slow to import, and a GPU host need not have it

    return functools.cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name), *training_text))


@pytest.fixture
def on_the_hub(monkeypatch):
    """Gives the folder of a real published model, which is downloaded once, or skips the test."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", "HF_HUB_OFFLINE" in USERS_ENVIRONMENT)

    def folder(name):
        try:
            return locate(name)
        except UserError:
            pytest.skip("the hub cannot be reached")

    return folder
