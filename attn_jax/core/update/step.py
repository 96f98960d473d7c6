"""One update, as a pure function of the state and a batch."""

from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from attn_jax.core.batch import Batch
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.inspection import init_params
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.core.ops.backends import CpuTraining
from attn_jax.core.ops.fast import gpu
from attn_jax.core.ops.loss import Loss
from attn_jax.core.ops.meshes import auto_sharded, varying_like
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.core.update import tuning
from attn_jax.core.update.losses import LossFunction, Terms, UsersLoss, token_loss, users_loss
from attn_jax.core.update.optimizer import Optimizer, learning_rate, make_optimizer, storable
from attn_jax.core.update.recipe import RunSettings
from attn_jax.errors import UserError


class TrainState(NamedTuple):
    """The weights, the optimiser's state and the counts that one update passes to the next."""

    step: Int[Array, ""]  # updates done
    skipped: Int[Array, ""]  # those of them that changed nothing, because their loss or gradient was not finite
    params: Params  # those that are trained
    optimizer: Any
    ema: Params | None
    frozen: Params | None = None  # the others, under `train.freeze` or `train.lora_rank`

    @property
    def weights(self) -> Params:
        """The whole model's weights, as they are validated and saved."""
        return tuning.merged(self.trained_weights, self.frozen)

    @property
    def trained_weights(self) -> Params:
        return self.params if self.ema is None else self.ema

    def trees(self) -> dict[str, Any]:
        """Returns the arrays of a checkpoint, by name."""
        return {"params": self.params, "optimizer": self.optimizer} | ({} if self.ema is None else {"ema": self.ema})


class Sums(NamedTuple):
    """What the micro-batches of all devices add up to."""

    loss: Loss
    terms: Terms
    source_tokens: Int[Array, ""]


class Metrics(NamedTuple):
    """What an update reports."""

    loss: Loss
    source_tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]
    is_finite: Bool[Array, ""]
    skipped: Int[Array, ""]
    stop_votes: Any = 0  # for the loop of a run on several hosts
    extra: Terms = {}  # noqa: RUF012  # the further terms of a user's loss, each as its mean over target tokens


def initial_state(
    model: Any,
    config: RunSettings,
    params: Params | None = None,
    *,
    optimizer: Optimizer | None = None,
    new: Collection[str] = (),
) -> TrainState:
    """Makes the state before the first update, from `params`, or the weights of a `Seq2Seq`, or else fresh ones.

    `model` and `optimizer` are as in `update`. `new` names weights that `train.lora_rank` is to train whole.
    """
    if isinstance(model, Seq2Seq):
        model, params = model.model, model.params if params is None else params
    if params is None and config.train.init_from:
        raise UserError(
            f"fresh weights would ignore train.init_from={config.train.init_from}. "
            "Start from that model: initial_state(data.seq2seq, data.config), where data = attn_jax.prepare(config)."
        )
    params = fresh_params(model, config) if params is None else jax.tree.map(jnp.array, params)
    params, frozen = tuning.split(params, config.train, _keys(config)[0], new)
    ema = jax.tree.map(jnp.copy, params) if config.train.ema_decay else None  # one buffer cannot be donated twice
    with jax.numpy_dtype_promotion("standard"):
        moments = (storable(optimizer) if optimizer else make_optimizer(_sized_for(model, config))).init(params)
    return TrainState(jnp.int32(0), jnp.int32(0), params, moments, ema, frozen)


def fresh_params(model: Transformer, config: RunSettings) -> Params:
    return init_params(model, _keys(config)[0])


def update(
    state: TrainState,
    batch: Batch,
    *,
    model: Any,
    config: RunSettings,
    axis_name: str | None = None,
    loss: UsersLoss | None = None,
    optimizer: Optimizer | None = None,
) -> tuple[TrainState, Metrics]:
    """Makes one update by `config.train`. If its loss or gradient is not finite, it changes nothing but the counts.

        step = jax.jit(functools.partial(attn_jax.update, model=model, config=config))

    `model` is a Flax module or a `Seq2Seq`; the weights are always those in `state`. The batch is [rows, length], or
    [micro-batches, rows, length]. On a mesh, its rows and the state may be sharded. Under `pmap` or `shard_map`, name
    their axis: each device then passes its own rows, and all get the same result.

    `loss(model, params, batch, key)` stands in for the paper's loss, and then `model` may be any module. It returns the
    sums that `Transformer.loss` and `smoothed_loss` give, or a mean over the target tokens. It may also return a
    dictionary of further means: these are added to what is minimised, and come back apart, as `metrics.extra`.

    `optimizer` is one of Optax's, which then stands in for ours, with its rate, clipping and decay.
    """
    model = model.model if isinstance(model, Seq2Seq) else model
    chosen = users_loss(loss, model) if loss else token_loss(model, config, config.runtime.loss_chunk_tokens)

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        def of_the_trained(params: Params, *rest: Any) -> tuple[Loss, Terms]:
            return chosen(tuning.joined(params, state.frozen), *rest)

        gradient, sums = mean_gradient(of_the_trained, config, state.params, batch, state.step + 1, axis_name)
        return apply_gradient(state, gradient, sums, model, config, optimizer)

    return auto_sharded(step, state, batch, like=(state, None))


