"""How much of the CPU there is to use. It does not import JAX, which the CTranslate2 engine runs without."""

import os


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
