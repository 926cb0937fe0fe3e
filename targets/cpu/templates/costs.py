"""The machine that estimates are for, and what its instructions cost.

A build may not depend on the machine that made it, so this is one typical server. `mlcc tune` measures the real one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.fallbacks import without_fallbacks
from mlcc.ir.index import Index
from mlcc.ir.types import DType
from mlcc.problems import Store, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common.emitter import vector_along
from mlcc.targets.cpu.codegen.emitter import has_vector_form, split_skips

CORES = 4
CLOCK_GHZ = 2.8
MULTIPLY_ADDS_PER_CYCLE = 2  # Vectors of them. A core also starts two loads in a cycle.
MULTIPLY_ADD_LATENCY = 4
L2_BYTES = 1 << 20  # Of a core.
L2_BYTES_PER_CYCLE = 32
MEMORY_BYTES_PER_CYCLE = 4  # For a core, from beyond L2.
TRADED_BYTES_PER_CYCLE = 5  # From one core's cache to another's.
CALL_US, HAND_OVER_US = 0.1, 0.8

_VECTOR_CYCLES = {
    "divide": 10, "sqrt": 16, "rsqrt": 26, "exp": 7, "sigmoid": 16, "tanh": 12, "erf": 12,
    "log": 12, "sin": 12, "cos": 12,
}  # fmt: skip
_LIBRARY_CYCLES = 30  # For one element.
_INLINE = {"abs", "sign", "shift_left", "shift_right", "to_bits", "from_bits", "divide", "remainder", "sqrt", "random"}


def time_us(cycles: float, items: float) -> float:
    """Of work that takes one core so many cycles, in this many parts."""
    alone = cycles / (CLOCK_GHZ * 1e3)
    items = max(items, 1)
    return CALL_US + min(alone, HAND_OVER_US + alone * math.ceil(items / CORES) / items)


def overlapped(*cycles: float) -> float:
    """Of resources that work side by side, but never perfectly."""
    return float(sum(part**3 for part in cycles) ** (1 / 3))


def traffic_cycles(count: float) -> float:
    """To move the bytes of a kernel's activations, which stay in L2 if they are few."""
    return count / (L2_BYTES_PER_CYCLE if count <= CORES * L2_BYTES / 2 else 2 * MEMORY_BYTES_PER_CYCLE)


def weight_cycles(count: float, passes: float) -> float:
    """To read a layer's bytes of weights so many times. A small layer is likely to be in a model that stays cached."""
    cached = max(1 - count / (2 * L2_BYTES), 0) ** 2
    return passes * count / (MEMORY_BYTES_PER_CYCLE + cached * 1.5 * L2_BYTES_PER_CYCLE)


def multiply_cycles(rows: int, vectors: int, lanes: int, weight_bytes: int = 4) -> float:
    """For one step of the micro-kernel, with its panel in L2."""
    widening = vectors if weight_bytes < 4 else 0
    arithmetic = max((rows * vectors + widening) / MULTIPLY_ADDS_PER_CYCLE, MULTIPLY_ADD_LATENCY)
    loads = (rows + vectors + 1 + max(rows - 9, 0)) / 2  # Past nine rows, their pointers leave the registers.
    streaming = vectors * lanes * weight_bytes / L2_BYTES_PER_CYCLE
    return float((arithmetic**6 + loads**6 + streaming**6) ** (1 / 6))


def step_cycles(stores: Sequence[Store], lane: Index, sizes: Sizes, free: Sequence[sc.Scalar] = ()) -> float:
    """To make the stores once, for all lanes. The `free` values are there already."""
    lanes = ix.concrete(extent_of(lane))
    total = sum(2 * _access_cycles(store, lane, lanes) for store in stores)
    for node in sc.walk(*(without_fallbacks(store.value) for store in stores)):
        looped = [leaf.expression for leaf in node.leaves if _is_reduced(leaf)]
        total += 0 if node in free else count_points(looped, sizes) * _node_cycles(node, lane, lanes)
    return total


def _is_reduced(leaf: ix.Atom) -> bool:
    """See `sc.reduction` for the names."""
    return isinstance(leaf, ix.Variable) and leaf.name[0] == "r" and leaf.name[1:2].isdigit()


def _node_cycles(node: sc.Scalar, lane: Index, lanes: int) -> float:
    if isinstance(node, sc.Load):
        return _access_cycles(node, lane, lanes)
    if not isinstance(node, sc.Call):
        return 0.5 * bool(node.indices)

    varies = lanes > 1 and any(part.depends_on(lane) or isinstance(part, sc.Argument) for part in sc.walk(node))
    if varies and has_vector_form(node):
        return _VECTOR_CYCLES.get(node.name, 0.5) * max(node.arguments[-1].dtype.bytes / 4, 1)
    is_inline = node.name in _INLINE or (has_vector_form(node) and node.name not in _VECTOR_CYCLES)
    own = _LIBRARY_CYCLES if not is_inline else 4 if node.name in _VECTOR_CYCLES else 0.5
    return (own + 1) * lanes if varies else own


def _access_cycles(access: sc.Load | Store, lane: Index, lanes: int) -> float:
    indices = access.offset, *access.mask
    if not any(ix.depends_on(index, lane) for index in indices):
        return 0.5 + 0.25 * len(access.mask)
    if vector := vector_along(lane, access.offset, split_skips(lane, access.mask)[1], DType.FLOAT32):
        return 0.5 + 0.25 * len(vector.conditions) + len(vector.counts)
    divisions = sum(ix.depends_on(part.expression, lane) for index in indices for part in ix.operations(index))
    return lanes * (1.5 + 2 * divisions + 0.5 * len(access.mask))
