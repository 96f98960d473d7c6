"""Section 5.3: Adam and its learning rate."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from attn_jax.config.schema import Config


def learning_rate(config: Config, step: ArrayLike) -> Array:
    """The rate of update number `step`, counted from 1.

    It rises in a line to its peak at `warmup_steps`, then falls as 1 / sqrt(step), or in a line that would reach 0
    one step after the last. With the default peak, the first is equation 3:
    d_model^-0.5 * min(step^-0.5, step * warmup_steps^-1.5).
    """
    step, warmup = jnp.asarray(step, jnp.float32), config.train.warmup_steps
    peak = config.train.learning_rate or (config.model.d_model * warmup) ** -0.5
    if config.train.schedule == "linear":
        decay = 1 - (step - warmup) / max(1, config.train.steps + 1 - warmup)
    else:
        decay = jnp.sqrt(warmup / step)
    return peak * jnp.minimum(step / warmup, decay)


def make_optimizer(config: Config) -> optax.GradientTransformation:
    train = config.train
    return optax.chain(
        # `identity` keeps the state's layout, so that a resumed run may switch clipping on or off.
        optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
        optax.adam(
            lambda done: learning_rate(config, done + 1), train.adam_beta1, train.adam_beta2, train.adam_epsilon
        ),
    )
