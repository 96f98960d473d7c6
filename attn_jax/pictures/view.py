"""The attention view: `view.html`, with the weights and tokens put in as data."""

import base64
import html
import json
from collections.abc import Mapping
from importlib import resources

import numpy as np

_ROW_PIXELS, _HEADER_PIXELS, _MOST_PIXELS = 22, 170, 900


def page(kinds: Mapping[str, tuple[np.ndarray, list[str], list[str]]]) -> str:
    data = {
        kind: {"shape": weights.shape, "bytes": _one_byte_each(weights), "queries": queries, "keys": keys}
        for kind, (weights, queries, keys) in kinds.items()
    }
    # With no "<" in it, no token can end the element that holds the data.
    text = json.dumps(data).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("view.html").read_text("utf-8").replace("@DATA@", text)


def inline(page: str, rows: int) -> str:
    """In a frame of its own, so that a notebook's styles, scripts and other views do not meet it."""
    height = min(_MOST_PIXELS, _HEADER_PIXELS + _ROW_PIXELS * rows)
    style = f"width: 100%; height: {height}px; border: 0"
    return f'<iframe title="Attention" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _one_byte_each(weights: np.ndarray) -> str:
    return base64.b64encode(np.round(np.nan_to_num(weights) * 255).astype(np.uint8).tobytes()).decode()
