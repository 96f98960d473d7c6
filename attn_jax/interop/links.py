"""Which of a published model's tensors are which of our weights. One table serves reading and writing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.errors import UserError
from attn_jax.interop.tensors import Tensors, aligned_empty

OUTPUT, OUTPUT_BIAS = "lm_head.weight", "final_logits_bias"


class Link(NamedTuple):
    ours: str
    theirs: list[str]  # side by side in ours. Their kernels are outputs by inputs, and ours the other way round.
    model_axis: int | None = None  # which of ours is `d_model`
    unused_rows: int = 0  # at the start of theirs


def dense(ours: str, theirs: list[str], config: ModelConfig) -> Iterator[Link]:
    writes = ours.endswith("/out")  # to the residual stream; the others read from it
    yield Link(f"{ours}/kernel", [f"{name}.weight" for name in theirs], int(writes))
    if config.dense_bias:
        yield Link(f"{ours}/bias", [f"{name}.bias" for name in theirs], 0 if writes else None)


def norm(ours: str, theirs: str, config: ModelConfig) -> Iterator[Link]:
    yield Link(f"{ours}/scale", [f"{theirs}.weight"], 0)
    if config.norm_type == "layer":
        yield Link(f"{ours}/bias", [f"{theirs}.bias"], 0)


def attention(ours: str, theirs: str, config: ModelConfig, *, out: str) -> Iterator[Link]:
    """Links an attention module. `theirs` has {} where q, k, v or `out` goes."""
    for letters in ["qkv"] if ours.endswith("self_attention") else ["q", "kv"]:
        yield from dense(f"{ours}/{letters}", [theirs.format(letter) for letter in letters], config)
    yield from dense(f"{ours}/out", [theirs.format(out)], config)


def as_ours(tensors: Tensors, links: Iterable[Link], model: Transformer, name: object) -> Params:
    """Turns their tensors into our weights. Each is dropped once it is used, so the model is not held twice."""
    shapes, ours = flatten_dict(param_shapes(model), sep="/"), {}
    for link in links:
        is_kernel = link.ours.endswith("kernel")
        rows, *others = shapes[link.ours].shape[:: -1 if is_kernel else 1]
        shape = (rows // len(link.theirs) + link.unused_rows, *others)
        parts = [checked(tensors, key, shape, name)[link.unused_rows :] for key in link.theirs]
        weight = parts[0]
        if is_kernel or len(parts) > 1:
            weight = np.concatenate([x.T for x in parts], -1, aligned_empty(shapes[link.ours].shape))
        if _is_reordered(link, model.config):
            order = np.argsort(in_halves(model.config))
            weight = weight.take(order, link.model_axis, aligned_empty(weight.shape), "clip")  # "raise" would copy
        ours[link.ours] = weight
        for key in link.theirs:
            del tensors[key]
    if model.config.output_bias:
        ours["bias"] = checked(tensors, OUTPUT_BIAS, (1, model.vocab_size), name)[0]
    return unflatten_dict(ours, sep="/")


def as_theirs(params: Params, links: Iterable[Link], config: ModelConfig) -> Tensors:
    """Turns our weights into their tensors, all but the output bias."""
    ours, tensors = flatten_dict(params, sep="/"), Tensors()
    for link in links:
        weight = np.asarray(ours[link.ours])
        weight = weight.take(in_halves(config), link.model_axis) if _is_reordered(link, config) else weight
        weight = weight.T if link.ours.endswith("kernel") else weight
        weight = np.pad(weight, [(link.unused_rows, 0), (0, 0)]) if link.unused_rows else weight
        tensors |= dict(zip(link.theirs, map(np.ascontiguousarray, np.split(weight, len(link.theirs))), strict=True))
    return tensors


def checked(tensors: Tensors, key: str, shape: tuple[int, ...], name: object) -> np.ndarray:
    if key not in tensors:
        raise UserError(f"{name} lacks the tensor {key}. Fetch or save the model again, whole.")
    if (found := tensors[key].shape) != shape:
        raise UserError(f"{name}: {key} has the shape {found}, but config.json implies {shape}. Restore the originals.")
    return tensors[key]


def in_halves(config: ModelConfig) -> np.ndarray:
    """transformers puts all sines before all cosines, where the paper interleaves them. Nothing else gives the
    `d_model` axis an order, so taking it in this order in every weight turns one model into the other exactly."""
    return np.r_[0 : config.d_model : 2, 1 : config.d_model : 2]


def _is_reordered(link: Link, config: ModelConfig) -> bool:
    return config.positions == "sinusoidal" and link.model_axis is not None
