"""`attn-jax serve` under clients that each send one sentence after another, beside the same model on a whole file.

Then a short request is timed beside long ones, after clients have hung up, and after a flood.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from attn_jax.cli.models import open_translator
from attn_jax.corpus.formats import read_sentences
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.text.archives import one_file
from attn_jax.translation.translator import Translator
from benchmarks.harness import results
from benchmarks.harness.turns import memory_of

_MEMORY_READINGS, _FLOOD_SECONDS, _LONG_CHARACTERS = 4, 15, 45_000


def batch_speeds(translator: Translator, lines: list[str], rounds: int) -> list[float]:
    """In lines a second."""
    speeds = []
    for _ in range(rounds):
        start = time.perf_counter()
        translator.translate(lines, warn=False)
        speeds.append(len(lines) / (time.perf_counter() - start))
    return speeds


@contextmanager
def _server(words: list[str]) -> Iterator[tuple[str, int]]:
    """Its address and its process, once it is warm."""
    command = [sys.executable, "-m", "attn_jax", "serve", *words, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if found := re.match(r"serving .* at http://(\S+)", line):
                    yield found[1], server.pid
                    return
            sys.exit("error: the server ended, with the message above.")
        finally:
            server.terminate()


def _client(address: str, bodies: Iterator[bytes], until: float) -> list[tuple[int, float]]:
    """The status and the seconds of each request."""
    answers = []
    with closing(http.client.HTTPConnection(address)) as connection:
        while (start := time.perf_counter()) < until:
            connection.request("POST", "/translate", next(bodies), {"Content-Type": "application/json"})
            response = connection.getresponse()
            response.read()
            answers.append((response.status, time.perf_counter() - start))
    return answers


def _sent(address: str, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
    return connection


def _answer(address: str, body: bytes) -> tuple[int, float]:
    start = time.perf_counter()
    with closing(_sent(address, body)) as connection:
        return connection.getresponse().status, time.perf_counter() - start


def _under_strain(address: str, process: int, bodies: list[bytes], long_body: bytes, rate: float) -> dict[str, Any]:
    """Waits are over those of the same sentences on an idle server. `rate` is the requests a second that it carries."""

    def waits() -> np.ndarray:
        statuses, seconds = np.array([_answer(address, body) for body in bodies[:10]]).T
        return np.where(statuses == 200, seconds, np.inf)

    idle = waits()
    long_ones = [_sent(address, long_body) for _ in range(4)]
    found: dict[str, Any] = {"beside_4_long_median_and_most": np.percentile(waits() / idle, [50, 100]).tolist()}
    for connection in [*long_ones, *(_sent(address, body) for body in islice(cycle(bodies), 600))]:
        connection.close()
    found["seconds_to_answer_after_600_left"] = _answer(address, bodies[0])[1]
    found["then_median"] = float(np.median(waits() / idle))

    with ThreadPoolExecutor(600) as threads:
        flood = []
        for body in islice(cycle(bodies), round(10 * rate * _FLOOD_SECONDS)):
            flood.append(threads.submit(_answer, address, body))
            time.sleep(1 / (10 * rate))
        found["megabytes_in_a_flood"] = round(memory_of(process, "VmRSS") / 1e6)
    statuses, seconds = np.array([one.result() for one in flood]).T
    found["flood_200_429_other"] = [
        int((statuses == 200).sum()),
        int((statuses == 429).sum()),
        int((~np.isin(statuses, (200, 429))).sum()),
    ]
    found["longest_429_seconds"] = float(seconds[statuses == 429].max(initial=0))
    return found | {"after_it_median": float(np.median(waits() / idle))}


def benchmark(arguments: argparse.Namespace) -> dict[str, Any]:
    translator = open_translator(
        [arguments.model], ["runtime.engine=auto", *arguments.settings], None, None, (None, arguments.target_lang)
    )
    data, clients, seconds = translator.config.data, arguments.clients, arguments.seconds
    lines = list(read_sentences(one_file(arguments.source), Request((Side("source", data.source_lang),))))
    languages = {"source": data.source_lang, "target": data.target_lang}
    *bodies, long_body = (
        json.dumps({"q": x} | languages).encode() for x in [*lines, " ".join(lines)[:_LONG_CHARACTERS]]
    )
    batch_speeds(translator, lines[:16], 1)
    before = batch_speeds(translator, lines, 1)

    with _server([arguments.model, *arguments.settings]) as (address, process), ThreadPoolExecutor(clients) as threads:
        until, memory = time.perf_counter() + seconds, []
        shares = (islice(cycle(bodies), client * len(bodies) // clients, None) for client in range(clients))
        running = [threads.submit(_client, address, share, until) for share in shares]
        for _ in range(_MEMORY_READINGS):
            time.sleep(seconds / _MEMORY_READINGS)
            memory.append(round(memory_of(process, "VmRSS") / 1e6))
        statuses, waits = np.array([answer for client in running for answer in client.result()]).T
        strain = _under_strain(address, process, bodies, long_body, len(waits) / seconds)

    batch = float(np.median(before + batch_speeds(translator, lines, 1)))
    median, slowest = np.percentile(waits, [50, 99]).tolist()
    return {
        "requests": len(waits),
        "errors": int((statuses != 200).sum()),
        "requests_per_second": len(waits) / seconds,
        "batch_lines_per_second": batch,
        "share_of_batch_speed": len(waits) / seconds / batch,
        "median_seconds": median,
        "99th_percentile_seconds": slowest,
        "longest_seconds": float(waits.max()),
        "resident_megabytes": memory,
    } | strain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A saved model or a run folder.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--source", type=Path, required=True, metavar="FILE", help="The sentences to send.")
    parser.add_argument("--target-lang", metavar="CODE")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_intermixed_args()
    try:
        summary = benchmark(arguments)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    for name, value in summary.items():
        print(f"{name.replace('_', ' '):<34}{np.round(value, 3)}")
    results.write_json(summary, arguments.json)


if __name__ == "__main__":
    main()
