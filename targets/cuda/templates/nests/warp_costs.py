"""A physical model of the time that a loop nest or a row nest takes.

It counts one thread's instructions, and follows the addresses of the first warp to see what it asks of the caches.
The kernel then takes one thread's chain of latencies, plus the time of the busiest resource.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.problems import Problem, Store, extent_of
from mlcc.targets.common.emitter import vector_along
from mlcc.targets.common.loops import Stores, loads_of, values_of
from mlcc.targets.cuda.templates import costs
from mlcc.targets.cuda.templates.nests.per_thread import registers_of
from mlcc.targets.cuda.templates.occupancy import REGISTER_FILE, SCHEDULERS, WARP
from mlcc.targets.gpus import Target

_MOST_BLOCKS = 32  # On one multiprocessor.
_SECTOR, _LINE = 32, 128
PROBING_TRIP = 0.5  # That of each step of a search, in which neighbours mostly probe the same lines.
_LOOPED_TRIP = 0.1  # The share of a round trip that each load in a serial loop costs: short bodies are unrolled.


@dataclass(frozen=True)
class WarpWork:
    """What one warp does."""

    instructions: float = 0
    cache_cycles: float = 0  # Of the L1 cache, which serves one line in each.
    l2_bytes: float = 0
    round_trips: float = 0  # To memory, one after the other.
    stall_cycles: float = 0  # In shuffles and barriers.
    registers: int = 0  # Of a thread, for what it loads.

    def then(self, other: WarpWork, times: float = 1) -> WarpWork:
        return WarpWork(
            self.instructions + other.instructions * times,
            self.cache_cycles + other.cache_cycles * times,
            self.l2_bytes + other.l2_bytes * times,
            self.round_trips + other.round_trips * times,
            self.stall_cycles + other.stall_cycles * times,
            max(self.registers, other.registers),
        )


class FirstWarp:
    """The first warp of a kernel. `threads` has each variable's value in its 32 threads."""

    def __init__(self, problem: Problem, sizes: Sizes, threads: Mapping[Index, Array], lane: Index) -> None:
        self.problem, self.sizes, self.lane = problem, sizes, lane
        self.threads = {atom: values for variable, values in threads.items() if (atom := ix.as_atom(variable))}

    def work(self, stores: Stores, terms: Stores = (), vectors: Mapping[sc.Scalar, int] | None = None) -> WarpWork:
        """To make the stores and evaluate the terms. A load in `vectors` shares its instruction with that many."""
        instructions = cache_cycles = 0.0
        loads = loads_of(stores + terms)

        read: dict[tuple[int, int], set[int]] = defaultdict(set)  # Sectors, by buffer and repeats.
        for load in loads:
            addresses, repeats = self._addresses(load), self._repeats(load)
            issued = repeats / (vectors or {}).get(load, 1) * len(addresses)
            instructions += issued * (2 + len(load.mask))
            cache_cycles += issued * _distinct(addresses[0] // _LINE)
            read[load.buffer, repeats].update((addresses // _SECTOR).ravel().tolist())
        sectors = sum(repeats * len(touched) for (_, repeats), touched in read.items())

        for store in stores:
            addresses = self._addresses(store)
            instructions += len(addresses) * (2 + len(store.mask))
            cache_cycles += len(addresses) * _distinct(addresses[0] // _LINE)
            sectors += len(addresses) * _distinct(addresses[0] // _SECTOR)

        nodes = sc.walk(*values_of(stores + terms))
        instructions += sum(self._instructions(node) * self._repeats(node) for node in nodes)
        instructions += len(stores + terms) * ix.concrete(extent_of(self.lane))
        registers = sum(registers_of(self.problem, load, self.lane) for load in loads)
        return WarpWork(instructions, cache_cycles, sectors * _SECTOR, self._round_trips(loads), 0, registers)

    def _round_trips(self, loads: Sequence[sc.Load]) -> float:
        """One, more if addresses are themselves loaded, and a share of one for each pass of a serial loop."""
        depths: dict[sc.Scalar, int] = {}
        for node in sc.walk(*loads):
            looked_up = (depths[atom.value] + 1 for atom in sc.lookups_in(node))
            depths[node] = max([0, *looked_up, *(depths[operand] for operand in node.operands)])
        deepest = max(depths.values(), default=0)
        trips = 1 + min(deepest, 1) + PROBING_TRIP * max(deepest - 1, 0)
        looped = [repeats for repeats in map(self._repeats, loads) if repeats > 1]
        return trips + min(_LOOPED_TRIP * len(looped), 1) * (max(looped, default=1) - 1)

    def _repeats(self, node: sc.Scalar) -> int:
        """How often the serial loops around the node evaluate it."""
        loops = (leaf for leaf in node.leaves if isinstance(leaf, ix.Variable) and leaf not in self.threads)
        return math.prod(ix.concrete(loop.extent, self.sizes) for loop in loops if loop.expression != self.lane)

    def _instructions(self, node: sc.Scalar) -> float:
        lanes = ix.concrete(extent_of(self.lane)) if node.depends_on(self.lane) else 1
        if isinstance(node, sc.Call):
            return lanes * costs.nest_instructions(node.name)

        converts = isinstance(node, sc.Load) and self.problem.slots[node.buffer].dtype.is_half
        atoms = {atom for index in node.indices for term in ix.terms_of(index) for atom in term}
        divisions = sum(isinstance(atom, ix.Binary) and ix.depends_on(atom.expression, self.lane) for atom in atoms)
        return lanes * (4 * divisions + (1 if converts else 0))

    def _addresses(self, access: sc.Load | Store) -> Array:
        """In bytes: a row for each instruction that the access takes, and a column for each thread."""
        dtype = self.problem.slots[access.buffer].dtype
        vector = vector_along(self.lane, access.offset, access.mask, dtype)
        varies = any(ix.depends_on(index, self.lane) for index in (access.offset, *access.mask))
        lanes = np.arange(0, ix.concrete(extent_of(self.lane)) if varies else 1, vector.aligned if vector else 1)

        values = {**self.threads, **dict.fromkeys(ix.leaves(self.lane), lanes[:, None])}
        unknown = [leaf for leaf in ix.leaves(access.offset) if not isinstance(leaf, ix.Size) and leaf not in values]
        offset = ix.substitute(access.offset, {leaf.expression: 0 for leaf in unknown})
        named: dict[Index, Array] = {atom.expression: value for atom, value in values.items()}
        return np.broadcast_to(Evaluator(self.sizes, named).index(offset) * dtype.bytes, (len(lanes), WARP))


def _distinct(values: Array) -> int:
    return len(set(values.tolist()))


def digits_of(positions: Array, variables: Sequence[Index], sizes: Sizes) -> dict[Index, Array]:
    """Each variable's value at the row-major positions."""
    digits = {}
    for variable in reversed(variables):
        positions, digits[variable] = np.divmod(positions, max(ix.concrete(extent_of(variable), sizes), 1))
    return digits


def footprint(problem: Problem, sizes: Sizes) -> int:
    """About how many distinct bytes the problem reads and writes."""
    touched: dict[int, int] = defaultdict(int)
    accesses: list[sc.Load | Store] = [*loads_of(problem.stores), *problem.stores]
    for access in accesses:
        variables = [leaf for leaf in ix.leaves(access.offset) if isinstance(leaf, ix.Variable)]
        count = math.prod(ix.concrete(variable.extent, sizes) for variable in variables)
        reach = ix.concrete(ix.span(access.offset)[1], sizes) + 1
        touched[access.buffer] = max(touched[access.buffer], min(count, reach))
    return sum(count * problem.slots[buffer].dtype.bytes for buffer, count in touched.items())


@dataclass(frozen=True)
class NestRates:
    """Fitted to measurements by benchmarks/fit_estimates.py."""

    launch_us: float = 0.37
    l2_trip_us: float = 0.248
    memory_trip_us: float = 0.3
    block_start_us: float = 0.124  # These two are on one multiprocessor.
    warp_start_us: float = 0.0038
    cycles_alone: float = 0.747  # For each instruction of a warp that has its scheduler to itself.
    issue_cycles: float = 0.459
    line_cycles: float = 1.17
    stall_share: float = 0.529
    l2_bytes_per_cycle: float = 110  # To one multiprocessor.


def time_us(
    work: WarpWork,
    blocks: int,
    threads: int,
    footprint_bytes: int,
    target: Target,
    rates: NestRates = NestRates(),
    *,
    resident: int = _MOST_BLOCKS,
) -> float:
    """What a launch of such warps adds to a chain of dependent launches."""
    cycles_per_us = target.cycles_per_us
    in_l2 = footprint_bytes < target.l2_bytes / 2
    trips_us = work.round_trips * (rates.l2_trip_us if in_l2 else rates.memory_trip_us)
    chain_cycles = work.instructions * rates.cycles_alone + work.stall_cycles * rates.stall_share
    chain_us = trips_us + chain_cycles / cycles_per_us

    own_blocks = -(-blocks // target.multiprocessors)  # Of the busiest multiprocessor.
    warps = own_blocks * threads / WARP
    most_threads = min(target.threads_per_multiprocessor, REGISTER_FILE // min(24 + work.registers * 3 // 2, 255))
    waves = own_blocks / max(min(most_threads // threads, resident), 1)

    busy_us = [
        max(warps / SCHEDULERS - 1, 0) * work.instructions * rates.issue_cycles / cycles_per_us,
        warps * work.cache_cycles * rates.line_cycles / cycles_per_us,
        warps * work.l2_bytes / rates.l2_bytes_per_cycle / cycles_per_us,
        0 if in_l2 else footprint_bytes / target.memory_gb_per_s / 1000,
        max(waves - 1, 0) * chain_us,
        own_blocks * rates.block_start_us,
    ]
    start_us = min(warps, most_threads / WARP) * rates.warp_start_us

    # Resources overlap, but not perfectly: the second busiest still shows.
    return rates.launch_us + start_us + chain_us + math.hypot(*busy_us) / 2 + max(busy_us) / 2
