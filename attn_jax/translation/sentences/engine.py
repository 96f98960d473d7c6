"""All that the handling of text needs of a model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from attn_jax.text.tokenizer import Tokenizer

Ids = list[int]


class Hypothesis(NamedTuple):
    ids: Ids  # without EOS
    score: float
    has_ended: bool = True  # or it was cut off at the limit


class Engine(NamedTuple):
    tokenizer: Tokenizer
    positions: int
    search: Callable[[list[Ids], list[str]], list[list[Hypothesis]]]  # given sources, and names to seed draws with
    attention: Callable[
        [list[Ids], list[Ids]], list[np.ndarray]
    ]  # given sources and targets: [target, source] for each
    search_without_unknown: Callable[[list[Ids], list[str]], list[list[Hypothesis]]]
    log_probabilities: Callable[[list[Ids], list[Ids]], np.ndarray]  # of each target, given its source
