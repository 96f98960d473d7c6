import itertools
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import Transformer
from attn_jax.corpus.formats import read_columns
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.text.archives import one_file

ROOT = Path(__file__).parents[1]
VOCAB = 21
USERS_ENVIRONMENT = dict(os.environ)  # before the tests cut it off from the hub
QUICK_COMPILING = ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS")  # what conftest.py sets, and users do not

# The large alpha makes so weak a model write whole sentences.
TINY = """
    data.source_lang=en data.target_lang=de data.max_length=16 tokenizer.vocab_size=700
    model.d_model=16 model.d_ff=32 model.num_heads=2 model.encoder_layers=1 model.decoder_layers=1
    train.steps=20 train.batch_tokens=512 train.row_length=32 train.learning_rate=0.02 train.warmup_steps=15
    train.ema_decay=0.5 train.log_every=2 train.valid_every=5 train.checkpoint_every=5 train.average_last=3
    train.best_by=loss train.valid_beam_size=1 decode.extra_length=4 decode.batch_tokens=128 decode.alpha=4
""".split()  # noqa: SIM905


ENDLESS = "train.steps=1000000", "train.checkpoint_every=1000000", "data.valid=null"


def small_model(**settings):
    """A model, and random values for every weight: fresh biases of 0 and gains of 1 would hide mistakes."""
    sizes = {"d_model": 16, "d_ff": 24, "num_heads": 2, "encoder_layers": 2, "decoder_layers": 2, "dropout": 0.0}
    model, rng = Transformer(ModelConfig(**sizes | settings), VOCAB), np.random.default_rng(0)

    def draw(path, array):
        return jnp.asarray(rng.normal(float(path[-1].key == "scale"), 0.25, array.shape), jnp.float32)

    return model, jax.tree.map_with_path(draw, param_shapes(model))


def random_rows(rng, rows, length):
    """Tokens and segment ids for rows that hold sentences of the given lengths. Padding gets random tokens too."""
    segments = np.zeros((len(rows), length), np.int32)
    for row, lengths in zip(segments, rows, strict=True):
        row[: sum(lengths)] = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    return jnp.asarray(rng.integers(0, VOCAB, segments.shape), jnp.int32), jnp.asarray(segments)


def assert_trees_close(actual, expected, *, atol, rtol=0.0):
    def compare(path, a, b):
        np.testing.assert_allclose(a, b, atol=atol, rtol=rtol, equal_nan=False, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(compare, actual, expected)


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def read_metrics(run, having):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {line["step"]: line[having] for line in lines if having in line}


def scores_with(**values):
    """As a validation gives them."""
    return {"loss": 1.0, "perplexity": 1.0, "bleu": 0.0, "exact_match": 0.0, "cer": 0.0} | values


def assert_same_run(run, other):
    assert (run / "model/weights.npz").read_bytes() == (other / "model/weights.npz").read_bytes()
    ours, theirs = ([json.loads(line) for line in (x / "metrics.jsonl").read_text().splitlines()] for x in (run, other))
    for key in ("step", "loss", "learning_rate", "valid_loss", "valid_bleu"):
        assert [line.get(key) for line in ours] == [line.get(key) for line in theirs]


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name not in (".lock", ".lease")
    }


def read_lines(path):
    return read_columns([one_file(path)], Request((Side("source", None),)))[0]


def steps_in(folder):
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())


@contextmanager
def process(*words, devices=4, before="", env=None, **options):
    """`attn-jax` as a real process, which first runs the code `before`, and is killed if the block leaves it alive."""
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**30),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        **(env or {}),
    }
    code = f"import gc; gc.set_threshold(100_000)\n{before}\nfrom attn_jax.cli import main\nmain()"
    command = [sys.executable, "-c", code, *map(str, words)]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def ended(child, seconds=300):
    """Its exit status and its log."""
    log = child.communicate(timeout=seconds)[1]
    return child.returncode, log


def finish(*words, **options):
    with process(*words, **options) as child:
        return ended(child)


def wait_until(condition, child=None, seconds=300, pause=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert child is None or child.poll() is None, child.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(pause)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def stop_after(steps):
    counter = itertools.count(1)
    return lambda: next(counter) == steps


def has_trained(run):
    return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") > 1


def nnx_or_skip():
    """Flax's NNX uses JAX's private names, so it does not import beside every JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
