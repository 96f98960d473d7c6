"""GPUs that are not there, described well enough for XLA to compile for them and for a model to time them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from attn_jax.errors import UserError

# Each of these would have to run kernels. With them off, every product is one call of cuBLAS.
_XLA_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false --xla_gpu_enable_cub_radix_sort=false"
_XLA_FLAGS += " --xla_gpu_mock_custom_calls=true"  # accepts the stand-ins for cuDNN's kernels
_CUDNN = (9, 22)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    cores: int
    units_a_core: int
    threads_a_core: int
    gigahertz: float
    shared_kib: tuple[int, int]  # a core's, and the most that a block may ask for
    l2_mib: int
    memory_gib: float
    peak_bytes_a_second: float
    # The model's rates: round guesses at what large kernels reach, a little below the data sheets'.
    bytes_a_second: float
    flops: dict[str, float]  # by the type of a product's operands
    link_bytes_a_second: float


GPUS = {
    "h100": Gpu(
        "NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 1.98, (228, 227), 50, 79.1, 3.35e12,
        bytes_a_second=2.8e12, flops={"bf16": 700e12, "f32": 350e12}, link_bytes_a_second=370e9,
    ),
    "a100": Gpu(
        "NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 2048, 1.41, (164, 163), 40, 79.1, 2.04e12,
        bytes_a_second=1.7e12, flops={"bf16": 260e12, "f32": 130e12}, link_bytes_a_second=230e9,
    ),
    "t4": Gpu(
        "Tesla T4", (7, 5), 40, 64, 1024, 1.59, (64, 64), 4, 14.6, 0.32e12,
        bytes_a_second=0.27e12, flops={"bf16": 6e12, "f32": 6e12}, link_bytes_a_second=8e9,
    ),
}  # fmt: skip
GPUS["a100-40gb"] = GPUS["a100"]._replace(
    name="NVIDIA A100-SXM4-40GB", memory_gib=39.4, peak_bytes_a_second=1.56e12, bytes_a_second=1.3e12
)


def set_up_compiler() -> None:
    """Comes before JAX is imported."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = f"{_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"


@contextmanager
def pretending(gpu: Gpu, count: int) -> Iterator[list[Any]]:
    """Yields the devices. JAX's wrapper of cuDNN asks the attached GPU what it is, and gets this one's answers."""
    from jax._src.cudnn import fused_attention_stablehlo as wrapper
    from jax.experimental import topologies

    try:
        found = topologies.get_topology_desc(gpu.name, "cuda", target_config=_description(gpu), topology=f"1x1x{count}")
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"this JAX cannot compile for a GPU ({str(error)[:100]}). "
            "Run `make .venv-cuda/installed`, and use .venv-cuda/bin/python."
        ) from None
    # XLA would have cuDNN build each attention kernel, for which cuDNN needs NVIDIA's driver, even in its deviceless
    # mode. Under another name, the call keeps its operands, layouts and place in the program, but is not built.
    stand_ins = {kind: f"{name}StandIn" for kind, name in wrapper._custom_name_maps.items()}
    with mock.patch.multiple(
        wrapper,
        _custom_name_maps=stand_ins,
        check_cudnn_version=lambda: 10_000 * _CUDNN[0] + 100 * _CUDNN[1],
        check_compute_capability=lambda needed: gpu.capability >= tuple(map(int, needed.split("."))),
    ):
        yield list(found.devices)


def _description(gpu: Gpu) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    major, minor = gpu.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    facts = {
        "core_count": gpu.cores,
        "fpus_per_core": gpu.units_a_core,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": int(gpu.memory_gib * 2**30),
        "memory_bandwidth": int(gpu.peak_bytes_a_second),
        "l2_cache_size": gpu.l2_mib * 2**20,
        "shared_memory_per_core": gpu.shared_kib[0] * 2**10,
        "shared_memory_per_block_optin": gpu.shared_kib[1] * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_core_limit": gpu.threads_a_core,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
    }
    device = " ".join(f"{name}: {value}" for name, value in facts.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" gpu_device_info {{ {device} }} '
        f"dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }} runtime_version {{ major: 13 }}"
    )
