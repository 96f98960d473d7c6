"""How the time to compile an update grows with the model's depth, and its memory with the length of a row.

Nothing is run. The step is compiled for this machine's first device, and lowered for a TPU.
"""

import argparse
import math
import re
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from attn_jax.config.loading import load_config, with_values
from attn_jax.config.schema import Config
from attn_jax.core.batch import Batch
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import Transformer
from attn_jax.core.update.step import initial_state, update
from benchmarks.devices import programs
from benchmarks.harness import results

_RUNS = {"a short run": 1, "a long run": 10**9}  # in updates


def compiled(config: Config, values: dict[str, Any]) -> Any:
    return programs.step(with_values(config, values | {"train.micro_batches": 1}), jax.devices()[:1], math.inf)[0]


def seconds_to_compile(config: Config, layers: int, steps: int) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    compiled(config, {"model.encoder_layers": layers, "model.decoder_layers": layers, "train.steps": steps})
    return time.perf_counter() - start


def largest_array_on_a_tpu(config: Config, length: int) -> int:
    """Returns the most numbers in any one array of an update on a single row."""
    model = Transformer(config.model, config.tokenizer.vocab_size, dtype=jnp.bfloat16, backend="xla")
    state = jax.eval_shape(partial(initial_state, model, config), param_shapes(model))
    batch = Batch(*[jax.ShapeDtypeStruct((1, length), jnp.int32)] * 4)
    lowered = (
        jax.jit(partial(update, model=model, config=config)).trace(state, batch).lower(lowering_platforms=("tpu",))
    )
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", lowered.as_text()))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def memory(config: Config, length: int) -> dict[str, float]:
    """Returns millions of bytes of scratch for a row of `length` on each side, and of numbers for a TPU."""
    one_row = {"train.batch_tokens": length, "train.row_length": length, "data.max_length": length}
    found = {
        attention: compiled(config, one_row | {"runtime.attention": attention}).memory_analysis().temp_size_in_bytes
        for attention in ("auto", "plain")
    }
    return {name: x / 1e6 for name, x in (found | {"largest on a TPU": largest_array_on_a_tpu(config, length)}).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="KEY=VALUE", help="Settings, over those of base.")
    parser.add_argument("--layers", nargs="*", type=int, default=[6, 12, 24], help="In each stack.")
    parser.add_argument("--lengths", nargs="*", type=int, default=[512, 5120])
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_intermixed_args()

    config, seconds, millions = load_config("base", *arguments.words), {}, {}
    for layers in arguments.layers:
        seconds[layers] = {run: seconds_to_compile(config, layers, steps) for run, steps in _RUNS.items()}
        print(f"{layers} layers:", *(f"{x:.1f} s for {run};" for run, x in seconds[layers].items()), flush=True)
    for length in arguments.lengths:
        millions[length] = memory(config, length)
        print(f"{length} tokens:", *(f"{name} {x:,.1f}M;" for name, x in millions[length].items()), flush=True)
    results.write_json({"compile_seconds": seconds, "memory_in_millions": millions}, arguments.json)


if __name__ == "__main__":
    main()
