"""The template for convolutions over a few channels, which stages patches of the input. See stem_product.cuh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.plan.problems import Format, Patches, Product, Weights, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter, index_method
from mlcc.targets.cuda.persistence import with_any_grid
from mlcc.targets.cuda.template import KernelCode, Knobs, PersistentGrid, Template
from mlcc.targets.cuda.templates import tiled_product as tiled
from mlcc.targets.cuda.templates.gather import Gather, zero_outside
from mlcc.targets.gpus import Target

_KNOBS = ("warps", "warp_pixels", "columns")
_BLOCKS = ((4, 16), (8, 16), (4, 32), (8, 32), (4, 64))  # Warps, and the pixels of each.
_CELL_BYTES = 8
_MOST_CHANNELS = 16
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


def _packing(problem: Product) -> _FragmentPacking | None:
    """None if the template does not apply."""
    patches, (batches, _, filters, _) = problem.left.patches, tiled.extents(problem)
    if not patches or batches != 1 or problem.format is Format.FLOAT32 or not isinstance(problem.right.layout, Weights):
        return None
    channels, taps = ix.concrete(patches.shape[-1]), math.prod(window.taps for window in patches.windows)
    packing = _FragmentPacking(
        problem.format, ix.concrete(filters), channels, taps, patches.channels_first, tiled.store_width(problem)
    )
    return packing if 0 < channels <= _MOST_CHANNELS and packing.slices <= _MOST_SLICES else None


class _Kernel:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Product, knobs: Knobs, target: Target) -> None:
        packing, patches = _packing(problem), problem.left.patches
        if not packing or not patches:
            raise TypeError("the product is not a convolution over a few channels")
        self.problem, self.packing = problem, packing
        self.patches: Patches = patches
        self.warps, self.warp_pixels, columns = (int(knobs[name]) for name in _KNOBS)
        self.threads, self.pixels = 32 * self.warps, self.warps * self.warp_pixels
        windows, (images, *spatial, _) = patches.windows, patches.shape
        self.outputs = [images, *(window.outputs(extent) for window, extent in zip(windows, spatial, strict=True))]
        self.box = [*[1] * len(windows), self.pixels // columns, columns][-len(windows) :]
        self.patch = [(side - 1) * one.stride + one.reach + 1 for side, one in zip(self.box, windows, strict=True)]
        self.grid = [images, *map(ix.ceil_divide, self.outputs[1:], self.box)]
        self.tiles, self.points = ix.product(self.grid), math.prod(self.patch)
        self.passes = math.ceil(self.points / self.threads)
        self.down, self.across = packing.tile_filters // 16, self.warp_pixels // 8
        self.shared_bytes = packing.slices * self.down * 512 + 2 * packing.planes * self.points * _CELL_BYTES

        self.epilogue = tiled.epilogue_of(problem, packing.width)
        kept = 4 * self.down * self.across + self.passes * (self.gather.registers + 3) + min(packing.slices, 12)
        loop = kept + 4 * self.across + 8 + _BOOKKEEPING_REGISTERS
        chunks = packing.tile_filters // 8 // packing.width
        self.plan = tiled.EpiloguePlan.within(
            self.epilogue, 2 * self.across, chunks, min(24, tiled.register_limit(self.threads) - loop)
        )
        self.registers = max(loop + self.plan.held_registers, kept + self.plan.working_registers + 24)
        self.resident = tiled.resident_blocks(target, self.threads, self.registers + 16, self.shared_bytes)
        self.persistent_grid = PersistentGrid(self.tiles, target.multiprocessors, self.resident, packing.filter_tiles)
        self.tile_stride = self.persistent_grid.stride(target.multiprocessors)

    def _corner(self) -> list[Index]:
        """The image and first output pixel of `tile`."""
        image, *position = ix.unflatten(ix.variable("tile", self.tiles), self.grid)
        return [image, *(one * side for one, side in zip(position, self.box, strict=True))]

    @cached_property
    def gather(self) -> Gather:
        """All channels at one `point` of a tile's patch."""
        (image, *corner), shape = self._corner(), self.patches.shape
        within = ix.unflatten(ix.variable("point", self.points), self.patch)
        at = [
            one.source(start, 0) + step for one, start, step in zip(self.patches.windows, corner, within, strict=True)
        ]
        inside = [side for one, extent in zip(at, shape[1:], strict=False) for side in sc.in_range(one, extent)]
        lane = ix.variable("lane", shape[-1])
        element = zero_outside(self.patches.element, ix.bind(ix.axes_of(shape), (image, *at, lane)), inside)
        return Gather(self.problem, element, ("tile", "point"), lane)

    def patch_definition(self) -> str:
        warp, fragment = ix.variable("warp", self.warps), ix.variable("fragment", self.across)
        pixel = ix.unflatten(warp * self.warp_pixels + fragment * 8 + ix.variable("pixel", 8), self.box)
        windows, of_pixel = self.patches.windows, dict.fromkeys(("warp", "fragment", "pixel"), "int")
        item = ix.variable("item", 4 * self.packing.slices)
        taps = ix.unflatten(item % self.packing.taps, [window.taps for window in windows])
        item_cell = item // self.packing.taps * self.points + ix.flatten(
            [tap * window.dilation for tap, window in zip(taps, windows, strict=True)], self.patch
        )
        pixel_cell = ix.flatten([one * window.stride for one, window in zip(pixel, windows, strict=True)], self.patch)

        image, *corner = self._corner()
        output = [image, *(start + one for start, one in zip(corner, pixel, strict=True))]
        edges = zip(output[1:], self.outputs[1:], self.box, strict=True)
        emitter = Emitter(self.problem)
        inside = emitter.conditions(extent - 1 - one for one, extent, side in edges if not ix.divides(side, extent))
        row, beyond = emitter.index(ix.flatten(output, self.outputs)), emitter.index(extent_of(self.problem.row))
        members = [
            *self.gather.members(),
            index_method(self.problem, "tiles", self.tiles),
            index_method(self.problem, "item_cell", item_cell, {"item": "int"}),
            index_method(self.problem, "pixel_cell", pixel_cell, of_pixel),
            source.method(
                "int row(const Parameters& p, int tile, int warp, int fragment, int pixel)",
                [*emitter.lines, f"return {inside} ? {row} : {beyond};"],
            ),
        ]
        return source.struct("Patch", members)

    def config_definition(self, weights: int) -> str:
        packing = self.packing
        values = {
            "WARPS": self.warps,
            "WARP_PIXELS": self.warp_pixels,
            "FILTERS": packing.tile_filters,
            "FILTER_TILES": packing.filter_tiles,
            "CHANNELS": packing.channels,
            "ITEMS": packing.items,
            "POINTS": self.points,
            "TILE_STRIDE": self.tile_stride,
            "LOOPS": ix.upper(self.tiles) > self.tile_stride,
            "RAGGED_ROWS": not all(map(ix.divides, self.box, self.outputs[1:])),
            "RAGGED_COLUMNS": packing.filters != packing.tile_filters * packing.filter_tiles,
            "SHARED_BYTES": self.shared_bytes,
            **self.plan.constants(),
        }
        pointer = f"static DEVICE auto weights(const Parameters& p) {{ return p.b{weights}; }}"
        return source.struct("Config", [tiled.format_member(self.problem), *source.constants(values), pointer])


