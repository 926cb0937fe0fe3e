"""What every problem states about itself: its buffers, its loops, its value, its work and its key."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array, DType
from mlcc.problems.formats import Format
from mlcc.problems.keys import Part, tagged


def accumulator(number: int, dtype: DType = DType.FLOAT32) -> sc.Scalar:
    """Stands for one of a matrix kernel's own sums, in the epilogue."""
    return sc.argument(number, dtype)


ACCUMULATOR = accumulator(0)


def extent_of(variable: Index) -> Dim:
    atom = ix.as_atom(variable)
    return atom.extent if isinstance(atom, ix.Variable) else 1


def count_points(variables: Sequence[Index], sizes: Sizes | None = None) -> int:
    """How many combinations of values the variables take."""
    return math.prod(ix.concrete(extent_of(variable), sizes) for variable in variables)


class Access(Enum):
    WEIGHT = "weight"  # A constant: the only kind that may be read while an earlier kernel is still running.
    READ = "read"
    WRITE = "write"


@dataclass(frozen=True)
class Slot:
    """A buffer, as a problem sees it."""

    dtype: DType
    access: Access

    @property
    def key(self) -> str:
        return tagged("Slot", self.dtype.value, f"Access.{self.access.value.upper()}")


@dataclass(frozen=True)
class Store:
    """Writes `value`, rounded to the buffer's type, where `mask` holds."""

    buffer: int
    offset: Index
    value: sc.Scalar
    mask: sc.Conditions = ()

    @property
    def key(self) -> str:
        return tagged("Store", self.buffer, self.offset, self.value, self.mask)

    def substitute(self, bindings: ix.Bindings, mask: sc.Conditions = ()) -> Store:
        """With variables replaced. Where the extra `mask` fails, nothing is read or written."""
        extra = _open(mask)
        own = tuple(ix.substitute(condition, bindings) for condition in self.mask)
        value = sc.substitute(self.value, bindings)
        offset = ix.substitute(self.offset, bindings)
        return Store(self.buffer, offset, sc.masked(value, extra) if extra else value, _open(own + extra))


def _open(conditions: sc.Conditions) -> sc.Conditions:
    remaining = sc.open_conditions(conditions)
    return (-1,) if remaining is None else remaining


@dataclass(frozen=True)
class Work:
    """The least that any kernel must do to solve a problem: the two sides of a roofline."""

    multiply_adds: int
    bytes: int


class Written(NamedTuple):
    """Some of what one store writes."""

    offsets: Array
    values: Array


