"""Records the sources that a model trained on, as the sorted keys of `corpus/index.py`, to keep them out of tests.

The keys let a reader test whether a sentence was trained on. So they stay in the run, and go into no saved model.
"""

import hashlib
import io
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from attn_jax.corpus.cleaning import giving_away, telling_keys
from attn_jax.corpus.holding_out import SPLITS, Past, set_names, whole_sets
from attn_jax.corpus.index import Corpus, Pair, is_among, keys_among, open_corpora
from attn_jax.corpus.origins import specs
from attn_jax.errors import DamagedError, UserError
from attn_jax.files.paths import AnyPath, Name, exists, read_bytes
from attn_jax.files.writing import write_bytes
from attn_jax.storage.model_files import TRAINED_ON, model_path
from attn_jax.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_CHANCE_SHARE = 0.05  # of a test set's distinct sources; short sentences stand in any two corpora


def write_trained_on(folder: AnyPath, keys: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, keys.astype("<u8"))
    write_bytes(folder / TRAINED_ON, content.getvalue())


def read_trained_on(folder: AnyPath) -> np.ndarray | None:
    """Returns the keys of a run or of its model, or None. Only a saved model of format 2 has its own."""
    folder = folder if exists(folder / TRAINED_ON) else run_of(folder).path
    if not exists(folder / TRAINED_ON):
        return None
    try:
        return np.load(io.BytesIO(read_bytes(folder / TRAINED_ON)), allow_pickle=False)
    except (ValueError, EOFError):
        raise DamagedError(f"{folder / TRAINED_ON} is damaged. Restore it from a copy, or delete it.") from None


def past_of(name: Name) -> Past:
    """Returns what a saved model or a run trained on and held out. Without a record, it rereads the run's corpus."""
    path = model_path(name)
    run, keys = run_of(path), read_trained_on(path)
    held_out = _held_out_of(run)
    if keys is not None:
        return Past(keys, held_out, is_on_record=True)
    if not exists(run.manifest):
        return Past()
    return Past(
        _rebuild_trained_on(run, [text for pairs in held_out.values() for pair in pairs for text in pair]), held_out
    )


def own_past(run: RunFolder) -> Past:
    """Returns the past of a resumed run: its held-out sets or, if those are gone, the keys to draw them again by."""
    held_out, keys = _held_out_of(run), read_trained_on(run.path)
    return Past(held_out=held_out, may_draw=False) if held_out or keys is None else Past(keys)


def count_trained_on(source_keys: np.ndarray, trained_on: np.ndarray) -> tuple[int, int, bool]:
    """Returns how many distinct test sources were trained on, of how many, and whether that exceeds chance."""
    distinct = np.unique(source_keys)
    count = int(is_among(distinct, trained_on).sum())
    return count, len(distinct), count > _CHANCE_SHARE * len(distinct)


def run_of(folder: AnyPath) -> RunFolder:
    return RunFolder(folder.parent if folder.name == "model" else folder)


def _held_out_of(run: RunFolder) -> dict[str, list[Pair]]:
    names = [x for split in SPLITS for x in set_names(split, run.read().config.data)] if exists(run.manifest) else []
    return whole_sets({name: run.read_held_out(name) for name in names})


def _rebuild_trained_on(run: RunFolder, held_out: list[str]) -> np.ndarray:
    """Recomputes the keys from the run's training files that are unchanged, or were only appended to."""
    record, found = run.read(), [np.zeros(0, np.uint64)]
    data = record.config.data
    for spec, fingerprint in zip(specs(data, "train"), record.fingerprints["data.train"], strict=True):
        if spec.tfds or spec.dataset not in (None, "synthetic"):  # not worth a download
            continue
        try:
            [corpus] = open_corpora(replace(data, train=spec), "train")
            others: Sequence[Corpus] = (
                open_corpora(data, "valid") + open_corpora(data, "test") if data.drop_overlap else []
            )
        except UserError as error:
            log.info("what %s trained on is not known: %s", run.path, error)
            continue
        held_out_keys = keys_among(held_out, np.unique(corpus.index["keys"]))
        left_out = np.concatenate([held_out_keys, *(telling_keys(other, data).ravel() for other in others)])
        size = _size_at_fingerprint(corpus, fingerprint)
        found.append(corpus.index["keys"][:size, 0][~giving_away([corpus], left_out, data)[:size]])
    return np.unique(np.concatenate(found))


def _size_at_fingerprint(corpus: Corpus, fingerprint: str) -> int:
    """Returns how many of the corpus's first pairs give this fingerprint, or 0 if no prefix does."""
    if corpus.fingerprint == fingerprint:
        return corpus.size
    digest = hashlib.sha256()
    for size, (source, target) in enumerate(corpus.without_tag().pairs(), 1):
        digest.update(f"{source}\n{target}\n".encode())
        if fingerprint.startswith(digest.hexdigest()[:32]):
            return size
    return 0
