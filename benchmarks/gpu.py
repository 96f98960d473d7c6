"""Measurements on a GPU for docs/results.md, the most valuable first. Rows whose results are in the folder are skipped.

It needs no network: unless data.train names some text, it makes up sentences of news lengths.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.batches.scale import write_corpus


class Row(NamedTuple):
    part: int
    seconds: int  # after which it is stopped; a part's rows have under 8 minutes between them
    command: str
    needs: str = "jax"


_QUICK = "--rounds 3 --steps 30"
ROWS = {
    "train-base": Row(1, 240, f"train base {_QUICK} --peers torch-eager", "torch"),
    "decode": Row(1, 230, "decode base --peers transformers", "transformers"),
    "train-base-compile": Row(2, 470, f"train base {_QUICK} --peers torch-compile", "torch"),
    "train-base-xla": Row(3, 470, f"train base {_QUICK} --peers --variants xla-attention rows-of-128"),
    "choices-attention": Row(4, 470, f"train base {_QUICK} --peers --variants unpaired-rows one-qkv-product"),
    "choices-passes": Row(5, 470, f"train base {_QUICK} --peers --variants plain-relu two-pass-loss stored-masks"),
    "choices-host": Row(6, 470, f"train base {_QUICK} --peers --variants kernel-per-weight cpu-allocator"),
    "choices-search": Row(7, 200, "decode base --peers --variants cpu-barriers"),
    "choices-remat": Row(7, 270, f"train base runtime.remat=true {_QUICK} --peers --variants cpu-remat"),
    "train-big": Row(8, 470, f"train big {_QUICK} --peers torch-eager", "torch"),
    "train-multi30k": Row(9, 470, "train multi30k --rounds 3", "torch"),
    "decode-ctranslate2": Row(10, 470, "decode base --peers ctranslate2", "ctranslate2"),
}
_GENERATED_PAIRS = 60_000
_TINY = """
    model.d_model=16 model.d_ff=32 model.num_heads=2 model.encoder_layers=1 model.decoder_layers=1
    tokenizer.vocab_size=1000 data.max_length=64 train.row_length=64 train.batch_tokens=512
"""
_BRIEF = {"train": "--rounds 1 --steps 2", "decode": "--rounds 1 --lines 8 --length 5"}


def command_of(row: Row, settings: list[str], *, rehearse: bool) -> list[str]:
    module, preset, *options = row.command.split()
    if rehearse:
        settings, options = _TINY.split() + settings, options + _BRIEF.get(module, "").split()
    return [sys.executable, "-m", f"benchmarks.{module}", preset, *settings, *options]


def run(command: list[str], seconds: float | None) -> str:
    """Why it failed, or "" if it did not."""
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return f"status {process.returncode}" if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds} s; --no-limit lets it finish"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its contestants, which hold the GPU's memory


def check_installation() -> None:
    """A row that ran on the CPU, or on a mixture of two cuDNNs, would pass for a result."""
    if all(any(importlib.metadata.distributions(name=f"nvidia-cudnn-cu{cuda}")) for cuda in (12, 13)):
        sys.exit(
            "error: CUDA 12 and CUDA 13 are both installed, and have overwritten each other's cuDNN. "
            "Run pip install '.[benchmarks-cuda]' in a new environment."
        )
    # In a process of its own, as JAX holds on to the GPU's memory.
    code = "from attn_jax.devices.accelerators import fallback_to_the_cpu; print(fallback_to_the_cpu())"
    asked = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=False)
    if problem := asked.stdout.strip():
        sys.exit(f"error: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="For every row: data.train=newstest2014")
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parts = sorted({row.part for row in ROWS.values()})
    parser.add_argument(
        "--parts", nargs="+", type=int, choices=parts, default=parts, help="Each takes under 8 minutes."
    )
    parser.add_argument("--no-limit", action="store_true", help="Let rows take as long as they need.")
    parser.add_argument("--rehearse", action="store_true", help="With a tiny model, to see that all runs on a CPU.")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"), metavar="DIR")
    arguments = parser.parse_intermixed_args()
    if not arguments.rehearse:
        check_installation()

    folder = arguments.output / "rehearsal" if arguments.rehearse else arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    settings = arguments.settings
    if not any(word.startswith(("data.train=", "data.dir=")) for word in settings):
        write_corpus(folder / "generated", _GENERATED_PAIRS // 100 if arguments.rehearse else _GENERATED_PAIRS)
        settings = [f"data.train={folder / 'generated'}", *settings]

    failed = []
    for name, row in ROWS.items():
        result = folder / f"{name}.json"
        if name not in arguments.rows or row.part not in arguments.parts or result.exists():
            continue
        if not importlib.util.find_spec(row.needs):
            print(f"== {name} is skipped, as {row.needs} is not installed", flush=True)
            continue
        print(f"== part {row.part}, {name}: {result}", flush=True)
        start, command = time.monotonic(), command_of(row, settings, rehearse=arguments.rehearse)
        if failure := run([*command, "--json", str(result)], None if arguments.no_limit else row.seconds):
            failed.append(f"{name} ({failure})")
        print(f"== {name} took {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"error: these rows failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
