"""The three ways in which the left operand reaches gemm/wgmma.cuh: as a matrix, through im2col, or as patches."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Window
from mlcc.problems import Gemm, Image, Strided, extent_of
from mlcc.targets.common.limits import MAX_TILED_EXTENT
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method
from mlcc.targets.cuda.kernel import TensorMap
from mlcc.targets.cuda.templates.gemm.tiled import STEP_BYTES, step_depth
from mlcc.targets.cuda.templates.gemm.wgmma_operands import matrix_map, step_count, steps_per_tap

_LARGEST_PATCH = 256  # Pixels.


@dataclass(frozen=True)
class TmaCopies:
    """Calls of a TMA wrapper, one for each list of coordinates, a slab apart."""

    tensor_map: TensorMap
    coordinates: Sequence[Sequence[Index]]

    def call(self, destination: str, coordinates: Sequence[str]) -> str:
        listed = ", ".join(coordinates)
        if not self.tensor_map.lower:
            return f"ptx::tma_load<{len(coordinates)}>({destination}, &p.maps[0], full, {{{listed}}});"
        suffix = "_3d" if len(self.tensor_map.steps) == 3 else ""
        return f"ptx::tma_load_im2col{suffix}({destination}, &p.maps[0], full, {listed});"


class LeftOperand(ABC):
    """One load fills a left buffer, which lasts `taps` steps and holds a slab for every 64 rows of the tile."""

    patch_width = 0
    taps = 1
    slab_bytes = loaded_bytes = 64 * STEP_BYTES
    eight_rows_bytes = 8 * STEP_BYTES

    def __init__(self, problem: Gemm) -> None:
        self.problem, self.depth = problem, step_depth(problem)
        self.rows = extent_of(problem.row)  # What the tiles must cover.

    @property
    def loads(self) -> Dim:
        return step_count(self.problem) // self.taps

    @abstractmethod
    def copies(self, load: Index, tile_m: int) -> TmaCopies:
        """What fills a buffer for the tile that starts at `row`."""

    def result_row(self, row: Index) -> tuple[Index, sc.Conditions]:
        """The row of the result that a row of the tiles computes, and when there is one."""
        return row, (self.rows - 1 - row,)

    def tap_row(self, tap: Index) -> Index:
        """How many rows into its slab a tap starts."""
        return 0

    def _tiled_row(self, tile_m: int) -> Index:
        return ix.variable("row", ix.round_up(self.rows, tile_m))

    def _result_row(self, tile_m: int) -> tuple[Index, sc.Conditions]:
        row, conditions = self.result_row(self._tiled_row(tile_m))
        return row, sc.open_conditions(conditions) or ()

    def constants(self, tile_m: int) -> dict[str, int | bool]:
        return {
            "TAPS": self.taps,
            "SLAB_BYTES": self.slab_bytes,
            "EIGHT_ROWS_BYTES": self.eight_rows_bytes,
            "LEFT_BYTES": tile_m // 64 * self.loaded_bytes,
            "RAGGED_ROWS": bool(self._result_row(tile_m)[1]),
        }

    def members(self, tile_m: int) -> tuple[list[str], TensorMap]:
        """Its part of the generated `Operands`, and its tensor map."""
        load = ix.variable("load", self.loads)
        copies = self.copies(load, tile_m)

        emitter = Emitter(self.problem)
        row, conditions = self._result_row(tile_m)
        emitter.write(f"return {emitter.conditions(conditions)} ? {emitter.index(row)} : -1;")

        members = [
            index_method(self.problem, "rows", self.rows),
            index_method(self.problem, "tap_row", self.tap_row(ix.variable("tap", self.taps)), {"tap": "int"}),
            source.method("int result_row(const Parameters& p, int row)", emitter.lines),
            *self._load_methods(copies, load),
        ]
        return members, copies.tensor_map

    def _load_methods(self, copies: TmaCopies, load: Index) -> list[str]:
        """`corner` has the part of each coordinate that is the same in all of a tile's loads."""
        loader, corner = Emitter(self.problem), Emitter(self.problem)
        fixed: dict[Index, str] = {}

        def spell(coordinate: Index) -> str:
            start = ix.substitute(coordinate, ix.bind([load], [0]))
            if isinstance(start, int):
                return loader.index(coordinate)
            name = fixed.setdefault(start, f"corner[{len(fixed)}]")
            return name if start == coordinate else f"{name} + {loader.index(coordinate - start)}"

        for slab, coordinates in enumerate(copies.coordinates):
            loader.write(copies.call(f"buffer + {slab * self.slab_bytes}", list(map(spell, coordinates))))
        corner.write(f"return {source.braced(map(corner.index, fixed))};")

        parameters = "const Parameters& p, unsigned char* buffer, uint64_t* full, const Corner& corner, int load"
        return [
            f"using Corner = Vector<int, {max(len(fixed), 1)}>;",
            source.method("Corner corner(const Parameters& p, int batch, int row)", corner.lines),
            source.method(f"void load_left({parameters})", loader.lines),
        ]