@dataclass(frozen=True)
class Problem(ABC):
    slots: tuple[Slot, ...]
    stores: tuple[Store, ...]
    exact: bool  # Whether division, exp and the like must be as accurate as the C library's.
    # Of a problem that is only a part of a kernel: the whole one's sizes, which it numbers as that does.
    outer_sizes: tuple[ix.Size, ...] = field(default=(), kw_only=True)

    # ---- Its loops and expressions ----

    @abstractmethod
    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        """The variables that the stores range over, outermost first, by role: rows and columns, say."""

    def variables(self) -> tuple[Index, ...]:
        return tuple(variable for group in self.axis_groups() for variable in group)

    def inner_variables(self) -> tuple[Index, ...]:
        """Those that the problem itself runs over for each result, such as a GEMM's depth."""
        return ()

    def scaling_variables(self) -> tuple[Index, ...]:
        """Those whose extents decide which schedule is best."""
        return *self.variables(), *self.inner_variables()

    def expressions(self) -> Iterator[sc.Scalar]:
        """Everything that the kernel evaluates."""
        return (store.value for store in self.stores)

    def all_stores(self) -> Sequence[Store]:
        """One for each result of `reference`."""
        return self.stores

    def layout_dims(self) -> Sequence[Dim]:
        """Dimensions that a kernel may need although no expression has them."""
        return ()

    @cached_property
    def sizes(self) -> tuple[ix.Size, ...]:
        """The run-time dimensions that the kernel needs, by name."""
        indices = [*map(extent_of, (*self.variables(), *self.inner_variables())), *self.layout_dims()]
        indices += [size.expression for size in self.outer_sizes]
        for store in self.stores:
            indices += [store.offset, *store.mask]
        for node in sc.walk(*self.expressions()):
            indices += [*node.indices, *(node.extents if isinstance(node, sc.Reduction) else ())]
        return tuple(sorted({leaf for index in indices for leaf in ix.leaves(index) if isinstance(leaf, ix.Size)}))

    def loads(self) -> list[sc.Load]:
        return [node for node in sc.walk(*self.expressions()) if isinstance(node, sc.Load)]

    def reductions(self) -> list[sc.Reduction]:
        return [node for node in sc.walk(*self.expressions()) if isinstance(node, sc.Reduction)]

    @property
    def operand_format(self) -> Format:
        """What is multiplied."""
        return Format.FLOAT32

    @property
    def weight_slots(self) -> tuple[int, ...]:
        """The constant matrices that a kernel reads whole, and that a template may repack."""
        return ()

    # ---- Its value ----

    def reference(self, sizes: Sizes, buffers: Sequence[Array], points: Mapping[Index, Array]) -> list[Written]:
        """What each store writes, computed by NumPy.

        `points` is a sparse grid of values for the variables, with an axis for each of `axis_groups`. It may be a
        sample of them.
        """
        evaluator = Evaluator(sizes, points, buffers=buffers)
        with np.errstate(all="ignore"):
            evaluator = replace(evaluator, arguments=self.accumulators(evaluator), known={})
        written = []
        for store in self.stores:
            offsets, values = evaluator.index(store.offset), evaluator.scalar(store.value)
            offsets, values, inside = np.broadcast_arrays(offsets, values, evaluator.holds(store.mask))
            written.append(Written(offsets[inside], values[inside]))
        return written

    def accumulators(self, evaluator: Evaluator) -> Sequence[Array]:
        """The value of each `Argument` of the stores, at the evaluator's points."""
        return ()

    def index_limits(self, sizes: Sizes) -> dict[int, int]:
        """For each slot that indices are computed from, the shortest axis that they index."""
        limits: dict[int, int] = {}
        for value, extent in self._looked_up():
            limit = ix.concrete(extent, sizes)
            for node in sc.walk(value):
                if isinstance(node, sc.Load):
                    limits[node.buffer] = min(limit, limits.get(node.buffer, limit))
        return limits

    def _looked_up(self) -> list[tuple[sc.Scalar, Dim]]:
        return [(atom.value, atom.extent) for node in sc.walk(*self.expressions()) for atom in sc.lookups_in(node)]

    def typical_magnitudes(self, sizes: Sizes) -> Mapping[int, float]:
        """For test data: the float slots whose values must not be near 1 if the results are to be."""
        return {}

    def mask_slots(self) -> Sequence[int]:
        """For test data: the slots whose zeros, if they hold integers, would leave nothing to compute."""
        return ()

    # ---- Its work ----

    def work(self, sizes: Sizes | None = None) -> Work:
        return Work(self.multiply_adds(sizes), self._bytes_moved(sizes))

    def multiply_adds(self, sizes: Sizes | None = None) -> int:
        """Those of the dot products among its expressions, each of which is computed once for the first group."""
        outer = self.axis_groups()[0]
        dots = filter(_is_dot_product, self.reductions())
        return sum(count_points((*outer, *dot.variables), sizes) for dot in dots)

    def _bytes_moved(self, sizes: Sizes | None) -> int:
        return self._distinct_bytes([*self.loads(), *self.stores], sizes)

    def _distinct_bytes(self, accesses: Sequence[sc.Load | Store], sizes: Sizes | None) -> int:
        """Accesses to one buffer are taken to overlap, as a window's taps do."""
        elements: dict[int, int] = {}
        for access in accesses:
            variables = [leaf.expression for leaf in ix.leaves(access.offset) if isinstance(leaf, ix.Variable)]
            low, high = ix.span(access.offset)
            touched = min(count_points(variables, sizes), ix.concrete(high - low + 1, sizes))
            elements[access.buffer] = max(elements.get(access.buffer, 0), touched)
        return sum(count * self.slots[buffer].dtype.bytes for buffer, count in elements.items())

    # ---- Its names ----

    @property
    @abstractmethod
    def title(self) -> str:
        """Its kind, for people."""

    def outline(self, sizes: Sizes) -> str:
        """Its extents, for people and for signatures."""
        variables = (*self.variables(), *self.inner_variables())
        return "x".join(str(count_points([variable], sizes)) for variable in variables) or "1"

    @property
    @abstractmethod
    def tag(self) -> str:
        """Its kind, for keys."""

    @abstractmethod
    def _key_parts(self) -> Sequence[Part]:
        """What sets it apart from another of its kind that has the same slots and stores."""

    @cached_property
    def key_text(self) -> str:
        return tagged(self.tag, self.slots, self.stores, self.exact, *self._key_parts())

    def access_pattern(self, sizes: Sizes) -> Part:
        """For signatures: as much of how it reads memory as a good schedule depends on."""
        return *self._reading_pattern(sizes), False  # A row nest has `rows_are_adjacent` in the last place.

    def _reading_pattern(self, sizes: Sizes) -> tuple[Part, Part]:
        """Whether loads are adjacent along the innermost loop, and how long its reductions are."""
        innermost = [variable for variable in self.variables() if variable != 0][-1:]
        offsets = [load.offset for load in self.loads() if self.slots[load.buffer].access is Access.READ]
        strides = [stride_along(offset, axis) for offset in offsets for axis in innermost]
        are_adjacent = {stride is not None and stride[1] in (0, 1) for stride in strides}
        return sorted(are_adjacent), sorted(count_points(node.variables, sizes) for node in self.reductions())


def _is_dot_product(node: sc.Reduction) -> bool:
    is_product = isinstance(node.body, sc.Call) and node.body.name == "multiply"
    return node.combine == "add" and is_product and len(set(node.body.operands)) == 2
