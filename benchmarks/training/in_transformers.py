"""Fine-tunes a published model in transformers for a number of minutes, as the peer of `train.py finetune`.

It gets that preset's recipe, and batches that are sorted by length. It spends none of its time on validation, and
holds no pairs out. `attn-jax compare` takes the folder that it writes.
"""

import argparse
import gzip
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from attn_jax.cli.process import keep_freed_memory

_SORTED_TOGETHER = 500  # pairs
_WARMUP_STEPS = 100


def batches(lengths: np.ndarray, batch_tokens: int) -> Iterator[np.ndarray]:
    """Yields endless batches of indices, each with at most `batch_tokens` source slots."""
    rng = np.random.default_rng(0)
    while True:
        epoch = []
        for window in np.array_split(rng.permutation(len(lengths)), -(-len(lengths) // _SORTED_TOGETHER)):
            rest = window[np.argsort(-lengths[window])]
            while len(rest):
                batch, rest = np.split(rest, [max(1, batch_tokens // lengths[rest[0]])])
                epoch.append(batch)
        yield from (epoch[index] for index in rng.permutation(len(epoch)))


def fine_tune(arguments: argparse.Namespace) -> None:
    began, seconds = time.monotonic(), 60 * arguments.minutes
    keep_freed_memory()
    import torch
    import transformers

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(arguments.model).to(device).train()
    for module in model.modules():  # like ours, it leaves out the dropout on attention weights, which is slow
        if isinstance(getattr(module, "dropout", None), float) and "Attention" in type(module).__name__:
            module.dropout = 0.0
    with (gzip.open if arguments.train.suffix == ".gz" else open)(arguments.train, "rt", encoding="utf-8") as file:
        records = list(map(json.loads, file))
    sources, targets = (
        tokenizer([template.format_map(record) for record in records], truncation=True).input_ids
        for template in (arguments.prompt, arguments.answer)
    )
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9, fused=True)
    steps = pairs = 0
    for batch in batches(np.array(list(map(len, sources))), arguments.batch_tokens):
        if (left := 1 - (time.monotonic() - began) / seconds) <= 0:
            break
        steps, pairs = steps + 1, pairs + len(batch)
        optimizer.param_groups[0]["lr"] = arguments.learning_rate * min(steps / _WARMUP_STEPS, left)
        source, target = (
            tokenizer.pad({"input_ids": [side[index] for index in batch]}, return_tensors="pt").to(device)
            for side in (sources, targets)
        )
        with torch.autocast(device, torch.bfloat16, enabled=not arguments.float32):
            labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)
            loss = model(**source, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(f"{steps:,} updates, {pairs / len(records):.1f} epochs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--train", type=Path, required=True, help="A file of JSON Lines.")
    parser.add_argument("--prompt", required=True, metavar="TEMPLATE")
    parser.add_argument("--answer", required=True, metavar="TEMPLATE")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--batch-tokens", type=int, default=4096)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--float32", action="store_true", help="Faster on a processor without bfloat16.")
    fine_tune(parser.parse_args())
