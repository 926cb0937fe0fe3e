"""The loop transformations that the loop-nest and row-nest templates share. Each rewrites a tuple of stores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.problems import Access, Problem, Store, extent_of
from mlcc.targets.cuda.codegen.emitter import Emitter, split_into_lanes
from mlcc.targets.cuda.codegen.widths import index_type, is_wide
from mlcc.targets.cuda.templates.base import Interval

Stores: TypeAlias = tuple[Store, ...]
Axes: TypeAlias = tuple[Index, ...]

WORKING_REGISTERS = 32  # Of a thread, beside those for what it loads.
LARGEST_BODY = 1200  # Operations, after unrolling.

_LARGEST_EXPANSION = 250  # Operations.
_MOST_PINNED = 8
_NEVER = (-1,)  # A mask.


def values_of(stores: Stores) -> list[sc.Scalar]:
    return [store.value for store in stores]


def loads_of(stores: Stores) -> list[sc.Load]:
    return [node for node in sc.walk(*values_of(stores)) if isinstance(node, sc.Load)]


def operation_count(stores: Stores) -> int:
    return sum(1 for _ in sc.walk(*values_of(stores)))


def widest_vector(problem: Problem, axis: Index, stores: Stores) -> int:
    """The lanes in 16 bytes of the narrowest type that is accessed along the axis, but at most 32 of the widest."""
    accesses: list[sc.Load | Store] = [*loads_of(stores), *stores]
    sizes = [problem.slots[access.buffer].dtype.bytes for access in accesses if ix.depends_on(access.offset, axis)]
    return min(16 // min(sizes, default=16), 32 // max(sizes, default=1))


def vector_registers(problem: Problem, accesses: Sequence[sc.Load | Store], axis: Index, width: int) -> int:
    """What the accesses occupy once the axis is vectorised."""
    return sum(_registers(problem, access, width if ix.depends_on(access.offset, axis) else 1) for access in accesses)


def registers_of(problem: Problem, load: sc.Load, lane: Index) -> int:
    return _registers(problem, load, ix.concrete(extent_of(lane)) if load.depends_on(lane) else 1)


def _registers(problem: Problem, access: sc.Load | Store, lanes: int) -> int:
    return math.ceil(problem.slots[access.buffer].dtype.bytes * lanes / 4)


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


# ---- Changing variables ----


def substitute(stores: Stores, bindings: ix.Bindings, mask: sc.Conditions = (), beyond: Axes = ()) -> Stores:
    """Replaces variables. Nothing is stored where `mask` fails, which only the variables `beyond` can make it do.

    A load that depends on none of those is in bounds anyway. It stays unmasked, so that it can be shared.
    """

    def restrict(node: sc.Scalar) -> sc.Scalar:
        if isinstance(node, sc.Load) and node.depends_on(*beyond):
            return sc.load(node.dtype, node.buffer, node.offset, node.mask + mask)
        return node

    def rewrite(store: Store) -> Store:
        value = sc.substitute(store.value, bindings)
        remaining = sc.open_conditions([*(ix.substitute(condition, bindings) for condition in store.mask), *mask])
        return replace(
            store,
            offset=ix.substitute(store.offset, bindings),
            value=sc.transform(value, restrict) if sc.open_conditions(mask) != () else value,
            mask=_NEVER if remaining is None else remaining,
        )

    return tuple(map(rewrite, stores))


def merge_axes(stores: Stores, axes: Axes, name: str) -> tuple[Stores, Index]:
    """One axis in place of several."""
    shape = [extent_of(axis) for axis in axes]
    merged = ix.variable(name, ix.product(shape))
    return substitute(stores, ix.bind(axes, ix.unflatten(merged, shape))), merged


def coalesce(stores: Stores, axes: Axes, stem: str) -> tuple[Stores, Axes]:
    """Merges neighbouring axes wherever no address needs them apart. At least one axis is left."""
    kept: list[Index] = []
    for position, axis in enumerate(axis for axis in axes if axis != 0):
        if kept:
            merged_stores, merged = merge_axes(stores, (kept[-1], axis), f"{stem}{position}")
            if _divisions(merged_stores) <= _divisions(stores):
                stores, kept[-1] = merged_stores, merged
                continue
        kept.append(axis)
    return stores, tuple(kept) or (0,)


def _divisions(stores: Stores) -> int:
    def count(index: Index) -> int:
        atoms = (atom for atoms in ix.terms_of(index) for atom in atoms if isinstance(atom, ix.Binary))
        return sum(1 + count(atom.left) + count(atom.right) for atom in atoms if not ix.is_dim(atom.expression))

    indices = [index for node in sc.walk(*values_of(stores)) for index in node.indices]
    indices += [index for store in stores for index in (store.offset, *store.mask)]
    return sum(map(count, indices))


def vectorise(stores: Stores, axis: Index, width: int) -> tuple[Stores, Index, Index]:
    """Splits the axis into chunks of `width` lanes. Returns the stores and those two variables."""
    chunk, lane, in_bounds = split_into_lanes(axis, width)
    return substitute(stores, ix.bind([axis], [chunk * width + lane]), in_bounds, (lane,)), chunk, lane


def unroll(stores: Stores, step: Index) -> Stores:
    """The stores for each value of `step`, without those that are known not to happen."""
    copies = (substitute(stores, ix.bind([step], [number])) for number in range(ix.concrete(extent_of(step))))
    return tuple(store for copy in copies for store in copy if store.mask != _NEVER)


def expand_windows(stores: Stores, most_taps: int = 27) -> Stores:
    """Writes out short reductions, or the inner loops of longer ones, so that neighbouring windows share loads."""

    def expand(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Reduction):
            return node
        inside = [part for part in sc.walk(node.body) if part.depends_on(*node.variables)]
        if any(isinstance(part, sc.Reduction) for part in inside):
            return node

        most = min(most_taps, _LARGEST_EXPANSION // max(len(inside), 1))
        for first in range(len(node.variables)):
            count = ix.product(node.extents[first:])
            if isinstance(count, int) and count <= most:
                taps = itertools.product(*(range(ix.concrete(extent)) for extent in node.extents[first:]))
                terms = (sc.substitute(node.body, ix.bind(node.variables[first:], tap)) for tap in taps)
                total = functools.reduce(functools.partial(sc.call, node.combine), terms)
                return sc.Reduction(node.dtype, node.combine, node.variables[:first], total) if first else total
        return node

    return tuple(replace(store, value=sc.transform(store.value, expand)) for store in stores)


def digit_ranges(digits: Axes, tiles: Array, per_tile: int) -> dict[Index, Interval]:
    """The values of the digits in each tile, which is `per_tile` consecutive row-major positions."""
    ranges: dict[Index, Interval] = {}
    extents = [ix.concrete(extent_of(digit)) for digit in digits]
    first, last = tiles * per_tile, ((tiles + 1) * per_tile).clip(max=math.prod(extents)) - 1
    for digit, extent in zip(digits[::-1], extents[::-1], strict=True):
        wraps = first // extent != last // extent
        ranges[digit] = np.where(wraps, 0, first % extent), np.where(wraps, extent - 1, last % extent)
        first, last = first // extent, last // extent
    return ranges


# ---- Writing the start of a thread's code ----


def declare_digits(emitter: Emitter, position: Index, variables: Sequence[Index]) -> None:
    """Declares the variables as the digits of a row-major position."""
    digits = ix.unflatten(position, [extent_of(variable) for variable in variables])
    for variable, digit in zip(variables, digits, strict=True):
        if variable != 0:
            value = f"int64_t({emitter.offset(digit)})" if is_wide(variable) else emitter.index(digit)
            emitter.write(f"const {index_type(variable)} {variable} = pinned({value});")


def _needs_only(leaves: Sequence[ix.Atom], known: Axes) -> bool:
    return all(isinstance(leaf, ix.Size) or leaf.expression in known for leaf in leaves)


def independent_loads(stores: Stores, known: Axes) -> Iterator[sc.Load]:
    """The loads whose addresses need only the `known` variables: no data, and no loop's counter."""
    return (load for load in loads_of(stores) if _needs_only(load.leaves, known))


