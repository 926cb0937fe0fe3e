"""What the two flash attention templates share: how a problem is cut into tiles, and the time and code that follow."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.types import Array
from mlcc.problems import AttentionProblem, extent_of
from mlcc.targets.common.score import Score, analyse_score
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import index_method
from mlcc.targets.cuda.codegen.epilogue import EpilogueCode
from mlcc.targets.cuda.kernel import CudaKernel, TensorMap
from mlcc.targets.cuda.templates import occupancy
from mlcc.targets.cuda.templates.attention.score_source import score_definition
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.template import Knobs

_MOST_CANDIDATES = 10
_SMALL_PARTS_BYTES = 512  # Barriers, flags and padding.

# For an H100 with dependent launches. Only their sums are fitted to timings, of head size 64 in float16.
_LAUNCH_US = 1.15  # The launch, the latency of the first copies, and the stores.
_COPY_LATENCY_US = 0.6
_NEXT_WAVE_US = 0.9  # The copies and the stores, for a block that had to wait for its turn.
_MERGE_US = 0.15
_CROWDING_US = 0.5  # For leaving the next kernel no shared memory to start in.
_SHARED_SCHEDULER = 0.45  # The fraction by which a warp slows down for each other one on its scheduler.
_L2_BYTES_PER_CYCLE = 30  # For each multiprocessor, when all are busy.
_PORT_BYTES_PER_CYCLE = 60  # Into one multiprocessor.


@dataclass(frozen=True)
class FlashTiling:
    """A problem under one setting of the knobs. `mlcc/attention/tile.cuh` explains the terms."""

    problem: AttentionProblem
    tile_m: int  # Queries.
    tile_n: int  # Keys in a step.
    depth_groups: int
    stages: int  # Of each depth group.
    depth: int  # The two head sizes, padded as the mainloop needs.
    columns: int

    @property
    def score(self) -> Score:
        return analyse_score(self.problem)

    @property
    def threads(self) -> int:
        return 2 * self.tile_m * self.depth_groups

    @property
    def blocks(self) -> ix.Dim:
        return extent_of(self.problem.batch) * ix.ceil_divide(extent_of(self.problem.query), self.tile_m)

    @property
    def most_steps(self) -> int:
        return most_steps(self.problem, self.tile_n, self.depth_groups)

    @property
    def skips(self) -> bool:
        return self.score.can_skip and ix.upper(extent_of(self.problem.key)) > self.tile_n

    @property
    def revisits(self) -> bool:
        return self.skips and self.score.must_check_rows

    @property
    def scoring_registers(self) -> int:
        """Those that a thread needs for the score's terms, and for evaluating it."""
        score, slots = self.score, self.problem.slots
        loads = (node for node in score.pair_terms if isinstance(node, sc.Load))
        per_pair = sum(max(2, slots[node.buffer].dtype.bytes // 2) for node in loads)
        per_row = sum(-(-node.dtype.bytes // 4) for node in (*score.query_terms, *score.key_loads))
        for_band = 8 if score.lowest is not None and score.highest is not None else 0
        return per_pair * self.tile_n // 4 + 4 * per_row + for_band + min(4 * len(score.remainder), 48)

    def visited_blocks(self, sizes: Sizes) -> list[int]:
        """How many blocks of keys each tile of queries visits."""
        score = self.score
        queries, keys = sequence_lengths(self.problem, sizes)

        def edge(bound: ix.Index | None, unbounded: int) -> int:
            if bound is None or not self.skips:
                return unbounded
            return ix.concrete(ix.substitute(bound, ix.bind([score.batch], [0])), sizes)

        lowest, highest = edge(score.lowest, -queries), edge(score.highest, keys)
        counts = []
        for first_query in range(0, max(queries, 1), self.tile_m):
            first_key, end_key = max(first_query + lowest, 0), min(first_query + self.tile_m + highest, keys)
            counts.append(max(0, math.ceil(end_key / self.tile_n) - first_key // self.tile_n))
        return counts


def most_steps(problem: AttentionProblem, tile_n: int, depth_groups: int) -> int:
    """The most blocks of keys that a depth group can get."""
    return max(1, math.ceil(ix.upper(extent_of(problem.key)) / (tile_n * depth_groups)))


def sequence_lengths(problem: AttentionProblem, sizes: Sizes) -> tuple[int, int]:
    """The queries and the keys."""
    return ix.concrete(extent_of(problem.query), sizes), ix.concrete(extent_of(problem.key), sizes)


def head_sizes(problem: AttentionProblem) -> tuple[int, int]:
    return ix.upper(extent_of(problem.depth)), ix.upper(extent_of(problem.column))


class FlashAttention(CudaTemplate[AttentionProblem]):
    """`mlcc/attention/flash.cuh` with one of its mainloops."""

    solves = AttentionProblem
    former_knobs = MappingProxyType({"queries": "tile_m", "keys": "tile_n", "teams": "depth_groups"})
    mainloop: ClassVar[str]

    @abstractmethod
    def settings(self, problem: AttentionProblem, sizes: Sizes) -> Iterator[Knobs]:
        """The knobs to choose from, whether or not they fit on a multiprocessor."""

    @abstractmethod
    def tiling(self, problem: AttentionProblem, knobs: Knobs) -> FlashTiling: ...

    @abstractmethod
    def matrix_bytes(self, tiling: FlashTiling) -> int:
        """The shared memory that the mainloop's matrices take."""

    @abstractmethod
    def registers(self, tiling: FlashTiling) -> int:
        """Enough for a thread not to spill."""

    @abstractmethod
    def step_cycles(self, tiling: FlashTiling) -> float:
        """The time for one block of keys with a plain score, when a warp has its scheduler to itself."""

    @abstractmethod
    def addressing(self, tiling: FlashTiling) -> tuple[Sequence[str], tuple[TensorMap, ...]]:
        """The members of `Config`, and the tensor maps, by which the mainloop finds its matrices."""

    def shared_bytes(self, tiling: FlashTiling) -> int:
        sizes = [node.dtype.bytes for node in tiling.score.key_terms]
        key_terms = 2 * tiling.depth_groups * tiling.tile_n * len(sizes) * max([4, *sizes])
        exchanged = (tiling.depth_groups - 1) * 2 * tiling.tile_m * (tiling.columns // 2 + 4) * 4
        return max(self.matrix_bytes(tiling), exchanged) + key_terms + _SMALL_PARTS_BYTES

    def resident(self, tiling: FlashTiling) -> int:
        """How many blocks fit on a multiprocessor."""
        registers = min(self.registers(tiling), occupancy.MOST_REGISTERS)
        by_registers = occupancy.blocks_by_registers(tiling.threads, registers)
        by_memory = occupancy.blocks_by_shared_memory(self.target, self.shared_bytes(tiling))
        return min(by_registers, by_memory, 512 // tiling.threads, 8)

    def fitting(self, problem: AttentionProblem, sizes: Sizes) -> list[Knobs]:
        """The settings within the target's limits."""
        return [knobs for knobs in self.settings(problem, sizes) if self._fits(self.tiling(problem, knobs))]

    def _fits(self, tiling: FlashTiling) -> bool:
        return self.registers(tiling) <= occupancy.MOST_REGISTERS and self.resident(tiling) > 0

    def candidates(self, problem: AttentionProblem, sizes: Sizes) -> list[Knobs]:
        fitting = self.fitting(problem, sizes) if problem.layouts else []
        return sorted(fitting, key=lambda knobs: self.estimate(problem, knobs, sizes))[:_MOST_CANDIDATES]

    def estimate(self, problem: AttentionProblem, knobs: Knobs, sizes: Sizes) -> float:
        tiling, target = self.tiling(problem, knobs), self.target
        visited = tiling.visited_blocks(sizes)
        blocks_each = max(ix.concrete(tiling.blocks, sizes), 1) / target.multiprocessors
        compute_us = self._compute_us(tiling, visited, blocks_each)

        rows = tiling.tile_m + tiling.tile_n * sum(visited) / len(visited)
        block_bytes = rows * sum(head_sizes(problem)) * problem.format.dtype.bytes
        copy_us = blocks_each * block_bytes / (_L2_BYTES_PER_CYCLE * target.cycles_per_us)

        first_bytes = (tiling.tile_m + tiling.depth_groups * tiling.tile_n) * tiling.depth * problem.format.dtype.bytes
        start_us = _LAUNCH_US + first_bytes / (_PORT_BYTES_PER_CYCLE * target.cycles_per_us)
        crowds = target.has_dependent_launch and occupancy.crowds_next_kernel(target, self.shared_bytes(tiling))

        # Copying and computing overlap, but never completely.
        return start_us + math.hypot(compute_us, copy_us) + (_CROWDING_US if crowds else 0)

    def _compute_us(self, tiling: FlashTiling, visited: Sequence[int], blocks_each: float) -> float:
        """The mainloops of the `blocks_each` blocks that a multiprocessor gets."""
        steps = [math.ceil(count / tiling.depth_groups) for count in visited]
        together = min(max(blocks_each, 1), self.resident(tiling))
        waves = max(1, (math.ceil(blocks_each) if blocks_each < 4 else blocks_each) / math.ceil(together))
        warps_per_scheduler = max(1, together * tiling.threads / 128)

        scoring_cycles = tiling.tile_n * (len(tiling.score.remainder) / 2 + 2 * len(tiling.score.pair_terms))
        step_us = (self.step_cycles(tiling) + scoring_cycles) / self.target.cycles_per_us
        step_us *= 1 + _SHARED_SCHEDULER * (warps_per_scheduler - 1)
        if max(steps) > tiling.stages > 1:  # A refill has so many steps to arrive in, and some take longer than most.
            refill_us = _COPY_LATENCY_US / (tiling.stages - 1)
            step_us = max(step_us, refill_us) + refill_us / 20

        serial_steps = max(max(steps), waves * sum(steps) / len(steps))
        return step_us * serial_steps + (waves - 1) * _NEXT_WAVE_US + waves * (tiling.depth_groups - 1) * _MERGE_US

    def generate(self, problem: AttentionProblem, knobs: Knobs) -> CudaKernel:
        tiling = self.tiling(problem, knobs)
        members, maps = self.addressing(tiling)
        mainloop = f"attention::{self.mainloop.title()}Mainloop<Config, Score>"
        definitions = [
            source.struct("Config", [*self._config(tiling), *members]),
            score_definition(problem, tiling.score),
            EpilogueCode(problem, 8).definition(),
            f"using Kernel = attention::FlashAttention<Config, Score, Epilogue, {mainloop}>;",
        ]
        return CudaKernel(
            problem=problem,
            header=f"attention/flash_{self.mainloop}.cuh",
            definitions=definitions,
            blocks=tiling.blocks,
            threads=tiling.threads,
            resident=max(1, self.resident(tiling)),
            shared_bytes=self.shared_bytes(tiling),
            maps=maps,
            registers=self.registers(tiling),
        )

    def coverage(self, problem: AttentionProblem, knobs: Knobs, tiles: Array) -> Coverage:
        tiling, batches = self.tiling(problem, knobs), ix.concrete(extent_of(problem.batch))
        query_tiles = ix.concrete(tiling.blocks) // batches
        if tiling.skips:  # The order is that of `Tile`.
            batch, row = tiles % batches, query_tiles - 1 - tiles // batches
        else:
            batch, row = tiles // query_tiles, tiles % query_tiles
        return Coverage.of_pieces((problem.batch, batch, 1), (problem.query, row, tiling.tile_m))

    def _config(self, tiling: FlashTiling) -> list[str]:
        problem = tiling.problem
        head, value_head = head_sizes(problem)
        constants = {
            "TILE_M": tiling.tile_m,
            "TILE_N": tiling.tile_n,
            "DEPTH_GROUPS": tiling.depth_groups,
            "STAGES": tiling.stages,
            "MOST_STEPS": tiling.most_steps,
            "HEAD": head,
            "DEPTH": tiling.depth,
            "CHUNKS": value_head // 8,
            "COLUMNS": tiling.columns,
            "SHARED_BYTES": self.shared_bytes(tiling),
            "WHOLE_BLOCKS": ix.divides(tiling.tile_n, extent_of(problem.key)),
            "SKIPS": tiling.skips,
            "REVISITS": tiling.revisits,
            "ZERO_NAN_WEIGHTS": problem.zero_nan_weights,
        }
        extents = {"batches": problem.batch, "queries": problem.query, "keys": problem.key}
        return [
            f"static constexpr ptx::Format FORMAT = ptx::Format::{problem.format};",
            *source.constants(constants),
            *(index_method(problem, name, extent_of(variable)) for name, variable in extents.items()),
        ]
