"""Rematerialisation: a function's inner values are not kept for the backward pass, but worked out again there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from attn_jax.core.ops.backends import Backend, CpuTraining, at_precision, current_precision
from attn_jax.core.ops.meshes import varying_like

_ATTENTION = "attention"


def kept_of_attention(arrays: Any) -> Any:
    """Marks the few results of attention that spare the backward pass a second forward pass."""
    return jax.tree.map(lambda x: checkpoint_name(x, _ATTENTION), arrays)


def keeping_attention(body: Callable[..., Any], *, products_too: bool = False) -> Callable[..., Any]:
    """Has a loop's body keep nothing for the backward pass but what `kept_of_attention` marks."""
    policies = jax.checkpoint_policies
    policy = policies.save_only_these_names(_ATTENTION)
    if products_too:
        policy = policies.save_from_both_policies(policy, policies.dots_with_no_batch_dims_saveable)
    return jax.checkpoint(body, prevent_cse=False, policy=policy)


def looped_layer(body: Callable[..., Any], backend: Backend, *, remat: bool) -> Callable[..., Any]:
    """A loop must copy what it keeps. Only a CPU in float32 copies a product sooner than it works it out again."""
    is_slow_to_multiply = isinstance(backend, CpuTraining) and backend.operands == "float32"
    return keeping_attention(body, products_too=is_slow_to_multiply and not remat)


def call_layer(layer: Any, *arrays: Any, train: bool, remat: bool) -> Array:
    """Calls `layer`. With `remat`, only its inputs are kept for the backward pass.

    A caller that asks for "intermediates" wants the inner values kept, so then there is no `remat`.
    """
    if not remat or layer.is_initializing() or layer.is_mutable_collection("intermediates"):
        return layer(*arrays, train=train)
    (unbound, variables), mutable = layer.unbind(), layer.scope.mutable or ()

    def pure(variables: Any, rngs: Any, *arrays: Any) -> tuple[Array, Any]:
        return unbound.apply(variables, *arrays, train=train, rngs=rngs, mutable=mutable)

    x, sown = rematerialised(pure)(variables, keys_of(layer), *arrays)
    for collection, values in sown.items():
        for name, value in values.items():
            layer.put_variable(collection, name, value)
    return x


def keys_of(layer: Any) -> dict[str, Any]:
    """Returns the random keys of a bound layer, so that its dropout stays the same. Flax keeps them private."""
    return layer.scope.rngs


def rematerialised(function: Callable[..., Any]) -> Callable[..., Any]:
    """Works like `jax.checkpoint`, for a function that is given all its arrays as arguments.

    The second pass waits for the incoming gradient, so the compiler can neither merge it with the first nor run it
    early. On an accelerator a barrier does that, as in `jax.checkpoint`.
    """
    function = at_precision(current_precision(), function)

    def backward(arguments: tuple[Any, ...], cotangent: Any) -> Any:
        arguments, cotangent = jax.lax.platform_dependent(arguments, cotangent, cpu=_tied_by_value, default=_barrier)
        return jax.vjp(function, *arguments)[1](cotangent)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return lambda *arguments: wrapped(*varying_like(arguments, arguments))


def _barrier(arguments: Any, cotangent: Any) -> tuple[Any, Any]:
    return jax.lax.optimization_barrier((arguments, cotangent))


def _tied_by_value(arguments: Any, cotangent: Any) -> tuple[Any, Any]:
    """XLA's CPU back end drops barriers, so there the arguments must truly depend on the gradient."""
    is_nan = jnp.isnan(jax.tree.leaves(cotangent)[0][..., 0]).any()  # then the step is skipped, whatever it computes
    return jax.tree.map(lambda x: jnp.where(is_nan, jnp.zeros_like(x), x), arguments), cotangent
