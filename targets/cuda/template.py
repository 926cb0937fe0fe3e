"""What a kernel template is, and what it hands to the host code that launches it."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Generic, TypeAlias, TypeVar

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.types import Array
from mlcc.plan.kernels import Kernel
from mlcc.plan.problems import Format, Problem, Store
from mlcc.targets.gpus import Target

Knobs: TypeAlias = Mapping[str, int | str]
Interval: TypeAlias = tuple[Array, Array]  # The least and the greatest value, for each of some tiles.
SYMBOL = "KERNEL_SYMBOL"  # Stands in a kernel's source for its name, which is derived from that source.


@dataclass(frozen=True)
class Schedule:
    """How to compute a problem, as plain data."""

    template: str
    knobs: Knobs

    def __hash__(self) -> int:
        return hash((self.template, frozenset(self.knobs.items())))

    def __str__(self) -> str:
        return " ".join([self.template, *(f"{name}={value}" for name, value in self.knobs.items())])


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`. Axes go innermost first; lengths are in elements."""

    buffer: int
    start: Dim
    format: Format
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]  # Of axes 1 and up.
    box: tuple[int, ...]
    swizzle_bytes: int = 128


@dataclass(frozen=True)
class Im2colMap:
    """The arguments of `cuTensorMapEncodeIm2col`, in the same order and units as `TensorMap`."""

    buffer: int
    start: Dim
    format: Format
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    lower: tuple[Dim, ...]  # These three have one entry for each spatial axis.
    upper: tuple[Dim, ...]
    steps: tuple[int, ...]
    channels: int
    pixels: int
    swizzle_bytes: int = 128


@dataclass(frozen=True)
class PersistentGrid:
    """As many blocks as a card holds at once, `resident` on each multiprocessor. `width` of them share a tile."""

    tiles: Dim
    multiprocessors: int  # Of the target's card.
    resident: int = 1
    width: int = 1

    def stride(self, multiprocessors: int) -> int:
        return max(1, multiprocessors * self.resident // self.width)

    def blocks(self, multiprocessors: int) -> Dim:
        return ix.minimum(self.tiles, self.stride(multiprocessors)) * self.width


@dataclass(frozen=True)
class KernelCode:
    """A kernel's source, and how to launch it on a one-dimensional grid.

    Its one parameter is a C struct: the tensor maps (128 bytes each, aligned to 64), a pointer for each of the
    problem's slots and one to the weights that it prefetches, an `int` for each of `sizes`, one for the bytes to
    prefetch, and last one that is 1 if the launch overlaps the previous one.
    """

    source: str
    blocks: Dim
    threads: int
    sizes: tuple[ix.Size, ...]
    shared_bytes: int = 0
    cluster: int = 1
    maps: tuple[TensorMap | Im2colMap, ...] = ()
    packing: Mapping[int, Callable[[Array], Array]] = field(default_factory=dict)  # Rearranges a slot's weights.
    registers: int = 0  # An estimate of what a thread needs to do without spills, or 0 if that is few.
    grid: PersistentGrid | None = None  # These two are for cards of other sizes: see persistence.py.
    on_any_grid: KernelCode | None = None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    def named(self, stem: str) -> tuple[str, str]:
        """The kernel's symbol, and its source under that name."""
        symbol = f"{stem}_{self.digest[:8]}"
        return symbol, self.source.replace(SYMBOL, symbol)


@dataclass(frozen=True)
class Coverage:
    """The values that variables take in each of some tiles. One that is not named may take any.

    A template that changes the variables also gives the `stores` in terms of its own, and any other `values` that it
    evaluates.
    """

    ranges: Mapping[Index, Interval] = field(default_factory=dict)
    stores: tuple[Store, ...] | None = None
    values: tuple[sc.Scalar, ...] = ()

    @staticmethod
    def of_pieces(*axes: tuple[Index, Array, int]) -> Coverage:
        """For each variable: which piece of it each tile has, and the pieces' length."""
        return Coverage({one: (piece * size, (piece + 1) * size - 1) for one, piece, size in axes if one != 0})


ProblemType = TypeVar("ProblemType", bound=Problem)


class Template(ABC, Generic[ProblemType]):
    """A family of kernels for one kind of problem.

    `sizes` says what to be fast at. The generated code is right at every size within the problem's bounds.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1  # Raised when the code changes enough to outdate measured times.
    solves: type[ProblemType]

    @abstractmethod
    def candidates(self, problem: ProblemType, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        """Every legal setting of the knobs that is worth considering; none if the template does not apply."""

    @abstractmethod
    def estimate(self, problem: ProblemType, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        """The predicted microseconds that the kernel adds to a chain of dependent launches."""

    def features(self, problem: ProblemType, knobs: Knobs, target: Target, sizes: Sizes) -> Mapping[str, float]:
        """What the tuner's cost model should know besides the knobs: figures that mean the same at any shape."""
        return {}

    @abstractmethod
    def generate(self, problem: ProblemType, knobs: Knobs, target: Target) -> KernelCode: ...

    def coverage(self, problem: ProblemType, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        """What each of these tiles computes, for a problem of fixed sizes and knobs with no cluster.

        A megakernel derives its dependencies from this. The default, that any tile may touch anything, is safe.
        """
        return Coverage()


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel, used while the launch's `work` is at most `limit`."""

    limit: int
    schedule: Schedule
    code: KernelCode
    time_us: float
    measured: bool


@dataclass(frozen=True)
class Launch:
    """A kernel with its code. The variants go by rising limit, and a kernel of static shape has just one."""

    kernel: Kernel
    work: Dim
    variants: tuple[Variant, ...]

    @property
    def usual(self) -> Variant:
        """The variant that runs at the usual sizes."""
        return next(variant for variant in self.variants if ix.concrete(self.work) <= variant.limit)
