"""Fits a persistent kernel's grid to the GPU that runs it.

Cards of one architecture differ: an H100 SXM has 132 multiprocessors, and an H100 PCIe 114. On the second, a grid for
the first takes two waves. The stride between a block's tiles is compiled in, so such a kernel has a second form that
reads it from the grid, and the host launches that one on any card but the target's.
"""

from __future__ import annotations

import re
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.targets.cuda.template import KernelCode, PersistentGrid


def with_any_grid(code: KernelCode, stride_constant: str, grid: PersistentGrid) -> KernelCode:
    """Gives the code its second form, in which the named constant is `ANY_GRID`, if a block can have several tiles."""
    if ix.upper(grid.tiles) <= grid.stride(grid.multiprocessors):
        return code

    source = re.sub(rf"\b(int {stride_constant} = )\d+;", r"\1ANY_GRID;", code.source, count=1)
    return replace(code, grid=grid, on_any_grid=replace(code, source=source))


def fitted(code: KernelCode, multiprocessors: int) -> KernelCode:
    """What the host would launch on a card with this many multiprocessors."""
    if not code.grid or not code.on_any_grid or multiprocessors == code.grid.multiprocessors:
        return code
    return replace(code.on_any_grid, blocks=code.grid.blocks(multiprocessors))
