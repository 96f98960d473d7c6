"""Spreads work over a host's devices. Only this file and `sharding.py` know of `pmap` and of the device axis: callers
pass plain rows, and get plain rows back."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from attn_jax.core.ops.backends import Backend, CpuTraining, Kernel, at_precision
from attn_jax.devices.sharding import AXIS, HOSTS, in_mesh_order, shardings_of, specs_of

T = TypeVar("T")


@dataclass(frozen=True)
class Runtime:
    """This host's devices, and the `runtime` settings with every "auto" decided."""

    devices: tuple[Any, ...]
    precision: str
    attention: Kernel
    loss_chunk_tokens: int
    attention_reason: str = ""
    hosts: int = 1  # that share each training step, each with as many devices
    shards_state: bool = False
    loops_over_layers: bool = False  # in training, which compiles one layer of a stack for all
    matmul_precision: str | None = None  # "highest" where the user asks for float32; None is the device's default

    def __str__(self) -> str:
        reason = f" ({self.attention_reason})" if self.attention_reason else ""
        kind = self.devices[0].device_kind
        count = f"{self.hosts} hosts with {len(self.devices)}" if self.hosts > 1 else len(self.devices)
        return f"devices: {count} x {kind}; precision: {self.precision}; attention: {self.attention}{reason}"

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def dtype(self) -> Any:
        return jnp.dtype("float32" if self.precision == "bfloat16_products" else self.precision)

    def arithmetic_of(self, model: Any) -> dict[str, Any]:
        """Returns the fields to clone `model` with, so that it computes at this precision."""
        return {"dtype": self.dtype, "matmul_precision": self.matmul_precision or model.matmul_precision}

    @property
    def cpu_operands(self) -> str | None:
        """The dtype that a CPU's products round their operands to in training, unless all is in bfloat16."""
        return {"float32": "float32", "bfloat16_products": "bfloat16"}.get(self.precision) if self.on_cpu else None

    @property
    def training_backend(self) -> Backend:
        return CpuTraining(self.attention, self.cpu_operands) if self.cpu_operands else self.attention

    @property
    def device_count(self) -> int:
        """The number of devices on all hosts together."""
        return self.hosts * len(self.devices)

    @cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), (AXIS,)), PartitionSpec())

    @cached_property
    def sharded(self) -> NamedSharding:
        return self.replicated.update(spec=PartitionSpec(AXIS))

    def replicate(self, tree: T) -> T:
        """Puts a whole copy on each device. The arrays get no device axis."""
        return jax.device_put(tree, self.replicated)

    @cached_property
    def mesh(self) -> Mesh:
        """The mesh of all hosts' devices. A row is one host's, in the order that its own `devices` have."""
        if self.hosts == 1:
            return self.replicated.mesh  # type: ignore[return-value]
        return Mesh(np.array([in_mesh_order(jax.local_devices(host)) for host in range(self.hosts)]), (HOSTS, AXIS))

    def shardings_of(self, tree: Any) -> Any:
        """Returns the sharding of each array of a state or of a model: replicated, or in slices."""
        if self.shards_state:
            return shardings_of(tree, self.replicated.mesh)  # type: ignore[arg-type]
        return jax.tree.map(lambda _: self.replicated, tree)

    def store(self, tree: T) -> T:
        """Puts a state or a model on the devices, replicated or sharded."""
        return jax.device_put(tree, self.shardings_of(tree))

    def store_to_read(self, tree: T) -> T:
        """Stores arrays that are never written to, so that a CPU's devices can share one copy."""

        def aligned(x: Any) -> Any:  # JAX copies a host's array unless it is aligned as its own are
            if not isinstance(x, np.ndarray):
                return x
            return np.asarray(jax.device_put(np.require(x, requirements="C"), self.devices[0]))

        return self.store(jax.tree.map(aligned, tree) if self.on_cpu and not self.shards_state else tree)

    @lru_cache(maxsize=64)  # noqa: B019  # validation makes a new engine each time, which must not compile again
    def over_rows(self, function: Callable[..., Any]) -> "OverRows":
        """Compiles `function(*shared, *rows)`, which gives a result for each row. Each device gets some of the rows."""
        if not self.shards_state:
            mapped = jax.pmap(
                lambda shared, rows: function(*shared, *rows), AXIS, in_axes=(None, 0), devices=self.devices
            )
            return OverRows(self, mapped)

        def of_all_rows(shared: Any, parts: Any) -> Any:  # the compiler then fetches each slice where it is needed
            results = function(*shared, *jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), parts))
            return jax.tree.map(lambda x: x.reshape(len(self.devices), -1, *x.shape[1:]), results)

        return OverRows(self, jax.jit(of_all_rows))

    def training_step(self, function: Callable[..., Any]) -> "TrainingStep":
        """Compiles `function(state, batch, plan, vote=0)` for the devices of all hosts. It must return the same on
        each (see `sum_over_devices`), and may reuse the memory of `state`."""
        function = at_precision(self.matmul_precision, function)

        def on_whole_arrays(*arguments: Any) -> Any:
            state, metrics = function(*arguments)
            shardings = shardings_of(state, self.mesh), NamedSharding(self.mesh, PartitionSpec())
            return jax.lax.with_sharding_constraint((state, metrics), shardings)

        if self.shards_state:
            return TrainingStep(self, jax.jit(on_whole_arrays, donate_argnums=0))
        in_axes = (None, 0, None, 0) if self.hosts > 1 else (None, 0, None)  # one host has nobody to tell of a vote
        devices = list(self.mesh.devices.flat)
        return TrainingStep(
            self, jax.pmap(function, AXIS, in_axes=in_axes, out_axes=None, devices=devices, donate_argnums=(0,))
        )

    def place(self, rows: T, *parts: int, abstract: bool = False) -> T:
        """Deals this host's rows out to its devices, and each device's into `parts`. `abstract` gives only shapes."""
        split = _split(rows, len(self.devices), *parts)
        if abstract:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharded), split)
        return jax.device_put(split, self.sharded)


