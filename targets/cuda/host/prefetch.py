"""Has kernels pull the weights of later ones into L2.

A GEMM loads its weights while it waits for the previous kernel, but a small kernel is over in less time than they
take to come from memory. Meanwhile, in a chain of small kernels, memory is mostly idle.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from mlcc.plan.kernels import Home, Kernel
from mlcc.problems import Gemm
from mlcc.targets.executable import Prefetch
from mlcc.targets.gpus import Target

LAUNCHES_AHEAD = 2
_FEWEST_BYTES = 64 << 10


def plan_prefetches(kernels: Sequence[Kernel], target: Target) -> dict[int, Prefetch]:
    """By the position of the launch that prefetches."""
    weights = {buffer for kernel in kernels for buffer in kernel.buffers if buffer.home is Home.WEIGHT}
    usable_bytes = target.l2_bytes // 2  # A line that both halves of the GPU read is held twice.
    if not target.has_dependent_launch or sum(buffer.most_bytes for buffer in weights) < usable_bytes // 2:
        return {}

    traffic = cache(lambda problem: problem.work().bytes)
    prefetches = {}
    for later in range(LAUNCHES_AHEAD, len(kernels)):
        early = later - LAUNCHES_AHEAD
        problem = kernels[later].problem
        for slot in () if isinstance(problem, Gemm) and problem.is_grouped else problem.weight_slots[:1]:
            # A kernel starts while the one before it runs. What these move must not push the weights out again.
            meanwhile = sum(traffic(kernel.problem) for kernel in kernels[max(early - 1, 0) : later])
            buffer = kernels[later].buffers[slot]
            if buffer in weights and _FEWEST_BYTES <= buffer.most_bytes <= usable_bytes - meanwhile:
                prefetches[early] = Prefetch(later, slot)
    return prefetches
