"""Process-wide settings that only the command line may change: JAX, the allocator and the garbage collector."""

import contextlib
import ctypes
import functools
import gc
import glob
import logging
import os
import platform
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from attn_jax.config.loading import sources_of
from attn_jax.config.schema import Config
from attn_jax.devices.machine import expects_an_accelerator, usable_cores
from attn_jax.files.cache import cache_root

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_MAX_D_MODEL_TO_SPLIT = 256
_MAX_CACHE_BYTES = 2**31
_CACHE_WARNING = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([^']*)': (.*)")


def set_up_jax(cache_dir: str | None = None) -> None:
    """Turns on the cache of compiled programs, unless JAX's own settings say where or whether to keep them."""
    import jax

    is_ours = jax.config.values["jax_compilation_cache_dir"] is None
    if is_ours:
        jax.config.update("jax_compilation_cache_dir", str(cache_root(cache_dir) / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # On a GPU, XLA would keep its autotuning there too, with no limit on the size, and fail to compile if it cannot.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    _handle_cache_warnings(jax.config.values["jax_compilation_cache_dir"], may_repair=is_ours)
    # On a TPU host, JAX insists on the TPU, so nothing could translate while a run holds it. Training checks anyway.
    if "JAX_PLATFORMS" not in os.environ and jax.config.values["jax_platforms"] == "tpu,cpu":
        jax.config.update("jax_platforms", "")


def _handle_cache_warnings(folder: str, *, may_repair: bool) -> None:
    """Repairs damaged cache entries, which JAX leaves in place, and reduces its warnings about them to one."""
    show, has_warned = warnings.showwarning, False

    def handle(message: Any, *details: Any, **options: Any) -> None:
        nonlocal has_warned
        if not (found := _CACHE_WARNING.match(str(message))):
            show(message, *details, **options)
            return
        action, program, cause = found.groups()
        if may_repair and action == "reading" and _remove_entries_of(program, Path(folder)):
            return
        if may_repair and action == "writing":
            _remove_unfinished_entries(Path(folder))
        if not has_warned:
            has_warned = True
            setting = "ATTN_JAX_CACHE" if may_repair else "JAX_COMPILATION_CACHE_DIR"
            remedy = f"Check its permissions and free space, or move it with {setting}."
            problem = f"cannot keep compiled programs in {folder} ({cause}), so the next start compiles them again."
            log.warning("%s %s", problem, remedy)

    warnings.showwarning = handle


def _remove_entries_of(program: str, folder: Path) -> bool:
    """Removes the cache entries of `program`, and returns whether there were any and all are gone."""
    try:
        entries = list(folder.glob(f"{glob.escape(program)}-*"))
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)


def _remove_unfinished_entries(folder: Path) -> None:
    """Removes each NAME-cache file that lacks its NAME-atime, since in JAX 0.10 it fails every later write."""
    with contextlib.suppress(OSError):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(f"{entry.name.removesuffix('-cache')}-atime").exists():
                entry.unlink()


def split_the_cpu_in_two() -> None:
    """Makes the CPU two devices. XLA runs much of a small model on one core, so each core gets its own rows."""
    import jax

    if not _is_the_cpu_split() and usable_cores() > 1:
        with contextlib.suppress(RuntimeError):  # after training, the devices exist already
            jax.config.update("jax_num_cpu_devices", 2)


def split_the_cpu_to_train(config: Config) -> None:
    """Splits the CPU unless the model is wide, since XLA aborts if one device waits too long for another.

    Only glibc's main arena keeps large blocks. A single device therefore runs in the main thread. For several, all
    threads must share that arena, which slows compiling and tokenising. Call this before any thread starts, as each
    would get an arena of its own.
    """
    import jax

    is_alone = config.cluster.coordinator in (None, "alone")
    is_width_known = not config.train.init_from or "model.d_model" in sources_of(config).given  # or it is the parent's
    if is_alone and is_width_known and config.model.d_model <= _MAX_D_MODEL_TO_SPLIT:
        split_the_cpu_in_two()
    if libc := _glibc_for_a_cpu():
        if is_alone and not _is_the_cpu_split():
            jax.config.update("jax_cpu_enable_async_dispatch", False)
        else:
            libc.mallopt(_M_ARENA_MAX, 1)


def _is_the_cpu_split() -> bool:
    import jax

    return jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")


@functools.cache
def shorten_pythons_pauses() -> None:
    """Shortens two pauses of the main loop: a full garbage collection takes 0.2 s to scan JAX's objects, and the thread
    that packs batches holds the GIL for 5 ms at a time."""
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(0.0002)


@functools.cache
def before_the_first_update() -> None:
    shorten_pythons_pauses()
    release_freed_memory()


def release_freed_memory() -> None:
    """Returns freed memory to the system. Compiling, updates and validation can reuse little of one another's."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stops glibc from releasing freed memory, since on a CPU XLA would fault its scratch space in at every step.

    Only training does this, as its steps all need the same amount. A server would keep what its largest request took.
    """
    if libc := _glibc_for_a_cpu():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never: under any limit, a large step's scratch is given back each time


def _glibc_for_a_cpu() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not expects_an_accelerator() else None
