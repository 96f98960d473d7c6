"""Which weights an update changes: all but those in `train.freeze`, or adapters beside them.

LoRA (Hu et al., 2021) leaves a dense layer's kernel W as it is, and learns two thin matrices: x W + (x A) B. They lie
beside the kernel as `lora_a` and `lora_b`. B starts at zero, so the model starts as it was.
"""

import fnmatch
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray

from attn_jax.core.model.transformer import Params
from attn_jax.core.update.recipe import Recipe
from attn_jax.errors import UserError

_ADAPTED = tuple(f"/{layer}/kernel" for layer in ("qkv", "q", "kv", "hidden", "gated", "out"))


def split(params: Params, train: Recipe, key: PRNGKeyArray, new: Collection[str] = ()) -> tuple[Params, Params]:
    """Returns the trained weights, and the frozen ones or None. LoRA trains `new` weights whole, as they are random."""
    if not train.has_frozen_weights:
        return params, None
    weights = flatten_dict(params, sep="/")
    named = named_by(train.freeze or (), list(weights))
    frozen = {name: x for name, x in weights.items() if name in named or (train.lora_rank and name not in new)}
    trained = {name: x for name, x in weights.items() if name not in frozen}
    for index, name in enumerate(sorted(frozen)):
        if train.lora_rank and name not in named and name.endswith(_ADAPTED) and frozen[name].ndim == 2:
            (inputs, outputs), layer = frozen[name].shape, name.removesuffix("kernel")
            draw = jax.random.normal(jax.random.fold_in(key, index), (inputs, train.lora_rank))
            trained |= {f"{layer}lora_a": draw * inputs**-0.5, f"{layer}lora_b": jnp.zeros((train.lora_rank, outputs))}
    if not trained:
        raise UserError("train.freeze leaves no weight to train. Name fewer.")
    return unflatten_dict(trained, sep="/"), unflatten_dict(frozen, sep="/")


def joined(trained: Params, frozen: Params) -> Params:
    """Returns the weights that the model takes in training, with the adapters beside their kernels."""
    return trained if frozen is None else unflatten_dict(flatten_dict(frozen) | flatten_dict(trained))


def merged(trained: Params, frozen: Params) -> Params:
    """Returns the weights of a plain model, with each adapter added to its kernel."""
    if frozen is None:
        return trained
    weights: dict[Any, Any] = flatten_dict(joined(trained, frozen))
    for *layer, _ in [path for path in weights if path[-1] == "lora_a"]:
        change = jnp.matmul(weights.pop((*layer, "lora_a")), weights.pop((*layer, "lora_b")), precision="highest")
        weights[*layer, "kernel"] = weights[*layer, "kernel"] + change
    return unflatten_dict(weights)


def named_by(patterns: Sequence[str], names: list[str]) -> set[str]:
    """Returns the weights that `patterns` name. A module stands for its weights, and a stack for its positions too."""
    found: set[str] = set()
    for pattern in patterns:
        forms = pattern, f"{pattern}/*", f"{pattern}_input/*"
        if not (own := {name for name in names if any(fnmatch.fnmatchcase(name, form) for form in forms)}):
            raise UserError(
                f"train.freeze has {pattern}, which names no weight. Names read like {max(names, key=len)}, and "
                "encoder, decoder/layers_0 or */feed_forward each name many."
            )
        found |= own
    return found
