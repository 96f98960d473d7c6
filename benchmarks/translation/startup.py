"""How long `attn-jax translate` takes for one line, from an empty cache and again, beside importing JAX and Flax."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import results

BASELINE, COLD, OURS = "import jax, flax.linen", "from an empty cache", "attn-jax translate"


def seconds(arguments: list[str], cache: str) -> float:
    start, environment = time.perf_counter(), os.environ | {"ATTN_JAX_CACHE": cache}
    done = subprocess.run(
        [sys.executable, *arguments],
        input="A dog runs on the beach.\n",
        text=True,
        capture_output=True,
        env=environment,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A saved model or a run folder.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_intermixed_args()

    translate, rounds = ["-m", "attn_jax", "translate", arguments.model, *arguments.settings], []
    commands = {BASELINE: ["-c", BASELINE], COLD: translate, OURS: translate}
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append({name: seconds(words, cache) for name, words in commands.items()})
    times = {name: results.spread([one[name] for one in rounds]) for name in commands}
    ratio = times[OURS]["median"] / times[BASELINE]["median"]
    for name, spread in times.items():
        print("{name:<24}{median:.2f} s ({min:.2f} to {max:.2f})".format(name=name, **spread))
    print(f"a second start takes {ratio:.2f} times the import")
    results.write_json({"seconds": times, "times_the_import": ratio}, arguments.json)


if __name__ == "__main__":
    main()
