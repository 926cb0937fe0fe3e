"""What a thread of a loop nest or a row nest holds in registers, and how its code starts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.problems import Access, Problem, Store, extent_of
from mlcc.targets.common.loops import Axes, Stores, loads_of
from mlcc.targets.common.widths import index_type, is_wide
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.templates.base import Interval

WORKING_REGISTERS = 32  # Of a thread, beside those for what it loads.
LARGEST_BODY = 1200  # Operations, after unrolling.

_MOST_PINNED = 8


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
