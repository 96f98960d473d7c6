"""A published model's first losses without dropout, beside transformers' on the same batches and optimiser."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import attn_jax
from attn_jax.batches.stream import Cursor
from attn_jax.config.schema import Config
from attn_jax.storage.run_folder import RunFolder
from benchmarks.harness import results

STEPS = 10


def compare(name: str, folder: Path, *words: str, preset: str = "finetune") -> dict[str, list[float]]:
    """`words` name the data. transformers does not train an output bias, so freeze that if the model has one."""
    settings = f"train.init_from={name}", f"train.steps={STEPS}", "train.warmup_steps=2", "train.log_every=1"
    plain = (
        "model.dropout=0",
        "data.hold_out=0",
        "train.patience=null",
        "train.weight_decay=0",
        "runtime.precision=float32",
    )
    history = attn_jax.train(preset, *settings, *plain, *words, run=folder)
    config = RunFolder(folder).read().config
    return {"ours": history.curve("loss")[1].tolist(), "transformers": their_losses(name, config)}


def their_losses(name: str, config: Config) -> list[float]:
    model, train = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval(), config.train
    optimizer = torch.optim.Adam(model.parameters(), betas=(train.adam_beta1, train.adam_beta2), eps=train.adam_epsilon)
    batches, losses = attn_jax.prepare_run(config).stream(config).from_cursor(Cursor()), []
    for step, (batch, _) in enumerate(itertools.islice(batches, STEPS), 1):
        sources = _a_sentence_a_row(batch.source, batch.source_segments)
        labels = _a_sentence_a_row(batch.target, batch.target_segments)
        inputs = torch.where(sources < 0, model.config.pad_token_id, sources)
        logits = model(input_ids=inputs, attention_mask=sources >= 0, labels=labels).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), label_smoothing=train.label_smoothing
        )
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm or np.inf)
        optimizer.param_groups[0]["lr"] = float(attn_jax.learning_rate(config, step))
        optimizer.step()
        losses.append(loss.item())
    return losses


def _a_sentence_a_row(tokens: np.ndarray, segments: np.ndarray) -> torch.Tensor:
    """Padded with the label that transformers ignores."""
    rows = zip(tokens, segments, strict=True)
    sentences = [torch.tensor(row[own == number]).long() for row, own in rows for number in range(1, own.max() + 1)]
    return torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=-100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A name on the hub, or a folder.")
    parser.add_argument("settings", nargs="+", metavar="KEY=VALUE", help="At least data.train.")
    parser.add_argument("--preset", choices=["finetune", "pretrain"], default="finetune")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        losses = compare(arguments.model, Path(folder), *arguments.settings, preset=arguments.preset)
    for ours, theirs in zip(*losses.values(), strict=True):
        print(f"attn-jax {ours:.6f}  transformers {theirs:.6f}")
    print(f"largest difference: {np.abs(np.subtract(losses['ours'], losses['transformers'])).max():.1e}")
    results.write_json(losses, arguments.json)


if __name__ == "__main__":
    main()
