"""Has kernels pull the weights of later ones into L2.

A product loads its weights while it waits for the previous kernel, but a small kernel is over in less time than they
take to come from memory. Meanwhile, in a chain of small kernels, memory is mostly idle.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from mlcc.plan.kernels import Home, Kernel
from mlcc.plan.problems import Product, Weights
from mlcc.plan.work import work_of
from mlcc.targets.gpus import Target

LAUNCHES_AHEAD = 2
_FEWEST_BYTES = 64 << 10


def plan_prefetches(kernels: Sequence[Kernel], target: Target) -> dict[int, tuple[int, int]]:
    """For the launches that prefetch: the launch whose weights they fetch, and the slot that has them."""
    weights = {buffer for kernel in kernels for buffer in kernel.buffers if buffer.home is Home.WEIGHT}
    room = target.l2_bytes // 2  # A line that both halves of the GPU read is held twice.
    if not target.has_dependent_launch or sum(buffer.most_bytes for buffer in weights) < room // 2:
        return {}
    traffic = cache(lambda problem: work_of(problem).bytes)
    prefetches = {}
    for early, (position, kernel) in enumerate(list(enumerate(kernels))[LAUNCHES_AHEAD:]):
        if isinstance(kernel.problem, Product) and isinstance(layout := kernel.problem.right.layout, Weights):
            # A kernel starts while the one before it runs. What these move must not push the weights out again.
            meanwhile = sum(traffic(one.problem) for one in kernels[max(early - 1, 0) : position])
            size = kernel.buffers[layout.buffer].most_bytes
            if size >= _FEWEST_BYTES and meanwhile + size <= room:
                prefetches[early] = position, layout.buffer
    return prefetches
