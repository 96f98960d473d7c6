"""The attention of given translations to their sources, by which tags and placeholders find their words."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.devices.runtime import OverRows, Runtime
from attn_jax.translation.engines.jax_scoring import row_length_for
from attn_jax.translation.sentences.engine import Ids

_SLOTS = 512  # in a batch, on each device


def cross_attention(
    model: Transformer, params: Params, runtime: Runtime, sources: list[Ids], targets: list[Ids]
) -> list[np.ndarray]:
    """For each pair, [target tokens, source tokens]: the mean over one layer's heads."""
    widths = np.array([row_length_for(max(map(len, pair))) for pair in zip(sources, targets, strict=True)])
    found: dict[int, np.ndarray] = {}
    for width in set(widths.tolist()):
        rows, indices = len(runtime.devices) * max(1, _SLOTS // width), np.flatnonzero(widths == width)
        for members in np.split(indices, range(rows, len(indices), rows)):
            tokens, segments = np.zeros((2, 2, rows, width), np.int32)
            for row, index in enumerate(members):
                for side, ids in enumerate((sources[index], targets[index])):
                    tokens[side, row, : len(ids)], segments[side, row, : len(ids)] = ids, 1
            weights = _compiled(model, runtime).start(params, (*tokens, *segments))()
            found |= {
                at: own[: len(targets[at]), : len(sources[at])] for at, own in zip(members, weights, strict=False)
            }
    return [found[index] for index in range(len(sources))]


@functools.lru_cache(maxsize=32)
def _compiled(model: Transformer, runtime: Runtime) -> OverRows:
    def weights(params: Params, batch: Any) -> Any:
        sown = model.apply({"params": params}, *batch, mutable="intermediates")[1].get("intermediates", {})
        path = ("decoder", f"layers_{model.config.aligning_layer}", "cross_attention", "weights")
        if found := flatten_dict(sown).get(path):
            return found[0].astype(jnp.float32).mean(1)
        return _diagonal(*batch[2:])

    return runtime.over_rows(weights)


def _diagonal(source_segments: Any, target_segments: Any) -> Any:
    """For a user's attention that sows no weights: the words are taken to keep their order."""
    places, stretch = jnp.arange(source_segments.shape[1]), source_segments.sum(1) / (target_segments.sum(1) + 1)
    return jnp.exp(-jnp.square(places - stretch[:, None, None] * places[:, None])) / 2
