"""Runs contestants in turn, each in a process of its own, so that a machine's slow minutes hit them all alike."""

import importlib
import multiprocessing
import resource
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from attn_jax.cli.process import keep_freed_memory
from benchmarks.harness import variants


class Turn(NamedTuple):
    tokens: float  # real target tokens, never padding
    seconds: float
    flops: float = 0.0  # that those tokens need, whatever was really spent


class Record(NamedTuple):
    warm_up: Turn  # the first turn, which includes compilation
    turns: list[Turn]
    peak_bytes: int


# A contestant is `function(job, report)`. It calls `report(turn)` after each turn's work, which waits for its next
# turn and returns False when there is none. It returns its peak of device memory, or None on the CPU.
Report = Callable[[Turn], bool]


def take_turns(contestants: Mapping[str, str], job: Any, rounds: int) -> dict[str, Record]:
    """`contestants` maps names to "module:function[:variant]". Each is imported only in its own process."""
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Connection] = {}
    processes = []
    turns: dict[str, list[Turn]] = {name: [] for name in contestants}

    def receive(name: str) -> Any:
        try:
            return pipes[name].recv()
        except EOFError:
            sys.exit(f"error: {name} failed, with the message above. --peers chooses who takes part.")

    try:
        for number in range(rounds + 1):
            for name, function in contestants.items():
                if number:
                    pipes[name].send(True)
                else:
                    pipes[name], theirs = context.Pipe()
                    processes.append(context.Process(target=_work, args=(function, job, theirs)))
                    processes[-1].start()
                    theirs.close()
                turns[name].append(receive(name))
                label = f"round {number}" if number else "warm-up"
                print(f"{label}: {name} took {turns[name][-1].seconds:.1f} s", file=sys.stderr)
        records = {}
        for name in contestants:
            pipes[name].send(False)
            records[name] = Record(turns[name][0], turns[name][1:], receive(name))
        return records
    finally:
        for process in processes:
            process.join(5)
            process.kill()


def _work(function: str, job: Any, pipe: Connection) -> None:
    if job.trains:
        keep_freed_memory()  # as the command line does, for everyone

    def report(turn: Turn) -> bool:
        pipe.send(turn)
        return pipe.recv()

    module, name, *undone = function.split(":")
    with variants.applied(undone, job.workload.config) as config:
        job = job._replace(workload=job.workload._replace(config=config))
        device_bytes = getattr(importlib.import_module(module), name)(job, report)
    pipe.send(device_bytes or _peak_resident_bytes())


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":  # whose `ru_maxrss` starts from the parent's
        return memory_of("self", "VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory_of(process: int | str, kind: str) -> int:
    """A line of Linux's account of a process, in bytes."""
    return 1024 * int(Path(f"/proc/{process}/status").read_text().partition(f"{kind}:")[2].split()[0])