def _sized_for(model: Any, config: RunSettings) -> Any:
    """Returns the settings with the model's own sizes, which equation 3 and Muon go by."""
    sizes = own if isinstance(own := getattr(model, "config", None), ModelConfig) else config.model
    return SimpleNamespace(seed=config.seed, train=config.train, model=sizes, runtime=config.runtime)


def apply_gradient(
    state: TrainState, gradient: Params, sums: Sums, model: Any, config: RunSettings, own_optimizer: Optimizer | None
) -> tuple[TrainState, Metrics]:
    """Steps the optimiser and the moving average, unless the loss or the gradient is not finite."""
    config, (loss, terms, source_tokens) = _sized_for(model, config), sums
    arithmetic: Any = getattr(model, "dtype", None) or jnp.float32, getattr(model, "backend", "auto")
    step, frozen, state = state.step + 1, state.frozen, state._replace(frozen=None)
    applied, norm = step - state.skipped, gpu.global_norm(gradient)
    optimizer = storable(own_optimizer) if own_optimizer else make_optimizer(config, *arithmetic, norm=norm)
    is_finite = jnp.isfinite(sum(terms.values(), loss.smoothed)) & jnp.isfinite(norm)

    def done() -> TrainState:
        with jax.named_scope("optimizer"), jax.numpy_dtype_promotion("standard"):  # Optax does not run under strict
            changes, optimizer_state = optimizer.update(gradient, state.optimizer, state.params)
        params, ema = optax.apply_updates(state.params, changes), None
        if decay := config.train.ema_decay:
            # This share leaves the random start out of the average, like Adam's bias correction.
            ema = optax.incremental_update(params, state.ema, (1 - decay) / (1 - decay ** applied.astype(jnp.float32)))
        return TrainState(step, state.skipped, params, optimizer_state, ema)

    skipped = state._replace(step=step, skipped=state.skipped + 1)
    if isinstance(arithmetic[1], CpuTraining):  # a CPU would copy the state to choose, and a GPU stalls at a branch
        state = jax.lax.cond(is_finite, done, lambda: skipped)
    else:
        state = optax.tree.where(is_finite, done(), skipped)
    extra = {name: total / jnp.float32(jnp.maximum(loss.tokens, 1)) for name, total in terms.items()}
    rate = jnp.float32(jnp.nan) if own_optimizer else learning_rate(config, applied)
    metrics = Metrics(loss, source_tokens, norm, rate, is_finite, state.skipped, extra=extra)
    return state._replace(frozen=frozen), metrics


def mean_gradient(
    loss_function: LossFunction,
    config: RunSettings,
    params: Params,
    batch: Batch,
    step: Array,
    axis_name: Any,
    psum: Callable[..., Any] = jax.lax.psum,
) -> tuple[Params, Sums]:
    """Returns the gradient of the loss per target token over all devices, given this device's micro-batches.

    Micro-batches and devices hold unequal numbers of tokens, so everything is summed and then divided once.
    """
    batch = Batch(*(jnp.reshape(array, (-1, *array.shape[-2:])) for array in batch))
    keys = dropout_keys(config, step, 0 if axis_name is None else jax.lax.axis_index(axis_name), len(batch.source))
    if axis_name is not None:  # or `shard_map` would sum the gradient too, and once for each micro-batch
        params = varying_like(params, jax.lax.axis_index(axis_name))

    def summed_loss(params: Params, micro_batch: Batch, key: PRNGKeyArray) -> tuple[Array, tuple[Loss, Terms]]:
        loss, terms = loss_function(params, micro_batch, key)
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
    gradient, (loss, terms) = total
    own = gradient, Sums(loss, terms, jnp.count_nonzero(batch.source_segments))
    gradient, of_all = own if axis_name is None else psum(own, axis_name)
    return gpu.scaled(gradient, 1 / jnp.maximum(of_all.loss.tokens, 1)), of_all


def dropout_keys(config: RunSettings, step: Int[Array, ""], device: ArrayLike, micro_batches: int) -> PRNGKeyArray:
    """Returns a key for each micro-batch of a device at a step. They follow from the seed, so none is stored."""
    return jax.random.split(jax.random.fold_in(jax.random.fold_in(_keys(config)[1], step), device), micro_batches)


def _keys(config: RunSettings) -> PRNGKeyArray:
    """Returns two keys: for the first weights, and for dropout."""
    return jax.random.split(jax.random.key(config.seed))
