"""A persistent recurrent layer: one launch runs all steps, with the weights on chip. See recurrence/persistent.cuh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.problems import Access, RecurrenceProblem, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import index_method
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.recurrence.cell import cell_definition, loads_in, weights_method
from mlcc.targets.gpus import KIB, Target
from mlcc.targets.template import Knobs

_KNOBS = ("split_n", "team", "rows", "held")
_WIDTH = 4  # Elements of the depth in a chunk.
_MOST_THREADS = 1024
_SPARE_SHARED_BYTES = KIB  # Leaves a megakernel room for its mailbox.
_SHARED_BYTES_PER_CYCLE = 128
_DEPENDENT_CYCLES = 3  # For each instruction of a cell, most of which wait for the one before.
_STREAMED_AT_ONCE = 2  # Chunks.


class RecurrenceTiling:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: RecurrenceProblem, knobs: Knobs, target: Target) -> None:
        self.problem = problem
        self.split_n, self.team, self.rows, self.held = (int(knobs[name]) for name in _KNOBS)
        self.gates, self.units = problem.op.cell.gates, count_points([problem.unit])
        self.value_bytes = problem.weight_dtype.arithmetic.bytes

        # A block has whole warps, and whole chunks of the vector.
        granule = max(occupancy.WARP // self.team, _WIDTH)
        self.block_units = math.ceil(self.units / self.split_n / granule) * granule
        self.threads = self.block_units * self.team
        clusters = ix.ceil_divide(extent_of(problem.row), self.rows) * len(problem.op.backward)
        self.blocks = clusters * self.split_n

        self.chunks = math.ceil(self.units / (self.team * _WIDTH))  # Of a thread, in each gate.
        self.chunk_bytes = self.threads * self.gates * _WIDTH * problem.weight_dtype.bytes  # Of a block, in all gates.
        exchange_bytes = 2 * self.rows * self.split_n * self.block_units * self.value_bytes + 16
        cache_bytes = target.shared_bytes_per_block - _SPARE_SHARED_BYTES - exchange_bytes
        self.cached = min(self.chunks - self.held, max(cache_bytes, 0) // self.chunk_bytes)
        self.streamed = self.chunks - self.held - self.cached
        self.shared_bytes = exchange_bytes + self.cached * self.chunk_bytes

    @property
    def chunk_registers(self) -> int:
        return self.gates * _WIDTH * self.value_bytes // 4

    @property
    def registers(self) -> int:
        values = self.rows * (self.gates + 2 * _WIDTH) + 2 * len(self.problem.terms)
        return 32 + values * self.value_bytes // 4 + (self.held + 1) * self.chunk_registers

    def is_useful(self, target: Target) -> bool:
        """Whether it fits, and gives every block some units and every member some of the depth."""
        has_work = (self.split_n - 1) * self.block_units < self.units and (self.team - 1) * _WIDTH < 2 * self.units
        fits = self.threads <= _MOST_THREADS and self.shared_bytes <= target.shared_bytes_per_block
        return fits and has_work and self.rows <= self.team


class PersistentRecurrence(CudaTemplate[RecurrenceProblem]):
    """Knobs: `split_n`, the blocks of a cluster that divide the hidden units; the `team` of lanes that sums for one
    unit; the `rows` of a cluster; and how many chunks of its weights a thread has `held` in registers.
    """

    name = "recurrence"
    solves = RecurrenceProblem

    def candidates(self, problem: RecurrenceProblem, sizes: Sizes) -> Iterator[Knobs]:
        splits = (1, 2, 4, 8) if self.target.has_clusters else (1,)
        row_counts = [count for count in (1, 2, 4, 8) if count == 1 or count < 2 * ix.upper(extent_of(problem.row))]
        for values in itertools.product(splits, (1, 2, 4, 8, 16), row_counts, [0]):
            knobs: Knobs = dict(zip(_KNOBS, values, strict=True))
            tiling = RecurrenceTiling(problem, knobs, self.target)
            if not tiling.is_useful(self.target):
                continue

            spare = occupancy.register_limit(tiling.threads) - tiling.registers
            if spare >= 0 or tiling.rows == 1:  # With one row, a kernel that spills may be the only one.
                most_held = min(max(spare, 0) // tiling.chunk_registers, tiling.chunks)
                yield from ({**knobs, "held": held} for held in sorted({0, most_held // 2, most_held}))

    def estimate(self, problem: RecurrenceProblem, knobs: Knobs, sizes: Sizes) -> float:
        tiling = RecurrenceTiling(problem, knobs, self.target)
        steps = count_points([problem.time], sizes)
        filling_cycles = (tiling.held + tiling.cached) * tiling.chunk_bytes / costs.L2_BYTES_PER_CYCLE
        busy_cycles = filling_cycles + steps * _busy_cycles(tiling)
        waiting_cycles = 2 * costs.MEMORY_LATENCY_CYCLES + steps * _waiting_cycles(tiling)

        blocks = max(ix.concrete(tiling.blocks, sizes), 1)
        places = math.ceil(blocks / costs.CLUSTERED_SHARE) if tiling.split_n > 1 else blocks
        resident = occupancy.resident_blocks(self.target, tiling.threads, tiling.registers, tiling.shared_bytes)
        return costs.LAUNCH_US + costs.grid_us(self.target, places, resident, busy_cycles, waiting_cycles)

    def generate(self, problem: RecurrenceProblem, knobs: Knobs) -> CudaKernel:
        tiling = RecurrenceTiling(problem, knobs, self.target)
        kernel = "using Kernel = recurrence::Persistent<Config, Cell>;"
        return CudaKernel(
            problem=problem,
            header="recurrence/persistent.cuh",
            definitions=[_config(tiling), cell_definition(problem), kernel],
            blocks=tiling.blocks,
            threads=tiling.threads,
            shared_bytes=tiling.shared_bytes,
            cluster=tiling.split_n,
            registers=tiling.registers,
        )


def _cell_instructions(problem: RecurrenceProblem) -> int:
    calls = (node for node in sc.walk(*problem.op.cell.expressions) if isinstance(node, sc.Call))
    return sum(costs.nest_instructions(call.name) for call in calls)


def _busy_cycles(tiling: RecurrenceTiling) -> float:
    """What one step takes of a multiprocessor's schedulers, shared memory and path to L2."""
    problem, warps = tiling.problem, tiling.threads // occupancy.WARP
    vector_loads = tiling.chunks * tiling.rows * len(problem.op.cell.stages)
    multiply_adds = tiling.chunks * tiling.gates * _WIDTH * tiling.rows * tiling.value_bytes // 4
    conversions = _WIDTH if problem.weight_dtype.is_half else 0
    weight_loads = (tiling.chunks - tiling.held) * tiling.gates * (1 + conversions)
    shuffles = tiling.gates * (tiling.rows - 1 + math.log2(tiling.team / tiling.rows))
    instructions = multiply_adds + vector_loads + weight_loads + 3 * shuffles + _cell_instructions(problem) + 40

    issue_cycles = max(math.ceil(warps / occupancy.SCHEDULERS), 1.5) * instructions
    shared_cycles = tiling.cached * tiling.chunk_bytes / _SHARED_BYTES_PER_CYCLE + 2 * warps * (vector_loads + shuffles)
    # A team reads adjacent chunks, and a narrow one uses only part of each 32-byte sector.
    sector_share = min(tiling.team * _WIDTH * problem.weight_dtype.bytes / 32, 1)
    streaming_cycles = tiling.streamed * tiling.chunk_bytes / sector_share / costs.L2_BYTES_PER_CYCLE
    return costs.overlapped(issue_cycles, shared_cycles, streaming_cycles)


