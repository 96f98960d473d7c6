"""From turns to a table and a JSON file."""

import importlib.metadata
import json
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from attn_jax.files.writing import write_text
from benchmarks.harness.turns import Record

OURS, MATRIX_PRODUCT = "attn-jax", "matrix product"
_PACKAGES = ("jax", "flax", "torch", "transformers", "ctranslate2")


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def summarize(records: dict[str, Record], setup: dict[str, Any]) -> dict[str, Any]:
    rate = spread([turn.flops / turn.seconds for turn in records[MATRIX_PRODUCT].turns])
    rows = {name: _row(record, rate["median"]) for name, record in records.items() if name != MATRIX_PRODUCT}
    speeds = {name: row["tokens_per_second"]["median"] for name, row in rows.items()}
    ratios = {name: speeds[OURS] / speed for name, speed in speeds.items() if name != OURS}
    return {"setup": setup, "matrix_flops_per_second": rate, "results": rows, "ratios": ratios}


def report(records: dict[str, Record], setup: dict[str, Any], json_file: Path | None) -> None:
    summary = summarize(records, setup)
    _print_table(summary)
    write_json(summary, json_file)


def _print_table(summary: dict[str, Any]) -> None:
    widths = {"tokens/s (min to max)": 38, "ours over it": 14, "matrix rate": 13, "memory": 11, "start": 10}
    print(" " * 18 + "".join(title.rjust(width) for title, width in widths.items()))
    for name, row in summary["results"].items():
        speed = "{median:,.0f} ({min:,.0f} to {max:,.0f})".format(**row["tokens_per_second"])
        print(
            f"{name:<18}{speed:>38}{summary['ratios'].get(name, 1):>13.2f}x{row['share_of_matrix_rate']:>13.0%}"
            f"{row['peak_memory_bytes'] / 1e9:>8.1f} GB{row['compile_seconds']:>8.1f} s"
        )
    print(f"matrix rate: {summary['matrix_flops_per_second']['median'] / 1e9:,.0f} GFLOP/s")
    print("; ".join(f"{key}: {value}" for key, value in summary["setup"].items()))


def write_json(summary: dict[str, Any], path: Path | None) -> None:
    if path:
        versions = {d.name: d.version for name in _PACKAGES for d in importlib.metadata.distributions(name=name)}
        write_text(path, json.dumps(summary | {"cpus": os.cpu_count(), "versions": versions}, indent=2) + "\n")


def _row(record: Record, matrix_rate: float) -> dict[str, Any]:
    speed = spread([turn.tokens / turn.seconds for turn in record.turns])
    return {
        "tokens_per_second": speed,
        "share_of_matrix_rate": median(turn.flops / turn.seconds for turn in record.turns) / matrix_rate,
        "peak_memory_bytes": record.peak_bytes,
        "cold_seconds": record.warm_up.seconds,
        "warm_seconds": median(turn.seconds for turn in record.turns),
        # What the first turn takes beyond its own work: a user's wait at the start.
        "compile_seconds": max(0.0, record.warm_up.seconds - record.warm_up.tokens / speed["median"]),
    }
