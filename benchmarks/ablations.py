"""Trains the paper's architecture and its variants at one budget, each at several rates and seeds.

Run it again to resume: every finished training is kept.
"""

import argparse
import json
import logging
import time
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import attn_jax
from attn_jax.cli.process import keep_freed_memory, set_up_jax, set_up_logging
from attn_jax.config.loading import as_flat_dict
from attn_jax.config.schema import Config
from attn_jax.data.batches import Batch, Cursor
from attn_jax.data.corpus import Pair, read_pairs
from attn_jax.data.preparation import TrainingData, prepare
from attn_jax.devices.choice import choose_runtime
from attn_jax.errors import UserError
from attn_jax.files import write_text
from attn_jax.handling.lines import NO_HANDLING
from attn_jax.ops import cpu
from attn_jax.storage.saved_model import SavedModel
from attn_jax.training.losses import token_loss
from attn_jax.training.settling import LOCAL_KEYS
from attn_jax.training.step import for_training, mean_gradient
from benchmarks import ablation_report
from benchmarks.ablation_report import Result
from benchmarks.together import Trial, train_together

VARIANTS = {
    "paper": [],
    "learned-positions": ["model.positions=learned"],
    "rotary-positions": ["model.positions=rotary"],
    "no-positions": ["model.positions=none"],
    "concat-positions": ["model.position_merge=concat"],
    "concat-residual": ["model.residual=concat"],
    "no-residual": ["model.residual=none"],
    "pre-norm": ["model.norm=pre"],
    "no-norm": ["model.norm=none"],
    "no-scale": ["model.scale_attention=false"],
    "one-head": ["model.num_heads=1"],
}
_RATES = [0.0005, 0.001, 0.002, 0.004]
_CURVE_POINTS, _TIMED_PASSES = 60, 8

log = logging.getLogger("attn_jax.ablations")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="For every variant: data.dir=data/multi30k")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--rates", nargs="+", type=float, default=_RATES, metavar="RATE")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"), metavar="DIR")
    arguments = parser.parse_intermixed_args()
    if arguments.seeds < 1 or min(arguments.rates) <= 0:
        parser.error("--seeds should be 1 or more, and --rates above 0")
    set_up_logging()
    keep_freed_memory()
    set_up_jax()

    trials, results = [Trial(*pair) for pair in product(arguments.rates, range(arguments.seeds))], {}
    try:
        for name in arguments.variants:
            config = attn_jax.load_config("multi30k_ablation", *arguments.settings, *VARIANTS[name])
            data, folder = prepare(config), arguments.output / name
            results[name] = {"trials": _trial_results(config, data, trials, folder)} | _first_pass(config, data)
            jax.clear_caches()
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    write_text(arguments.output / "results.json", json.dumps(results, indent=2) + "\n")
    ablation_report.curves(results).savefig(arguments.output / "curves.png")
    print(ablation_report.tables(results))


def _trial_results(config: Config, data: TrainingData, trials: list[Trial], folder: Path) -> list[Result]:
    settings = {key: str(value) for key, value in as_flat_dict(config).items() if not key.startswith(LOCAL_KEYS)}
    paths = {trial: folder / f"rate-{trial.learning_rate:g}-seed-{trial.seed}.json" for trial in trials}
    stored = {trial: json.loads(path.read_bytes()) for trial, path in paths.items() if path.exists()}
    for trial, result in stored.items():
        if changed := [key for key, value in result.pop("settings").items() if settings.get(key) != value]:
            raise UserError(f"{paths[trial]} was measured with another {changed[0]}. Give --output a new folder.")

    runtime = choose_runtime(config.runtime, config.model, jax.local_devices()[:1], train=True)
    model = for_training(attn_jax.Transformer(config.model, data.tokenizer.vocab_size), config, runtime)
    sets = {"valid": read_pairs(data.text.valid), "long": _too_long_to_train_on(data)}
    missing = [trial for trial in trials if trial not in stored]
    folder.mkdir(parents=True, exist_ok=True)
    while missing:
        at_once = 1 if runtime.on_cpu else len(missing)
        group, missing = missing[:at_once], missing[at_once:]
        log.info("== %s: %s", folder, ", ".join(paths[trial].stem for trial in group))
        with cpu.tuned(runtime.cpu_operands):
            trained = train_together(model, config, data.stream(config), group)
        for trial, (weights, losses) in zip(group, trained, strict=True):
            translator = attn_jax.Translator(SavedModel(config, data.tokenizer, model, weights, "the last"), runtime)
            stretches = np.array_split(losses, min(_CURVE_POINTS, len(losses)))
            stored[trial] = trial._asdict() | {
                name: plain_scores(translator, pairs) for name, pairs in sets.items() if pairs
            }
            stored[trial] |= {"steps": len(losses), "curve": [float(part.mean()) for part in stretches]}
            write_text(paths[trial], json.dumps(stored[trial] | {"settings": settings}) + "\n")
    return [stored[trial] for trial in trials]


def _too_long_to_train_on(data: TrainingData) -> list[Pair]:
    """The training pairs that were dropped for having a side up to twice as long as `data.max_length` allows."""
    longer, limit = np.maximum(data.tokens.source.lengths, data.tokens.target.lengths), data.text.config.max_length
    chosen = (limit <= longer) & (longer < 2 * limit)
    return list(data.text.pairs(chosen)) if chosen.any() else []


def plain_scores(translator: attn_jax.Translator, pairs: list[Pair]) -> dict[str, float]:
    """Of the model alone: each line is translated whole, as it stands."""
    sources, references = zip(*pairs, strict=True)
    scores = attn_jax.evaluate(translator, sources, references, split_above=8192, **NO_HANDLING)
    return {"bleu": scores.bleu, "perplexity": scores.perplexity, "pairs": len(pairs)}


def _first_pass(config: Config, data: TrainingData) -> Result:
    """One forward and backward pass of the first weights, over one batch: its cost and its gradient."""
    batch, _ = next(data.stream(config).from_cursor(Cursor()))
    model = attn_jax.Transformer(config.model, data.tokenizer.vocab_size)
    params, loss = attn_jax.initial_state(model, config).params, token_loss(model, config, 512)

    def gradient(params: Any, batch: Batch) -> Any:
        return mean_gradient(loss, config, params, batch, jax.numpy.int32(1), None)[0]

    compiled, seconds = jax.jit(gradient).lower(params, batch).compile(), []
    for _ in range(_TIMED_PASSES):
        start = time.perf_counter()
        found = jax.block_until_ready(compiled(params, batch))
        seconds.append(time.perf_counter() - start)
    layers = {"encoder": config.model.encoder_layers, "decoder": config.model.decoder_layers}
    return {
        "parameters": optax.tree.size(params),
        "pass_seconds": min(seconds),  # whatever else the machine does can only add time
        "gradient_norms": {
            f"{stack} {layer}": float(optax.tree.norm(found[stack][f"layers_{layer}"]))
            for stack, count in layers.items()
            for layer in range(count)
        },
    }


if __name__ == "__main__":
    main()
