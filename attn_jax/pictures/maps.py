"""Every head's attention weights for one sentence pair."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import jax
import numpy as np

from attn_jax.core.batch import Batch
from attn_jax.core.seq2seq import ATTENTIONS, Seq2Seq
from attn_jax.errors import UserError
from attn_jax.pictures import view
from attn_jax.text.directions import described, offered
from attn_jax.translation.translator import Translator

Kind = Literal["encoder", "decoder", "cross"]
MAX_TOKENS = 256  # a side, in the view. The big model's weights are then 75 MB.
_START = "<start>"
_attention = jax.jit(Seq2Seq.attention)


@dataclass(frozen=True)
class AttentionMaps:
    """Weights as [layers, heads, queries, keys], where each query's add up to 1. A notebook shows them as a view.

    A decoder's query is named after the token that it predicts. Its own keys are the decoder's inputs, which are the
    target shifted right. `notes` say where the model read something else than one would expect.
    """

    source_tokens: list[str]
    target_tokens: list[str]
    encoder: np.ndarray = field(repr=False)
    decoder: np.ndarray = field(repr=False)
    cross: np.ndarray = field(repr=False)
    model_name: str = ""
    notes: tuple[str, ...] = ()

    def labelled(self, kind: Kind) -> tuple[np.ndarray, list[str], list[str]]:
        """Returns one kind's weights, with the tokens of their queries and of their keys."""
        if kind not in get_args(Kind):
            raise UserError(f"the kind of attention should be encoder, decoder or cross, but is {kind}.")
        queries = self.source_tokens if kind == "encoder" else self.target_tokens
        keys = [_START, *self.target_tokens[:-1]] if kind == "decoder" else self.source_tokens
        return getattr(self, kind), queries, keys

    def html(self) -> str:
        """Returns the view as a page that stands alone, and needs no network."""
        _check_fits_the_view(self._longest)
        return view.page({kind: self.labelled(kind) for kind in get_args(Kind)}, self.model_name, self.notes)

    @property
    def _longest(self) -> int:
        return max(len(self.source_tokens), len(self.target_tokens))

    def _repr_html_(self) -> str | None:
        return view.inline(self.html(), self._longest) if self._longest <= MAX_TOKENS else None


def attention_maps(translator: Seq2Seq | Translator, source: str, target: str | None = None) -> AttentionMaps:
    """Returns what a model attends to as it writes `target`, by default its own translation of `source`.

    The arrays may have any length, and the view shows up to 256 tokens. Of an ensemble, they are the first model's.
    """
    translator = Translator(translator) if isinstance(translator, Seq2Seq) else translator
    translator.engine.in_jax("attention weights")
    source_ids = _ids(translator, source, "source")
    target = translator.translate(source) if target is None else target
    return _maps(translator, source_ids, _ids(translator, target, "target"), [])


def maps_at(translator: Translator, text: str, cursor: int) -> AttentionMaps:
    """Returns the maps of the very pass in which `translate` does the sentence at this character of `text`."""
    if not (found := translator.pass_at(text, cursor)):
        raise UserError("there is no sentence here for the model to read. Put the cursor in one.")
    source_ids, target_ids = ([*ids, translator.tokenizer.eos_id] for ids in found[:2])
    _check_fits_the_view(max(len(source_ids), len(target_ids)), translator.engine.positions)
    return _maps(translator, source_ids, target_ids, found[2])


def _maps(
    translator: Translator, source: list[int], target: list[int], stand_ins: list[tuple[str, str]]
) -> AttentionMaps:
    seq2seq = translator.engine.in_jax("attention weights").members[0]
    # Rows have a few lengths, so that the next sentence need not be compiled for.
    batch = Batch.padded([source], [target], (len(source) + -len(source) % 32, len(target) + -len(target) % 32))
    with jax.set_mesh(None):  # the translator's weights are not on a caller's mesh
        found = jax.device_get(_attention(seq2seq.replace(model=seq2seq.model.clone(backend="plain")), batch))

    def weights(kind: str, queries: list[int], keys: list[int]) -> np.ndarray:
        if kind not in found:
            part = ATTENTIONS[kind][1]
            raise UserError(f'this model\'s {part} keeps no weights. Add self.sow("intermediates", "weights", ...).')
        return found[kind][0, :, :, : len(queries), : len(keys)]

    arrays = weights("encoder", source, source), weights("decoder", target, target), weights("cross", target, source)
    names = translator.tokenizer.piece_names
    return AttentionMaps(names(source), names(target), *arrays, translator.name, _notes(translator, stand_ins))


def _notes(translator: Translator, stand_ins: list[tuple[str, str]]) -> tuple[str, ...]:
    notes, data = [], translator.config.data
    if stand_ins:
        pairs = ", ".join(f"“{word}” stands for “{text}”" for word, text in stand_ins)
        notes.append(f"The model reads stand-ins for what must not change: {pairs}.")
    if data.is_translation is False and not data.prompt and (found := offered(translator.config, translator.tokenizer)):
        notes.append(
            "The model reads the text as it is, with no prompt to translate it. "
            f"For one, give --target-lang (target_lang in Python). {described(found)}"
        )
    return tuple(notes)


def _ids(translator: Translator, text: str, role: Literal["source", "target"]) -> list[int]:
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"the {role} should be one sentence, but is {text!r:.60}.")
    return translator.token_ids(text, role)[0]


def _check_fits_the_view(tokens: int, positions: int = MAX_TOKENS) -> None:
    if tokens > (limit := min(MAX_TOKENS, positions)):
        raise UserError(f"this text has {tokens:,} tokens, and at most {limit} can be shown. Give one sentence.")
