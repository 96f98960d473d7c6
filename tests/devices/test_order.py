"""Devices stand in the order that `jax.make_mesh` gives them."""

import dataclasses

import jax
import numpy as np
import pytest

from attn_jax.config.schema import RuntimeConfig
from attn_jax.core.model.config import ModelConfig
from attn_jax.devices import choice

# JAX then orders the CPU's devices otherwise than it numbers them, as it does a TPU's.
REORDERED = """
import numpy
from jax._src import mesh_utils
mesh_utils.device_kind_handler_dict["cpu"] = lambda shape, devices, **_: numpy.array(devices[::-1]).reshape(shape)
"""


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    device_kind: str
    coords: tuple
    platform = "tpu"
    core_on_chip = process_index = 0


def tray(kind, width, size):
    return [Chip(n, kind, (n % width, n // width, 0)) for n in range(size)]


@pytest.mark.parametrize("chips", [tray("TPU v5 lite", 2, 8), tray("TPU v6 lite", 2, 4), tray("TPU v4", 2, 4)])
def test_a_tpus_chips_are_ordered_as_jax_orders_them(chips, monkeypatch):
    monkeypatch.setattr(choice, "local_devices", lambda: chips)
    expected = jax.make_mesh((len(chips),), ("x",), (jax.sharding.AxisType.Auto,), devices=chips).devices.tolist()
    assert list(choice.choose_runtime(RuntimeConfig(), ModelConfig()).devices) == expected != chips
    assert list(choice.choose_runtime(RuntimeConfig(), ModelConfig(), chips).devices) == chips


def test_chips_that_form_no_block_keep_their_order(monkeypatch):
    monkeypatch.setattr(choice, "local_devices", lambda: tray("TPU v4", 2, 3))
    assert [chip.id for chip in choice.choose_runtime(RuntimeConfig(), ModelConfig()).devices] == [0, 1, 2]


@pytest.mark.parametrize("shard_state", [False, True])
def test_the_mesh_and_pmap_agree_and_rows_come_back_in_their_order(shard_state, monkeypatch):
    monkeypatch.setattr("jax._src.mesh_utils.device_kind_handler_dict", {})
    exec(REORDERED, {})
    runtime, rows = choice.choose_runtime(RuntimeConfig(shard_state=shard_state), ModelConfig()), np.arange(8)
    assert runtime.mesh.devices.tolist() == jax.devices()[::-1]
    doubled, factor = runtime.over_rows(lambda factor, rows: factor * rows), runtime.replicate(np.int32(2))
    with jax.transfer_guard_device_to_device("disallow"):
        assert doubled.start((factor,), (rows,))().tolist() == (2 * rows).tolist()
