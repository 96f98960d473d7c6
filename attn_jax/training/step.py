"""One update, as a pure function of the state and a batch."""

import dataclasses
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from attn_jax.batches.stream import Batch
from attn_jax.config.schema import Config, ModelConfig
from attn_jax.core.model import tuning
from attn_jax.core.model.inspection import init_params
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.core.ops.fast import gpu
from attn_jax.core.ops.loss import Loss
from attn_jax.core.ops.meshes import left_to_the_compiler, varying_like
from attn_jax.devices.sharding import on_each_device, sum_over_devices
from attn_jax.devices.stacking import unstacked
from attn_jax.training.losses import LossFunction, Terms, UsersLoss, token_loss, users_loss
from attn_jax.training.optimizer import Optimizer, learning_rate, make_optimizer, storable


class TrainState(NamedTuple):
    """All that one update hands to the next."""

    step: Int[Array, ""]  # updates done
    skipped: Int[Array, ""]  # those of them that changed nothing, because their loss or gradient was not finite
    params: Params  # those that are trained
    optimizer: Any
    ema: Params | None
    frozen: Params | None = None  # the others, under `train.freeze` or `train.lora_rank`

    @property
    def weights(self) -> Params:
        """What is validated and saved as the model."""
        return tuning.merged(*unstacked((self.trained_weights, self.frozen)))

    @property
    def trained_weights(self) -> Params:
        return self.params if self.ema is None else self.ema

    def trees(self) -> dict[str, Any]:
        """The arrays of a checkpoint, by name."""
        return {"params": self.params, "optimizer": self.optimizer} | ({} if self.ema is None else {"ema": self.ema})


class Metrics(NamedTuple):
    loss: Loss
    source_tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]
    is_finite: Bool[Array, ""]
    skipped: Int[Array, ""]
    stop_votes: Any = 0  # for the loop of a run on several hosts
    extra: Terms = {}  # noqa: RUF012  # the further terms of a user's loss, each as its mean over target tokens


def initial_state(
    model: Transformer,
    config: Config,
    params: Params | None = None,
    *,
    optimizer: Optimizer | None = None,
    new: Collection[str] = (),
) -> TrainState:
    """The state before the first update, with fresh weights from `config.seed` unless `params` are given.

    `optimizer` is as in `update`. `new` names weights that `train.lora_rank` is to train whole.
    """
    params = fresh_params(model, config) if params is None else jax.tree.map(jnp.array, params)
    params, frozen = tuning.split(params, config.train, _keys(config)[0], new)
    ema = jax.tree.map(jnp.copy, params) if config.train.ema_decay else None  # one buffer cannot be donated twice
    with jax.numpy_dtype_promotion("standard"):
        moments = (storable(optimizer) if optimizer else make_optimizer(_sized_for(model, config))).init(params)
    return TrainState(jnp.int32(0), jnp.int32(0), params, moments, ema, frozen)


def fresh_params(model: Transformer, config: Config) -> Params:
    return init_params(model, _keys(config)[0])


def update(
    state: TrainState,
    batch: Batch,
    *,
    model: Transformer,
    config: Config,
    axis_name: str | None = None,
    loss: UsersLoss | None = None,
    optimizer: Optimizer | None = None,
) -> tuple[TrainState, Metrics]:
    """One update by `config.train`. If its loss or gradient is not finite, it changes nothing but the counts.

        step = jax.jit(functools.partial(attn_jax.update, model=model, config=config))

    The batch is [rows, length], or [micro-batches, rows, length]. On a mesh, its rows and the state may be sharded.
    Under `pmap` or `shard_map`, name their axis: each device then passes its own rows, and all get the same result.

    `loss(model, params, batch, key)` stands in for the paper's loss, and then `model` may be any module. It returns the
    sums that `Transformer.loss` and `smoothed_loss` give, or a mean over the target tokens. It may also return a
    dictionary of further means: these are added to what is minimised, and come back apart, as `metrics.extra`.

    `optimizer` is one of Optax's, which then stands in for ours, with its rate, clipping and decay.
    """
    config = _sized_for(model, config)
    chosen = users_loss(loss, model) if loss else token_loss(model, config, config.runtime.loss_chunk_tokens)
    step = partial(update_by, chosen, model=model, config=config, axis_name=axis_name, own_optimizer=optimizer)
    return left_to_the_compiler(step, state, batch, like=(state, None))


def _sized_for(model: Any, config: Config) -> Config:
    """Equation 3 and Muon go by the model's own sizes."""
    sizes = getattr(model, "config", None)
    if not isinstance(sizes, ModelConfig):
        return config
    data = dataclasses.replace(config.data, max_length=min(config.data.max_length, sizes.position_limit))
    return dataclasses.replace(config, model=sizes, data=data)


