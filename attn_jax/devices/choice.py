"""Which precision and attention kernel suit the hardware."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config, RuntimeConfig
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.backends import Kernel
from attn_jax.devices.accelerators import local_devices
from attn_jax.devices.runtime import Runtime
from attn_jax.devices.sharding import in_mesh_order
from attn_jax.errors import UserError

_CPU_INFO = Path("/proc/cpuinfo")


def choose_runtime(
    config: RuntimeConfig, model: ModelConfig, devices: Sequence[Any] | None = None, *, train: bool = False
) -> Runtime:
    """Decides each "auto" for these devices (by default all local ones), and refuses a choice that cannot run."""
    if config.engine == "ctranslate2":
        raise UserError(
            f"runtime.engine={config.engine} only runs a stored model, and cannot train. Leave it out here."
        )
    if config.precision == "int8":
        raise UserError("runtime.precision=int8 needs runtime.engine=ctranslate2, which translates but cannot train.")
    devices = tuple(devices or in_mesh_order(local_devices()))
    precision = _choose_precision(config, devices[0], train)
    attention, reason = _choose_attention(config, model, devices[0], precision, train)
    # A CPU wants a chunk's logits in its cache, but adds up a whole embedding matrix for each. An accelerator wants
    # few, large products.
    chunk_tokens = config.loss_chunk_tokens or (max(512, 2 * model.d_model) if devices[0].platform == "cpu" else 8192)
    shards_state = bool(config.shard_state) and len(devices) > 1
    products = "highest" if config.precision == "float32" else None
    return Runtime(
        devices, precision, attention, chunk_tokens, reason, shards_state=shards_state, matmul_precision=products
    )


def with_own_runtime(config: Config, model: Any) -> Config:
    """Where the settings say "auto", keeps the dtype and the back end that the user's model has, if they can run."""
    own, sizes = {}, model.config
    if config.runtime.precision == "auto" and jnp.dtype(model.dtype).name == "bfloat16":
        own["runtime.precision"] = "bfloat16"
    can_fuse = sizes.key_size == sizes.value_size and not sizes.attention_dropout
    if config.runtime.attention == "auto" and (model.backend == "plain" or (model.backend == "xla" and can_fuse)):
        own["runtime.attention"] = model.backend
    return with_values(config, own) if own else config


def _choose_precision(config: RuntimeConfig, device: Any, train: bool) -> str:
    if config.precision == "bfloat16_products":
        if device.platform != "cpu":
            raise UserError("runtime.precision=bfloat16_products is for a CPU. Use runtime.precision=auto.")
        return config.precision if train else "float32"
    if config.precision != "auto":
        return config.precision
    if device.platform == "cpu":
        return "bfloat16_products" if train and _cpu_is_faster_in_bfloat16() else "float32"
    return "bfloat16" if device.platform == "tpu" or _is_ampere_or_later(device) else "float32"


def _cpu_is_faster_in_bfloat16() -> bool:
    """AMD's processors are, from Zen 4 on. A timing would make the choice, and so the weights, vary between starts."""
    return _CPU_INFO.exists() and {"AuthenticAMD", "avx512_bf16"} <= set(_CPU_INFO.read_text().split())


def _choose_attention(
    config: RuntimeConfig, model: ModelConfig, device: Any, precision: str, train: bool
) -> tuple[Kernel, str]:
    if config.attention == "plain":
        return "plain", ""
    if model.key_size != model.value_size:
        best: Kernel = "plain"
        obstacle = "fused attention needs d_k = d_v"
    elif train and model.attention_dropout:
        best, obstacle = "plain", "fused attention has no dropout"
    elif config.attention == "xla" or (config.attention == "auto" and device.platform != "gpu"):
        return "xla", ""
    elif obstacle := _cudnn_obstacle(device, precision, model.key_size):
        best = "xla"
    else:
        return "cudnn", ""
    if config.attention != "auto":
        raise UserError(f"runtime.attention={config.attention} cannot run: {obstacle}. Use runtime.attention=auto.")
    return best, obstacle


def _cudnn_obstacle(device: Any, precision: str, head_size: int) -> str:
    if not _is_ampere_or_later(device):
        return "cuDNN needs an NVIDIA GPU of compute capability 8.0 or more"
    if precision != "bfloat16":
        return "cuDNN needs bfloat16"
    x = jax.ShapeDtypeStruct((1, 8, 1, head_size), jnp.bfloat16)
    try:  # JAX knows which head sizes this GPU and this cuDNN take
        jax.eval_shape(partial(jax.nn.dot_product_attention, implementation="cudnn"), x, x, x)
    except RuntimeError as refusal:
        return f"cuDNN refused: {str(refusal).rstrip('.')}"
    return ""


def _is_ampere_or_later(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's read like "gfx90a"
    return device.platform == "gpu" and major.isdigit() and int(major) >= 8
