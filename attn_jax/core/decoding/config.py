"""Section 6.1: the settings of a search, and its length penalty. This needs no JAX, so every engine can use it."""

import dataclasses
from typing import Any, Literal

import numpy as np

from attn_jax.core.arguments import bounded
from attn_jax.errors import UserError

PenaltyForm = Literal["wu", "length"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The `decode.*` settings that shape the search itself. The defaults are the paper's."""

    beam_size: int = bounded(4, ge=1, le=256)
    length_penalty: PenaltyForm = "wu"
    alpha: float = bounded(0.6, ge=0, le=10)
    extra_length: int = bounded(50, ge=0, le=8192)
    max_length: int | None = bounded(None, ge=2)
    min_length: int | None = bounded(None, ge=0)
    no_repeat_ngram: int | None = bounded(None, ge=1, le=16)
    repetition_penalty: float = bounded(1.0, gt=0)
    renormalize: bool = False
    ban_unknown: bool = False
    early_stopping: bool | Literal["count", "estimate"] = False
    cut_off: Literal["last", "scored", "closed"] = "last"
    sample: bool = False
    temperature: float = bounded(1.0, ge=0.001)
    top_k: int | None = bounded(None, ge=1)
    top_p: float | None = bounded(None, gt=0, le=1)
    seed: int = bounded(0, ge=0, lt=2**31)

    def __post_init__(self) -> None:
        if not self.sample and (self.top_k or self.top_p or self.temperature != 1):
            raise UserError("decode.temperature, decode.top_k and decode.top_p shape sampling. Add decode.sample=true.")

    def without_sampling(self) -> Any:
        return dataclasses.replace(self, sample=False, temperature=1.0, top_k=None, top_p=None)

    def beams_for(self, n_best: int) -> int:
        """Returns the number of beams that a search for `n_best` outputs needs."""
        return 1 if self.sample else max(self.beam_size, n_best)


def length_penalty(length: Any, alpha: float, form: PenaltyForm) -> Any:
    """Returns the paper's ((5 + length) / 6)^alpha, from Wu et al. (2016), or plain length^alpha."""
    tokens = length.astype(np.float32)  # NumPy's arrays stay NumPy's, so nothing is compiled for them
    return ((5 + tokens) / 6 if form == "wu" else tokens) ** alpha
