"""Makes one problem of kernels that differ only in where they start to read a buffer.

Once many small products are merged, each layer reads its own slice of the result. If the slice is the kernel's
buffer, all those layers compile once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.memory import ROW_ALIGNMENT
from mlcc.plan.kernels import Buffer, Home, Kernel, Window
from mlcc.problems import Access, LoopNest, Problem, RowNest

_FEWEST_MERGED = 3


def merge_by_rebasing(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Only kernels with run-time sizes change. They have several variants each, so they cost most to compile."""
    rebased = {kernel: _rebased(kernel) for kernel in kernels}
    originals: defaultdict[Problem, set[Problem]] = defaultdict(set)
    for kernel, moved in rebased.items():
        originals[moved.problem].add(kernel.problem)
    return [moved if len(originals[moved.problem]) >= _FEWEST_MERGED else kernel for kernel, moved in rebased.items()]


def _rebased(kernel: Kernel) -> Kernel:
    problem = kernel.problem
    if not isinstance(problem, LoopNest | RowNest) or not problem.sizes:
        return kernel
    places = (index for store in problem.stores for index in (store.offset, *store.mask))
    if any(isinstance(leaf, sc.Lookup) for index in places for leaf in ix.leaves(index)):
        return kernel

    loads = [node for node in sc.walk(*problem.expressions()) if isinstance(node, sc.Load)]
    starts = [
        _start(kernel, slot, [load for load in loads if load.buffer == slot]) for slot in range(len(kernel.buffers))
    ]
    if not any(starts):
        return kernel

    def shifted(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Load):
            return node
        return sc.load(node.dtype, node.buffer, node.offset - starts[node.buffer], node.mask)

    stores = tuple(replace(store, value=sc.transform(store.value, shifted)) for store in problem.stores)
    buffers = tuple(map(_from, kernel.buffers, starts))
    return replace(kernel, problem=replace(problem, stores=stores), buffers=buffers)


def _start(kernel: Kernel, slot: int, loads: Sequence[sc.Load]) -> int:
    """The last aligned element that no load comes before."""
    buffer = kernel.buffers[slot]
    if buffer.home is not Home.ARENA or kernel.problem.slots[slot].access is not Access.READ:
        return 0
    first = max(min((ix.bounds(load.offset)[0] for load in loads), default=0), 0)
    return first - first % (ROW_ALIGNMENT // buffer.dtype.bytes)


def _from(buffer: Buffer, start: int) -> Buffer:
    if not start:
        return buffer
    offset = start + (buffer.window.offset if buffer.window else 0)
    return Buffer(
        buffer.home, buffer.dtype, ix.maximum(buffer.elements - start, 0), window=Window(buffer.whole, offset)
    )
