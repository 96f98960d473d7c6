"""Every head's attention weights for one sentence pair."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.errors import UserError
from attn_jax.pictures import view
from attn_jax.text.tokenizer import check_text
from attn_jax.translation.translator import Translator

Kind = Literal["encoder", "decoder", "cross"]
MAX_TOKENS = 256  # a side. The big model's weights are then 75 MB.
_START = "<start>"
_PLACES = {
    "encoder": ("encoder", "self_attention"),
    "decoder": ("decoder", "self_attention"),
    "cross": ("decoder", "cross_attention"),
}


@dataclass(frozen=True)
class AttentionMaps:
    """Weights as [layers, heads, queries, keys], where each query's add up to 1. A notebook shows them as a view.

    A decoder's query is named after the token that it predicts. Its own keys are the decoder's inputs, which are the
    target shifted right.
    """

    source_tokens: list[str]
    target_tokens: list[str]
    encoder: np.ndarray = field(repr=False)
    decoder: np.ndarray = field(repr=False)
    cross: np.ndarray = field(repr=False)
    model_name: str = ""

    def labelled(self, kind: Kind) -> tuple[np.ndarray, list[str], list[str]]:
        """One kind's weights, with the tokens of their queries and of their keys."""
        if kind not in get_args(Kind):
            raise UserError(f"the kind of attention should be encoder, decoder or cross, but is {kind}.")
        queries = self.source_tokens if kind == "encoder" else self.target_tokens
        keys = [_START, *self.target_tokens[:-1]] if kind == "decoder" else self.source_tokens
        return getattr(self, kind), queries, keys

    def html(self) -> str:
        """The view as a page that stands alone, and needs no network."""
        return view.page({kind: self.labelled(kind) for kind in get_args(Kind)}, self.model_name)

    def _repr_html_(self) -> str:
        return view.inline(self.html(), max(len(self.source_tokens), len(self.target_tokens)))


def attention_maps(translator: Translator, source: str, target: str | None = None) -> AttentionMaps:
    """What the model attends to as it writes `target`, by default its own translation of `source`.

    Of an ensemble, they are the first model's.
    """
    translator.engine.in_jax("attention weights")
    source_ids = _ids(translator, source, "source")
    target_ids = _ids(translator, translator.translate(source) if target is None else target, "target")
    return _maps(translator, source_ids, target_ids)


def maps_at(translator: Translator, text: str, cursor: int) -> AttentionMaps:
    """Of the very pass by which `translate` does the sentence at this character of `text`."""
    translator.engine.in_jax("attention weights")
    if not (found := translator.pass_at(text, cursor)):
        raise UserError("there is no sentence here for the model to read. Put the cursor in one.")
    source_ids, target_ids = ([*ids, translator.tokenizer.eos_id] for ids in found)
    if max(len(source_ids), len(target_ids)) > min(MAX_TOKENS, translator.model.config.position_limit):
        raise UserError(f"this sentence is too long to show, at {len(source_ids):,} tokens. Choose a shorter one.")
    return _maps(translator, source_ids, target_ids)


def _maps(translator: Translator, source_ids: list[int], target_ids: list[int]) -> AttentionMaps:
    (source_row, source_real), (target_row, target_real) = _padded(source_ids), _padded(target_ids)
    model = translator.model.clone(backend="plain")  # no fused kernel gives its weights away
    with jax.set_mesh(None):  # the translator's weights are not on a caller's mesh
        sown = _sown(model, translator.params, source_row, target_row, source_real, target_real)
    sown = flatten_dict(jax.device_get(sown))

    def weights(kind: str, layers: int, queries: list[int], keys: list[int]) -> np.ndarray:
        stack, part = _PLACES[kind]
        paths = [(stack, f"layers_{layer}", part, "weights") for layer in range(layers)]
        if any(path not in sown for path in paths):
            raise UserError(f'this model\'s {part} keeps no weights. Add self.sow("intermediates", "weights", ...).')
        return np.stack([sown[path][0][0, :, : len(queries), : len(keys)] for path in paths])

    return AttentionMaps(
        translator.tokenizer.piece_names(source_ids),
        translator.tokenizer.piece_names(target_ids),
        weights("encoder", model.config.encoder_layers, source_ids, source_ids),
        weights("decoder", model.config.decoder_layers, target_ids, target_ids),
        weights("cross", model.config.decoder_layers, target_ids, source_ids),
        translator.name,
    )


def _ids(translator: Translator, text: str, role: Literal["source", "target"]) -> list[int]:
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"the {role} should be one sentence, but is {text!r:.60}.")
    check_text(text, f"the {role}")
    ids = [*translator.tokenizer.encode([text], role)[0], translator.tokenizer.eos_id]
    limit = min(MAX_TOKENS, translator.model.config.position_limit)
    if len(ids) > limit:
        raise UserError(f"the {role} has {len(ids):,} tokens, and at most {limit} can be shown. Give one sentence.")
    return ids


def _padded(ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """To a few lengths, so that the next sentence need not be compiled for."""
    row = np.pad(np.array(ids, np.int32), (0, -len(ids) % 32))
    return row[None], np.arange(len(row))[None] < len(ids)


@functools.partial(jax.jit, static_argnums=0)
def _sown(model: Transformer, params: Params, *batch: Any) -> Any:
    return model.apply({"params": params}, *batch, mutable="intermediates")[1].get("intermediates", {})