class StemProduct(Template[Product]):
    """Knobs: a block's `warps`, the `warp_pixels` of each, and how many `columns` of the image its tile spans."""

    name = "stem"
    solves = Product

    def candidates(self, problem: Product, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        if not _packing(problem) or not problem.left.patches:
            return
        is_line = len(problem.left.patches.windows) == 1
        for (warps, each), columns in itertools.product(_BLOCKS, (0,) if is_line else (8, 16, 32)):
            knobs = dict(zip(_KNOBS, (warps, each, columns or warps * each), strict=True))
            kernel = _Kernel(problem, knobs, target)
            fits = kernel.registers <= tiled.register_limit(kernel.threads)
            if fits and kernel.shared_bytes <= target.shared_bytes_per_block:
                yield knobs

    def estimate(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        kernel = _Kernel(problem, knobs, target)
        packing, gather = kernel.packing, kernel.gather
        mmas, points = packing.slices * kernel.down * kernel.across, kernel.points / 32
        instructions, moved = tiled.epilogue_cost(problem)
        results = kernel.pixels * packing.tile_filters
        fragments = kernel.warps * packing.slices * (4 * kernel.down + 2 * kernel.across)
        shared = fragments + points * 2 * (gather.load_instructions + packing.planes) + results * moved / 128
        issued = 2 * kernel.warps * mmas + points * (12 + 4 * gather.load_instructions) + results * instructions / 32
        fetched = (kernel.points * gather.bytes + results * moved) / tiled.L2_BYTES_PER_CYCLE
        busy = tiled.overlapped(tiled.mma_cycles(target, kernel.warps * mmas), shared, issued / 4, fetched)
        tiles = ix.concrete(kernel.tiles, sizes) * packing.filter_tiles
        # A block fetches its next patch early, so only the first is waited for in full.
        weights = packing.slices * kernel.down * 512 / tiled.L2_BYTES_PER_CYCLE
        start = (tiled.MEMORY_LATENCY_CYCLES + weights) / (target.clock_ghz * 1e3)
        computing = start + tiled.grid_us(target, tiles, kernel.resident, busy, 300 + busy / kernel.warps)
        inputs = ix.concrete(ix.product(kernel.patches.shape[:-1]), sizes) * gather.bytes / problem.format.dtype.bytes
        return tiled.LAUNCH_US + tiled.with_memory(computing, tiled.memory_us(problem, target, sizes, inputs))

    def generate(self, problem: Product, knobs: Knobs, target: Target) -> KernelCode:
        kernel, weights = _Kernel(problem, knobs, target), problem.right.layout
        if not isinstance(weights, Weights):
            raise TypeError(weights)
        definitions = [
            kernel.config_definition(weights.buffer),
            kernel.patch_definition(),
            kernel.epilogue.definition(),
            "using Kernel = StemProduct<Config, Patch, Epilogue>;",
        ]
        code = KernelCode(
            source.kernel_source(problem, "stem_product.cuh", definitions, kernel.threads, resident=kernel.resident),
            blocks=kernel.persistent_grid.blocks(target.multiprocessors),
            threads=kernel.threads,
            sizes=problem.sizes,
            shared_bytes=kernel.shared_bytes,
            packing={weights.buffer: kernel.packing},
        )
        return with_any_grid(code, "TILE_STRIDE", kernel.persistent_grid)


TEMPLATES = (StemProduct(),)
