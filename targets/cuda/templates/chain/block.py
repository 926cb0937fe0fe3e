"""A block of chain/chain.cuh: its links, its shared memory, and its kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.problems import Access, Chain, Gemm, Problem, Slot, Stencil, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import occupancy
from mlcc.targets.cuda.templates.base import VECTOR_BYTES
from mlcc.targets.cuda.templates.chain.stencil import Patch, Staging, Windowing
from mlcc.targets.cuda.templates.chain.tiles import Link, Tiles, localised, storing_on_chip
from mlcc.targets.cuda.templates.gemm import tiled
from mlcc.targets.cuda.templates.gemm.mma import MmaConfig, mma_knobs
from mlcc.targets.cuda.templates.gemm.mma_operands import Addressing, Resident, addressing
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs

_SECOND_TILES = (16, 32, 64, 96, 128, 192, 256)
_RING_STAGES = 3
_MOST_OWN_RESULTS = 56  # Of a thread of a stencil, times its channels.
_MOST_UNROLLED = 3000  # Multiply-adds. More would not stay in the instruction cache.
_LOOP_REGISTERS = 24  # For what ptxas hoists out of the loops over slices and columns.

KNOBS = ("patch_height", "patch_width", "tile_n", "warps")


class Unfit(Exception):
    """A link has no schedule with these knobs."""


class Block:
    """Knobs: a tile's `patch_height` and `patch_width` in pixels, the `tile_n` channels of a slice, and the `warps`.

    Each link divides its work among the warps in the way that is predicted to be fastest.
    """

    def __init__(self, problem: Problem, chain: Chain, knobs: Knobs, target: Target) -> None:
        self.problem, self.target = problem, target
        height, width, self.channels, self.warps = (int(knobs[name]) for name in KNOBS)
        self.threads = occupancy.WARP * self.warps

        first, stencil, second = chain.first, chain.stencil, chain.second
        self.tiles = Tiles(stencil.pixels if stencil else (1, 1, extent_of(chain.links[0].row)), height, width, stencil)
        self.slices = math.ceil(ix.upper(extent_of(chain.links[0].column)) / self.channels)

        # On chip are the second GEMM's left operand, and then the stencil's patch.
        self.hidden_type = second.format.dtype if second else DType.FLOAT32
        patch_type = first.slots[-1].dtype if first and stencil else DType.FLOAT32
        self._slots = *problem.slots, Slot(self.hidden_type, Access.WRITE), Slot(patch_type, Access.WRITE)
        depth = ix.upper(ix.round_up(extent_of(second.depth), tiled.step_depth(second))) if second else 0
        self.hidden = Resident(len(problem.slots), depth + VECTOR_BYTES // self.hidden_type.bytes)
        padding = VECTOR_BYTES // patch_type.bytes if first else 0  # A GEMM's threads store to many rows at once.
        self.patch = Patch(self.tiles, len(problem.slots) + 1, patch_type, self.channels, self.channels + padding)

        self.source: MmaConfig | Staging
        if first:
            self.source = self._first(first)
        elif stencil:
            self.source = Staging(self._own(stencil), self.patch, self.threads)
        self.windowing = stencil and self._windowing(stencil, is_last=second is None)
        self.second = second and self._second(second)

    # ---- Links ----

    def _own(self, link: Link) -> Link:
        return replace(link, slots=self._slots, outer_sizes=self.problem.sizes)

    def _first(self, gemm: Gemm) -> MmaConfig:
        rows, stencil = self.tiles.inputs(), self.tiles.stencil
        local = self._own(localised(gemm, rows, masks=False))
        if stencil:
            (store,) = local.stores
            padded = replace(store, value=sc.where(sc.holds(rows.exists), store.value, stencil.padding))
            local = storing_on_chip(
                replace(local, stores=(padded,)), self.patch.buffer, self.patch.pitch, self.channels
            )
        else:
            local = storing_on_chip(local, self.hidden.buffer, self.hidden.pitch)

        copy = addressing(gemm, gemm.left, gemm.row)
        if copy and not copy.transposed:
            outer = ix.variable("outer", extent_of(rows.row))
            whole = ix.bind(
                [ix.variable("outer", extent_of(gemm.row))], [ix.substitute(rows.whole, ix.bind([rows.row], [outer]))]
            )
            copy = replace(copy, outer_place=tuple(ix.substitute(index, whole) for index in copy.outer_place))
        return self._best_gemm(local, [self.channels], None if not copy or copy.transposed else copy)

    def _second(self, gemm: Gemm) -> MmaConfig:
        columns = ix.upper(extent_of(gemm.column))
        widths = [width for width in _SECOND_TILES if width < 2 * columns or width <= 16 * self.warps]
        return self._best_gemm(self._own(localised(gemm, self.tiles.results())), widths, self.hidden)

    def _best_gemm(self, local: Gemm, widths: list[int], left: Addressing | Resident | None) -> MmaConfig:
        """All the tile's rows are one tile of the GEMM."""
        options = []
        for tile_n, warps_m in itertools.product(widths, (1, 2, 4, 8)):
            warps_n = self.warps // warps_m
            if warps_n and tile_n % (16 * warps_n) == 0:
                tile_m = ix.upper(ix.round_up(extent_of(local.row), 16 * warps_m))
                knobs = mma_knobs((tile_m, tile_n, warps_m, warps_n), _RING_STAGES, 1)
                options.append(MmaConfig(local, knobs, self.target, left))

        most_registers = occupancy.register_limit(self.threads) - _LOOP_REGISTERS
        if not (fitting := [option for option in options if option.fits and option.registers <= most_registers]):
            raise Unfit
        return min(fitting, key=lambda option: _column_tiles(option) * sum(option.tile_cycles({})))

    def _windowing(self, stencil: Stencil, *, is_last: bool) -> Windowing:
        local = self._own(localised(stencil, self.tiles.results()))
        local = local if is_last else storing_on_chip(local, self.hidden.buffer, self.hidden.pitch)
        taps = math.prod(window.taps for window in stencil.image.windows)
        options = [
            Windowing(local, self.patch, self.threads, width, (down, across), isinstance(self.source, Staging))
            for width, down, across in itertools.product(
                (1, 2, 4), _divisors(self.tiles.height), _divisors(self.tiles.width)
            )
            if width * down * across <= max(min(_MOST_OWN_RESULTS, _MOST_UNROLLED // taps), 1)
        ]
        most_registers = occupancy.register_limit(self.threads) - 2 * _LOOP_REGISTERS
        if not (fitting := [option for option in options if option.registers <= most_registers]):
            raise Unfit
        return min(fitting, key=lambda option: (work := option.work()).instructions + 4 * work.cache_cycles)

    # ---- Resources ----

    @property
    def gemms(self) -> list[MmaConfig]:
        return [link for link in (self.source, self.second) if isinstance(link, MmaConfig)]

    @property
    def _hidden_bytes(self) -> int:
        return self.second.tile_m * self.hidden.pitch * self.hidden_type.bytes if self.second else 0

    @property
    def _kept_bytes(self) -> int:
        return ix.upper(ix.round_up(self._hidden_bytes + (self.patch.bytes if self.windowing else 0), 1024))

    @property
    def shared_bytes(self) -> int:
        return self._kept_bytes + max((gemm.shared_bytes for gemm in self.gemms), default=0)

    @property
    def registers(self) -> int:
        filling = self.source.registers + (self.windowing.early_registers if self.windowing else 0)
        busiest = max(filling, *(link.registers for link in (self.windowing, self.second) if link))
        return busiest + (_LOOP_REGISTERS if self.gemms else 0)

    @property
    def resident(self) -> int:
        return occupancy.resident_blocks(self.target, self.threads, self.registers, self.shared_bytes)

    @property
    def blocks(self) -> ix.Dim:
        return self.tiles.count * (1 if self.second else self.slices)

    def gemm_cycles(self, sizes: Sizes) -> Iterator[tuple[float, float]]:
        """How long each GEMM keeps a block busy, and how long it waits. Every tile of it starts its ring afresh."""
        for gemm in self.gemms:
            busy, waiting = gemm.tile_cycles(sizes)
            tiles = _column_tiles(gemm) if self.second else 1
            yield tiles * busy, tiles * waiting

    # ---- Code ----

    def kernel(self) -> CudaKernel:
        source_link = self.source
        links = {
            "source": source_link.definitions(self.slices)
            if isinstance(source_link, Staging)
            else source_link.definitions(),
            "window": self.windowing and self.windowing.definitions(),
            "second": self.second and self.second.definitions(),
        }
        pointers = {self.hidden.buffer: 0, self.patch.buffer: self._hidden_bytes}
        types = {slot: source.C_TYPES[self._slots[slot].dtype] for slot in pointers}
        places = (f"reinterpret_cast<{types[slot]}*>(shared + {start})" for slot, start in pointers.items())
        values = {
            "THREADS": self.threads,
            "SLICES": self.slices,
            "COLUMN_TILES": _column_tiles(self.second) if self.second else 0,
            "HIDDEN_BYTES": self._hidden_bytes,
            "KEPT_BYTES": self._kept_bytes,
        }
        local = source.method(
            "Local local(const Parameters& p, unsigned char* shared)", [f"return {source.braced(['p', *places])};"]
        )
        kernels = ", ".join(f"{name}::Kernel" if parts else "void" for name, parts in links.items())
        definitions = [
            source.struct("Local : Parameters", [f"{types[slot]}* b{slot};" for slot in pointers]),
            *(source.namespace(name, ["using Parameters = Local;", *parts]) for name, parts in links.items() if parts),
            source.struct("Config", [*source.constants(values), local]),
            f"using Kernel = Chain<Config, {kernels}>;",
        ]
        return CudaKernel(
            problem=self.problem,
            header="chain/chain.cuh",
            definitions=definitions,
            blocks=self.blocks,
            threads=self.threads,
            resident=self.resident,
            shared_bytes=self.shared_bytes,
            packing={slot: packing for gemm in self.gemms for slot, packing in gemm.right.packings.items()},
            registers=self.registers,
        )


def _column_tiles(gemm: MmaConfig) -> int:
    return math.ceil(ix.upper(extent_of(gemm.problem.column)) / gemm.tile_n)


def _divisors(count: int) -> list[int]:
    return [divisor for divisor in range(1, count + 1) if count % divisor == 0]
