"""How closely a published model in attn-jax agrees with transformers: in ids, in logits, and in greedy outputs."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

import attn_jax
from attn_jax.corpus.formats import read_sentences
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.text.archives import one_file
from benchmarks.harness import results

ROWS, LENGTH_STEP = 20, 64  # few shapes, so that little is compiled
MOST_TOKENS = 100  # of an output


def compare(name: str, sources: list[str], targets: list[str]) -> dict[str, Any]:
    """Each source is given as it stands, so it has whatever prefix the model needs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
    greedy = "decode.beam_size=1", f"decode.max_length={MOST_TOKENS}", f"decode.extra_length={MOST_TOKENS}"
    ours = {engine: attn_jax.load(name, *greedy, f"runtime.engine={engine}") for engine in ("jax", "ctranslate2")}
    own, forward = ours["jax"].tokenizer, jax.jit(ours["jax"].model.apply)
    variables = jax.device_put({"params": jax.device_get(ours["jax"].params)})

    theirs = tokenizer(sources, text_target=targets)
    encoded = own.encode(sources) + own.encode(targets, "target")
    pairs = zip(encoded, theirs["input_ids"] + theirs["labels"], strict=True)
    same_ids = sum([*ids, own.eos_id] == their_ids for ids, their_ids in pairs)

    worst, expected = 0.0, [""] * len(sources)
    for members in _batches(sources):
        texts = {"text": [sources[at] for at in members], "text_target": [targets[at] for at in members]}
        batch = tokenizer(**texts, padding=True, return_tensors="pt")
        rows = [_padded(batch[key].numpy(), tokenizer.pad_token_id) for key in ("input_ids", "labels")]
        with torch.no_grad():
            logits = model(**batch).logits.numpy()
        found = forward(variables, *rows, *((row != tokenizer.pad_token_id).astype(np.int32) for row in rows))
        is_real = batch.pop("labels").numpy() != tokenizer.pad_token_id
        worst = max(worst, float(np.abs(np.asarray(found)[:, : logits.shape[1]] - logits)[is_real].max()))
        written = model.generate(**batch, num_beams=1, max_length=MOST_TOKENS + 1, forced_eos_token_id=None)
        for at, text in zip(members, tokenizer.batch_decode(written, skip_special_tokens=True), strict=True):
            expected[at] = text.strip()

    same_outputs = {
        engine: float(np.mean([a == b for a, b in zip(one.translate(sources), expected, strict=True)]))
        for engine, one in ours.items()
    }
    return {"same_ids": same_ids / len(encoded), "largest_logit_difference": worst, "same_outputs": same_outputs}


def _batches(sources: list[str]) -> Iterator[list[int]]:
    order = sorted(range(len(sources)), key=lambda at: len(sources[at]))
    return (order[first : first + ROWS] for first in range(0, len(order), ROWS))


def _padded(rows: np.ndarray, pad_id: int) -> np.ndarray:
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % LENGTH_STEP)], constant_values=pad_id).astype(np.int32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A name on the hub, or a folder, of the T5 or the BART family.")
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--prefix", default="", help='Such as "translate English to German: ".')
    parser.add_argument("--lines", type=int, default=500, help="How many, from the start.")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    sources, targets = (
        list(read_sentences(one_file(path), Request((Side("source", None),))))[: arguments.lines]
        for path in (arguments.source, arguments.target)
    )
    print(summary := compare(arguments.model, [arguments.prefix + line for line in sources], targets))
    results.write_json(summary, arguments.json)


if __name__ == "__main__":
    main()
