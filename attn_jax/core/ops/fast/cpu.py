"""Products and attention, arranged so that XLA trains with its quickest CPU kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float

from attn_jax.core.ops.backends import Backend, CpuTraining
from attn_jax.core.ops.meshes import varying_like
from attn_jax.core.ops.remat import kept_of_attention

_barrier = jax.lax.optimization_barrier
_SHORTEST_SIDE = 32  # a precaution: XLA may give thinner matrices to another kernel
_MOST_KEYS_IN_FLOAT32 = 128  # with so few, rounding costs attention more than it saves


def can_multiply(a: Array, b: Array) -> bool:
    """Returns whether `matmul` suits these matrices."""
    return a.dtype == b.dtype == jnp.float32 and min(*a.shape[-2:], *b.shape[-2:]) >= _SHORTEST_SIDE


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(a: Array, b: Array, operands: str) -> Array:
    """Returns `a @ b`, with both rounded to the dtype `operands`. Sums are always in float32."""
    return _multiply_and_keep(a, b, operands)[0]


def _multiply_and_keep(a: Array, b: Array, operands: str) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(operands), b.astype(operands)
    return product(a, b), (a, b)


def _matmul_gradients(operands: str, kept: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (a, b), d_out = kept, d_out.astype(operands)
    return product_with_transpose(d_out, b), transposed_product(a, d_out)


matmul.defvjp(_multiply_and_keep, _matmul_gradients)


def product(a: Array, b: Array) -> Array:
    """Returns `a @ b` in float32. Barriers keep XLA from folding a nearby transpose into the product, for which it
    would use a kernel of half the speed."""
    return _barrier(jnp.matmul(_row_major(a), _row_major(b), preferred_element_type=jnp.float32))


def product_with_transpose(a: Array, b: Array) -> Array:
    """Returns `a @ b.mT` in float32. The quick kernel takes that transpose as it is."""
    return _barrier(jnp.einsum("...mk,...nk->...mn", _row_major(a), _row_major(b), preferred_element_type=jnp.float32))


def transposed_product(a: Array, b: Array) -> Array:
    """Returns `a.mT @ b` in float32. That transpose is a copy, so the smaller matrix gets it."""
    return product(transposed(a), b) if a.size <= b.size else transposed(product(transposed(b), a))


def transposed(x: Array) -> Array:
    """Returns `x.mT` from a kernel of its own. Fused with anything else, a transpose is several times slower."""
    return _row_major(_row_major(x).mT)


def _row_major(x: Array) -> Array:
    """Has `x` written to memory row by row. Behind a barrier alone, a transpose would keep its own layout."""
    return _barrier(with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim)))))


def attention_to(
    k: Float[Array, "batch keys heads d_k"], v: Float[Array, "batch keys heads d_v"], operands: str
) -> Callable[..., Array]:
    """Returns `attend(q, mask, bias)`: equation 1 without its scale, and with FlashAttention's gradient (Dao et al.,
    2022), which needs no scores from the forward pass."""
    operands = operands if k.shape[1] > _MOST_KEYS_IN_FLOAT32 and k.shape[3] >= _SHORTEST_SIDE else "float32"
    rounded = jax.lax.stop_gradient(tuple(_row_major(x.astype(operands).swapaxes(1, 2)) for x in (k, v)))
    exact = tuple(x.transpose(0, 2, 3, 1) for x in (k, v))  # so that no gradient needs the scores transposed

    def attend(q: Array, mask: Bool[Array, "#batch #heads #queries #keys"] | None, bias: Array | None) -> Array:
        bias = None if bias is None else varying_like(bias.astype(q.dtype), q)
        return _attention(q.swapaxes(1, 2), exact, rounded, mask, bias).swapaxes(1, 2)

    return attend


@jax.custom_vjp
def _attention(q: Array, exact: Any, rounded: Any, mask: Array | None, bias: Array | None) -> Array:
    """The `rounded` keys and values are multiplied. The `exact` ones get the gradient, which blocks add up."""
    return _attend_and_keep(q, exact, rounded, mask, bias)[0]


def _scores(q: Array, k: Array, mask: Array | None, bias: Array | None) -> Array:
    scores = product_with_transpose(q, k)
    scores = scores if bias is None else scores + bias
    return scores if mask is None else jnp.where(mask, scores, jnp.finfo(jnp.float32).min)


def _attend_and_keep(q: Array, _exact: Any, rounded: Any, mask: Array | None, bias: Array | None) -> tuple[Array, Any]:
    k, v = rounded
    q = q.astype(k.dtype)
    # Without these barriers, XLA joins each sum with what comes before it into one slow loop.
    scores = _barrier(_scores(q, k, mask, bias))
    largest = scores.max(-1, keepdims=True)
    powers = _barrier(jnp.exp(scores - largest).astype(v.dtype))
    share = _barrier(1 / powers.sum(-1, keepdims=True, dtype=jnp.float32))
    out, largest, share = kept_of_attention((product(powers, v) * share, largest, share))
    return out, (q, k, v, mask, bias, out, largest, share)


def _attention_gradients(kept: Any, d_out: Array) -> tuple[Array, Any, None, None, Array | None]:
    q, k, v, mask, bias, out, largest, share = kept
    powers = _barrier(jnp.exp(_scores(q, k, mask, bias) - largest).astype(k.dtype))
    d_out = _barrier(d_out * share)  # the softmax's divisor goes here, where there is far less to multiply
    expected, d_out = _barrier(_barrier(d_out * out).sum(-1, keepdims=True)), d_out.astype(k.dtype)
    # This changes no value. But XLA's library of products has no such operation, and so cannot repeat the sum in tiles.
    expected = jnp.where(jnp.isnan(expected), jnp.nan, expected)
    d_scores = _barrier((powers.astype(jnp.float32) * (product_with_transpose(d_out, v) - expected)).astype(k.dtype))
    d_bias = None if bias is None else _summed_to(bias.shape, d_scores)
    d_keys_and_values = product(transposed(q), d_scores), product(transposed(d_out), powers)
    return product(d_scores, k), d_keys_and_values, None, None, d_bias


def _summed_to(shape: tuple[int, ...], x: Array) -> Array:
    """Undoes a broadcast. The rows are added up by a product, as XLA's own sum gets slower with each further core."""
    if shape[0] < len(x):
        x = product(jnp.ones((1, len(x)), x.dtype), x.reshape(len(x), -1)).reshape(1, *x.shape[1:])
    return x.sum([axis for axis, size in enumerate(shape) if size < x.shape[axis]], jnp.float32, keepdims=True)


_attention.defvjp(_attend_and_keep, _attention_gradients)


def scale_by_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """Optax's Adam, with its direction read from the new moments. XLA would work those out a second time from the
    old ones, which it must then copy before it overwrites them."""
    adam = optax.scale_by_adam(b1, b2, eps)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        state = _barrier(adam.update(gradient, state)[1])
        mean, square = (optax.tree.bias_correction(*moment, state.count) for moment in ((state.mu, b1), (state.nu, b2)))
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + eps), mean, square), state

    return optax.GradientTransformation(adam.init, update)


def map_over_devices(function: Callable[[Array], Array], stack: Array, backend: Backend) -> Array:
    """Applies `function` to a stack of matrices that all devices hold. Each does a part, and gathers the rest."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not isinstance(backend, CpuTraining) or not axes or (devices := jax.lax.axis_size(axes)) == 1:
        return function(stack)
    parts = jnp.pad(stack, [(0, -len(stack) % devices), (0, 0), (0, 0)]).reshape(devices, -1, *stack.shape[1:])
    own = function(parts[jax.lax.axis_index(axes)])
    gathered: Array = jax.lax.all_gather(own, axes, tiled=True)
    return gathered[: len(stack)]
