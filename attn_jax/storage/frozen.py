"""The weights that a run does not train. It stores them once, so that its checkpoints are small, and it can do without
its parent."""

import io
import zipfile

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.core.model.transformer import Params
from attn_jax.errors import UserError
from attn_jax.files.paths import read_bytes
from attn_jax.files.retrying import retried
from attn_jax.files.writing import writing_file
from attn_jax.storage.run_folder import RunFolder


@retried
def write_frozen(run: RunFolder, frozen: Params) -> None:
    with writing_file(run.frozen) as file:
        np.savez(file, **flatten_dict(frozen, sep="/"))


def read_frozen(run: RunFolder, shapes: Params) -> tuple[Params, set[str]]:
    """With the names of the other weights in `shapes`, which are the whole model's."""
    try:
        with np.load(io.BytesIO(read_bytes(run.frozen)), allow_pickle=False) as archive:
            frozen = dict(archive)  # which checks each array's checksum
    except UserError:
        raise
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{run.frozen} is missing or damaged. Restore it from a copy, or start a new run.") from None
    expected = {name: x.shape for name, x in flatten_dict(shapes, sep="/").items()}
    if any(x.shape != expected.get(name) for name, x in frozen.items()):
        raise UserError(f"{run.frozen} does not fit this model. Pass the model that it was trained with.")
    return unflatten_dict(frozen, sep="/"), set(expected) - set(frozen)
