"""Detects a GPU or a TPU that JAX cannot use. By itself, JAX logs a traceback and falls back to the CPU.

Only this machine's device files are examined.
"""

import functools
import importlib.metadata
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax._src import hardware_utils

from attn_jax.errors import UserError

log = logging.getLogger(__name__)

_NVIDIA_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/nvidia0"), Path("/usr/lib/wsl/lib/nvidia-smi"))
_JAX_NOTICES = ("Jax plugin configuration error", "may be present on this machine", "backend failed to initialize")


@functools.cache
def start_back_ends() -> str:
    """Starts JAX's back ends, before any use of a device. Returns why an accelerator failed, if JAX says why."""
    causes = []

    def record_cause(record: logging.LogRecord) -> bool:
        if record.exc_info:
            causes.append(_one_line_message(record.exc_info[1]))
        return not any(notice in str(record.msg) for notice in _JAX_NOTICES)

    jax_log = logging.getLogger("jax._src.xla_bridge")
    jax_log.addFilter(record_cause)
    try:
        try:
            jax.devices()
        except Exception as error:  # a plugin may raise anything
            causes.append(_one_line_message(error))
            _disable_failed_plugin(error)
            jax.devices()  # the CPU, if it started before the one that failed
    except Exception:
        platforms = jax.config.values["jax_platforms"]
        what = f"JAX_PLATFORMS={platforms}" if platforms else "its devices"
        raise UserError(
            f"JAX cannot start {what} ({'; '.join(filter(None, causes)) or 'no such device'}). "
            f"{_remedy(_accelerator())} To use the CPU, set JAX_PLATFORMS=cpu."
        ) from None
    finally:
        jax_log.removeFilter(record_cause)
    return "; ".join(causes)


def local_devices() -> list[Any]:
    """Returns JAX's local devices, with one warning if it has fallen back to the CPU."""
    _warn_of_a_fallback()
    return jax.local_devices()


@functools.cache
def _warn_of_a_fallback() -> None:
    if problem := fallback_to_the_cpu():
        log.warning("running on the CPU: %s", problem)


def check_training_devices(chosen_devices: Sequence[Any] | None = None) -> None:
    """Refuses to train on the CPU beside an idle accelerator, unless that was asked for."""
    start_back_ends()
    if not chosen_devices and _accelerator() and (problem := fallback_to_the_cpu()):
        raise UserError(f"{problem} To train on the CPU, set JAX_PLATFORMS=cpu.")


def fallback_to_the_cpu() -> str:
    """Returns why JAX has fallen back to the CPU unasked, with the remedy, or "" if it has not."""
    cause, accelerator = start_back_ends(), _accelerator()
    if jax.default_backend() != "cpu" or _asks_for_the_cpu(accelerator):
        return ""
    if accelerator:
        because = f" ({cause})" if cause else ""
        return f"this machine has {accelerator}, but JAX cannot use it{because}. {_remedy(accelerator)}"
    return f"a plugin of JAX did not start ({cause})." if cause else ""


def _disable_failed_plugin(error: Exception) -> None:
    """Makes the plugin that raised `error` fail with `ImportError`, the only error after which JAX skips a plugin."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (name := frame.f_globals.get("__name__", "")).startswith("jax_plugins."):
            sys.modules[name] = None  # type: ignore[assignment]


def _accelerator() -> str:
    if hardware_utils.num_available_tpu_chips_and_device_id()[0]:  # by /sys/bus/pci; JAX has no public name for it
        return "a TPU"
    return "an NVIDIA GPU" if any(path.exists() for path in _NVIDIA_DRIVER_FILES) else ""


def _asks_for_the_cpu(accelerator: str) -> bool:
    platforms = jax.config.values["jax_platforms"] or jax.config.values.get("jax_platform_name") or ""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    hides_the_gpus = not (first_gpu.isdigit() or first_gpu.startswith(("GPU-", "MIG-")))  # "", -1, Slurm's NoDevFiles
    return platforms.partition(",")[0] == "cpu" or (hides_the_gpus and accelerator != "a TPU")


def _remedy(accelerator: str) -> str:
    if not accelerator:
        return "No NVIDIA GPU or TPU was found on this machine."
    if accelerator == "a TPU":
        return "Run pip install 'jax[tpu]', and check that no other process holds the TPU."
    # Two CUDAs overwrite each other's files, so the advice keeps to the one that is there, as PyTorch's may be.
    has_cuda_13 = any(importlib.metadata.distributions(name="nvidia-cudnn-cu13"))
    to_check = "nvidia-smi and CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else "nvidia-smi"
    return f"Run pip install 'jax[{'cuda13' if has_cuda_13 else 'cuda'}]', and check {to_check}."


def _one_line_message(error: BaseException | None) -> str:
    """Returns the message of `error` on one line, without the advice that JAX adds in brackets."""
    text = " ".join(str(error).split())
    return text.partition(" (you may need to ")[0].partition(" (set JAX_PLATFORMS")[0][:200].rstrip(".")
