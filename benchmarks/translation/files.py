"""Time and memory of `attn-jax translate` on a file of each kind, and on one ten times as large."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# How each kind of file holds the line with this number.
_KINDS: dict[str, tuple[str, Callable[[int, str], str]]] = {
    "md": ("", lambda number, line: f"## Part {number}\n\n{line.replace(' ', ' **', 1).replace('.', '**.', 1)}\n\n"),
    "html": ("<body>", lambda number, line: f"<p id=p{number}>{line}</p>\n"),
    "srt": ("", lambda number, line: f"{number}\n{number}:00:00,000 --> {number}:00:01,000\n{line}\n\n"),
    "po": ("", lambda number, line: f'msgctxt "{number}"\nmsgid {json.dumps(line, ensure_ascii=False)}\nmsgstr ""\n\n'),
    "yaml": ("", lambda number, line: f"key{number}: {json.dumps(line)}\n"),
}


def seconds_and_megabytes(words: list[str]) -> tuple[float, float]:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "attn_jax", "translate", *words], stderr=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(f"error: attn-jax translate {' '.join(words)} failed. Run it to see why.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--source", type=Path, required=True, help="Sentences: ten times as many as --lines.")
    parser.add_argument("--lines", type=int, default=300)
    given, options = parser.parse_known_args()
    lines = given.source.read_text("utf-8").splitlines()
    with tempfile.TemporaryDirectory() as folder:
        for suffix, (head, entry) in _KINDS.items():
            file, found = Path(folder, f"in.{suffix}"), []
            for count in (given.lines, 10 * given.lines):
                file.write_text(head + "".join(entry(*numbered) for numbered in enumerate(lines[:count], 1)), "utf-8")
                found.append(
                    seconds_and_megabytes([given.model, "--input", str(file), "--output", f"{folder}/out", *options])
                )
            (small_time, small), (large_time, large) = found
            print(f"{suffix:<5}{small_time:6.1f} s{small:6.0f} MB   ten times:{large_time:6.1f} s{large:6.0f} MB")


if __name__ == "__main__":
    main()
