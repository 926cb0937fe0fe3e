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
from mlcc.plan.problems import Problem, Store, extent_of
from mlcc.targets.cuda.emitter import run_along
from mlcc.targets.cuda.templates.nests import Stores, loads_of, registers_of, values_of
from mlcc.targets.gpus import Target

WARP = 32
_SCHEDULERS, _MOST_BLOCKS, _REGISTERS = 4, 32, 65536  # Of one multiprocessor.
_SECTOR, _LINE = 32, 128
_LOOPED_TRIP = 0.1  # The share of a round trip that each load in a serial loop costs: short bodies are unrolled.
_CHEAP = ("add", "subtract", "multiply", "negate", "abs", "maximum", "minimum", "where", "cast", "equal", "less")
_LOGIC = ("less_equal", "bit_and", "bit_or", "bit_xor", "bit_not", "is_nan")
_INSTRUCTIONS = dict.fromkeys((*_CHEAP, *_LOGIC, "unfused_multiply"), 1)
_FUNCTION_INSTRUCTIONS = 8


@dataclass(frozen=True)
class Work:
    """What one warp does."""

    instructions: float = 0
    cache_cycles: float = 0  # Of the L1 cache, which serves one line in each.
    l2_bytes: float = 0
    round_trips: float = 0  # To memory, one after the other.
    stall_cycles: float = 0  # In shuffles and barriers.
    registers: int = 0  # Of a thread, for what it loads.

    def then(self, other: Work, times: float = 1) -> Work:
        return Work(
            self.instructions + other.instructions * times,
            self.cache_cycles + other.cache_cycles * times,
            self.l2_bytes + other.l2_bytes * times,
            self.round_trips + other.round_trips * times,
            self.stall_cycles + other.stall_cycles * times,
            max(self.registers, other.registers),
        )