class _Matrix(LeftOperand):
    def __init__(self, problem: Gemm, layout: Strided) -> None:
        super().__init__(problem)
        self.layout = layout

    def copies(self, load: Index, tile_m: int) -> TmaCopies:
        shape = extent_of(self.problem.depth), self.rows
        tensor_map, plane = matrix_map(self.layout, self.problem.format, shape, (self.depth, tile_m))
        return TmaCopies(tensor_map, [(load * self.depth, self.problem.row, plane)])


class _ImageOperand(LeftOperand):
    def __init__(self, problem: Gemm, image: Image) -> None:
        super().__init__(problem)
        if len(image.windows) == 1:  # A line is an image of height 1.
            shape, strides = (image.shape[0], 1, *image.shape[1:]), (image.strides[0], *image.strides)
            image = replace(image, shape=shape, strides=strides, windows=(Window(1), *image.windows))
        self.image = image
        spatial = image.shape[1:-1]
        self.outputs = [window.outputs(extent) for window, extent in zip(image.windows, spatial, strict=True)]

    def channel(self, block: Index) -> Index:
        """The first of a block of the current group's channels."""
        return self.problem.batch * (self.image.shape[-1] // extent_of(self.problem.batch)) + block * self.depth


class _Im2col(_ImageOperand):
    def copies(self, load: Index, tile_m: int) -> TmaCopies:
        """The walk starts under the first tap of the tile's first pixel, and reads each pixel at one tap's offset."""
        image, inner = self.image, self.image.windows[::-1]
        number, *pixel = ix.unflatten(self.problem.row, (image.shape[0], *self.outputs))
        *taps, block = ix.unflatten(load, (*(window.taps for window in image.windows), steps_per_tap(self.problem)))
        corner = [window.source(output, 0) for window, output in zip(inner, pixel[::-1], strict=True)]
        offsets = [tap * window.dilation for window, tap in zip(inner, taps[::-1], strict=True)]

        tensor_map = TensorMap(
            image.buffer,
            image.start,
            self.problem.format,
            shape=image.shape[::-1],
            strides=image.strides[-2::-1],
            lower=tuple(-window.before for window in inner),
            upper=tuple(window.after - window.reach for window in inner),
            steps=tuple(window.stride for window in inner),
            box=(self.depth, tile_m),
        )
        return TmaCopies(tensor_map, [(self.channel(block), *corner, number, *offsets)])


class _Patches(_ImageOperand):
    """Each slab is a rectangle of output pixels. Its input is read once, with a halo, and not once for every tap.

    wgmma reads eight groups of eight adjacent rows. In a rectangle 8 wide, each line is one group. In any other, the
    groups run straight through the lines, and the rows that fall into the halo compute nothing of use.
    """

    def __init__(self, problem: Gemm, image: Image, patch_width: int) -> None:
        super().__init__(problem, image)
        down, across = self.image.windows
        self.patch_width, self.taps = patch_width, down.taps * across.taps
        self.pitch = patch_width + across.reach
        self.group_pitch = self.pitch if patch_width == 8 else 8
        self.patch_height = 8 if patch_width == 8 else (64 + across.reach) // self.pitch

        height, width = self.outputs
        self.grid = image.shape[0], ix.ceil_divide(height, self.patch_height), ix.ceil_divide(width, patch_width)
        self.rows = 64 * ix.product(self.grid)

        self.loaded_bytes = self.pitch * (self.patch_height + down.reach) * STEP_BYTES
        read_bytes = (7 * self.group_pitch + 8 + down.reach * self.pitch + across.reach) * STEP_BYTES
        self.slab_bytes = math.ceil(max(self.loaded_bytes, read_bytes) / 1024) * 1024
        self.eight_rows_bytes = self.group_pitch * STEP_BYTES

    @property
    def is_useful(self) -> bool:
        fits = self.slab_bytes <= _LARGEST_PATCH * STEP_BYTES and ix.upper(self.rows) <= MAX_TILED_EXTENT
        return self.taps > 1 and fits

    def _corner(self, slab: Index) -> tuple[Index, Index, Index]:
        """The image, line and column of a slab's first pixel. Past the last slab, the image does not exist."""
        lines = slab // self.grid[2]
        return lines // self.grid[1], lines % self.grid[1] * self.patch_height, slab % self.grid[2] * self.patch_width

    def copies(self, load: Index, tile_m: int) -> TmaCopies:
        image = self.image
        down, across = image.windows
        corners = (self._corner(self._tiled_row(tile_m) // 64 + slab) for slab in range(tile_m // 64))
        coordinates = [
            (self.channel(load), across.source(column, 0), down.source(line, 0), number)
            for number, line, column in corners
        ]
        box = self.depth, self.pitch, self.patch_height + down.reach, 1
        layout = image.shape[::-1], image.strides[-2::-1]
        return TmaCopies(TensorMap(image.buffer, image.start, self.problem.format, *layout, box), coordinates)

    def result_row(self, row: Index) -> tuple[Index, sc.Conditions]:
        number, top, left = self._corner(row // 64)
        position = row // 8 % 8 * self.group_pitch + row % 8
        line, column = position // self.pitch, position % self.pitch

        pixel = number, top + line, left + column
        shape = self.image.shape[0], *self.outputs
        limits = zip((line, column, *pixel), (self.patch_height, self.patch_width, *shape), strict=True)
        return ix.flatten(pixel, shape), tuple(extent - 1 - coordinate for coordinate, extent in limits)

    def tap_row(self, tap: Index) -> Index:
        down, across = self.image.windows
        return tap // across.taps * down.dilation * self.pitch + tap % across.taps * across.dilation


def left_operand(problem: Gemm, patch_width: int) -> LeftOperand:
    """`patch_width` is 0 for an operand that does not come as patches."""
    match problem.left.layout:
        case Strided() as matrix:
            return _Matrix(problem, matrix)
        case Image() as image:
            return _Patches(problem, image, patch_width) if patch_width else _Im2col(problem, image)
    raise TypeError(problem.left.layout)


def left_operands(problem: Gemm, sizes: Sizes) -> list[LeftOperand]:
    """The plain way, and for a convolution of stride 1 also the patches that cover its output in the fewest slabs."""
    image = problem.left.layout
    plain = left_operand(problem, 0)
    if not isinstance(image, Image) or len(image.windows) > 2 or any(window.stride > 1 for window in image.windows):
        return [plain]

    shapes = (_Patches(problem, image, width) for width in range(2, 65))
    useful = [patches for patches in shapes if patches.is_useful]
    best = min(useful, key=lambda patches: (ix.concrete(patches.rows, sizes), patches.slab_bytes), default=None)
    return [plain, best] if best else [plain]
