import math

import jax.numpy as jnp
import numpy as np
import pytest

from attn_jax.core.ops.positions import relative_buckets, segment_positions, sinusoids


@pytest.mark.parametrize("d_model", [8, 7])
def test_sines_are_on_even_dimensions_and_cosines_on_odd(d_model):
    table = np.asarray(sinusoids(3000, d_model))
    for position in (0, 1, 17, 2999):
        angles = [position / 10000 ** (2 * i / d_model) for i in range(4)]
        expected = [wave(angle) for angle in angles for wave in (math.sin, math.cos)]
        np.testing.assert_allclose(table[position], expected[:d_model], atol=1e-6)


def test_positions_restart_with_each_sentence():
    segments = jnp.array([[1, 1, 1, 2, 3, 3, 0, 0], [1] * 8, [0] * 8, [0, 0, 1, 1, 1, 2, 2, 2]])
    expected = [[0, 1, 2, 0, 0, 1, 0, 0], list(range(8)), [0] * 8, [0, 0, 0, 1, 2, 0, 1, 2]]
    assert segment_positions(segments).tolist() == expected


@pytest.mark.parametrize("both_ways", [True, False])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (8, 12), (64, 1000)])
def test_every_offset_has_the_bucket_that_t5_gives_it(both_ways, buckets, distance):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-8192, 8193)
    expected = T5Attention._relative_position_bucket(torch.tensor(offsets), both_ways, buckets, distance)
    np.testing.assert_array_equal(relative_buckets(offsets, buckets, distance, both_ways=both_ways), expected)