class Warp:
    """The first warp of a kernel. `threads` has each variable's value in its 32 threads."""

    def __init__(self, problem: Problem, sizes: Sizes, threads: Mapping[Index, Array], lane: Index) -> None:
        self.problem, self.sizes, self.lane = problem, sizes, lane
        self.threads = {atom: values for one, values in threads.items() if (atom := ix.as_atom(one))}

    def work(self, stores: Stores, terms: Stores = (), vectors: Mapping[sc.Scalar, int] | None = None) -> Work:
        """To make the stores and evaluate the terms. A load in `vectors` shares its instruction with that many."""
        instructions = cycles = written = 0.0
        sectors: dict[tuple[int, int], set[int]] = defaultdict(set)
        loads = loads_of(stores + terms)
        accesses: list[sc.Load | Store] = [*loads, *stores]
        for access in accesses:
            is_load = isinstance(access, sc.Load)
            addresses = self._addresses(access)
            repeats = self._repeats(access) if isinstance(access, sc.Load) else 1
            share = repeats / ((vectors or {}).get(access, 1) if isinstance(access, sc.Load) else 1)
            instructions += share * len(addresses) * (2 + len(access.mask))
            cycles += share * len(addresses) * len(set((addresses[0] // _LINE).tolist()))
            if is_load:
                sectors[access.buffer, repeats].update((addresses // _SECTOR).ravel().tolist())
            else:
                written += len(addresses) * len(set((addresses[0] // _SECTOR).tolist()))
        read = sum(repeats * len(touched) for (_, repeats), touched in sectors.items())
        nodes = list(sc.walk(*values_of(stores + terms)))
        instructions += sum(self._instructions(node) * self._repeats(node) for node in nodes)
        instructions += len(stores + terms) * ix.concrete(extent_of(self.lane))
        trips = 1 + any(sc.lookups_in(load) for load in loads)
        looped = [repeats for repeats in map(self._repeats, loads) if repeats > 1]
        trips_in_loops = min(_LOOPED_TRIP * len(looped), 1) * (max(looped, default=1) - 1)
        registers = sum(registers_of(self.problem, load, self.lane) for load in loads)
        return Work(instructions, cycles, (read + written) * _SECTOR, trips + trips_in_loops, 0, registers)

    def _repeats(self, node: sc.Scalar) -> int:
        """How often the serial loops around the node evaluate it."""
        loops = (one for one in node.leaves if isinstance(one, ix.Variable) and one not in self.threads)
        return math.prod(ix.concrete(one.extent, self.sizes) for one in loops if one.expression != self.lane)

    def _instructions(self, node: sc.Scalar) -> float:
        lanes = ix.concrete(extent_of(self.lane)) if node.depends_on(self.lane) else 1
        if isinstance(node, sc.Call):
            return lanes * _INSTRUCTIONS.get(node.name, _FUNCTION_INSTRUCTIONS)
        converts = isinstance(node, sc.Load) and self.problem.slots[node.buffer].dtype.is_half
        divisions = {
            atom
            for index in node.indices
            for atoms in ix.terms_of(index)
            for atom in atoms
            if isinstance(atom, ix.Binary) and ix.depends_on(atom.expression, self.lane)
        }
        return lanes * (converts + 4 * len(divisions))

    def _addresses(self, access: sc.Load | Store) -> Array:
        """In bytes: a row for each instruction that the access takes, and a column for each thread."""
        dtype = self.problem.slots[access.buffer].dtype
        run = run_along(self.lane, access.offset, access.mask, dtype)
        varies = any(ix.depends_on(one, self.lane) for one in (access.offset, *access.mask))
        lanes = np.arange(0, ix.concrete(extent_of(self.lane)) if varies else 1, run.aligned if run else 1)
        values = {**self.threads, **dict.fromkeys(ix.leaves(self.lane), lanes[:, None])}
        unknown = [one for one in ix.leaves(access.offset) if not isinstance(one, ix.Size) and one not in values]
        offset = ix.substitute(access.offset, {one.expression: 0 for one in unknown})
        named: dict[Index, Array] = {atom.expression: value for atom, value in values.items()}
        return np.broadcast_to(Evaluator(self.sizes, named).index(offset) * dtype.bytes, (len(lanes), WARP))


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
        variables = [one for one in ix.leaves(access.offset) if isinstance(one, ix.Variable)]
        count = math.prod(ix.concrete(one.extent, sizes) for one in variables)
        reach = ix.concrete(ix.span(access.offset)[1], sizes) + 1
        touched[access.buffer] = max(touched[access.buffer], min(count, reach))
    return sum(count * problem.slots[buffer].dtype.bytes for buffer, count in touched.items())


@dataclass(frozen=True)
class Rates:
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
    work: Work, blocks: int, threads: int, footprint_bytes: int, target: Target, rates: Rates = Rates()
) -> float:
    """What a launch of such warps adds to a chain of dependent launches."""
    cycles_per_us = target.clock_ghz * 1000
    in_l2 = footprint_bytes < target.l2_bytes / 2
    trips_us = work.round_trips * (rates.l2_trip_us if in_l2 else rates.memory_trip_us)
    chain_us = (
        trips_us + (work.instructions * rates.cycles_alone + work.stall_cycles * rates.stall_share) / cycles_per_us
    )

    own_blocks = -(-blocks // target.multiprocessors)  # Of the busiest multiprocessor.
    warps = own_blocks * threads / WARP
    most_threads = min(target.threads_per_multiprocessor, _REGISTERS // min(24 + work.registers * 3 // 2, 255))
    waves = own_blocks / max(min(most_threads // threads, _MOST_BLOCKS), 1)
    busy_us = [
        max(warps / _SCHEDULERS - 1, 0) * work.instructions * rates.issue_cycles / cycles_per_us,
        warps * work.cache_cycles * rates.line_cycles / cycles_per_us,
        warps * work.l2_bytes / rates.l2_bytes_per_cycle / cycles_per_us,
        0 if in_l2 else footprint_bytes / target.memory_gb_per_s / 1000,
        max(waves - 1, 0) * chain_us,
        own_blocks * rates.block_start_us,
    ]
    # Resources overlap, but not perfectly: the second busiest still shows.
    start_us = min(warps, most_threads / WARP) * rates.warp_start_us
    return rates.launch_us + start_us + chain_us + math.hypot(*busy_us) / 2 + max(busy_us) / 2