@dataclass(frozen=True)
class OverRows:
    runtime: Runtime
    compiled: Any

    def start(self, shared: tuple[Any, ...], rows: tuple[Any, ...]) -> Callable[[], Any]:
        """Sets the devices to work, and returns a function that waits for the result."""
        count = len(jax.tree.leaves(rows)[0])
        with jax.set_mesh(None):  # a caller's own mesh would clash with pmap's
            running = self.compiled(shared, self.runtime.place(rows))
        return lambda: jax.tree.map(lambda x: np.concatenate(x)[:count], jax.device_get(running))


@dataclass(frozen=True)
class TrainingStep:
    runtime: Runtime
    compiled: Any
    plan: dict[str, Any] = field(default_factory=dict)  # numbers that may change from one update to the next

    def given(self, plan: dict[str, Any]) -> "TrainingStep":
        return replace(self, plan=self.runtime.replicate(plan))

    def __call__(self, state: Any, placed_batch: Any, vote: bool = False) -> Any:
        if (runtime := self.runtime).on_cpu:  # a queued step would get its scratch space before the last has freed its
            jax.block_until_ready(state)
        results = self.compiled(*self._arguments(state, placed_batch, vote))
        if runtime.hosts == 1 or not runtime.shards_state:
            return results
        specs = specs_of(results[0], len(runtime.devices)), PartitionSpec()
        return multihost_utils.global_array_to_host_local_array(results, runtime.mesh, specs)

    def lower(self, state: Any, batch: Any, micro_batches: int) -> Any:
        """Lowers the step for this host's `batch`. `state` may hold mere shapes, and is not used up."""
        placed = self.runtime.place(batch, micro_batches, abstract=self.runtime.hosts == 1)  # hosts need real arrays
        return self.compiled.lower(*self._arguments(state, placed, False))

    def _arguments(self, state: Any, batch: Any, vote: bool) -> tuple[Any, ...]:
        """Adds the plan and the votes. `jit` wants all hosts' arrays joined into global ones, which copies nothing."""
        if (runtime := self.runtime).hosts == 1:
            return state, batch, self.plan
        arguments = state, batch, self.plan, np.full(len(runtime.devices), vote, np.int32)
        if not runtime.shards_state:
            return arguments
        rows = PartitionSpec(runtime.mesh.axis_names)
        specs = specs_of(state, len(runtime.devices)), rows, PartitionSpec(), rows
        return multihost_utils.host_local_array_to_global_array(arguments, runtime.mesh, specs)


def _split(rows: T, *parts: int) -> T:
    """Cuts the rows into leading axes of these sizes, adding rows of zeros."""

    def split(x: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(x) + -len(x) % math.prod(parts), *x.shape[1:]), x.dtype)
        padded[: len(x)] = x
        return padded.reshape(*parts, -1, *x.shape[1:])

    return jax.tree.map(split, rows)


def matrix_rate(runtime: Runtime) -> float:
    """Measures the FLOP/s of all devices together in a large matrix product: the peak that a step is judged by."""
    size, repeats = (1024, 2) if runtime.on_cpu else (8192, 10)
    # Random numbers, since an accelerator multiplies zeros with less power and so at a higher clock.
    numbers = np.random.default_rng(0).random((size, size), np.float32)
    x = runtime.replicate(numbers.astype(jnp.dtype(runtime.cpu_operands or runtime.dtype)))

    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            product = jnp.matmul(x, x, precision=runtime.matmul_precision, preferred_element_type=runtime.dtype)
        product.block_until_ready()
        return time.perf_counter() - start

    times = [seconds() for _ in range(5)]
    while runtime.on_cpu and sum(times) < 0.25:  # another process may hold a core through a few short tries
        times.append(seconds())
    return runtime.device_count * repeats * 2 * size**3 / min(times)
