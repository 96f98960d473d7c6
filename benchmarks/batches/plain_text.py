"""How the data work of pretraining grows with the corpus, on generated text: preparing it, and an epoch's batches."""

import argparse
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from attn_jax.batches.stream import Cursor
from attn_jax.batches.training_data import prepare_either
from attn_jax.config.loading import load_config
from benchmarks.batches.scale import run_module, write_corpus
from benchmarks.harness import results

_BYTES_A_PAIR = 223  # of `write_corpus`


def measure(gigabytes: float, settings: list[str], folder: Path) -> dict[str, Any]:
    (text := folder / "text").mkdir()
    with ProcessPoolExecutor(1) as writer:  # a child's peak size starts from its parent's, so this one stays small
        writer.submit(write_corpus, text / "train", int(gigabytes * 1e9 / _BYTES_A_PAIR)).result()
    words = ["pretrain", *settings, f"data.train={text}"]
    seconds, peak, _ = run_module(folder, "attn_jax", "prepare", *words)
    _, epoch_peak, speed = run_module(folder, "benchmarks.batches.plain_text", "--epoch", *words)
    return {
        "bytes": sum(file.stat().st_size for file in text.iterdir()),
        "prepare_seconds": seconds,
        "prepare_peak_bytes": peak,
        "epoch_peak_bytes": epoch_peak,
        "source_tokens_per_second": json.loads(speed),
    }


def epoch(words: list[str]) -> float:
    """Returns the source tokens a second at which one thread makes a whole epoch's batches."""
    data = prepare_either(load_config(*words))
    start = time.perf_counter()
    tokens = sum(int(batch.source_segments.sum()) for batch, _ in data.stream(data.config).epoch(Cursor()))
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="For the preset pretrain.")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--epoch", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if arguments.epoch:
        print(epoch(arguments.settings))
        return
    rows = []
    for gigabytes in arguments.gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row := measure(gigabytes, arguments.settings, Path(folder)))
        print(
            f"{row['bytes'] / 1e9:.2f} GB: prepared in {row['prepare_seconds']:.0f} s and "
            f"{row['prepare_peak_bytes'] / 1e9:.2f} GB; an epoch's batches at {row['source_tokens_per_second']:,.0f} "
            f"tokens a second and in {row['epoch_peak_bytes'] / 1e9:.2f} GB",
            flush=True,
        )
    results.write_json({"rows": rows}, arguments.json)


if __name__ == "__main__":
    main()
