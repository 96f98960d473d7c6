"""How long `attn-jax translate` takes for one line on its second start, against importing JAX and Flax."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import results

BASELINE, OURS = "import jax, flax.linen", "attn-jax translate"


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], input="A dog runs on the beach.\n", text=True, capture_output=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A saved model or a run folder.")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    commands = {BASELINE: ["-c", BASELINE], OURS: ["-m", "attn_jax", "translate", arguments.model]}
    _first_start, *rounds = (
        {name: seconds(words) for name, words in commands.items()} for _ in range(arguments.rounds + 1)
    )
    times = {name: results.spread([one[name] for one in rounds]) for name in commands}
    ratio = times[OURS]["median"] / times[BASELINE]["median"]
    for name, spread in times.items():
        print("{name:<24}{median:.2f} s ({min:.2f} to {max:.2f})".format(name=name, **spread))
    print(f"{ratio:.2f} times the import")
    results.write_json({"seconds": times, "times_the_import": ratio}, arguments.json)


if __name__ == "__main__":
    main()
