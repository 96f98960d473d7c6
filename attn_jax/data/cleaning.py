"""Which training pairs are used. Pairs go whole, and validation and test sets are never filtered."""

import logging

import numpy as np

from attn_jax.data.store import TokenPairs
from attn_jax.errors import UserError

log = logging.getLogger(__name__)


def usable_pairs(pairs: TokenPairs, max_length: int) -> np.ndarray:
    """The indices of the pairs with text on both sides, and at most `max_length` tokens on each, EOS included."""
    source, target = pairs.source.lengths, pairs.target.lengths
    empty = np.minimum(source, target) == 0
    too_long = ~empty & (np.maximum(source, target) >= max_length)
    kept = np.flatnonzero(~(empty | too_long))
    report = (
        f"{len(kept):,} of {len(source):,} training pairs kept: {empty.sum():,} have an empty side, "
        f"{too_long.sum():,} are longer than data.max_length={max_length}"
    )
    if not len(kept):
        raise UserError(f"{report}. Check data.train, or raise data.max_length.")
    log.log(logging.WARNING if 2 * len(kept) < len(source) else logging.INFO, report)
    return kept
