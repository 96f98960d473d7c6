"""How preparing and starting grow with the corpus, on generated text with sentences of about 28 tokens."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from attn_jax.batches.stream import Cursor
from attn_jax.batches.training_data import prepare
from attn_jax.config.loading import load_config
from benchmarks.harness import results

_WORDS, _MEAN_SENTENCE_WORDS, _LINES_AT_ONCE = 500_000, 15, 50_000


def write_corpus(prefix: Path, pairs: int) -> None:
    """Made-up words with Zipf's frequencies, the common ones short, in pairs of like lengths."""
    for seed, (language, vowels) in enumerate((("en", "aeiou"), ("de", "aeiouäöü"))):
        rng, shared = np.random.default_rng(seed), np.random.default_rng(2)
        syllables = np.array([a + b + c for a in "bdfghklmnprstvwz" for b in vowels for c in ("", "n", "r", "s", "t")])
        sizes = 1 + np.searchsorted([100, 3000, 60_000], np.arange(_WORDS))
        spelled = rng.choice(syllables, (_WORDS, 4)).tolist()
        words = np.array(["".join(parts[:size]) for parts, size in zip(spelled, sizes, strict=True)], object)
        with Path(f"{prefix}.{language}").open("w", encoding="utf-8") as file:
            for done in range(0, pairs, _LINES_AT_ONCE):
                count = min(_LINES_AT_ONCE, pairs - done)
                lengths = 1 + (shared.gamma(3, _MEAN_SENTENCE_WORDS / 3, count) * rng.normal(1, 0.1, count)).astype(int)
                text = iter(words[(_WORDS ** rng.random(lengths.sum())).astype(int) - 1].tolist())
                file.writelines(" ".join(islice(text, length)) + ".\n" for length in lengths.tolist())


def measure(pairs: int, folder: Path) -> dict[str, Any]:
    with ProcessPoolExecutor(1) as writer:  # a child's peak size starts from its parent's, so this one stays small
        writer.submit(write_corpus, folder / "train", pairs).result()
    words = ["base", "data.source_lang=en", "data.target_lang=de", f"data.train={folder / 'train'}"]
    seconds, peak, _ = run_module(folder, "attn_jax", "prepare", *words)
    starts = {
        epoch: run_module(folder, "benchmarks.batches.scale", "--first-batch", str(epoch), *words) for epoch in (0, 50)
    }
    return {
        "pairs": pairs,
        "prepare_seconds": seconds,
        "prepare_peak_bytes": peak,
        "first_batch_seconds": starts[0][0],
        "resume_seconds": starts[50][0],
        "resume_peak_bytes": starts[50][1],
        "mean_target_tokens": json.loads(starts[0][2]),
    }


def first_batch(epoch: int, words: list[str]) -> None:
    """The data work of a run's start, in a new process. Later epochs start in the middle, as a resume would."""
    config = load_config(words[0], *words[1:])
    data = prepare(config)
    list(data.text.report()), data.familiar_length()
    next(data.stream(config).from_cursor(Cursor(epoch, min(epoch, 3), min(epoch, 20))))
    print(data.tokens.target.lengths.mean())


def run_module(folder: Path, *command: str) -> tuple[float, int, bytes]:
    """Its time, its peak resident size and its output."""
    start, environment = time.perf_counter(), os.environ | {"ATTN_JAX_CACHE": str(folder / "cache")}
    with subprocess.Popen([sys.executable, "-m", *command], env=environment, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {' '.join(command[:2])} failed, with the message above.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--first-batch", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.first_batch:
        first_batch(int(arguments.first_batch[0]), arguments.first_batch[1:])
        return
    rows = []
    for pairs in arguments.pairs:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row := measure(pairs, Path(folder)))
        print(
            f"{pairs:,} pairs of {row['mean_target_tokens']:.1f} tokens: prepared in {row['prepare_seconds']:.0f} s "
            f"and {row['prepare_peak_bytes'] / 1e9:.2f} GB; first batch in {row['first_batch_seconds']:.1f} s; "
            f"resumed in {row['resume_seconds']:.1f} s and {row['resume_peak_bytes'] / 1e9:.2f} GB",
            flush=True,
        )
    results.write_json({"rows": rows}, arguments.json)


if __name__ == "__main__":
    main()
