"""`runtime.shard_state`: each device stores a slice of every matrix, and gathers a weight only while it uses it.

This is fully sharded data parallelism (Rajbhandari et al., 2020). The slices are spread over one host's devices, so
every host has a whole state between them, and saves it without the others.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from flax import struct
from flax.core.meta import AxisMetadata
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")

AXIS, HOSTS = "devices", "hosts"


def in_mesh_order(devices: Sequence[Any]) -> list[Any]:
    """Orders devices as `jax.make_mesh` does along one axis, so that neighbours on a TPU share a link."""
    try:
        return list(mesh_utils.create_device_mesh((len(devices),), devices))
    except (AssertionError, NotImplementedError):  # they form no block that JAX knows, and any order is as good
        return list(devices)


def split_axis(shape: tuple[int, ...], devices: int) -> int | None:
    """Returns the longest axis that the devices can share equally. A vector, which is small, is whole on each."""
    even = [axis for axis, size in enumerate(shape) if size % devices == 0]
    return max(even, key=lambda axis: shape[axis]) if even and len(shape) > 1 else None


def specs_of(tree: Any, devices: int) -> Any:
    def spec(x: Any) -> PartitionSpec:
        axis = split_axis(np.shape(x), devices)
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)

    return jax.tree.map(spec, tree)


def shardings_of(tree: Any, mesh: Mesh) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs_of(tree, mesh.shape[AXIS]))


class Shard(struct.PyTreeNode, AxisMetadata):
    """A device's slice of a weight. Flax unboxes it where a module asks for the weight, so any module can take it."""

    value: Any
    axis: int = struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return jax.lax.all_gather(self.value, AXIS, axis=self.axis, tiled=True)

    def replace_boxed(self, val: Any) -> Self:
        raise NotImplementedError("A sharded weight cannot be written to.")

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        raise NotImplementedError("runtime.shard_state does not take modules under nn.scan or nn.vmap.")

    remove_axis = add_axis


def is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def sum_over_devices(tree: T, axis_name: Any) -> T:
    """Sums like `psum`, but leaves out the host's own devices for a `Shard`, whose gradient is summed over those."""
    if jax.lax.axis_size(axis_name) == 1:  # a CPU would still copy every gradient
        return tree
    if not any(map(is_shard, jax.tree.leaves(tree, is_leaf=is_shard))):
        return jax.lax.psum(tree, axis_name)
    others = tuple(name for name in axis_name if name != AXIS)
    return jax.tree.map(lambda x: jax.lax.psum(x, others if is_shard(x) else axis_name), tree, is_leaf=is_shard)


def on_each_device(gradient_of: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Gives `gradient_of(params, frozen, batch, step, axis_name)` a device's rows, and its weights as `Shard`s."""

    def boxed(x: Any, spec: PartitionSpec) -> Any:
        return Shard(x, len(spec) - 1) if spec else x

    def spread(params: Any, frozen: Any, batch: Any, step: Any) -> Any:
        specs = specs_of((params, frozen), mesh.shape[AXIS])

        def own(weights: Any, batch: Any, step: Any) -> Any:
            gradient, sums = gradient_of(*jax.tree.map(boxed, weights, specs), batch, step, mesh.axis_names)
            return jax.tree.map(lambda x: x.value if is_shard(x) else x, gradient, is_leaf=is_shard), sums

        taken, given = (specs, PartitionSpec(mesh.axis_names), PartitionSpec()), (specs[0], PartitionSpec())
        mapped = jax.shard_map(own, mesh=mesh, in_specs=taken, out_specs=given, check_vma=False)
        return mapped((params, frozen), batch, step)

    return spread
