"""The argument by which the functions in `ops` choose a fast path. The model only hands it on."""

from typing import Literal, NamedTuple

Kernel = Literal["auto", "xla", "cudnn", "plain"]  # for attention


class CpuTraining(NamedTuple):
    """What the training step asks for on a CPU. It has gradients, but no forward-mode derivatives."""

    kernel: Kernel
    operands: str  # the dtype that products round their operands to


Backend = Kernel | CpuTraining
