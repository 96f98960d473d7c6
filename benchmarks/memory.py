"""A step's memory with and without rematerialisation, by XLA's analysis of the compiled step, beside our formula."""

import argparse
from pathlib import Path

import jax
import numpy as np

from attn_jax.config.loading import load_config, with_values
from attn_jax.config.schema import Config
from attn_jax.data.batches import Batch
from attn_jax.errors import UserError
from attn_jax.model.transformer import Transformer
from attn_jax.training import sizing
from attn_jax.training.step import initial_state, make_update
from benchmarks import results
from benchmarks.ours import one_device


def analyse(config: Config) -> dict[str, int]:
    """For one device and one micro-batch. Nothing is allocated."""
    runtime, vocab_size, row = one_device(config), config.tokenizer.vocab_size, config.train.row_length
    model = Transformer(
        config.model, vocab_size, dtype=runtime.dtype, backend=runtime.attention, remat=config.runtime.remat
    )
    rows = jax.ShapeDtypeStruct((1, 1, config.train.batch_tokens // row, row), np.int32)
    state = jax.eval_shape(lambda: initial_state(model, config))
    step = make_update(model, config, runtime).lower(state, Batch(*[rows] * 4))  # type: ignore[attr-defined]
    analysis, parameters = step.compile().memory_analysis(), sizing.count_parameters(config, vocab_size)
    return {
        "scratch": analysis.temp_size_in_bytes,
        "in all": analysis.temp_size_in_bytes + analysis.argument_size_in_bytes,
        "by formula": sizing.device_bytes(config, runtime, vocab_size, parameters, rows.size, row),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="base")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    try:
        config = load_config(arguments.config, *arguments.settings)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    found = {name: analyse(with_values(config, {"runtime.remat": name == "remat"})) for name in ("plain", "remat")}
    for name, sizes in found.items():
        print(f"{name}: " + ", ".join(f"{size / 1e9:.2f} GB {kind}" for kind, size in sizes.items()))
    ratio = found["remat"]["scratch"] / found["plain"]["scratch"]
    print(f"with rematerialisation, the scratch space is {ratio:.2f} of what it is without; {one_device(config)}")
    results.write_json({"bytes": found, "ratio": ratio}, arguments.json)


if __name__ == "__main__":
    main()
