"""Section 5.3: Adam and its learning rate, with Muon and weight decay as options."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.stacks import own_axes
from attn_jax.core.ops.backends import Backend, CpuTraining
from attn_jax.core.ops.fast import cpu, gpu
from attn_jax.core.ops.layers import matmul
from attn_jax.core.update.recipe import RunSettings

Optimizer: TypeAlias = optax.GradientTransformation

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # five rounds bring singular values to between about 0.7 and 1.2
_ADAM_RMS = 0.2  # updates get about the size of Adam's, so one learning rate serves both (Liu et al., 2025)


def learning_rate(config: RunSettings, step: ArrayLike) -> Array:
    """Returns the learning rate of update number `step`, counted from 1.

    It rises in a line to its peak at `warmup_steps`. Then it falls as 1 / sqrt(step), stays, or follows a line or half
    a cosine that would reach 0 one step after the last. With the default peak, the first is equation 3:
    d_model^-0.5 * min(step^-0.5, step * warmup_steps^-1.5).
    """
    step, warmup, schedule = jnp.asarray(step, jnp.float32), config.train.warmup_steps, config.train.schedule
    if config.train.decays_to_zero:
        done = (step - warmup) / jnp.maximum(1, config.train.last_step + 1 - warmup)
        decay = 1 - done if schedule == "linear" else (1 + jnp.cos(jnp.pi * done.clip(0, 1))) / 2
    else:
        decay = jnp.sqrt(warmup / step) if schedule == "inverse_sqrt" else jnp.ones_like(step)
    return peak_rate(config) * jnp.minimum(step / warmup, decay)


def peak_rate(config: RunSettings) -> float:
    if config.train.learning_rate is None:  # it may be traced, under a caller's `vmap`
        return (config.model.d_model * config.train.warmup_steps) ** -0.5
    return config.train.learning_rate


def make_optimizer(
    config: RunSettings, dtype: Any = jnp.float32, backend: Backend = "auto", *, norm: Array | None = None
) -> Optimizer:
    """Makes the optimiser that `config.train` describes. `dtype` and `backend` are for Muon's products.

    For a single update, it may be told the gradient's `norm`, which clipping then need not compute again.
    """
    train = config.train
    adam = cpu.scale_by_adam if isinstance(backend, CpuTraining) else optax.scale_by_adam
    direction = adam(train.adam_beta1, train.adam_beta2, train.adam_epsilon)
    if train.optimizer == "muon":
        muon = scale_by_muon(config.model, dtype, backend)
        direction = optax.partition({"muon": muon, "adam": direction}, _muon_or_adam)
    # The state has one layout with or without clipping and decay, so a resumed run may switch them on or off.
    return optax.chain(
        _clip(train.clip_norm, norm) if train.clip_norm else optax.identity(),
        direction,
        _decay_matrices(train.weight_decay) if train.weight_decay else optax.identity(),
        optax.scale_by_learning_rate(lambda done: learning_rate(config, done + 1)),
    )


def storable(optimizer: Optimizer) -> Optimizer:
    """Wraps a user's optimiser so that its state is a plain list of arrays, which a checkpoint can always hold."""

    def as_arrays(state: Any) -> list[Any]:  # copies, as the step uses its state up
        arrays = [jnp.array(jax.random.key_data(x) if _is_a_key(x) else x) for x in jax.tree.leaves(state)]
        return arrays or [jnp.zeros(())]  # Orbax stores no empty tree

    def update(gradient: Any, arrays: Any, params: Any = None) -> tuple[Any, list[Any]]:
        shapes, structure = jax.tree.flatten(jax.eval_shape(optimizer.init, params))
        leaves = [
            jax.random.wrap_key_data(x) if _is_a_key(like) else x for like, x in zip(shapes, arrays, strict=False)
        ]
        changes, state = optimizer.update(gradient, jax.tree.unflatten(structure, leaves), params)
        return changes, as_arrays(state)

    return optax.GradientTransformation(lambda params: as_arrays(optimizer.init(params)), update)


def _is_a_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _clip(most: float, norm: Array | None) -> Optimizer:
    """Clips as `optax.clip_by_global_norm` does, but by a product, which fuses into whatever reads the gradient."""

    def clipped(gradient: Any, _params: Any) -> Any:
        return gpu.plain_scaled(gradient, jnp.minimum(1, most / (gpu.global_norm(gradient) if norm is None else norm)))

    return optax.stateless(clipped)


def _muon_or_adam(params: Any) -> Any:
    def label(path: Any, weight: Array) -> str:
        return "muon" if (path[-1].key, own_axes(path, weight)) == ("kernel", 2) else "adam"

    return jax.tree.map_with_path(label, params)


def _decay_matrices(decay: float) -> Optimizer:
    def decayed(path: Any, change: Array, weight: Array) -> Array:
        return change + decay * weight if own_axes(path, weight) > 1 else change

    return optax.stateless(partial(jax.tree.map_with_path, decayed))


def scale_by_muon(model: ModelConfig, dtype: Any, backend: Backend = "auto") -> Optimizer:
    """Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

    It is for the kernels of dense layers. Q, K and V share a kernel, but are treated as the three matrices they are.
    """
    queries = model.num_heads * model.key_size
    keys, values = model.key_heads * model.key_size, model.key_heads * model.value_size
    # By name and width.
    cuts = {("qkv", queries + keys + values): [queries, queries + keys], ("kv", keys + values): [keys]}

    def orthogonalize_all(updates: Any, _params: Any) -> Any:
        leaves, structure = jax.tree.flatten_with_path(updates)
        kernels = [jnp.split(x, cuts.get((path[-2].key, x.shape[-1]), []), axis=-1) for path, x in leaves]
        by_shape = defaultdict(list)
        for matrices in jax.tree.leaves(kernels):  # one, or one for each layer
            by_shape[matrices.shape[-2:]].append(matrices.reshape(-1, *matrices.shape[-2:]))

        # Matrices of one shape go through as one batch: a few large products, and little to compile.
        def together(group: list[Array]) -> Iterator[Array]:
            each, batch = partial(orthogonalize, dtype=dtype, backend=backend), jnp.concatenate(group)
            batch = cpu.map_over_devices(each, batch, backend) * (_ADAM_RMS * max(batch.shape[1:]) ** 0.5)
            return iter(jnp.split(batch, list(accumulate(map(len, group[:-1])))))

        done = {shape: together(group) for shape, group in by_shape.items()}
        scaled = jax.tree.map(lambda x: next(done[x.shape[-2:]]).reshape(x.shape), kernels)
        return jax.tree.unflatten(structure, [jnp.concatenate(parts, axis=-1) for parts in scaled])

    return optax.chain(optax.trace(_MOMENTUM, nesterov=True), optax.stateless(orthogonalize_all))


def orthogonalize(
    x: Float[Array, "batch rows columns"], dtype: Any, backend: Backend = "auto"
) -> Float[Array, "batch rows columns"]:
    """Approximates U V^T of each matrix's singular value decomposition."""
    if x.shape[1] > x.shape[2]:  # so that the Gram matrix is the smaller one
        return orthogonalize(x.mT, dtype, backend).mT
    a, b, c = _NEWTON_SCHULZ
    x = (x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-20)).astype(dtype)
    for _ in range(5):
        gram = matmul(x, x.mT, backend)
        x = a * x + matmul(b * gram + c * matmul(gram, gram, backend), x, backend)
    return x.astype(jnp.float32)
