"""Trains the paper's architecture and its variants at one budget, each at the rate that suits it.

Run it again to resume: every finished training is kept.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax
import optax

import attn_jax
from attn_jax.batches.stream import Cursor
from attn_jax.batches.training_data import TrainingData, prepare
from attn_jax.cli.log import set_up_logging
from attn_jax.cli.process import keep_freed_memory, set_up_jax
from attn_jax.config.schema import Config
from attn_jax.core.batch import Batch
from attn_jax.core.update.losses import token_loss
from attn_jax.core.update.step import mean_gradient
from attn_jax.errors import UserError
from attn_jax.files.writing import write_text
from benchmarks.model import ablation_report
from benchmarks.model.ablation_report import Result
from benchmarks.model.ablation_trials import best_rate, probe_losses, runtime_and_model, whole_trainings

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
_BASELINE = Path(__file__).with_suffix(".yaml")
_RATES = [0.0015, 0.003, 0.006, 0.012, 0.024, 0.048]
_TIMED_PASSES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="For every variant: data.dir=data/multi30k")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--rates", nargs="+", type=float, default=_RATES, metavar="RATE", help="To choose from")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"), metavar="DIR")
    arguments = parser.parse_intermixed_args()
    if arguments.seeds < 1 or min(arguments.rates) <= 0:
        parser.error("--seeds should be 1 or more, and --rates above 0")
    set_up_logging()
    keep_freed_memory()
    set_up_jax()
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # only the main thread keeps large blocks

    results = {}
    try:
        for name in arguments.variants:
            config = attn_jax.load_config(_BASELINE, *arguments.settings, *VARIANTS[name])
            results[name] = _measured(config, arguments.rates, arguments.seeds, arguments.output / name)
            jax.clear_caches()
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    write_text(arguments.output / "results.json", json.dumps(results, indent=2) + "\n")
    ablation_report.curves(results).savefig(arguments.output / "curves.png")
    print(ablation_report.tables(results))


def _measured(config: Config, rates: list[float], seeds: int, folder: Path) -> Result:
    data = prepare(config)
    probes = probe_losses(config, data, rates, folder) if len(rates) > 1 else {}
    rate = best_rate(probes) / 2 if probes else rates[0]  # a longer training wants a lower rate than its probe
    return {"probes": probes, "trials": whole_trainings(config, data, rate, seeds, folder)} | _first_pass(config, data)


def _first_pass(config: Config, data: TrainingData) -> Result:
    """One forward and backward pass of the first weights, over one batch: its cost and its gradient."""
    batch, _ = next(data.stream(config).from_cursor(Cursor()))
    runtime, model = runtime_and_model(config, data)
    params, loss = attn_jax.initial_state(model, config).params, token_loss(model, config, runtime.loss_chunk_tokens)

    def gradient(params: Any, batch: Batch) -> Any:
        return mean_gradient(loss, config, params, batch, jax.numpy.int32(1), None)[0]

    compiled = jax.jit(gradient).lower(params, batch).compile()
    seconds = []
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
