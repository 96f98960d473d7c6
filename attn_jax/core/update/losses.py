"""What an update minimises: the paper's loss, or one of the user's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PRNGKeyArray

from attn_jax.core.batch import Batch
from attn_jax.core.model.transformer import Params, Transformer
from attn_jax.core.ops.attention import pad_rows_for
from attn_jax.core.ops.loss import Loss
from attn_jax.core.update.recipe import RunSettings

Terms = dict[str, Array]
# Sums over the real tokens of one micro-batch, given the weights and a key for dropout.
LossFunction = Callable[[Params, Batch, PRNGKeyArray], tuple[Loss, Terms]]
# loss(model, params, batch, key), as `update` describes it.
UsersLoss = Callable[[Any, Params, Batch, PRNGKeyArray], Any]


def token_loss(model: Transformer, config: RunSettings, chunk_tokens: int | None) -> LossFunction:
    """Makes the paper's loss, cross entropy with smoothed labels. Sown "losses" become further terms."""

    def loss(params: Params, batch: Batch, key: PRNGKeyArray) -> Any:
        sums, sown = model.apply(
            {"params": params},
            *pad_rows_for(model.backend, list(batch)),
            smoothing=config.train.label_smoothing,
            r_drop=config.train.r_drop,
            chunk_tokens=chunk_tokens,
            train=True,
            rngs={"dropout": key},
            method="loss",
            mutable="losses",
        )
        terms: Terms = {}
        for (*_, name), means in flatten_dict(sown.get("losses", {})).items():  # all layers' are added up by name
            terms[name] = sum(
                (_summed(f"The sown loss {name}", x, sums.tokens) for x in jax.tree.leaves(means)),
                terms.get(name, jnp.float32(0)),
            )
        return sums, terms

    return loss


def users_loss(function: UsersLoss, model: Any) -> LossFunction:
    """Wraps a user's loss so that its means become sums, which micro-batches and devices can add up."""

    def loss(params: Params, batch: Batch, key: PRNGKeyArray) -> tuple[Loss, Terms]:
        result = function(model, params, batch, key)
        has_terms = type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)
        main, terms = result if has_terms else (result, {})
        tokens = main.tokens if isinstance(main, Loss) else jnp.count_nonzero(batch.target_segments)

        if not isinstance(main, Loss):
            main = Loss(total := _summed("The loss", main, tokens), total, tokens)
        return main, {name: _summed(f"The term {name}", mean, tokens) for name, mean in terms.items()}

    return _unless_empty(loss)


def _summed(name: str, mean: Any, tokens: Array) -> Array:
    if not jnp.isscalar(mean):
        found = f"has the shape {mean.shape}" if hasattr(mean, "shape") else f"is a {type(mean).__name__}"
        raise ValueError(f"{name} should be one number, but {found}. Return a mean, or (mean, {{name: mean}}).")
    return jnp.float32(mean) * jnp.float32(tokens)


def _unless_empty(loss: LossFunction) -> LossFunction:
    """Zeroes the loss and the gradient of a micro-batch without tokens, whose mean would be NaN."""

    def guarded(params: Params, batch: Batch, key: PRNGKeyArray) -> tuple[Loss, Terms]:
        has_tokens = batch.target_segments.any()
        params = jax.tree.map(lambda x: jnp.where(has_tokens, x, jax.lax.stop_gradient(x)), params)
        return jax.tree.map(lambda x: jnp.where(has_tokens, x, 0), loss(params, batch, key))

    return guarded
