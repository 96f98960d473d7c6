"""Joins the other hosts of a run, as its settings or its launcher say."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from attn_jax.config.schema import ClusterConfig
from attn_jax.devices.accelerators import start_back_ends
from attn_jax.errors import UserError

_HEARTBEAT_SECONDS = 100  # after which JAX takes a host for dead


def join_cluster(config: ClusterConfig) -> bool:
    """Joins the other hosts, and returns whether there are any. Like JAX's own call, this cannot be undone."""
    if (arguments := how_to_join(config, os.environ)) is None:
        return False
    if not jax.distributed.is_initialized():
        seconds = round(60 * config.timeout_minutes)
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
        # Only host 0 writes to it. A step that one host loaded and another compiled can deadlock (seen in JAX 0.12).
        jax.config.update("jax_enable_compilation_cache", False)
        jax.distributed.initialize(
            **arguments,
            initialization_timeout=max(_HEARTBEAT_SECONDS, seconds),
            heartbeat_timeout_seconds=min(_HEARTBEAT_SECONDS, max(10, seconds)),
        )
    start_back_ends()
    return True


def how_to_join(config: ClusterConfig, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a run on this host alone."""
    if config.coordinator is None:
        # In a batch script, SLURM_NTASKS counts the allocation's tasks, of which this would be the only one to work.
        tasks = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS") or "1"
        if tasks != "1":
            raise UserError(
                f"Slurm has {tasks} tasks here, which would each train alone. "
                "Set cluster.coordinator=slurm to train together, or cluster.coordinator=alone if that is meant."
            )
        if (size := environment.get("OMPI_COMM_WORLD_SIZE", "1")) != "1":
            raise UserError(
                f"mpirun has started {size} processes, which would each train alone. "
                "Set cluster.coordinator=mpi to train together, or cluster.coordinator=alone if that is meant."
            )
    if config.coordinator in (None, "alone"):
        return None
    if config.coordinator == "tpu":
        return {}
    if config.coordinator == "slurm":
        for name in ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"):
            if name not in environment:
                raise UserError(f"cluster.coordinator=slurm, but {name} is not set. Start the command with srun.")
        return {"cluster_detection_method": "slurm", "local_device_ids": _slurm_gpus(environment)}
    if config.coordinator == "mpi":
        if "OMPI_COMM_WORLD_RANK" not in environment:
            raise UserError("cluster.coordinator=mpi, but Open MPI did not start this. Start the command with mpirun.")
        if "OMPI_MCA_orte_hnp_uri" not in environment:
            raise UserError("this Open MPI does not name its first host. Set cluster.coordinator=HOST:PORT to it.")
        return {"cluster_detection_method": "ompi", "local_device_ids": _mpi_gpus(environment)}

    address = config.coordinator or ""
    arguments: dict[str, Any] = {
        "coordinator_address": address,
        "coordinator_bind_address": address if address.startswith(("127.", "localhost:", "[::1]")) else None,
        "cluster_detection_method": "deactivate",
    }
    if config.hosts is not None:
        return arguments | {"num_processes": config.hosts, "process_id": config.index}
    if "OMPI_COMM_WORLD_RANK" not in environment:
        raise UserError("cluster.coordinator=HOST:PORT, cluster.hosts and cluster.index go together. Set all three.")
    return arguments | {
        "num_processes": int(environment["OMPI_COMM_WORLD_SIZE"]),
        "process_id": int(environment["OMPI_COMM_WORLD_RANK"]),
        "local_device_ids": _mpi_gpus(environment),
    }


def _slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's share of the visible GPUs. JAX would take one GPU a task, however many stand idle."""
    on_node = int(environment.get("SLURM_GPUS_ON_NODE") or 0)
    visible = _listed_gpus(environment) or on_node or _installed_gpus()
    if not visible:
        return None
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE") or "1"
    distinct = {int(count) for count in re.findall(r"(?:^|,)(\d+)", counts)}  # written like 4(x2),3
    if len(distinct) > 1:
        raise UserError(f"Slurm puts {counts} tasks on the nodes. Ask for the same number on each.")
    [tasks], task = distinct, int(environment["SLURM_LOCALID"])
    for_each = re.search(r"(\d+)$", environment.get("SLURM_GPUS_PER_TASK", ""))  # 2, or a100:2
    for_each = for_each or re.search(r"gpu(?::[\w.-]+)?[:=](\d+)", environment.get("SLURM_TRES_PER_TASK", ""))
    if for_each:
        return _task_gpus(visible, int(for_each[1]), task)
    if visible == 1 and not on_node:
        return [0]
    return _task_gpus(visible, _gpus_per_task(max(on_node, visible), tasks), task)


def _mpi_gpus(environment: Mapping[str, str]) -> list[int] | None:
    visible = _listed_gpus(environment) or _installed_gpus()
    if visible <= 1:  # a wrapper may have given each process its own
        return [0] if visible else None
    tasks, task = int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"]), int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])
    return _task_gpus(visible, _gpus_per_task(visible, tasks), task)


def _gpus_per_task(gpus: int, tasks: int) -> int:
    if gpus % tasks:
        raise UserError(f"{tasks} tasks cannot share a node's {gpus} GPUs evenly. Ask for one task a node or a GPU.")
    return gpus // tasks


def _task_gpus(visible: int, count: int, task: int) -> list[int]:
    """Picks a task's GPUs. It may see only its own, its socket's, or all; neighbouring tasks see the same ones."""
    count = min(count, visible)
    first = task % (visible // count) * count
    return list(range(first, first + count))


def _listed_gpus(environment: Mapping[str, str]) -> int:
    return len([name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])


def _installed_gpus() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
