"""Summarises documents beside transformers, and shows how many summaries are the same and how long they take.

Each contestant has a new process in each round. It gets two sets of documents, one after the other, and the command
line gets the first. transformers gets batches that are sorted by length.
"""

import argparse
import gzip
import json
import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import results

PEER, COMMAND = "transformers", "command line"
_UNSTATED_LIMIT = 200  # new tokens, for a model that states no limit; transformers would stop at 20

Records = list[dict[str, str]]
Summarise = Callable[[Records], list[str]]


def ours(arguments: argparse.Namespace, *settings: str) -> Summarise:
    import attn_jax

    model = attn_jax.load(arguments.model, *settings, *["decode.beam_size=1"] * arguments.greedy)
    return lambda records: model.generate(records, prompt=arguments.prompt, task=arguments.task, warn=False)


def theirs(arguments: argparse.Namespace) -> Summarise:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForSeq2SeqLM.from_pretrained(arguments.model).eval()
    search = dict(model.config.task_specific_params[arguments.task]) if arguments.task else {}
    search |= {"num_beams": 1} if arguments.greedy else {}
    search.pop("prefix", None)
    if not (arguments.task or model.generation_config.max_length):
        search["max_new_tokens"] = _UNSTATED_LIMIT
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", sys.maxsize))

    def summarise(records: Records) -> list[str]:
        prompts, found = [arguments.prompt.format_map(record) for record in records], dict[str, str]()
        in_order = sorted(prompts, key=len)
        for first in range(0, len(prompts), arguments.peer_batch):
            own = in_order[first : first + arguments.peer_batch]
            ids = model.generate(
                **tokenizer(own, padding=True, truncation=True, max_length=limit, return_tensors="pt"), **search
            )
            found |= zip(own, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [found[prompt].strip() for prompt in prompts]

    return summarise


def turn(name: str, arguments: argparse.Namespace, sets: list[Records]) -> tuple[dict[str, float], list[str]]:
    """Returns the seconds of each stage with the peak memory, and the summaries of the first set."""
    began = time.perf_counter()
    if name == COMMAND:
        words = [arguments.model, "--prompt", arguments.prompt, "--format", "jsonl", "decode.warn=false"]
        words += ["decode.beam_size=1"] * arguments.greedy + (["--task", arguments.task] if arguments.task else [])
        text = "".join(f"{json.dumps(record)}\n" for record in sets[0]).encode()
        done = subprocess.run(
            [sys.executable, "-m", "attn_jax", "generate", *words], input=text, capture_output=True, check=True
        )
        figures = {"whole": time.perf_counter() - began, "GB": _peak(resource.RUSAGE_CHILDREN)}
        return figures, [json.loads(line)["output"] for line in done.stdout.splitlines()]
    summarise = (
        theirs(arguments) if name == PEER else ours(arguments, *["runtime.engine=auto"] * (name != results.OURS))
    )
    loaded, summaries, first = time.perf_counter(), summarise(sets[0]), time.perf_counter()
    summarise(sets[1])
    figures = {"whole": first - began, "first call": first - loaded, "second call": time.perf_counter() - first}
    return figures | {"GB": _peak(resource.RUSAGE_SELF)}, summaries


def _peak(who: int) -> float:
    return resource.getrusage(who).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--input", type=Path, required=True, help="A file of JSON Lines.")
    parser.add_argument("--prompt", required=True, metavar="TEMPLATE")
    parser.add_argument("--task", help="Takes the search of this task in the model's config.json.")
    parser.add_argument("--greedy", action="store_true", help="In place of the model's own beams.")
    parser.add_argument("--documents", type=int, default=20, help="In each set.")
    parser.add_argument("--peer-batch", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    with (gzip.open if arguments.input.suffix == ".gz" else open)(arguments.input, "rt", encoding="utf-8") as file:
        sets = [list(map(json.loads, islice(file, arguments.documents))) for _ in range(2)]
    turns: dict[str, list[Any]] = {name: [] for name in (PEER, results.OURS, "with runtime.engine=auto", COMMAND)}
    for _ in range(arguments.rounds):
        for name, own in turns.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                own.append(process.submit(turn, name, arguments, sets).result())
    found = {name: {key: median(x[key] for x, _ in own) for key in own[0][0]} for name, own in turns.items()}
    ratios = {name: {key: found[PEER][key] / x for key, x in own.items() if key != "GB"} for name, own in found.items()}
    same = {name: sum(map(str.__eq__, own[-1][1], turns[PEER][-1][1])) for name, own in turns.items()}
    for name, figures in found.items():
        times = "; ".join(f"{key} {figures[key]:.1f} s ({ratio:.2f})" for key, ratio in ratios[name].items())
        print(f"{name:<26}{same[name]} of {len(sets[0])} the same; {times}; {figures['GB']:.1f} GB")
    results.write_json({"seconds": found, "ratios": ratios, "the same": same}, arguments.json)


if __name__ == "__main__":
    main()
