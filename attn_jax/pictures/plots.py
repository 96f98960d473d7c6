"""Plots as matplotlib figures. They bypass pyplot, so they open no window and leave no global state behind."""

import io
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from attn_jax.config.schema import Config, TrainConfig
from attn_jax.core.ops.positions import sinusoids
from attn_jax.core.update.optimizer import learning_rate
from attn_jax.errors import UserError
from attn_jax.pictures.maps import AttentionMaps, Kind
from attn_jax.storage.history import History

_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # or "$5 and $6" would be a formula
_HEADS_PER_ROW, _INCHES_PER_TOKEN, _MAX_INCHES = 4, 0.17, 12


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Renders the figure, so that a notebook can show it without importing pyplot."""
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def plot_attention(maps: AttentionMaps, kind: Kind = "cross", *, layer: int = -1, head: int | None = None) -> Figure:
    """Plots a heat map for each head of a layer, or for one, with a row per query. Both indices count from 0."""
    weights, queries, keys = maps.labelled(kind)
    layer = _checked_index("layer", layer, len(weights))
    heads = range(weights.shape[1]) if head is None else [_checked_index("head", head, weights.shape[1])]
    columns = min(len(heads), _HEADS_PER_ROW)
    rows = -(-len(heads) // columns)
    cell = min(_INCHES_PER_TOKEN, _MAX_INCHES / max(len(queries), len(keys)))
    left, below = (0.45 * cell * max(map(len, tokens)) for tokens in (queries, keys))  # room for the longest token
    width, height = columns * (0.2 + cell * max(len(keys), 6)), rows * (0.4 + cell * max(len(queries), 6))
    figure = _figure(1.0 + left + width, 0.5 + below * (1 + bool(len(heads) % columns)) + height)
    grid = figure.subplots(rows, columns, squeeze=False)
    for place, axes in enumerate(grid.flat):
        if place >= len(heads):
            axes.remove()
            continue
        image = axes.imshow(weights[layer, heads[place]], vmin=0, vmax=1, cmap="Blues", interpolation="none")
        is_lowest, is_leftmost = place + columns >= len(heads), place % columns == 0
        axes.set_xticks(range(len(keys) * is_lowest), keys * is_lowest, rotation=90, size=48 * cell, **_PLAIN_TEXT)
        axes.set_yticks(range(len(queries) * is_leftmost), queries * is_leftmost, size=48 * cell, **_PLAIN_TEXT)
        axes.set_title(f"head {heads[place]}", size=9)
    figure.colorbar(image, ax=figure.axes, shrink=0.8)
    figure.suptitle(f"{kind} attention, layer {layer}", size=10)
    return figure


def plot_positions(length: int = 100, d_model: int = 128) -> Figure:
    """Plots the sinusoidal position encodings of section 3.5, with a row for each position."""
    figure = _figure(6, 3)
    axes = figure.subplots()
    image = axes.imshow(sinusoids(length, d_model), vmin=-1, vmax=1, cmap="RdBu", aspect="auto", interpolation="none")
    axes.set(xlabel="dimension", ylabel="position")
    figure.colorbar(image)
    return figure


def plot_schedule(config: Config) -> Figure:
    """Plots the learning rate of each update."""
    steps, warmup = config.train.steps or TrainConfig().last_step, config.train.warmup_steps
    points = np.union1d(np.linspace(1, steps, 500).round(), [min(warmup, steps)])
    figure = _figure(5, 2.8)
    axes = figure.subplots()
    axes.plot(points, learning_rate(config, points))
    axes.set(xlabel="update", ylabel="learning rate", ylim=(0, None))
    return figure


def plot_history(runs: History | Mapping[str, History], names: Sequence[str] | None = None) -> Figure:
    """Plots the training curves of a run, or of several by their labels, with a panel for each of `names`.

    The default names are "loss", "valid_loss" and "valid_bleu", as far as they were logged.
    """
    runs = {PurePath(runs.folder).name: runs} if isinstance(runs, History) else runs
    if names is None:
        logged = set.intersection(*({key for line in run.records for key in line} for run in runs.values()))
        names = ["loss", *(name for name in ("valid_loss", "valid_bleu") if name in logged)]
    names = [names] if isinstance(names, str) else names
    figure = _figure(3.2 * len(names) + (0.7 + 0.09 * max(len(str(label)) for label in runs)) * (len(runs) > 1), 2.8)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        lines = [axes.plot(*run.curve(name), marker=".")[0] for run in runs.values()]
        axes.set_xlabel("update")
        axes.set_title(name, size=10, **_PLAIN_TEXT)
    if len(runs) > 1:
        for text in figure.legend(lines, list(runs), loc="outside right upper", frameon=False).get_texts():
            text.set(**_PLAIN_TEXT)
    return figure


def _figure(width: float, height: float) -> Figure:
    return _Figure((width, height), layout="constrained")


def _checked_index(name: str, index: int, count: int) -> int:
    if not -count <= index < count:
        raise UserError(f"there is no {name} {index}. Choose one from 0 to {count - 1}.")
    return index % count
