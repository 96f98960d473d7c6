"""What each layer makes of a text, and one vector for a whole text."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from attn_jax.core.model.embeddings import PositionalEncoding
from attn_jax.core.model.transformer import DecoderLayer, EncoderLayer, Params, Transformer
from attn_jax.errors import UserError
from attn_jax.text.languages import Role
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.engines.jax_engine import JaxEngine

_SHORTEST_ROW, _SLOTS, _FEW_ROWS = 32, 2048, 4  # batches have few shapes, so that little is compiled


class States(NamedTuple):
    """Each is [1 + layers, tokens, d_model]: the stack's input, then each layer's output. The last is the stack's own
    output, after its final norm if it has one. A decoder's state belongs to the token that it predicts."""

    source_tokens: list[str]
    encoder: np.ndarray
    target_tokens: list[str] | None = None
    decoder: np.ndarray | None = None


def embedded(engine: JaxEngine, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    sources = _ids(engine, tokenizer, texts, "source")
    vectors = np.zeros((len(texts), engine.model.config.d_model), np.float32)
    for members, batch in _batches([sources]):
        with jax.set_mesh(None):  # the translator's weights are not on a caller's mesh
            vectors[members] = np.asarray(_mean_of_the_output(engine.model, engine.params, *batch))[: len(members)]
    return vectors


def states_of(engine: JaxEngine, tokenizer: Tokenizer, sources: list[str], targets: list[str] | None) -> list[States]:
    sides = [_ids(engine, tokenizer, sources, "source")]
    sides += [] if targets is None else [_ids(engine, tokenizer, targets, "target")]
    found: dict[int, States] = {}
    for members, batch in _batches(sides):
        with jax.set_mesh(None):
            stacks = jax.device_get(_all_states(engine.model, engine.params, *batch))
        for row, index in enumerate(members):
            parts: list[Any] = []
            for side, stack in zip(sides, stacks, strict=True):
                parts += tokenizer.piece_names(side[index]), stack[:, row, : len(side[index])].astype(np.float32)
            found[index] = States(*parts)
    return [found[index] for index in range(len(sources))]


def _ids(engine: JaxEngine, tokenizer: Tokenizer, texts: list[str], role: Role) -> list[list[int]]:
    sentences, limit = [[*ids, tokenizer.eos_id] for ids in tokenizer.encode(texts, role)], engine.positions
    for index, ids in enumerate(sentences):
        if len(ids) > limit:
            raise UserError(f"{role} {index} has {len(ids):,} tokens, and the model takes {limit:,}. Shorten it.")
    engine.check_attention(map(len, sentences))
    return sentences


def _batches(sides: Sequence[list[list[int]]]) -> Iterator[tuple[list[int], list[np.ndarray]]]:
    """Which texts are in each, and for each side their tokens and segments."""
    longest = np.max([list(map(len, side)) for side in sides], axis=0).tolist()
    widths = [max(_SHORTEST_ROW, 1 << (length - 1).bit_length()) for length in longest]
    for width in sorted(set(widths)):
        alike, most = [index for index, own in enumerate(widths) if own == width], max(1, _SLOTS // width)
        for first in range(0, len(alike), most):
            members = alike[first : first + most]
            batch = np.zeros((len(sides), 2, min(most, _FEW_ROWS) if len(members) <= _FEW_ROWS else most, width), "i")
            for (tokens, segments), side in zip(batch, sides, strict=True):
                for row, index in enumerate(members):
                    tokens[row, : len(side[index])], segments[row, : len(side[index])] = side[index], 1
            yield members, [array for side in batch for array in side]


@functools.partial(jax.jit, static_argnums=0)
def _mean_of_the_output(model: Transformer, params: Params, source: Any, segments: Any) -> Any:
    output: Any = model.apply({"params": params}, source, segments, method="encode")
    return output.astype(np.float32).mean(1, where=segments[:, :, None] != 0)


@functools.partial(jax.jit, static_argnums=0)
def _all_states(model: Transformer, params: Params, source: Any, segments: Any, *target: Any) -> list[Any]:
    def is_wanted(module: Any, method: str) -> bool:
        return method == "__call__" and isinstance(module, PositionalEncoding | EncoderLayer | DecoderLayer)

    def stack(name: str, method: str, *inputs: Any) -> Any:
        output, kept = model.apply({"params": params}, *inputs, method=method, capture_intermediates=is_wanted)
        kept = kept["intermediates"]
        before = [kept[f"{name}_input"], *(kept[name][f"layers_{index}"] for index in range(len(kept[name]) - 1))]
        return jax.numpy.stack([*(module["__call__"][0] for module in before), output])

    encoder = stack("encoder", "encode", source, segments)
    return [encoder, stack("decoder", "decode", *target, encoder[-1], segments)] if target else [encoder]
