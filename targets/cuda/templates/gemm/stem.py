"""The implicit GEMM for convolutions over a few channels, which stages patches of the input. See gemm/stem.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.problems import Format, Gemm, Patches, Weights, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method
from mlcc.targets.cuda.codegen.prologue import PrologueCode, zero_outside
from mlcc.targets.cuda.kernel import CudaKernel, PersistentGrid
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.gemm import tiled
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs

_FORMATS = Format.FLOAT16, Format.BFLOAT16, Format.TFLOAT32
_KNOBS = ("warps", "warp_pixels", "patch_width")
_BLOCKS = ((4, 16), (8, 16), (4, 32), (8, 32), (4, 64))  # Warps, and the pixels of each.
_PATCH_WIDTHS = (8, 16, 32)
_CELL_BYTES = 8
_MOST_SLICES = 40  # They are all unrolled.
_MOST_FILTERS = 64  # Of one block.
_BOOKKEEPING_REGISTERS = 40


@dataclass(frozen=True)
class _FragmentPacking:
    """The weights' shape, and their way into the order `[filter tile, slice, fragment, lane, 16 bytes]`."""

    format: Format
    filters: int
    channels: int
    taps: int
    channels_first: bool
    store_width: int

    @property
    def cell_channels(self) -> int:
        return _CELL_BYTES // self.format.dtype.bytes

    @property
    def planes(self) -> int:
        return math.ceil(self.channels / self.cell_channels)

    @property
    def items(self) -> int:
        return self.planes * self.taps

    @property
    def slices(self) -> int:
        return math.ceil(self.items / 4)

    @property
    def width(self) -> int:
        """A thread's adjacent filters. Eight threads side by side make a group."""
        return next(width for width in (2, 4, 8) if width == self.store_width or 8 * width >= self.filters)

    @property
    def filter_tiles(self) -> int:
        return math.ceil(self.filters / _MOST_FILTERS)

    @property
    def tile_filters(self) -> int:
        return math.ceil(self.filters / self.filter_tiles / (8 * self.width)) * 8 * self.width

    def __call__(self, weights: Array) -> Array:
        rounded = tiled.round_weights(weights, self.format)
        if self.channels_first:
            rounded = rounded.reshape(self.filters, self.channels, self.taps).swapaxes(1, 2)

        filters = self.filter_tiles * self.tile_filters
        padding = [(0, filters - self.filters), (0, 0), (0, -self.channels % self.cell_channels)]
        cells = np.pad(rounded.reshape(self.filters, self.taps, self.channels), padding)
        items = cells.reshape(filters, self.taps, self.planes, -1).swapaxes(1, 2).reshape(filters, self.items, -1)
        items = np.pad(items, [(0, 0), (0, -self.items % 4), (0, 0)])

        # Lane 4g + q holds both words of item q, for the two filters that make rows g and g + 8 of the fragment.
        filter_digits = (self.filter_tiles, -1, 8, self.width // 2, 2)  # Tile, Group, g, Fragment, Row.
        digits = items.reshape(*filter_digits, self.slices, 4, 2, self.cell_channels // 2)  # Slice, q, Word, Element.
        return np.ascontiguousarray(np.einsum("TGgFRSqWE->TSGFgqWRE", digits))


def _packing(problem: Gemm) -> _FragmentPacking | None:
    """None if the template does not apply."""
    patches = problem.left.patches
    batches, _, filters, _ = tiled.extents(problem)
    if not patches or batches != 1 or problem.format not in _FORMATS or not isinstance(problem.right.layout, Weights):
        return None

    channels = ix.concrete(patches.shape[-1])
    taps = math.prod(window.taps for window in patches.windows)
    packing = _FragmentPacking(
        problem.format, ix.concrete(filters), channels, taps, patches.channels_first, tiled.store_width(problem)
    )
    return packing if 0 < channels <= tiled.STEM_CHANNELS and packing.slices <= _MOST_SLICES else None


class _StemConfig:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Gemm, knobs: Knobs, target: Target) -> None:
        packing, patches = _packing(problem), problem.left.patches
        if not packing or not patches:
            raise TypeError("the GEMM is not a convolution over a few channels")
        self.problem, self.packing = problem, packing
        self.patches: Patches = patches
        self.warps, self.warp_pixels, patch_width = (int(knobs[name]) for name in _KNOBS)
        self.threads = 32 * self.warps
        self.pixels = self.warps * self.warp_pixels

        # A tile is a box of output pixels, and its patch is the points of the input under them.
        windows = patches.windows
        images, *spatial, _ = patches.shape
        self.outputs = [images, *(window.outputs(extent) for window, extent in zip(windows, spatial, strict=True))]
        self.box = [*[1] * len(windows), self.pixels // patch_width, patch_width][-len(windows) :]
        self.patch = [
            (side - 1) * window.stride + window.reach + 1 for side, window in zip(self.box, windows, strict=True)
        ]
        self.points = math.prod(self.patch)
        self.grid = [images, *map(ix.ceil_divide, self.outputs[1:], self.box)]
        self.tiles = ix.product(self.grid)

        # The filters are mma's rows, and the pixels its columns.
        self.fragments_m = packing.tile_filters // 16
        self.fragments_n = self.warp_pixels // 8
        self.weight_bytes = packing.slices * self.fragments_m * 512
        self.shared_bytes = self.weight_bytes + 2 * packing.planes * self.points * _CELL_BYTES

        self.epilogue = tiled.epilogue_of(problem, packing.width)
        self.plan, self.registers = self._allot_registers()
        self.resident = tiled.resident_blocks(target, self.threads, self.registers, self.shared_bytes)
        self.persistent_grid = PersistentGrid(self.tiles, target.multiprocessors, self.resident, packing.filter_tiles)
        self.tile_stride = self.persistent_grid.stride(target.multiprocessors)

    def _allot_registers(self) -> tuple[tiled.EpiloguePlan, int]:
        next_patch = math.ceil(self.points / self.threads) * (self.prologue.registers + 3)
        kept = 4 * self.fragments_m * self.fragments_n + next_patch + min(self.packing.slices, 12)
        loop = kept + 4 * self.fragments_n + 8 + _BOOKKEEPING_REGISTERS

        spare = min(24, occupancy.register_limit(self.threads) - loop)
        chunks = self.packing.tile_filters // 8 // self.packing.width
        plan = tiled.EpiloguePlan.within(self.epilogue, 2 * self.fragments_n, chunks, spare)
        return plan, max(loop + plan.held_registers, kept + plan.working_registers + 24)

    def tile_cycles(self, target: Target) -> float:
        """How long one tile keeps a multiprocessor busy."""
        packing, loads = self.packing, self.prologue.load_instructions
        mmas = self.warps * packing.slices * self.fragments_m * self.fragments_n
        fragments = self.warps * packing.slices * (4 * self.fragments_m + 2 * self.fragments_n)
        warp_passes = self.points / 32
        results = self.pixels * packing.tile_filters
        instructions, moved = tiled.epilogue_cost(self.problem)

        shared = fragments + warp_passes * 2 * (loads + packing.planes) + results * moved / 128
        issued = 2 * mmas + warp_passes * (12 + 4 * loads) + results * instructions / 32
        fetched = (self.points * self.prologue.bytes + results * moved) / costs.L2_BYTES_PER_CYCLE
        return costs.overlapped(costs.mma_cycles(target, mmas), shared, issued / 4, fetched)

    def _corner(self) -> list[Index]:
        """The image and first output pixel of `tile`."""
        image, *position = ix.unflatten(ix.variable("tile", self.tiles), self.grid)
        return [image, *(number * side for number, side in zip(position, self.box, strict=True))]

    @cached_property
    def prologue(self) -> PrologueCode:
        """All channels at one `point` of a tile's patch."""
        windows, shape = self.patches.windows, self.patches.shape
        image, *corner = self._corner()
        within = ix.unflatten(ix.variable("point", self.points), self.patch)
        point = [window.source(start, 0) + step for window, start, step in zip(windows, corner, within, strict=True)]

        inside: list[Index] = []
        for coordinate, extent in zip(point, shape[1:-1], strict=True):
            inside += sc.in_range(coordinate, extent)

        lane = ix.variable("lane", shape[-1])
        element = zero_outside(self.patches.element, ix.bind(ix.axes_of(shape), (image, *point, lane)), inside)
        return PrologueCode(self.problem, element, ("tile", "point"), lane)

    def patch_definition(self) -> str:
        windows = self.patches.windows
        warp, fragment = ix.variable("warp", self.warps), ix.variable("fragment", self.fragments_n)
        pixel = ix.unflatten(warp * self.warp_pixels + fragment * 8 + ix.variable("pixel", 8), self.box)
        under_pixel = [coordinate * window.stride for coordinate, window in zip(pixel, windows, strict=True)]
        pixel_cell = ix.flatten(under_pixel, self.patch)

        item = ix.variable("item", 4 * self.packing.slices)
        taps = ix.unflatten(item % self.packing.taps, [window.taps for window in windows])
        under_tap = [tap * window.dilation for tap, window in zip(taps, windows, strict=True)]
        item_cell = item // self.packing.taps * self.points + ix.flatten(under_tap, self.patch)

        members = [
            *self.prologue.members(),
            index_method(self.problem, "tiles", self.tiles),
            index_method(self.problem, "item_cell", item_cell, {"item": "int"}),
            index_method(self.problem, "pixel_cell", pixel_cell, dict.fromkeys(("warp", "fragment", "pixel"), "int")),
            self._row_method(pixel),
        ]
        return source.struct("Patch", members)

    def _row_method(self, pixel: Sequence[Index]) -> str:
        """The result's row for a pixel of the box, or the row after the last if the pixel is outside the image."""
        image, *corner = self._corner()
        output = [start + step for start, step in zip(corner, pixel, strict=True)]
        edges = zip(output, self.outputs[1:], self.box, strict=True)

        emitter = Emitter(self.problem)
        inside = emitter.conditions(extent - 1 - at for at, extent, side in edges if not ix.divides(side, extent))
        row = emitter.index(ix.flatten([image, *output], self.outputs))
        beyond = emitter.index(extent_of(self.problem.row))
        emitter.write(f"return {inside} ? {row} : {beyond};")
        return source.method("int row(const Parameters& p, int tile, int warp, int fragment, int pixel)", emitter.lines)

    def config_definition(self, weights: int) -> str:
        packing = self.packing
        values: dict[str, int | bool | str] = {
            "WARPS": self.warps,
            "WARP_PIXELS": self.warp_pixels,
            "FILTERS": packing.tile_filters,
            "FILTER_TILES": packing.filter_tiles,
            "CHANNELS": packing.channels,
            "ITEMS": packing.items,
            "POINTS": self.points,
            "TILE_STRIDE": "GRID_STRIDE",
            "LOOPS": ix.upper(self.tiles) > self.tile_stride,
            "RAGGED_ROWS": not all(map(ix.divides, self.box, self.outputs[1:])),
            "RAGGED_COLUMNS": packing.filters != packing.tile_filters * packing.filter_tiles,
            "SHARED_BYTES": self.shared_bytes,
            **self.plan.constants(),
        }
        pointer = f"static DEVICE auto weights(const Parameters& p) {{ return p.b{weights}; }}"
        return source.struct("Config", [tiled.format_member(self.problem), *source.constants(values), pointer])


class StemGemm(CudaTemplate[Gemm]):
    """Knobs: a block's `warps`, the `warp_pixels` of each, and the `patch_width`: the pixels across its tile."""

    name = "stem"
    solves = Gemm
    former_knobs = MappingProxyType({"columns": "patch_width"})

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if not problem.is_plain or not _packing(problem) or not problem.left.patches:
            return

        is_line = len(problem.left.patches.windows) == 1
        for warps, warp_pixels in _BLOCKS:
            for patch_width in (warps * warp_pixels,) if is_line else _PATCH_WIDTHS:
                knobs = dict(zip(_KNOBS, (warps, warp_pixels, patch_width), strict=True))
                config = _StemConfig(problem, knobs, self.target)
                fits = config.registers <= occupancy.register_limit(config.threads)
                if fits and config.shared_bytes <= self.target.shared_bytes_per_block:
                    yield knobs

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        config = _StemConfig(problem, knobs, self.target)
        busy = config.tile_cycles(self.target)
        tiles = ix.concrete(config.tiles, sizes) * config.packing.filter_tiles

        # A block fetches its next patch early, so only the first is waited for in full.
        start_cycles = costs.MEMORY_LATENCY_CYCLES + config.weight_bytes / costs.L2_BYTES_PER_CYCLE
        tiles_us = costs.grid_us(self.target, tiles, config.resident, busy, 300 + busy / config.warps)
        computing = start_cycles / self.target.cycles_per_us + tiles_us

        points = ix.concrete(ix.product(config.patches.shape[:-1]), sizes)
        inputs = points * config.prologue.bytes / problem.format.dtype.bytes
        return costs.LAUNCH_US + costs.with_memory(computing, tiled.memory_us(problem, self.target, sizes, inputs))

    def generate(self, problem: Gemm, knobs: Knobs) -> CudaKernel:
        config = _StemConfig(problem, knobs, self.target)
        (weights,) = problem.weight_slots
        definitions = [
            config.config_definition(weights),
            config.patch_definition(),
            config.epilogue.definition(),
            "using Kernel = StemGemm<Config, Patch, Epilogue>;",
        ]
        return CudaKernel(
            problem=problem,
            header="gemm/stem.cuh",
            definitions=definitions,
            resident=config.resident,
            blocks=config.persistent_grid.blocks(self.target.multiprocessors),
            threads=config.threads,
            shared_bytes=config.shared_bytes,
            packing={weights: config.packing},
            grid=config.persistent_grid,
        )


TEMPLATES = (StemGemm,)
