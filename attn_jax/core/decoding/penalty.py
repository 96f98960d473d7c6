"""Section 6.1: the length penalty. It needs no JAX, so that every engine can rank by it."""

from typing import Any, Literal

import numpy as np

PenaltyForm = Literal["wu", "length"]


def length_penalty(length: Any, alpha: float, form: PenaltyForm) -> Any:
    """The paper's ((5 + length) / 6)^alpha, from Wu et al. (2016), or plain length^alpha."""
    tokens = length.astype(np.float32)  # NumPy's arrays stay NumPy's, so nothing is compiled for them
    return ((5 + tokens) / 6 if form == "wu" else tokens) ** alpha
