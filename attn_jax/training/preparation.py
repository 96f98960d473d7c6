"""Everything between the settings and the first update. What is quick to check is checked first."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from attn_jax.config.schema import BuiltIn, Config
from attn_jax.data.batches import BatchStream
from attn_jax.data.cleaning import usable_pairs
from attn_jax.data.corpus import Corpus, open_corpora, specs, with_absolute_paths
from attn_jax.data.store import open_store
from attn_jax.data.tokenizer import Tokenizer, trained_tokenizer
from attn_jax.devices import Runtime
from attn_jax.errors import UserError
from attn_jax.storage.run_folder import RunFolder, RunRecord
from attn_jax.training.resuming import check_resumable
from attn_jax.training.validation import Validator

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    tokenizer: Tokenizer
    stream: BatchStream
    validator: Validator | None


def check_settings(config: Config) -> None:
    """Refuses settings that are valid each, but not enough to train."""
    for name, example in (("train", "data/train"), ("source_lang", "en"), ("target_lang", "de")):
        if not getattr(config.data, name):
            raise UserError(f"data.{name} is not set. Add it, as in data.{name}={example}.")
    if config.train.patience and not config.data.valid:
        raise UserError("train.patience needs a validation set. Set data.valid, or train.patience=null.")


@contextmanager
def prepared(config: Config, run: RunFolder, runtime: Runtime) -> Iterator[Prepared]:
    """Holds the run folder, with the settings and tokenizer written to it, and yields the data."""
    train, valid = open_corpora(config.data, "train"), open_corpora(config.data, "valid")
    if config.train.test_at_end or not any(isinstance(spec, BuiltIn) for spec in specs(config.data, "test")):
        open_corpora(config.data, "test")  # a wrong path should show now, not after the run
    own_tokenizer = Tokenizer.read(Path(config.tokenizer.model).expanduser()) if config.tokenizer.model else None
    fingerprints = {
        "data.train": [corpus.fingerprint for corpus in train],
        "data.valid": [corpus.fingerprint for corpus in valid],
        "tokenizer.model": own_tokenizer and own_tokenizer.fingerprint,
    }

    with run.claim():
        if run.has_checkpoint:
            before = run.read()
            check_resumable(run, before, config, fingerprints)
            tokenizer = before.tokenizer
        else:
            tokenizer = own_tokenizer or trained_tokenizer(config.tokenizer, train, config.seed)
        validator = Validator(valid, config, tokenizer, runtime) if valid else None
        stream = batch_stream(train, config, tokenizer)
        run.write(
            RunRecord(dataclasses.replace(config, data=with_absolute_paths(config.data)), tokenizer, fingerprints)
        )
        yield Prepared(tokenizer, stream, validator)


def batch_stream(corpora: list[Corpus], config: Config, tokenizer: Tokenizer) -> BatchStream:
    for corpus in corpora:
        log.info("training on %s", corpus.name)
    pairs = open_store(corpora, tokenizer)
    return BatchStream(
        pairs,
        usable_pairs(pairs, config.data.max_length),
        eos_id=tokenizer.eos_id,
        batch_tokens=config.train.batch_tokens,
        row_length=config.train.row_length,
        seed=config.seed,
    )
