"""The shape of a wgmma GEMM's block: its warpgroups, its registers, and how its epilogue stores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.fallbacks import without_fallbacks
from mlcc.ir.strided import stride_along
from mlcc.problems import Format, Gemm, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.epilogue import EpilogueCode
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.gemm.tiled import MOMENT_INSTRUCTIONS, MOMENT_WIDTH
from mlcc.targets.cuda.templates.gemm.wgmma_operands import packed_width

_WORKING_REGISTERS = 36  # Addresses, counters, and the chunk that the epilogue is working on.


@dataclass(frozen=True)
class EpilogueNeeds:
    """What a GEMM's epilogue costs, whatever the tile."""

    epilogue: EpilogueCode
    staged: bool  # Whether it stores through shared memory, because rows start at odd addresses.
    constant_registers: int  # For one chunk.
    input_registers: int
    instructions: int  # For one element.
    bytes: int  # Loaded and stored for one element.


@lru_cache(maxsize=256)
def epilogue_needs(problem: Gemm) -> EpilogueNeeds:
    rows = filter(None, (stride_along(store.offset, problem.column) for store in problem.stores))
    staged = any(stride == 1 and not ix.divides(2, start) for start, stride in rows)
    epilogue = EpilogueCode(problem, 1 if staged else packed_width(problem))

    values = [without_fallbacks(store.value) for store in problem.stores]
    arithmetic = sum(costs.epilogue_instructions(node.name) for node in sc.walk(*values) if isinstance(node, sc.Call))
    touched = [*(store.buffer for store in problem.stores), *(load.buffer for load in epilogue.inputs)]
    return EpilogueNeeds(
        epilogue,
        staged,
        epilogue.registers(epilogue.constants),
        epilogue.registers(epilogue.inputs),
        1 + len(touched) + arithmetic + (4 if staged else 0) + (MOMENT_INSTRUCTIONS if problem.moments else 0),
        sum(problem.slots[buffer].dtype.bytes for buffer in touched),
    )


@dataclass(frozen=True)
class WarpgroupTiling:
    """How a block's consumer warpgroups share tiles. See gemm/wgmma.cuh."""

    problem: Gemm
    tile_m: int
    tile_n: int
    consumers: int
    turns: int = 1  # 2 for ping-pong, where they take turns by tile.
    depth_groups: int = 1
    split_k: int = 1  # The blocks of a cluster, which share a tile's depth.

    @cached_property
    def needs(self) -> EpilogueNeeds:
        return epilogue_needs(self.problem)

    @property
    def slabs(self) -> int:
        """The 64-row instructions that cover a warpgroup's rows."""
        return self.tile_m * self.turns * self.depth_groups // (64 * self.consumers)

    @property
    def is_split(self) -> bool:
        return self.split_k * self.depth_groups > 1

    @property
    def column_groups(self) -> int:
        """In each of which a thread holds one chunk of adjacent columns, for two rows."""
        return self.tile_n // (4 * packed_width(self.problem))

    @property
    def _owned_units(self) -> int:
        """The chunks for every lane of a warp that one block adds up, if the depth is split."""
        return math.ceil(self.tile_m // 16 * self.column_groups * 2 / self.split_k)

    @property
    def _group_registers(self) -> int:
        if self.needs.staged:
            return 8 + self.needs.constant_registers + 8 * self.needs.input_registers
        return self.needs.constant_registers + 2 * self.slabs * self.needs.input_registers

    @property
    def _fixed_registers(self) -> int:
        copies = 2 if self.problem.format is Format.FLOAT8 else 1  # A step's sums, and their promoted totals.
        return copies * self.slabs * self.tile_n // 2 + _WORKING_REGISTERS

    @property
    def least_registers(self) -> int:
        """What a consumer thread needs to do without spills."""
        if not self.is_split:
            return self._fixed_registers + max(0, self._group_registers - 8)
        units = math.ceil(self._owned_units / (4 * self.consumers))
        return self._fixed_registers + units * (2 + self.needs.constant_registers + self.needs.input_registers)

    @property
    def moves_registers(self) -> bool:
        """Whether the consumers take the producer's registers, which only a whole warpgroup can give away."""
        return self.consumers in (2, 3) and self._fixed_registers + 2 * self._group_registers > self._even_share(1)

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if self.moves_registers else 32)

    def _even_share(self, resident: int) -> int:
        return occupancy.register_limit(128 * self.consumers + occupancy.WARP, resident)

    def register_limit(self, resident: int = 1) -> int:
        if self.moves_registers:
            return {2: 232, 3: 152}[self.consumers] if resident == 1 else 0
        return self._even_share(resident)

    @property
    def store_kind(self) -> str:
        return "SplitStore" if self.is_split else "StagedStore" if self.needs.staged else "DirectStore"

    @property
    def store_bytes(self) -> int:
        """The shared memory that the epilogue needs."""
        if self.is_split:
            return self.split_k * self.depth_groups * self._owned_units * 128 * packed_width(self.problem) + 16
        return 4 * self.consumers * 16 * 36 * 4 if self.needs.staged else 16

    @property
    def is_legal(self) -> bool:
        can_split = self.slabs == 1 and packed_width(self.problem) >= 4 and not self.needs.staged
        has_strips = self.needs.epilogue.width == MOMENT_WIDTH or not self.problem.moments
        return has_strips and (can_split or not self.is_split) and self.least_registers <= self.register_limit()

    def _groups_ahead(self, resident: int) -> int:
        spare = self.register_limit(resident) - self._fixed_registers - 8
        return max(0, min(self.column_groups, spare // max(self._group_registers, 1)))

    def registers(self, resident: int) -> int:
        """What a consumer thread uses, with the epilogue's loads that run ahead."""
        ahead = 0 if self.is_split or self.needs.staged else self._groups_ahead(resident)
        return max(self.least_registers, self._fixed_registers + ahead * self._group_registers)

    def members(self, resident: int) -> list[str]:
        """The constants that the stores, and the kernels built on them, read from their configuration."""
        values: dict[str, int | bool] = {
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "SLABS": self.slabs,
            "CONSUMERS": self.consumers,
            "TURNS": self.turns,
            "DEPTH_GROUPS": self.depth_groups,
            "CLUSTER": self.split_k,
            "CONSUMER_REGISTERS": self.register_limit() if self.moves_registers else 0,
            "PACKED_WIDTH": packed_width(self.problem),
            "GROUPS_AHEAD": self._groups_ahead(resident),
            "HAS_INPUTS": bool(self.needs.epilogue.inputs or self.needs.epilogue.statistics),
            "RAGGED_COLUMNS": not ix.divides(self.tile_n, extent_of(self.problem.column)),
        }
        return [f"static constexpr auto FORMAT = ptx::Format::{self.problem.format};", *source.constants(values)]
