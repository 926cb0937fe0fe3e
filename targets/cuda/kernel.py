"""What a CUDA template generates: the definitions of one kernel, and how to launch it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mlcc.ir import index as ix
from mlcc.ir.index import Dim
from mlcc.problems import Format, Problem
from mlcc.targets.cuda.codegen.parameters import KernelSignature
from mlcc.targets.cuda.codegen.source import entry_point, namespace
from mlcc.targets.cuda.templates.occupancy import register_limit
from mlcc.targets.template import KernelCode

_SAFE_SHARE = 0.75  # Of the registers that a thread may have. An estimate below it has room to be wrong.


@dataclass(frozen=True)
class TensorMap:
    """What TMA is told of a tensor. Axes go innermost first, and lengths are in elements.

    An im2col map is one that has corners. Its box is its channels and its pixels.
    """

    buffer: int
    start: Dim
    format: Format
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]  # Of axes 1 and up.
    box: tuple[int, ...]
    lower: tuple[Dim, ...] = ()  # These three have one entry for each spatial axis.
    upper: tuple[Dim, ...] = ()
    steps: tuple[int, ...] = ()

    @property
    def lists(self) -> tuple[Sequence[Dim], ...]:
        """As the runtime's `tensor_map` takes them."""
        return self.shape, self.strides, self.box, self.lower, self.upper, self.steps


@dataclass(frozen=True)
class PersistentGrid:
    """As many blocks as a card holds at once, `resident` on each multiprocessor. `width` of them share a tile.

    The kernel has the stride between a block's tiles as the constant `GRID_STRIDE`. Cards of one architecture differ,
    though: an H100 SXM has 132 multiprocessors, and an H100 PCIe 114, on which the same grid would take two waves. So
    the kernel has a second form, which reads its stride from the grid, for any card but the target's.
    """

    tiles: Dim
    multiprocessors: int | None  # None for the second form.
    resident: int = 1
    width: int = 1

    def stride(self, multiprocessors: int) -> int:
        return max(1, multiprocessors * self.resident // self.width)

    def blocks(self, multiprocessors: int) -> Dim:
        return ix.minimum(self.tiles, self.stride(multiprocessors)) * self.width

    def definition(self) -> str:
        stride = self.stride(self.multiprocessors) if self.multiprocessors else "ANY_GRID"
        return f"constexpr int GRID_STRIDE = {stride};"


@dataclass(frozen=True, kw_only=True)
class CudaKernel(KernelCode):
    """`definitions` can use `Parameters`, `math` and all of `header`, and must name a `Kernel` for `launch_tile`."""

    problem: Problem
    header: str
    definitions: Sequence[str]
    threads: int
    resident: int = 1  # How many blocks must fit on a multiprocessor, which caps the registers.
    shared_bytes: int = 0
    cluster: int = 1
    maps: tuple[TensorMap, ...] = ()
    registers: int = 0  # An estimate of what a thread needs to do without spills, or 0 if that is few.
    grid: PersistentGrid | None = None
    product: tuple[Dim, ...] = ()  # A `LibraryProduct` that hardware runs in its place. See runtime/cublas.h.

    @cached_property
    def signature(self) -> KernelSignature:
        return KernelSignature.of(self.problem, len(self.maps))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source("kernel").encode()).hexdigest()

    @property
    def may_spill(self) -> bool:
        return self.registers > _SAFE_SHARE * register_limit(self.threads, self.resident)

    def source(self, symbol: str) -> str:
        space = f"{symbol}_parts"
        launch = f"mlcc::launch_tile<{space}::Kernel>(p);"
        return f"{self.body(space)}\n\n{entry_point(symbol, self.threads, self.resident, space, launch)}\n"

    def body(self, space: str, *, borrows_maps: bool = False, more: Sequence[str] = ()) -> str:
        """All but the entry point, in the namespace `space`."""
        definitions = [
            f"using namespace mlcc;\nusing math = {self._accuracy};",
            *([self.grid.definition()] if self.grid else []),
            self.signature.declaration(borrows_maps=borrows_maps),
            *self.definitions,
            *more,
        ]
        return f"{self.preamble}#include <mlcc/{self.header}>\n\n{namespace(space, definitions)}"

    @property
    def _accuracy(self) -> str:
        """The cheapest functions whose error the stored results cannot show."""
        if self.problem.exact:
            return "ExactMath"
        written = (self.problem.slots[store.buffer].dtype for store in self.problem.stores)
        return "HalfMath" if all(dtype.is_half for dtype in written) else "FastMath"

    @cached_property
    def on_any_grid(self) -> CudaKernel | None:
        """The second form of a persistent kernel, if a block can have several tiles."""
        grid = self.grid
        if not grid or not grid.multiprocessors or ix.upper(grid.tiles) <= grid.stride(grid.multiprocessors):
            return None
        return replace(self, grid=replace(grid, multiprocessors=None))

    def fitted(self, multiprocessors: int) -> CudaKernel:
        """What the host launches on a card with this many multiprocessors."""
        if not self.grid or not self.on_any_grid or multiprocessors == self.grid.multiprocessors:
            return self
        return replace(self.on_any_grid, blocks=self.grid.blocks(multiprocessors))