def independent_offsets(stores: Stores, known: Axes) -> list[tuple[int, Index]]:
    """The same for the stores' own addresses."""
    return [(store.buffer, store.offset) for store in stores if _needs_only(ix.leaves(store.offset), known)]


def is_weight(problem: Problem, load: sc.Load) -> bool:
    return problem.slots[load.buffer].access is Access.WEIGHT


def early_loads(problem: Problem, loads: Sequence[sc.Load], lane: Index, registers: int) -> list[sc.Load]:
    """As many of the loads as fit in the registers."""
    used = itertools.accumulate(registers_of(problem, load, lane) for load in loads)
    return [load for load, total in zip(loads, used, strict=True) if total <= registers]


def load_around_wait(emitter: Emitter, loads: Sequence[sc.Load], later: Sequence[tuple[int, Index]]) -> None:
    """Weights load while the previous kernel is still running, and the other loads are all in flight together.

    Their addresses are ready by then, as are the first few of the `later` buffers and offsets.
    """
    weights = [load for load in loads if is_weight(emitter.problem, load)]
    emitter.values(weights)

    inputs = [(load.buffer, load.offset) for load in loads if load not in weights]
    for buffer, offset in (*inputs[:_MOST_PINNED], *later[:_MOST_PINNED]):
        emitter.pin(buffer, offset)

    emitter.write("hooks.wait_inputs();")
    emitter.values(loads)
