"""Keeps compiled programs for the next start. That only saves time, so a failure of it is one warning at most."""

import contextlib
import glob
import logging
import os
import re
import warnings
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_MOST_BYTES = 2**31
_JAXS_WARNING = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([^']*)': (.*)")


def keep_compiled_programs(folder: Path) -> None:
    """In `folder`, unless JAX's own settings say where or whether to."""
    import jax

    is_ours = jax.config.values["jax_compilation_cache_dir"] is None
    if is_ours:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # On a GPU, XLA would keep its autotuning there too, with no limit on the size, and fail to compile if it cannot.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    _handle_jaxs_warnings(jax.config.values["jax_compilation_cache_dir"], may_repair=is_ours)


def _handle_jaxs_warnings(folder: str, *, may_repair: bool) -> None:
    """JAX warns of each program that it cannot read or write, and leaves a damaged entry as it is."""
    show, has_warned = warnings.showwarning, False

    def handle(message: Any, *details: Any, **options: Any) -> None:
        nonlocal has_warned
        if not (found := _JAXS_WARNING.match(str(message))):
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
            log.warning(
                "cannot keep compiled programs in %s (%s), so the next start compiles them again. "
                "Check its permissions and free space, or move it with %s.",
                folder,
                cause,
                setting,
            )

    warnings.showwarning = handle


def _remove_entries_of(program: str, folder: Path) -> bool:
    """Says whether there were any, and they are gone."""
    try:
        entries = list(folder.glob(f"{glob.escape(program)}-*"))
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)


def _remove_unfinished_entries(folder: Path) -> None:
    """JAX writes NAME-cache, and then NAME-atime. In JAX 0.10, a first without its second fails every later write."""
    with contextlib.suppress(OSError):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(f"{entry.name.removesuffix('-cache')}-atime").exists():
                entry.unlink()
