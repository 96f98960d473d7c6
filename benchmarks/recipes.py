"""Screens eleven changes to the `multi30k` recipe in twelve trainings of equal processor time.

The design is Plackett and Burman's: each change is in six trainings, and every other change is in three of those and
three of the rest. Run it again to resume, or run it once for each core, pinned, with other --trainings.
"""

import argparse
import dataclasses
import json
import math
import time
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import jax

import attn_jax
from attn_jax.cli.process import keep_freed_memory, set_up_jax, set_up_logging
from attn_jax.config.schema import Config
from attn_jax.data.batches import Batch, Cursor
from attn_jax.data.corpus import read_pairs
from attn_jax.data.preparation import TrainingData, prepare
from attn_jax.devices.choice import choose_runtime
from attn_jax.errors import UserError
from attn_jax.files import write_text
from attn_jax.model.transformer import Params, Transformer
from attn_jax.ops import cpu
from attn_jax.storage.saved_model import SavedModel
from attn_jax.training.step import for_training
from benchmarks import recipe_changes
from benchmarks.scoring import plain_scores

BASELINE = [
    "data.max_length=32",
    "model.encoder_layers=4",
    "model.decoder_layers=4",
    "model.dropout=0.15",
    "train.learning_rate=0.006",
    "train.weight_decay=0.1",
]
CHANGES = {
    "replace-words": [],
    "drop-words": [],
    "both-directions-first": [],
    "fixnorm": [],
    "rotary": ["model.positions=rotary"],
    "swiglu": ["model.activation=swiglu", "model.d_ff=192"],
    "qk-norm": ["model.qk_norm=true"],
    "deep-encoder": ["model.encoder_layers=6", "model.decoder_layers=2"],
    "double-rate": ["train.learning_rate=0.012"],
    "triple-decay": ["train.weight_decay=0.3"],
    "more-dropout": ["model.dropout=0.25"],
}
TWO_PASSES = {"r-drop": ["train.r_drop=1.0"], "simcut": []}  # these halve the updates, so they need longer runs
_FIRST_ROW = "++-+++---+-"  # each further row is turned by one place, and the last has no change
TRAININGS = [
    [name for place, name in enumerate(CHANGES) if _FIRST_ROW[place - turn] == "+"] for turn in range(len(CHANGES))
] + [[]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="For every training: data.dir=data/multi30k")
    parser.add_argument("--minutes", type=float, default=12, help="Of processor time, for each training")
    parser.add_argument("--trainings", nargs="+", type=int, choices=range(12), default=range(12), metavar="0..11")
    parser.add_argument(
        "--only", nargs="*", choices=[*CHANGES, *TWO_PASSES], metavar="CHANGE", help="One training, with these changes"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/recipes"), metavar="DIR")
    arguments = parser.parse_intermixed_args()
    set_up_logging()
    keep_freed_memory()
    set_up_jax()

    arguments.output.mkdir(parents=True, exist_ok=True)
    paths = [arguments.output / f"{number}.json" for number in range(len(TRAININGS))]
    try:
        if arguments.only is not None:
            print(measure(arguments.only, arguments.settings, 60 * arguments.minutes))
            return
        for number in arguments.trainings:
            if not paths[number].exists():
                result = measure(TRAININGS[number], arguments.settings, 60 * arguments.minutes)
                write_text(paths[number], json.dumps(result) + "\n")
                print(number, result, flush=True)
                jax.clear_caches()
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    if all(path.exists() for path in paths):
        print(effects([json.loads(path.read_bytes()) for path in paths]))


def measure(changes: list[str], settings: list[str], seconds: float) -> dict[str, Any]:
    changed = [setting for name in changes for setting in (CHANGES | TWO_PASSES)[name]]
    config = attn_jax.load_config("multi30k", *BASELINE, *changed, *settings)
    data, runtime = prepare(config), choose_runtime(config.runtime, config.model, jax.local_devices()[:1], train=True)
    model = recipe_changes.WithDroppedWords(config.model, data.tokenizer.vocab_size)
    with cpu.tuned(runtime.cpu_operands):
        weights, updates = _trained(for_training(model, config, runtime), config, data, changes, seconds)
    saved = SavedModel(config, data.tokenizer, Transformer(config.model, model.vocab_size), weights, "the last")
    scores = plain_scores(attn_jax.Translator(saved, runtime), read_pairs(data.text.valid))
    return {"changes": changes, "updates": updates, "bleu": scores["bleu"], "perplexity": scores["perplexity"]}


def _trained(
    model: Transformer, config: Config, data: TrainingData, changes: list[str], seconds: float
) -> tuple[Params, int]:
    """The schedule ends with the time. The clock starts after compiling."""

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, batch: Batch, steps: Any) -> Any:
        planned = dataclasses.replace(config, train=dataclasses.replace(config.train, steps=steps))
        loss = partial(recipe_changes.loss, config=config, changes=changes)
        return attn_jax.update(state, batch, model=model, config=planned, loss=loss)[0]

    batches = (batch for batch, _ in data.stream(config).from_cursor(Cursor()))
    state = jax.block_until_ready(update(attn_jax.initial_state(model, config), next(batches), 1e9))
    began, steps = time.process_time(), 1e9
    while (share := (time.process_time() - began) / seconds) < 1 and int(state.step) < steps:
        batch = next(batches)
        if "both-directions-first" in changes and share < recipe_changes.BOTH_DIRECTIONS_SHARE:
            batch = recipe_changes.in_both_directions(batch)
        state = jax.block_until_ready(update(state, batch, steps))
        steps = int(state.step) * seconds / (time.process_time() - began)
    return jax.device_get(recipe_changes.as_used(state.weights, changes)), int(state.step)


def effects(results: list[dict[str, Any]]) -> str:
    """For each change, the mean of the trainings with it against that of those without."""

    def effect(change: str, values: list[float]) -> float:
        signs = [1 if change in result["changes"] else -1 for result in results]
        return 2 * mean(sign * value for sign, value in zip(signs, values, strict=True))

    lines = ["| Change | Updates | Perplexity | BLEU |", "| --- | --- | --- | --- |"]
    for change in CHANGES:
        updates, perplexity = (
            math.expm1(effect(change, [math.log(result[name]) for result in results]))
            for name in ("updates", "perplexity")
        )
        bleu = effect(change, [result["bleu"] for result in results])
        lines.append(f"| {change} | {updates:+.0%} | {perplexity:+.1%} | {bleu:+.1f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
