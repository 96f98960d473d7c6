"""Tells whether a path still holds the same model, without JAX."""

import zlib
from contextlib import suppress

from attn_jax.files import AnyPath, read_bytes
from attn_jax.storage.model_files import FILES
from attn_jax.storage.run_folder import STEP_MANIFEST, RunFolder, whole_steps


def identity_of(path: AnyPath) -> dict[str, int]:
    """Checksums of all that decides which weights a saved model or a run folder stands for."""
    run = RunFolder(path)
    names = [run.manifest.name, *FILES, *(f"{run.model.name}/{name}" for name in FILES)]
    for folder in (run.checkpoints, run.snapshots):  # a step's manifest holds the checksums of its arrays
        names += [f"{folder.name}/{step}/{STEP_MANIFEST}" for step in whole_steps(folder)]
    found = {}
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            found[name] = zlib.crc32(read_bytes(path / name))
    return found
