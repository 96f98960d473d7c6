"""Section 3.5: where each token stands in its sentence."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attn_jax.core.ops.meshes import shard_rows_like

# [batch, length]. Numbers a row's sentences from 1, with 0 for padding. True and False stand for 1 and 0.
Segments = Int[Array, "_ _"] | Bool[Array, "_ _"]


def sinusoids(length: int, d_model: int) -> Float[Array, "{length} {d_model}"]:
    """PE[pos, 2i] = sin(pos / 10000^(2i / d_model)), and PE[pos, 2i + 1] is the cosine of the same angle."""
    dimension = np.arange(d_model)
    # NumPy's float64 keeps large angles exact, and the table becomes a constant of the compiled program.
    angles = np.arange(length)[:, None] / 10_000 ** (dimension // 2 * 2 / d_model)
    return jnp.asarray(np.where(dimension % 2 == 0, np.sin(angles), np.cos(angles)), jnp.float32)


def fairseq_sinusoids(length: int, d_model: int) -> Float[Array, "{length} {d_model}"]:
    """Makes the table of M2M-100 and NLLB, which has all sines before all cosines, and starts at position 2."""
    angles = np.arange(2, length + 2)[:, None] * 10_000 ** -np.linspace(0, 1, d_model // 2)
    return jnp.asarray(np.hstack([np.sin(angles), np.cos(angles), np.zeros((length, d_model % 2))]), jnp.float32)


def relative_buckets(offsets: np.ndarray, buckets: int, distance: int, *, both_ways: bool) -> np.ndarray:
    """Sorts the offsets of keys from queries into T5's buckets (Raffel et al., 2020). Near ones have one each, and
    far ones share buckets that widen up to `distance`. With `both_ways`, half of the buckets are for later keys."""
    buckets //= 1 + both_ways
    apart, exact = np.abs(offsets) if both_ways else np.maximum(-offsets, 0), buckets // 2
    share = np.log(np.maximum(apart, exact) / exact) / np.log(distance / exact)
    far = np.minimum(exact + (share * (buckets - exact) + 1e-9).astype(int), buckets - 1)  # 1e-9 for exact edges
    return np.where(apart < exact, apart, far) + buckets * (both_ways & (offsets > 0))


def rotated(
    x: Float[Array, "batch length heads size"], positions: Int[Array, "#batch #length"]
) -> Float[Array, "batch length heads size"]:
    """Rotary positions (Su et al., 2021): dimensions i and i + size / 2 turn by the angle pos / 10000^(2i / size).

    The product of a query and a key then depends on their distance, and not on where they stand.
    """
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    speeds = (10_000 ** -np.linspace(0, 1, first.shape[-1], endpoint=False)).astype(np.float32)
    angles = positions.astype(jnp.float32)[:, :, None, None] * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def default_segments(segments: Segments | None, x: Array) -> Segments:
    """Returns `segments` or, without them, those of one unpadded sentence in each row of `x`."""
    return shard_rows_like(jnp.ones(x.shape[:2], jnp.int32), x) if segments is None else segments


def segment_positions(segments: Segments) -> Int[Array, "batch length"]:
    """Returns each token's position in its own sentence of a packed row. Padding gets position 0."""
    index = jnp.arange(segments.shape[1])[None]
    is_first = segments != jnp.roll(segments, 1, axis=1)
    start = jax.lax.associative_scan(jnp.maximum, jnp.where(is_first, index, 0), axis=1)
    return jnp.where(segments.astype(bool), index - start, 0)
