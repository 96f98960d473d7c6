"""Reports this machine's cores, memory and accelerators without JAX, which the CTranslate2 engine does not import."""

import importlib.util
import os
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    """Returns the machine's memory in bytes, or the lower limit of a container or a job."""
    most = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # it reads "max" where there is none
        most = min(most, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return most


def expects_an_accelerator() -> bool:
    """Returns whether JAX would use an accelerator, as far as that can be told without starting JAX."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


def has_an_accelerator() -> bool:
    """Returns whether an accelerator is both expected and present, since a plugin may be installed without one."""
    devices = [
        path for pattern in ("nvidiactl", "dxg", "kfd", "accel*", "vfio/[0-9]*") for path in Path("/dev").glob(pattern)
    ]
    return expects_an_accelerator() and bool(devices or os.environ.get("JAX_PLATFORMS"))
