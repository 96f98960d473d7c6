"""Puts cuDNN's attention to the test on the GPU and the shapes at hand, before training or translation relies on it."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.config.schema import Config
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.backends import Backend
from attn_jax.core.ops.long_rows import SegmentMask, attention_in_blocks
from attn_jax.devices.hosts import Hosts
from attn_jax.devices.runtime import Runtime
from attn_jax.errors import UserError

log = logging.getLogger(__name__)

Shape = tuple[int, int, int]  # the numbers of rows, of their keys, and of their queries
_SLOTS = 2048  # in a test for inference, whose batches come in many sizes
_TOLERANCE = 0.05  # of an array's norm; rounding to bfloat16 gives under 0.01
_MOST_SCORES = 2**26  # the plain attention holds them all, so very long rows are tried a few at a time
_FIRST_JAX_TO_SKIP_THE_MASKS_GRADIENT = (0, 11, 2)


def with_trusted_attention(runtime: Runtime, config: Config, shapes: Sequence[Shape], hosts: Hosts) -> Runtime:
    """Tests cuDNN for training on batches of these shapes, and changes to XLA's attention if it fails on any host."""
    if runtime.attention != "cudnn":
        return runtime
    own_shapes = [
        (-(-rows // runtime.device_count), *lengths)
        for rows, source, target in shapes
        for lengths in ((source, source), (target, target), (source, target))
    ]
    own_faults = [_fault_on(runtime.devices[0], config.model, shape, True) for shape in own_shapes]
    runtime = _unless_faulty(runtime, config, chain.from_iterable(hosts.gather(own_faults)))
    if runtime.attention == "cudnn" and jax.version.__version_info__ < _FIRST_JAX_TO_SKIP_THE_MASKS_GRADIENT:
        log.warning(
            "JAX %s has cuDNN work out a gradient for the mask, which wastes time and memory. "
            "JAX 0.11.2 does not: upgrade to it, with Python 3.12 or later.",
            jax.__version__,
        )
    return runtime


def trusted_for_inference(
    runtime: Runtime, config: Config, models: Iterable[ModelConfig], lengths: Iterable[int]
) -> Runtime:
    """Does the same for translating and scoring rows of these lengths, which needs no gradients."""
    if runtime.attention != "cudnn":
        return runtime
    shapes = [(_SLOTS // length, length, length) for length in sorted(set(lengths))]
    faults = (_fault_on(runtime.devices[0], model, shape, False) for model in models for shape in shapes)
    return _unless_faulty(runtime, config, faults)


def _unless_faulty(runtime: Runtime, config: Config, faults: Iterable[str]) -> Runtime:
    if not (fault := next(filter(None, faults), "")):
        return runtime
    if config.runtime.attention == "cudnn":
        raise UserError(f"runtime.attention=cudnn cannot run: {fault}. Use runtime.attention=auto.")
    log.warning("%s, so XLA's attention is used, which is slower. A newer cuDNN may mend that.", fault)
    return dataclasses.replace(runtime, attention="xla", attention_reason=fault)


@cache
def _fault_on(device: Any, model: ModelConfig, shape: Shape, train: bool) -> str:
    with jax.set_mesh(None), jax.default_device(device):
        return cudnn_fault(model, shape, train=train)


def cudnn_fault(model: ModelConfig, shape: Shape, *, train: bool = True) -> str:
    """Says what is wrong with cuDNN's values or gradients on packed rows of this shape, or returns "" if nothing is."""
    rows, length, queries = shape
    rows = max(2, min(rows, _MOST_SCORES // (model.num_heads * length**2)))
    rng, where = np.random.default_rng(0), f"on rows of {length}"
    size = (4, rows, length, model.num_heads, model.key_size)
    q, k, v, cotangent = rng.standard_normal(size, np.float32).astype(jnp.bfloat16)
    # Three sentences of random lengths, and then padding.
    ends = np.sort(rng.integers(1, length + 1, (rows, 3)))
    segments = ((np.arange(length)[None, :, None] >= ends[:, None]).sum(-1) + 1) % 4

    # Scores of about -120 throughout: trained heads can get there, and some kernels then overflow.
    low_q, low_k = q.copy(), k.copy()
    low_q[..., 0], low_k[..., 0] = 1, -120 * model.key_size**0.5

    q, low_q, cotangent = (np.resize(x, (rows, queries, *size[3:])) for x in (q, low_q, cotangent))
    bias = None
    if model.positions == "relative" and queries == length:
        bias = rng.standard_normal((1, model.num_heads, length, length), np.float32)

    expected = _results("plain", train, q, k, v, bias, cotangent, segments)
    try:
        found = jax.device_get(_results("cudnn", train, q, k, v, bias, cotangent, segments))
        found_low = jax.device_get(_results("cudnn", train, low_q, low_k, v, bias, cotangent, segments))
    except (RuntimeError, ValueError) as refusal:
        reason = str(refusal).partition("\n")[0][:200]
        return f"cuDNN failed {where} ({reason})"
    for name, ours in found.items():
        plain = np.asarray(expected[name])
        if not np.linalg.norm(ours - plain) <= _TOLERANCE * np.linalg.norm(plain):
            return f"cuDNN got {name} wrong {where}"
        if not np.isfinite(found_low[name]).all():
            return f"cuDNN overflowed in {name} {where}"
    return ""


@partial(jax.jit, static_argnums=(0, 1))
def _results(
    backend: Backend, train: bool, q: Any, k: Any, v: Any, bias: Any, cotangent: Any, segments: Any
) -> dict[str, Any]:
    # cuDNN sees all our masks as dense arrays, so a causal one stands for the others. Each query sees some key.
    own_segments = segments[:, jnp.arange(q.shape[1]) * k.shape[1] // q.shape[1]]
    mask = SegmentMask(own_segments, segments, causal=q.shape[1] == k.shape[1])

    def attend(q: Any, k: Any, v: Any, bias: Any) -> Any:
        return attention_in_blocks(q, k, v, mask, bias=bias, backend=backend)

    if not train:
        return {"attention's output": attend(q, k, v, bias).astype(jnp.float32)}
    output, pull_back = jax.vjp(attend, q, k, v, bias)
    names = "attention's output", *(f"the {x} gradient" for x in ("queries'", "keys'", "values'", "bias's"))
    found = zip(names, (output, *pull_back(cotangent)), strict=True)
    return {name: x.astype(jnp.float32) for name, x in found if x is not None}
