"""Ways to run ours with one choice undone, to see what that choice is worth."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config

VARIANTS = {
    "xla-attention": "XLA's attention in place of cuDNN's",
    "rows-of-128": "Rows of 128 in place of the preset's",
    "unpaired-rows": "Rows of 64 go to cuDNN one by one, which risks its NaN fault",
    "one-qkv-product": "Q, K and V are cut from one product",
    "plain-relu": "ReLU has a kernel of its own",
    "two-pass-loss": "The loss reads its logits once for the maximum and once for the sum",
    "stored-masks": "Dropout's masks are kept for the backward pass",
    "kernel-per-weight": "The gradient's norm and the optimiser take each small weight alone",
    "unstacked-state": "On several devices, each weight is an array of its own",
    "cpu-allocator": "glibc keeps freed memory, as it does for a CPU",
    "cpu-barriers": "The search has the barriers that it has on a CPU",
    "cpu-remat": "Rematerialisation works as it does on a CPU",
    "float32": "All arithmetic is in float32",
    "whole-cpu": "The CPU is one device",
    "plain-cpu": "On a CPU, products and attention are as on any other device",
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "xla-attention": {"runtime.attention": "xla"},
    "rows-of-128": {"train.row_length": 128},
    "float32": {"runtime.precision": "float32"},
}


def add_option(parser: argparse.ArgumentParser) -> None:
    words = " ".join(f"{name}: {meaning}." for name, meaning in VARIANTS.items())
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=[], metavar="NAME", help=words)


@contextmanager
def applied(names: Iterable[str], config: Config) -> Iterator[Config]:
    """Yields the settings to use in the block."""
    with ExitStack() as stack:
        for name in names:
            config = with_values(config, _SETTINGS.get(name, {}))
            for patch in [] if name in _SETTINGS else _patches(name):
                stack.enter_context(patch)
        yield config


def _patches(name: str) -> list[Any]:
    import jax

    from attn_jax.cli import process
    from attn_jax.core.model import variants
    from attn_jax.core.ops import dropout, remat
    from attn_jax.core.ops.fast import cudnn, gpu
    from attn_jax.devices.runtime import Runtime
    from attn_jax.training import compiled

    swap = mock.patch.object
    if name == "cpu-allocator":  # which cannot be undone, but each contestant has its own process
        with swap(process, "expects_an_accelerator", lambda: False):
            process.keep_freed_memory()
        return []
    patches: dict[str, list[Any]] = {
        "unpaired-rows": [swap(cudnn, "needs_pairing", lambda keys: False)],
        "one-qkv-product": [swap(cudnn, "is_worth_multiplying_apart", lambda x: False)],
        "plain-relu": [mock.patch.dict(variants.ACTIVATIONS, relu=jax.nn.relu)],
        "two-pass-loss": [swap(gpu, "one_pass_log_sum_exp", gpu.plain_log_sum_exp)],
        "stored-masks": [swap(dropout, "_dropout", dropout._dropout.fun), swap(gpu, "materialise", lambda x: x)],
        "kernel-per-weight": [
            swap(gpu, "norm_by_shape", gpu.plain_norm),
            swap(gpu, "scaled_as_one_vector", gpu.plain_scaled),
        ],
        "unstacked-state": [swap(compiled, "stacked", lambda state: state)],
        "cpu-barriers": [swap(gpu, "cpu_barrier", jax.lax.optimization_barrier)],
        "cpu-remat": [swap(remat, "_barrier", remat._tied_by_value)],
        "whole-cpu": [swap(process, "split_the_cpu_in_two", lambda: None)],
        "plain-cpu": [swap(Runtime, "training_backend", property(lambda runtime: runtime.attention))],
    }
    return patches[name]