def update_by(
    loss_function: LossFunction,
    state: TrainState,
    batch: Batch,
    *,
    model: Any,
    config: Config,
    axis_name: str | None,
    own_optimizer: Optimizer | None = None,
    shards_on: Mesh | None = None,
) -> tuple[TrainState, Metrics]:
    """`update`, for any loss."""
    backend: Any = getattr(model, "backend", "auto")
    dtype = getattr(model, "dtype", None) or jnp.float32
    optimizer = storable(own_optimizer) if own_optimizer else make_optimizer(config, dtype, backend)
    step, frozen, state = state.step + 1, state.frozen, state._replace(frozen=None)

    def gradient_of(params: Params, frozen: Params, batch: Batch, step: Array, axis_name: Any) -> Any:
        def of_the_trained(params: Params, micro_batch: Batch, key: PRNGKeyArray) -> tuple[Loss, Terms]:
            return loss_function(tuning.joined(params, unstacked(frozen)), micro_batch, key)

        return mean_gradient(of_the_trained, config, params, batch, step, axis_name)

    of_all_rows = on_each_device(gradient_of, shards_on) if shards_on else gradient_of
    gradient, (loss, terms) = of_all_rows(state.params, frozen, batch, step, axis_name)
    with jax.numpy_dtype_promotion("standard"):  # Optax needs that, even where the caller has asked for strict
        changes, optimizer_state = optimizer.update(gradient, state.optimizer, state.params)
    params = optax.apply_updates(state.params, changes)
    ema, applied = None, step - state.skipped
    if decay := config.train.ema_decay:
        # This share leaves the random start out of the average, like Adam's bias correction.
        ema = optax.incremental_update(params, state.ema, (1 - decay) / (1 - decay ** applied.astype(jnp.float32)))

    norm = gpu.global_norm(gradient)
    is_finite = jnp.isfinite(sum(terms.values(), loss.smoothed)) & jnp.isfinite(norm)
    done = TrainState(step, state.skipped, params, optimizer_state, ema)
    state = optax.tree.where(is_finite, done, state._replace(step=step, skipped=state.skipped + 1))
    source_tokens = sum_over_devices(jnp.count_nonzero(batch.source_segments), axis_name)
    extra = {name: total / jnp.float32(jnp.maximum(loss.tokens, 1)) for name, total in terms.items()}
    rate = jnp.float32(jnp.nan) if own_optimizer else learning_rate(config, applied)
    return state._replace(frozen=frozen), Metrics(
        loss, source_tokens, norm, rate, is_finite, state.skipped, extra=extra
    )


def mean_gradient(
    loss_function: LossFunction, config: Config, params: Params, batch: Batch, step: Array, axis_name: Any
) -> tuple[Params, tuple[Loss, Terms]]:
    """The gradient of the loss per target token over all devices, given this device's micro-batches.

    Micro-batches and devices hold unequal numbers of tokens, so everything is summed and then divided once.
    """
    batch = Batch(*(jnp.reshape(array, (-1, *array.shape[-2:])) for array in batch))
    keys = dropout_keys(config, step, 0 if axis_name is None else jax.lax.axis_index(axis_name), len(batch.source))
    if axis_name is not None:  # or `shard_map` would sum the gradient too, and once for each micro-batch
        params = varying_like(params, jax.lax.axis_index(axis_name))

    def summed_loss(params: Params, micro_batch: Batch, key: PRNGKeyArray) -> tuple[Array, tuple[Loss, Terms]]:
        loss, terms = loss_function(unstacked(params), micro_batch, key)
        return sum(terms.values(), loss.smoothed), (loss, terms)

    def sums(micro_batch: Batch, key: PRNGKeyArray) -> Any:
        return jax.grad(summed_loss, has_aux=True)(params, micro_batch, key)

    def accumulate(total: Any, inputs: tuple[Batch, PRNGKeyArray]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, sums(*inputs)), None

    first = Batch(*(array[0] for array in batch)), keys[0]
    if len(keys) == 1:
        total = sums(*first)
    else:
        losses = jax.tree.map(lambda x: jnp.zeros((), x.dtype), jax.eval_shape(summed_loss, params, *first)[1])
        zeros = optax.tree.zeros_like(params), losses
        total, _ = jax.lax.scan(accumulate, varying_like(zeros, batch), (batch, keys))
    gradient, (loss, terms) = sum_over_devices(total, axis_name)
    return gpu.scaled(gradient, 1 / jnp.maximum(loss.tokens, 1)), (loss, terms)


def dropout_keys(config: Config, step: Int[Array, ""], device: ArrayLike, micro_batches: int) -> PRNGKeyArray:
    """A key for each micro-batch of a device at a step. They follow from the seed, so none is stored."""
    return jax.random.split(jax.random.fold_in(jax.random.fold_in(_keys(config)[1], step), device), micro_batches)


def _keys(config: Config) -> PRNGKeyArray:
    """For the first weights, and for dropout."""
    return jax.random.split(jax.random.key(config.seed))
