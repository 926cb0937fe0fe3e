"""What the two attention templates share: how a problem is cut into tiles, and the time and code that follow."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.types import Array
from mlcc.plan.problems import AttentionProblem, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import index_method
from mlcc.targets.cuda.epilogue import Epilogue
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, Template, TensorMap
from mlcc.targets.cuda.templates.attention_score import Score, analyse_score
from mlcc.targets.cuda.templates.attention_source import score_definition
from mlcc.targets.gpus import KIB, Target

MOST_REGISTERS = 255
_REGISTER_FILE = 65536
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
class Tiling:
    """A problem under one setting of the knobs. `mlcc/attention/tile.cuh` explains the terms."""

    problem: AttentionProblem
    queries: int
    keys: int
    teams: int
    stages: int  # Of each team.
    depth: int  # The two head sizes, padded as the engine needs.
    columns: int

    @property
    def score(self) -> Score:
        return analyse_score(self.problem)

    @property
    def threads(self) -> int:
        return 2 * self.queries * self.teams

    @property
    def blocks(self) -> ix.Dim:
        return extent_of(self.problem.batch) * ix.ceil_divide(extent_of(self.problem.query), self.queries)

    @property
    def most_steps(self) -> int:
        return most_steps(self.problem, self.keys, self.teams)

    @property
    def skips(self) -> bool:
        return self.score.can_skip and ix.upper(extent_of(self.problem.key)) > self.keys

    @property
    def revisits(self) -> bool:
        return self.skips and self.score.must_check_rows

    @property
    def scoring_registers(self) -> int:
        """Those that a thread needs for the score's terms, and for evaluating it."""
        score, slots = self.score, self.problem.slots
        loads = (node for node in score.pair_terms if isinstance(node, sc.Load))
        pairs = sum(max(2, slots[node.buffer].dtype.bytes // 2) for node in loads)
        singles = sum(-(-node.dtype.bytes // 4) for node in (*score.query_terms, *score.key_loads))
        two_edges = score.lowest is not None and score.highest is not None
        return pairs * self.keys // 4 + 4 * singles + 8 * two_edges + min(4 * len(score.remainder), 48)

    def visited_blocks(self, sizes: Sizes) -> list[int]:
        """How many blocks of keys each tile of queries visits."""
        score = self.score
        queries, keys = (ix.concrete(extent_of(one), sizes) for one in (score.query, score.key))
        lowest, highest = (
            ix.concrete(ix.substitute(bound, ix.bind([score.batch], [0])), sizes)
            if self.skips and bound is not None
            else otherwise
            for bound, otherwise in ((score.lowest, -queries), (score.highest, keys))
        )
        return [
            max(0, -(-min(first + self.queries + highest, keys) // self.keys) - max(first + lowest, 0) // self.keys)
            for first in range(0, max(queries, 1), self.queries)
        ]


def most_steps(problem: AttentionProblem, keys: int, teams: int) -> int:
    """The most blocks of `keys` keys that one of the teams can get."""
    return max(1, -(-ix.upper(extent_of(problem.key)) // (keys * teams)))


def head_sizes(problem: AttentionProblem) -> tuple[int, int]:
    return ix.upper(extent_of(problem.depth)), ix.upper(extent_of(problem.column))


class AttentionTemplate(Template[AttentionProblem]):
    """`mlcc/attention/kernel.cuh` with one of its engines."""

    solves = AttentionProblem
    engine: ClassVar[str]

    @abstractmethod
    def settings(self, problem: AttentionProblem, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        """The knobs to choose from, whether or not they fit on a multiprocessor."""

    @abstractmethod
    def tiling(self, problem: AttentionProblem, knobs: Knobs) -> Tiling: ...

    @abstractmethod
    def matrix_bytes(self, tiling: Tiling) -> int:
        """The shared memory that the engine's matrices take."""

    @abstractmethod
    def registers(self, tiling: Tiling) -> int:
        """Enough for a thread not to spill."""

    @abstractmethod
    def step_cycles(self, tiling: Tiling, target: Target) -> float:
        """The time for one block of keys with a plain score, when a warp has its scheduler to itself."""

    @abstractmethod
    def addressing(self, tiling: Tiling) -> tuple[Sequence[str], tuple[TensorMap, ...]]:
        """The members of `Config`, and the tensor maps, by which the engine finds its matrices."""

    def shared_bytes(self, tiling: Tiling) -> int:
        sizes = [node.dtype.bytes for node in tiling.score.key_terms]
        key_terms = 2 * tiling.teams * tiling.keys * len(sizes) * max([4, *sizes])
        handed_over = (tiling.teams - 1) * 2 * tiling.queries * (tiling.columns // 2 + 4) * 4
        return max(self.matrix_bytes(tiling), handed_over) + key_terms + _SMALL_PARTS_BYTES

    def resident(self, tiling: Tiling, target: Target) -> int:
        """How many blocks fit on a multiprocessor. Registers are granted to four warps at a time, eight at a time."""
        registers = ix.upper(ix.round_up(min(self.registers(tiling), MOST_REGISTERS), 8))
        by_registers = _REGISTER_FILE // (registers * 128) * 128 // tiling.threads
        by_memory = target.shared_bytes_per_multiprocessor // (self.shared_bytes(tiling) + KIB)
        return min(by_registers, by_memory, 512 // tiling.threads, 8)

    def fitting(self, problem: AttentionProblem, target: Target, sizes: Sizes) -> list[Knobs]:
        """The settings within the target's limits."""
        tilings = ((knobs, self.tiling(problem, knobs)) for knobs in self.settings(problem, target, sizes))
        return [knobs for knobs, one in tilings if self.registers(one) <= MOST_REGISTERS and self.resident(one, target)]

    def candidates(self, problem: AttentionProblem, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        fitting = self.fitting(problem, target, sizes)
        return iter(sorted(fitting, key=lambda knobs: self.estimate(problem, knobs, target, sizes))[:_MOST_CANDIDATES])

    def estimate(self, problem: AttentionProblem, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        tiling = self.tiling(problem, knobs)
        visited, blocks = tiling.visited_blocks(sizes), max(ix.concrete(tiling.blocks, sizes), 1)
        steps = [-(-count // tiling.teams) for count in visited]
        cycles_per_us = 1e3 * target.clock_ghz

        load = blocks / target.multiprocessors
        together = min(max(load, 1), self.resident(tiling, target))
        waves = max(1, (math.ceil(load) if load < 4 else load) / math.ceil(together))
        warps_per_scheduler = max(1, together * tiling.threads / 128)
        scoring = tiling.keys * (len(tiling.score.remainder) / 2 + 2 * len(tiling.score.pair_terms))
        step_us = (self.step_cycles(tiling, target) + scoring) / cycles_per_us
        step_us *= 1 + _SHARED_SCHEDULER * (warps_per_scheduler - 1)
        if max(steps) > tiling.stages > 1:  # A refill has so many steps to arrive in, and some take longer than most.
            refill_us = _COPY_LATENCY_US / (tiling.stages - 1)
            step_us = max(step_us, refill_us) + refill_us / 20
        compute_us = step_us * max(max(steps), waves * sum(steps) / len(steps)) + (waves - 1) * _NEXT_WAVE_US
        compute_us += waves * (tiling.teams - 1) * _MERGE_US

        rows = tiling.queries + tiling.keys * sum(visited) / len(visited)
        block_bytes = rows * sum(head_sizes(problem)) * problem.format.dtype.bytes
        copy_us = load * block_bytes / (_L2_BYTES_PER_CYCLE * cycles_per_us)
        first_bytes = (tiling.queries + tiling.teams * tiling.keys) * tiling.depth * problem.format.dtype.bytes
        start_us = _LAUNCH_US + first_bytes / (_PORT_BYTES_PER_CYCLE * cycles_per_us)
        crowds = 2 * (self.shared_bytes(tiling) + KIB) > target.shared_bytes_per_multiprocessor
        # Copying and computing overlap, but never completely.
        return start_us + math.hypot(compute_us, copy_us) + _CROWDING_US * (crowds and target.has_dependent_launch)

    def generate(self, problem: AttentionProblem, knobs: Knobs, target: Target) -> KernelCode:
        tiling = self.tiling(problem, knobs)
        members, maps = self.addressing(tiling)
        engine = f"attention::{self.engine.title()}Engine<Config, Score>"
        definitions = [
            source.struct("Config", [*self._config(tiling), *members]),
            score_definition(problem, tiling.score),
            Epilogue(problem, 8).definition(),
            f"using Kernel = attention::Attention<Config, Score, Epilogue, {engine}>;",
        ]
        header, resident = f"attention/{self.engine}.cuh", max(1, self.resident(tiling, target))
        text = source.kernel_source(problem, header, definitions, tiling.threads, resident=resident, maps=len(maps))
        shared, registers = self.shared_bytes(tiling), self.registers(tiling)
        return KernelCode(text, tiling.blocks, tiling.threads, problem.sizes, shared, maps=maps, registers=registers)

    def coverage(self, problem: AttentionProblem, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        tiling, batches = self.tiling(problem, knobs), ix.concrete(extent_of(problem.batch))
        down = ix.concrete(tiling.blocks) // batches
        batch, row = (tiles % batches, down - 1 - tiles // batches) if tiling.skips else (tiles // down, tiles % down)
        return Coverage.of_pieces((problem.batch, batch, 1), (problem.query, row, tiling.queries))

    def _config(self, tiling: Tiling) -> list[str]:
        problem = tiling.problem
        head, value_head = head_sizes(problem)
        constants = {
            "QUERIES": tiling.queries,
            "KEYS": tiling.keys,
            "TEAMS": tiling.teams,
            "STAGES": tiling.stages,
            "MOST_STEPS": tiling.most_steps,
            "HEAD": head,
            "DEPTH": tiling.depth,
            "CHUNKS": value_head // 8,
            "COLUMNS": tiling.columns,
            "SHARED_BYTES": self.shared_bytes(tiling),
            "WHOLE_BLOCKS": ix.divides(tiling.keys, extent_of(problem.key)),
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
