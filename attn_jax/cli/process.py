"""What only the command line may change in its process: JAX's settings, the allocator and the collector."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
import sys

from attn_jax.cli.compilation_cache import keep_compiled_programs
from attn_jax.config.schema import Config
from attn_jax.devices.machine import expects_an_accelerator, usable_cores
from attn_jax.files.cache import cache_root

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_WIDEST_SPLIT_MODEL = 256


def set_up_jax(cache_dir: str | None = None) -> None:
    import jax

    keep_compiled_programs(cache_root(cache_dir) / "compiled")
    # On a TPU host, JAX insists on the TPU, so nothing could translate while a run holds it. Training checks anyway.
    if "JAX_PLATFORMS" not in os.environ and jax.config.values["jax_platforms"] == "tpu,cpu":
        jax.config.update("jax_platforms", "")


def split_the_cpu_in_two() -> None:
    """Makes two devices of it. XLA runs much of a small model on one core, so each core should have its own rows."""
    import jax

    user_chose = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if not user_chose and usable_cores() > 1:
        with contextlib.suppress(RuntimeError):  # after training, the devices exist already
            jax.config.update("jax_num_cpu_devices", 2)


def split_the_cpu_to_train(config: Config) -> None:
    """Not for a wide model: its updates are long, and XLA ends a process in which one device waits long for another."""
    if config.cluster.coordinator in (None, "alone") and config.model.d_model <= _WIDEST_SPLIT_MODEL:
        split_the_cpu_in_two()


@functools.cache
def shorten_pythons_pauses() -> None:
    """For the first update. A full garbage collection would stop the loop for 0.2 s to look through JAX's own objects,
    and the thread that packs batches would keep it waiting for 5 ms at a time."""
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(0.0002)


@functools.cache
def before_the_first_update() -> None:
    """What compiling has freed lies in pieces that are too small for a step to use, so it goes back."""
    shorten_pythons_pauses()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """On the CPU, XLA allocates a step's scratch space at every call, and glibc would map and fault it in anew.

    It is for training, whose steps all need the same. A server would hold on to what its largest request took.
    It must come before any thread starts: a thread gets an arena of its own, in which large blocks are always mapped.
    """
    if platform.libc_ver()[0] != "glibc" or expects_an_accelerator():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)  # never: under any limit, a large step's scratch is given back again and again
    mallopt(_M_ARENA_MAX, 1)