def _waiting_cycles(tiling: RecurrenceTiling) -> float:
    """The latencies on one step's critical path."""
    exchange_cycles = costs.CLUSTER_BARRIER_CYCLES if tiling.split_n > 1 else costs.BARRIER_CYCLES
    stage_cycles = exchange_cycles + (1 + math.log2(tiling.team)) * costs.SHUFFLE_CYCLES
    stage_cycles += math.ceil(tiling.streamed / _STREAMED_AT_ONCE) * costs.MEMORY_LATENCY_CYCLES
    return len(tiling.problem.op.cell.stages) * stage_cycles + _DEPENDENT_CYCLES * _cell_instructions(tiling.problem)


def _config(tiling: RecurrenceTiling) -> str:
    problem, cell = tiling.problem, tiling.problem.op.cell
    weight_slots = (problem.slots[load.buffer] for load in loads_in([problem.weight]))
    settings = {
        "THREADS": tiling.threads,
        "SPLIT_N": tiling.split_n,
        "TEAM": tiling.team,
        "ROWS": tiling.rows,
        "WIDTH": _WIDTH,
        "CHUNKS": tiling.chunks,
        "HELD": tiling.held,
        "CACHED": tiling.cached,
        "SHARED_BYTES": tiling.shared_bytes,
        "UNITS": tiling.units,
        "GATES": cell.gates,
        "STAGES": len(cell.stages),
        "STATES": cell.states,
        "DIRECTIONS": len(problem.op.backward),
        "BACKWARD": sum(backward << direction for direction, backward in enumerate(problem.op.backward)),
        "CONSTANT_WEIGHTS": all(slot.access is Access.WEIGHT for slot in weight_slots),
    }
    stage_gates = source.braced([0, *(stage.end_gate for stage in cell.stages)])
    members = [
        *source.constants(settings),
        f"static constexpr int STAGE_GATES[] = {stage_gates};",
        f"using Value = {source.C_TYPES[problem.weight_dtype.arithmetic]};",
        f"using Weight = {source.C_TYPES[problem.weight_dtype]};",
        index_method(problem, "rows", extent_of(problem.row)),
        index_method(problem, "steps", extent_of(problem.time)),
        weights_method(problem, tiling.chunks * tiling.team, _WIDTH),
    ]
    return source.struct("Config", members)


TEMPLATES = (PersistentRecurrence,)
