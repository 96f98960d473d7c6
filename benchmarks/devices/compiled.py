"""Compiles training's step and the search for GPUs that need not be there, and adds up their kernels.

Kernels, traffic and scratch are read from the compiled program. The times are a model, not a measurement.
"""

import argparse
import itertools
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from attn_jax.config.loading import load_config
from attn_jax.errors import UserError
from attn_jax.text.writing import check_outputs
from benchmarks.devices.absent_gpus import GPUS, Gpu, pretending, set_up_compiler
from benchmarks.devices.kernels import Kernel, read_kernels
from benchmarks.harness import results, variants

_LAUNCH_SECONDS = 2e-6
# A kernel belongs to the first part whose pattern is in its source. One that XLA fused from several goes by its last.
_PARTS = {
    "feed-forward": r"/feed_forward/",
    "attention's inputs and outputs": r"/(self|cross)_attention[/.]",
    "Add & Norm": r"_norm/",
    "embeddings and masks": r"Transformer\.(encode|decode|start)|_input/",
    "loss": r"Transformer\.loss",
    "choosing tokens": r"while/body",
}


def modelled_seconds(kernel: Kernel, gpu: Gpu, devices: int) -> float:
    """The longer of moving its bytes and doing its arithmetic, plus a launch. Kernels run one after another."""
    if kernel.kind == "all-reduce":  # around a ring
        seconds = 2 * (devices - 1) / devices * kernel.bytes / gpu.link_bytes_a_second
    elif kernel.kind == "gather or scatter":  # half of that
        seconds = (devices - 1) / devices * kernel.bytes / gpu.link_bytes_a_second
    else:
        arithmetic = kernel.flops / gpu.flops[kernel.dtype] if kernel.flops else 0.0
        seconds = max(kernel.bytes / gpu.bytes_a_second, arithmetic)
    return kernel.runs * (seconds + _LAUNCH_SECONDS)


def summarize(kernels: list[Kernel], gpu: Gpu, devices: int) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    milliseconds: dict[str, float] = {}
    other_gb = dict.fromkeys([*_PARTS, "optimiser and the rest"], 0.0)
    for kernel in kernels:
        counts[kernel.kind] += kernel.runs
        milliseconds[kernel.kind] = milliseconds.get(kernel.kind, 0) + 1e3 * modelled_seconds(kernel, gpu, devices)
        if kernel.kind == "other":
            parts = [part for part, pattern in _PARTS.items() if re.search(pattern, kernel.source)]
            other_gb[parts[0] if parts else "optimiser and the rest"] += kernel.runs * kernel.bytes / 1e9
    return {
        "kernels": counts.total(),
        "other_gb": sum(other_gb.values()),
        "modelled_ms": sum(milliseconds.values()),
        "kernels_by_kind": dict(counts),
        "modelled_ms_by_kind": milliseconds,
        "other_gb_by_part": {part: size for part, size in other_gb.items() if size},
    }


def row(arguments: argparse.Namespace, gpu_name: str, devices: int, program: str) -> dict[str, Any]:
    from benchmarks.devices import programs

    gpu, start = GPUS[gpu_name], time.perf_counter()
    with (
        pretending(gpu, devices) as absent,
        variants.applied(arguments.variants, load_config(*arguments.words)) as config,
    ):
        if program == "search":
            compiled, setup = programs.search(config, absent, arguments.ensemble)
        else:
            compiled, setup = programs.step(config, absent, gpu.memory_gib * 2**30, long=program == "long-step")
    seconds = time.perf_counter() - start
    kernels = everything = read_kernels(text := compiled.as_text())
    if program == "search":  # one token for the whole batch, without the encoder or the loop of the stragglers
        first_loop = next(kernel.loop for kernel in everything if kernel.loop)
        kernels = [kernel for kernel in everything if kernel.loop == first_loop]
    if arguments.hlo:
        (arguments.hlo / f"{program}-{gpu_name}-{devices}.txt").write_text(text)
    return {
        "program": program,
        "gpu": gpu_name,
        "devices": devices,
        "setup": setup,
        "compile_seconds": seconds,
        **summarize(kernels, gpu, devices),
        "scratch_gb": compiled.memory_analysis().temp_size_in_bytes / 1e9,
        "arguments_gb": compiled.memory_analysis().argument_size_in_bytes / 1e9,
        "cudnn_calls": sum(kernel.runs for kernel in everything if kernel.kind == "attention"),
    }


def show(found: dict[str, Any]) -> None:
    print("{program} on {devices} x {gpu}: {setup}; compiled in {compile_seconds:.0f} s".format(**found))
    print(
        "  {kernels:,} kernels; {other_gb:.2f} GB outside products and attention; {arguments_gb:.2f} GB of arguments; "
        "{scratch_gb:.2f} GB of scratch; {modelled_ms:.2f} ms, modelled".format(**found)
    )
    for kind, count in found["kernels_by_kind"].items():
        print(f"    {kind:<32}{count:>6,} kernels{found['modelled_ms_by_kind'][kind]:>9.2f} ms, modelled")
    for part, size in found["other_gb_by_part"].items():
        print(f"    other: {part:<32}{size:>7.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", metavar="[CONFIG] KEY=VALUE", help="A preset (default: base), and settings."
    )
    parser.add_argument("--gpus", nargs="+", choices=list(GPUS), default=["h100", "a100", "t4"])
    parser.add_argument("--devices", nargs="+", type=int, choices=range(1, 9), default=[1, 8], metavar="N")
    parser.add_argument("--programs", nargs="+", choices=["step", "long-step", "search"], default=["step", "search"])
    parser.add_argument(
        "--ensemble", type=int, choices=range(1, 17), default=1, metavar="N", help="Models in a search."
    )
    variants.add_option(parser)
    parser.add_argument("--hlo", type=Path, metavar="DIR", help="Keep each program's text here.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Has the first row's figures, and all `rows`.")
    arguments = parser.parse_intermixed_args()
    if not arguments.words or "=" in arguments.words[0]:
        arguments.words.insert(0, "base")
    if arguments.hlo:
        arguments.hlo.mkdir(parents=True, exist_ok=True)

    set_up_compiler()
    rows = []
    try:
        check_outputs([arguments.json], [])
        for choice in itertools.product(arguments.gpus, arguments.devices, arguments.programs):
            rows.append(row(arguments, *choice))
            show(rows[-1])
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    results.write_json(rows[0] | {"rows": rows, "times_are": "modelled, not measured"}, arguments.json)


if __name__ == "__main__":
    main()
