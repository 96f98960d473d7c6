"""How the model passes its settings, and the classes of its parts, down to its stacks and layers."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

from attn_jax.core.model.sublayers import AddNorm, CrossAttention, FeedForward, Part, SelfAttention
from attn_jax.core.ops.long_rows import dense

# The names of a layer's parts.
SUBLAYERS = [part + norm for part in ("self_attention", "cross_attention", "feed_forward") for norm in ("", "_norm")]


class Block(Part):
    """The base class of the model, its stacks and their layers, all of which are made of attention and feed-forward."""

    _: KW_ONLY
    remat: bool = False
    self_attention_cls: Callable[..., Any] = SelfAttention
    cross_attention_cls: Callable[..., Any] = CrossAttention
    feed_forward_cls: Callable[..., Any] = FeedForward


def layer_options(block: Block) -> dict[str, Any]:
    """Returns the arguments that make a stack or a layer inside `block`."""
    names = "config", "backend", "remat", "self_attention_cls", "cross_attention_cls", "feed_forward_cls"
    return {name: getattr(block, name) for name in names}


def attention_sublayer(block: Block, cls: Callable[..., Any]) -> tuple[Any, AddNorm]:
    """Makes an attention module, and the Add & Norm around it."""
    return cls(block.config, backend=block.backend), AddNorm(block.config, backend=block.backend)


def feed_forward_sublayer(block: Block) -> tuple[Any, AddNorm]:
    """Makes a feed-forward module and its Add & Norm. A custom class need not take a back end."""
    module = block.feed_forward_cls(block.config)
    module = module.clone(backend=block.backend) if isinstance(module, FeedForward) else module
    return module, AddNorm(block.config, backend=block.backend)


def attending(attention: Any, bias: Any = None, *, train: bool) -> Callable[..., Any]:
    """Binds an attention module's keywords. One that has its own `__call__` gets its mask and bias as plain arrays."""
    if type(attention).__call__ in (SelfAttention.__call__, CrossAttention.__call__):
        return partial(attention, train=train, **if_given(bias=bias))
    return lambda *arrays: attention(*map(dense, arrays), train=train, **if_given(bias=dense(bias)))


def if_given(**options: Any) -> dict[str, Any]:
    """Leaves out keywords that are None, so that custom attention need not accept a bias that the model lacks."""
    return {name: value for name, value in options.items() if value is not None}
