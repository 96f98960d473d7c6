"""Builds the interactive attention view by filling `view.html` with weights and tokens."""

import base64
import html
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
import regex

from attn_jax.text.languages import UNSPACED_LETTERS

_BYTE, _UNSPACED = re.compile("<0x([0-9A-F]{2})>"), regex.compile(f"[{UNSPACED_LETTERS}]")
_CONTINUATION = re.compile("<0x[89AB].>")  # of a character in UTF-8
_ROW_PIXELS, _HEADER_PIXELS, _MAX_PIXELS = 22, 310, 1000


def page(kinds: Mapping[str, tuple[np.ndarray, list[str], list[str]]], model_name: str, notes: Sequence[str]) -> str:
    data: dict[str, Any] = {"model": model_name, "notes": notes} | {
        kind: {
            "shape": weights.shape,
            "bytes": base64.b64encode(np.round(np.nan_to_num(weights) * 255).astype(np.uint8).tobytes()).decode(),
            "queries": _labels(queries),
            "keys": _labels(keys),
        }
        for kind, (weights, queries, keys) in kinds.items()
    }
    # With no "<" in it, no token can end the element that holds the data.
    text = json.dumps(data).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("view.html").read_text("utf-8").replace("@DATA@", text)


def inline(page: str, rows: int) -> str:
    """Wraps `page` in an iframe, which isolates it from a notebook's styles, scripts and other views."""
    height = min(_MAX_PIXELS, _HEADER_PIXELS + _ROW_PIXELS * rows)
    style = f"width: 100%; height: {height}px; border: 0"
    return f'<iframe title="Attention" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _labels(pieces: list[str]) -> dict[str, Any]:
    """Returns the pieces, the words that they form, and the index of each piece's word."""
    spelled: list[bytes] = []
    word_of = []
    for index, piece in enumerate(pieces):
        if index == 0 or _starts_a_word(piece, pieces[index - 1]):
            spelled.append(b"")
        byte = _BYTE.fullmatch(piece)
        spelled[-1] += bytes.fromhex(byte[1]) if byte else piece.replace("▁", "").encode()
        word_of.append(len(spelled) - 1)
    return {"pieces": pieces, "words": [word.decode(errors="replace") for word in spelled], "wordOf": word_of}


def _starts_a_word(piece: str, previous: str) -> bool:
    """Returns whether `piece` starts a word. Punctuation and pieces of a script without spaces always do."""
    if previous == "▁" or _CONTINUATION.fullmatch(piece):
        return False
    piece, previous = _as_text(piece), _as_text(previous)
    return not (_is_word_character(previous[-1]) and _is_word_character(piece[0]))


def _as_text(piece: str) -> str:
    """Returns the text of a piece. A byte past ASCII is part of some letter, so it becomes "a"."""
    byte = _BYTE.fullmatch(piece)
    return piece if not byte else chr(int(byte[1], 16)) if int(byte[1], 16) < 0x80 else "a"


def _is_word_character(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)
