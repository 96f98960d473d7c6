"""The weights that training starts with: a parent's, and fresh ones where the new model has more."""

import logging
import re
from collections.abc import Iterable

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import ModelFactory, Params, Transformer
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.core.update.step import fresh_params
from attn_jax.core.update.tuning import named_by
from attn_jax.errors import UserError
from attn_jax.storage.own_classes import build_model
from attn_jax.storage.saved_model import make_seq2seq
from attn_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BY_TOKEN = ("embedding", "output", "bias")


def untrained(config: Config, tokenizer: Tokenizer, parent: Seq2Seq | None, factory: ModelFactory | None) -> Seq2Seq:
    """Returns the model that a run with these settings would start from."""
    model = build_model(factory or Transformer, config, tokenizer.vocab_size, "the run")
    params = first_weights(parent, model, tokenizer, config)[0] if parent else fresh_params(model, config)
    return make_seq2seq(config, tokenizer, model, jax.device_put(params))


def first_weights(parent: Seq2Seq, model: Transformer, tokenizer: Tokenizer, config: Config) -> tuple[Params, set[str]]:
    """Returns the weights, and the names of those that are new or changed."""
    theirs, shapes = flatten_dict(parent.params, sep="/"), flatten_dict(param_shapes(model), sep="/")
    name, changed = config.train.init_from, set()
    if tokenizer.pieces != parent.tokenizer.pieces:
        # The parent has read and written the unknown token where an added character stood, so that starts as it.
        old = parent.tokenizer.pieces
        rows = [at if old[at : at + 1] == [piece] else tokenizer.unk_id for at, piece in enumerate(tokenizer.pieces)]
        changed = set(_BY_TOKEN) & set(theirs)
        if frozen := sorted(changed & named_by(config.train.freeze or (), list(shapes)) - {"bias"}):
            raise UserError(
                f"train.freeze has {frozen[0]}, so the characters that tokenizer.add_characters adds could not be "
                "learned. Leave out one of the two."
            )
        theirs |= {key: np.asarray(theirs[key])[rows] for key in changed}

    for key in sorted(set(theirs) & set(shapes)):
        if theirs[key].shape != shapes[key].shape:
            raise UserError(
                f"{name} has {key} in the shape {theirs[key].shape}, and your model in {shapes[key].shape}. "
                "Give it that shape or, to start it afresh, another name."
            )
    if unused := set(theirs) - set(shapes):
        log.warning("your model has no place for these weights of %s: %s", name, _listed(unused))
    if new := set(shapes) - set(theirs):
        log.warning("%s lacks these weights, which start afresh: %s", name, _listed(new))
        # Under `jit`, the others are never made.
        theirs |= jax.jit(
            lambda: {k: x for k, x in flatten_dict(fresh_params(model, config), sep="/").items() if k in new}
        )()
    return unflatten_dict({key: theirs[key] for key in shapes}, sep="/"), new | changed


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted({re.sub(r"layers_\d+", "layers_*", name) for name in names}))
