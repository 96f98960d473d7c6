"""Tests a changed model for the properties that training and search rely on."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.core.model.inspection import init_params
from attn_jax.core.model.transformer import Transformer

_SOURCES, _TARGETS, _ROW = (4, 6), (5, 3), 12  # the lengths of two sentence pairs, and of the row that holds them
_BEAMS, _TOLERANCE, _ROUNDING = 3, 1e-3, 1e-5


def check_model(model: Transformer, *, seed: int = 0) -> None:
    """Raises an AssertionError that names each of these that fails, on random weights and sentences:

    - causal: a target token changes no logits at or before its own position;
    - packed = unpacked: sentences in one padded row get the logits that each gets alone;
    - cached = full: `start` and `step` give the logits of the whole pass, however beams are reordered;
    - loss = logits: the `nll` of `loss` is that of the whole pass's logits;
    - order matters: shuffling the source changes the logits, unless `model.positions` is "none".
    """
    model, rng = model.clone(dtype=jnp.float32, backend="auto"), np.random.default_rng(seed)
    # Fresh weights hold zeros, which would hide the parts behind them.
    params = jax.tree.map(
        lambda x: x + rng.normal(0, 0.05, x.shape).astype(x.dtype), init_params(model, jax.random.key(seed))
    )
    compiled = jax.jit(model.apply, static_argnames=("method", "beams", "steps"))
    apply = functools.partial(compiled, {"params": params})

    def tokens(*shape: int) -> np.ndarray:
        return rng.integers(0, model.vocab_size, shape, np.int32)

    with jax.default_matmul_precision("highest"):
        errors = {
            "causal": _leak_from_the_future(apply, tokens, model.vocab_size),
            "packed = unpacked": _change_by_packing(apply, tokens),
            "cached = full": _change_by_caching(apply, tokens, rng),
            "loss = logits": _change_in_the_loss(apply, tokens),
        }
        is_blind = model.config.positions != "none" and _change_by_shuffling(apply, model.vocab_size) < _ROUNDING
    failed = [f"{name} (off by {error:.2g})" for name, error in errors.items() if not error <= _TOLERANCE]
    if is_blind:
        failed.append(f"order matters (it ignores model.positions={model.config.positions})")
    if failed:
        advice = " A search calls `step`, so make the same change there." * (not errors["cached = full"] <= _TOLERANCE)
        raise AssertionError(f"The model fails {', '.join(failed)}. Errors are shares of the largest value.{advice}")


def _leak_from_the_future(apply: Callable[..., Any], tokens: Callable[..., np.ndarray], vocab_size: int) -> float:
    length = _TARGETS[0]
    source, target = tokens(1, _SOURCES[0]), tokens(1, length)
    before, errors = apply(source, target), []
    for position in range(length):
        changed = np.where(np.arange(length) >= position, (target + 1) % vocab_size, target)
        errors.append(_error(apply(source, changed)[:, : position + 1], before[:, : position + 1]))
    return float(np.max(errors))


def _change_by_packing(apply: Callable[..., Any], tokens: Callable[..., np.ndarray]) -> float:
    source, target = tokens(1, _ROW), tokens(1, _ROW)
    in_source, in_target = _packed_segments()
    packed = np.asarray(apply(source, target, in_source[None], in_target[None]))
    alone = [apply(source[:, in_source == segment], target[:, in_target == segment]) for segment in (1, 2)]
    return _error(packed[:, in_target != 0], np.concatenate(alone, axis=1))


def _change_by_caching(apply: Callable[..., Any], tokens: Callable[..., np.ndarray], rng: np.random.Generator) -> float:
    rows, steps = len(_SOURCES), max(_TARGETS)
    source, segments = tokens(rows, _ROW), (np.arange(_ROW) < np.array(_SOURCES)[:, None]).astype(np.int32)
    cache = apply(source, segments, beams=_BEAMS, steps=steps, method="start")
    history, previous, errors = tokens(rows, _BEAMS, steps), tokens(rows, _BEAMS), []
    for position in range(steps):
        logits, cache = apply(previous, cache, method="step")
        full = apply(source.repeat(_BEAMS, 0), history.reshape(-1, steps), segments.repeat(_BEAMS, 0))
        errors.append(_error(logits.reshape(rows * _BEAMS, -1), full[:, position]))

        parents = rng.integers(0, _BEAMS, (rows, _BEAMS), np.int32)
        history, cache = np.take_along_axis(history, parents[:, :, None], 1), cache.reorder(jnp.asarray(parents))
        history[:, :, position] = previous = tokens(rows, _BEAMS)
    return float(np.max(errors))


def _change_in_the_loss(apply: Callable[..., Any], tokens: Callable[..., np.ndarray]) -> float:
    source, target, (in_source, in_target) = tokens(1, _ROW), tokens(1, _ROW), _packed_segments()
    batch = source, target, in_source[None], in_target[None]
    chosen = np.asarray(jax.nn.log_softmax(apply(*batch)))[0, np.arange(_ROW), target[0]]
    return _error(apply(*batch, method="loss").nll, -chosen[in_target != 0].sum())


def _change_by_shuffling(apply: Callable[..., Any], vocab_size: int) -> float:
    source, target = (np.arange(length, dtype=np.int32)[None] % vocab_size for length in (_SOURCES[1], _TARGETS[1]))
    return _error(apply(np.roll(source, 2), target), apply(source, target))


def _packed_segments() -> list[np.ndarray]:
    """Returns the segment ids of a packed source row and of its target row."""
    return [np.repeat([1, 2, 0], [*sizes, _ROW - sum(sizes)]) for sizes in (_SOURCES, _TARGETS)]


def _error(found: Any, expected: Any) -> float:
    return float(np.abs(np.subtract(found, expected)).max() / (np.abs(expected).max() + 1e-30))
