"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from attn_jax.config.schema import ModelConfig

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # five rounds bring singular values to between about 0.7 and 1.2
_ADAM_RMS = 0.2  # updates get about the size of Adam's, so one learning rate serves both (Liu et al., 2025)


def scale_by_muon(model: ModelConfig, dtype: Any) -> optax.GradientTransformation:
    """For the kernels of dense layers. Q, K and V share a kernel, but are treated as the three matrices they are."""
    keys, values = model.num_heads * model.key_size, model.num_heads * model.value_size
    cuts = {("qkv", 2 * keys + values): [keys, 2 * keys], ("kv", keys + values): [keys]}  # by name and width

    def orthogonalize_all(updates: Any, _params: Any) -> Any:
        leaves, structure = jax.tree.flatten_with_path(updates)
        kernels = [jnp.split(x, cuts.get((path[-2].key, x.shape[1]), []), axis=1) for path, x in leaves]
        by_shape = defaultdict(list)
        for matrix in jax.tree.leaves(kernels):
            by_shape[matrix.shape].append(matrix)
        # Matrices of one shape go through as one batch: a few large products, and little to compile.
        done = {shape: iter(orthogonalize(jnp.stack(group), dtype)) for shape, group in by_shape.items()}
        scaled = jax.tree.map(lambda x: next(done[x.shape]) * (_ADAM_RMS * max(x.shape) ** 0.5), kernels)
        return jax.tree.unflatten(structure, [jnp.concatenate(parts, axis=1) for parts in scaled])

    return optax.chain(optax.trace(_MOMENTUM, nesterov=True), optax.stateless(orthogonalize_all))


def orthogonalize(x: Float[Array, "batch rows columns"], dtype: Any) -> Float[Array, "batch rows columns"]:
    """Nearly U V^T of each matrix's singular value decomposition."""
    if x.shape[1] > x.shape[2]:  # so that the Gram matrix is the smaller one
        return orthogonalize(x.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ
    x = (x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-20)).astype(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.astype(jnp.float32)
