"""How long each call from Python takes beside transformers: the first two times, which may compile, and later ones.

Each call gets a new process with no variable set, as in a notebook, and new lines each time. The model must be a T5.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import results

PEER, PROMPT = "transformers", "translate English to German: "
CALLS = {  # the method, and how many lines it gets
    "translate 1": ("translate", 1),
    "translate 10": ("translate", 10),
    "translate 100": ("translate", 100),
    "score 1": ("score", 1),
    "score 200": ("score", 200),
    "embed 1": ("embed", 1),
    "embed 300": ("embed", 300),
}
_TIMES, _PEERS_BATCH = 5, 32

Methods = dict[str, Callable[[list[str], list[str]], Any]]


def ours(name: str) -> Methods:
    import attn_jax

    model = attn_jax.load(name, "decode.beam_size=4", target_lang="de")
    return {
        "translate": lambda sources, _: model.translate(sources),
        "score": model.score,
        "embed": lambda sources, _: model.embed(sources),
    }


def theirs(name: str) -> Methods:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForSeq2SeqLM.from_pretrained(name).eval()

    def batches(sources: list[str], targets: list[str]) -> Iterator[Any]:
        pairs = sorted(zip(sources, targets, strict=True), key=lambda pair: len(pair[0]))
        for first in range(0, len(pairs), _PEERS_BATCH):
            own, wanted = zip(*pairs[first : first + _PEERS_BATCH], strict=True)
            yield tokenizer([PROMPT + x for x in own], text_target=list(wanted), padding=True, return_tensors="pt")

    def translate(batch: Any) -> Any:
        limit = batch.input_ids.shape[1] + 50
        found = model.generate(batch.input_ids, attention_mask=batch.attention_mask, num_beams=4, max_new_tokens=limit)
        return tokenizer.batch_decode(found, skip_special_tokens=True)

    def score(batch: Any) -> Any:
        chosen = model(**batch, use_cache=False).logits.log_softmax(-1).gather(-1, batch.labels[..., None])[..., 0]
        return (chosen * (batch.labels != tokenizer.pad_token_id)).sum(1)

    def embed(batch: Any) -> Any:
        real = batch.attention_mask[..., None]
        return (model.encoder(batch.input_ids, batch.attention_mask).last_hidden_state * real).sum(1) / real.sum(1)

    def on_texts(method: Callable[[Any], Any]) -> Any:
        return torch.inference_mode()(lambda sources, targets: list(map(method, batches(sources, targets))))

    return {method.__name__: on_texts(method) for method in (translate, score, embed)}


def seconds(contestant: Callable[[str], Methods], model: str, method: str, texts: list[Any]) -> list[float]:
    """Times the import with the loading, and then a call for each of `texts`."""
    times = [time.perf_counter()]
    call = contestant(model)[method]
    for sources, targets in texts:
        times.append(time.perf_counter())
        call(sources, targets)
    return [end - start for start, end in zip(times, [*times[1:], time.perf_counter()], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence a line.")
    parser.add_argument("--reference", type=Path, required=True, help="The same in German.")
    parser.add_argument("--calls", nargs="+", choices=list(CALLS), default=list(CALLS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    sides = [path.read_text("utf-8").split("\n") for path in (arguments.source, arguments.reference)]
    found: dict[str, Any] = {}
    for call in arguments.calls:
        (method, size), rounds = CALLS[call], dict[str, list[list[float]]]()
        for number in range(arguments.rounds):
            starts = [(number * _TIMES + time_) * size % (len(sides[0]) - size) for time_ in range(_TIMES)]
            texts = [[side[start : start + size] for side in sides] for start in starts]
            for name, contestant in ((results.OURS, ours), (PEER, theirs)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    times = process.submit(seconds, contestant, arguments.model, method, texts).result()
                rounds.setdefault(name, []).append(times)
        found[call] = {name: _stages(times) for name, times in rounds.items()}
        mine, peers = found[call].values()
        print(
            f"{call:<14}", *(f"{stage}: {mine[stage]:.2f} s beside {peers[stage]:.2f};" for stage in mine), flush=True
        )
    ratios = {call: {x: both[PEER][x] / both[results.OURS][x] for x in both[PEER]} for call, both in found.items()}
    results.write_json({"seconds": found, "ratios": ratios}, arguments.json)


def _stages(rounds: list[list[float]]) -> dict[str, float]:
    return {
        "loading": median(times[0] for times in rounds),
        "first two": median(times[1] + times[2] for times in rounds),
        "later": median(x for times in rounds for x in times[3:]),
    }


if __name__ == "__main__":
    main()
