"""The update and its state as a run has them: compiled for its devices, and stored on them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.batches.stream import Batch
from attn_jax.config.schema import Config, TrainConfig
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.devices.runtime import Runtime, TrainingStep
from attn_jax.devices.sharding import AXIS, sum_over_devices
from attn_jax.devices.stacking import Stacked, stacked, unstacked
from attn_jax.training.losses import UsersLoss, token_loss, users_loss
from attn_jax.training.optimizer import Optimizer
from attn_jax.training.step import Metrics, TrainState, initial_state, update_by


def for_training(model: Transformer, config: Config, runtime: Runtime) -> Transformer:
    # Without remat, each device would keep all the weights that it has gathered, for the backward pass.
    remat = model.remat or config.runtime.remat or runtime.shards_state
    return model.clone(**runtime.arithmetic_of(model), backend=runtime.attention, remat=remat)


def for_devices(state: TrainState, runtime: Runtime) -> TrainState:
    """The state in the form that the compiled step is quickest with. `unstacked` gives the plain one back."""
    return stacked(state) if runtime.device_count > 2 and not runtime.shards_state else state


def built_on(runtime: Runtime, make_state: Callable[[Params], TrainState], params: Params = None) -> TrainState:
    """`make_state(params)`, on the devices. If they are to shard it, each makes only its own slices."""
    if not runtime.shards_state:
        return runtime.store(for_devices(make_state(params), runtime))
    traced = jax.jit(make_state)
    return jax.jit(traced, out_shardings=runtime.shardings_of(traced.eval_shape(params)))(runtime.store(params))


def state_shapes(
    model: Transformer, config: Config, runtime: Runtime, optimizer: Optimizer | None = None
) -> TrainState:
    """Stands for the state on the devices, to compile with. Nothing is allocated."""

    def state_of(params: Params) -> TrainState:
        return for_devices(initial_state(model, config, params, optimizer=optimizer), runtime)

    shapes = jax.eval_shape(state_of, param_shapes(model))
    return jax.tree.map(lambda x, where: x.update(sharding=where), shapes, runtime.shardings_of(shapes))


def make_update(
    model: Transformer,
    config: Config,
    runtime: Runtime,
    own_loss: UsersLoss | None = None,
    own_optimizer: Optimizer | None = None,
) -> TrainingStep:
    """The compiled step, which uses up the state that it is given.

    With several hosts it also adds up their votes to stop. A collective of their own could run beside the step's, in
    another order on another host, and both would wait for ever.
    """
    if own_loss:  # which may need forward mode, and so gets no fast path that lacks it, and may read any weight
        loss = users_loss(lambda model, params, *rest: own_loss(model, nn.unbox(params), *rest), model)
    else:
        model = model.clone(backend=runtime.training_backend)
        loss = token_loss(model, config, runtime.loss_chunk_tokens)
    axis_name, mesh = (None, runtime.mesh) if runtime.shards_state else (AXIS, None)
    options: dict[str, Any] = {"axis_name": axis_name, "own_optimizer": own_optimizer, "shards_on": mesh}

    def update_and_vote(state: TrainState, batch: Batch, plan: Any, vote: Any = 0) -> tuple[TrainState, Metrics]:
        planned = dataclasses.replace(config, train=dataclasses.replace(config.train, **plan))
        # Muon works on whole matrices, which it finds by name. So may a user's optimiser.
        must_unstack = isinstance(state.params, Stacked) and (config.train.optimizer == "muon" or own_optimizer)
        state = unstacked(state) if must_unstack else state
        state, metrics = update_by(loss, state, batch, model=model, config=planned, **options)
        state = stacked(state) if must_unstack else state
        return state, metrics._replace(stop_votes=jnp.sum(sum_over_devices(vote, axis_name)))

    return following(config.train, runtime.training_step(update_and_vote))


def following(train: TrainConfig, step: TrainingStep) -> TrainingStep:
    """Under a budget the schedule is an argument of the step, so that a new plan needs no compiling."""
    if train.minutes is None:
        return step
    return step.given({"steps": np.float32(train.last_step), "warmup_steps": np.float32(train.warmup_steps)})
