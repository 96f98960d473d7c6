"""The update and its state as a run has them: compiled for its devices, and stored on them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.config.schema import Config, TrainConfig
from attn_jax.core.batch import Batch
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.stacks import stacked, unstacked
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.core.update import tuning
from attn_jax.core.update.losses import UsersLoss, token_loss, users_loss
from attn_jax.core.update.optimizer import Optimizer
from attn_jax.core.update.step import Metrics, TrainState, apply_gradient, initial_state, mean_gradient
from attn_jax.devices.runtime import Runtime, TrainingStep
from attn_jax.devices.sharding import AXIS, on_each_device, sum_over_devices


def for_training(model: Transformer, config: Config, runtime: Runtime) -> Transformer:
    # Without remat, each device would keep all the weights that it has gathered, for the backward pass.
    remat = model.remat or config.runtime.remat or runtime.shards_state
    return model.clone(**runtime.arithmetic_of(model), backend=runtime.attention, remat=remat)


def for_devices(state: TrainState, runtime: Runtime) -> TrainState:
    """Returns the state in the form that the compiled step is quickest with. `unstacked` gives the plain one back."""
    is_stacked = runtime.loops_over_layers or (runtime.device_count > 2 and not runtime.shards_state)
    return stacked(state) if is_stacked else state


def built_on(runtime: Runtime, make_state: Callable[[Params], TrainState], params: Params = None) -> TrainState:
    """Runs `make_state(params)`, and stores the result on the devices. If they shard it, each makes only its slices."""
    if not runtime.shards_state:
        return runtime.store(for_devices(make_state(params), runtime))
    traced = jax.jit(make_state)
    return jax.jit(traced, out_shardings=runtime.shardings_of(traced.eval_shape(params)))(runtime.store(params))


def state_shapes(
    model: Transformer, config: Config, runtime: Runtime, optimizer: Optimizer | None = None
) -> TrainState:
    """Returns the shapes of the state on the devices, to compile with. Nothing is allocated."""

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
    """Compiles the step, which uses up the state that it is given.

    With several hosts it also adds up their votes to stop. A collective of their own could run beside the step's, in
    another order on another host, and both would wait for ever.
    """
    if own_loss:  # which may need forward mode, and so gets no fast path that lacks it, and may read any weight
        loss = users_loss(lambda model, params, *rest: own_loss(model, nn.unbox(params), *rest), model)
    else:
        model = model.clone(backend=runtime.training_backend)
        loss = token_loss(model, config, runtime.loss_chunk_tokens)

    def gradient_of(params: Params, frozen: Params, batch: Batch, step: Any, axis_name: Any = AXIS) -> Any:
        def of_the_trained(params: Params, *rest: Any) -> Any:
            if runtime.loops_over_layers and frozen is None:
                return loss(params, *rest)
            weights = tuning.joined(*unstacked((params, frozen)))  # as some layers may be frozen and others not
            return loss(stacked(weights) if runtime.loops_over_layers else weights, *rest)

        return mean_gradient(of_the_trained, config, params, batch, step, axis_name, sum_over_devices)

    # Under pmap the whole step runs on each device. A sharded one does that for the gradient alone.
    of_all_rows = on_each_device(gradient_of, runtime.mesh) if runtime.shards_state else gradient_of

    def update_and_vote(state: TrainState, batch: Batch, plan: Any, vote: Any = 0) -> tuple[TrainState, Metrics]:
        planned = dataclasses.replace(config, train=dataclasses.replace(config.train, **plan))
        gradient, sums = of_all_rows(state.params, state.frozen, batch, state.step + 1)
        if own_optimizer:  # which may find weights by their names
            state, metrics = apply_gradient(unstacked(state), unstacked(gradient), sums, model, planned, own_optimizer)
            state = for_devices(state, runtime)
        else:
            state, metrics = apply_gradient(state, gradient, sums, model, planned, None)
        votes = jnp.sum(vote if runtime.shards_state else jax.lax.psum(vote, AXIS))
        return state, metrics._replace(stop_votes=votes)

    return with_planned_schedule(config.train, runtime.training_step(update_and_vote))


def with_planned_schedule(train: TrainConfig, step: TrainingStep) -> TrainingStep:
    """Under a budget the schedule is an argument of the step, so that a new plan needs no compiling."""
    if train.minutes is None:
        return step
    return step.given({"steps": np.float32(train.last_step), "warmup_steps": np.float32(train.warmup_steps)})
