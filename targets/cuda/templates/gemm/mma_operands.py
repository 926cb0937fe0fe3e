"""Chooses each operand's route into the mma.sync GEMM, and generates its struct for gemm/mma_operands.cuh."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.index import Dim, Index
from mlcc.ir.types import Array
from mlcc.problems import Access, Format, Gemm, Image, Operand, Strided, Weights, extent_of
from mlcc.targets.common.widths import is_wide
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method
from mlcc.targets.cuda.codegen.prologue import PrologueCode, is_depth_adjacent, matrix_prologue
from mlcc.targets.cuda.templates.gemm import codes
from mlcc.targets.cuda.templates.gemm.codes import CodeLayout
from mlcc.targets.cuda.templates.gemm.shared_weights import SharedLayout
from mlcc.targets.cuda.templates.gemm.tiled import STEP_BYTES, round_weights, step_depth, vector_elements
from mlcc.targets.template import ElementPacking


@dataclass(frozen=True)
class StepPacking(ElementPacking):
    """`[batch, column, depth]` to `[batch, step, column, depth within it]`: any tile's stage is one run of memory."""

    format: Format
    columns: int
    depth: int

    def __call__(self, weights: Array) -> Array:
        step = STEP_BYTES // self.format.dtype.bytes
        rounded = round_weights(weights, self.format).reshape(-1, self.columns, self.depth)
        padded = np.pad(rounded, [(0, 0), (0, 0), (0, -self.depth % step)])
        return np.ascontiguousarray(padded.reshape(len(padded), self.columns, -1, step).swapaxes(1, 2))

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        step = STEP_BYTES // self.format.dtype.bytes
        return (depth // step * self.columns + column) * step + depth % step


@dataclass(frozen=True)
class Addressing:
    """An operand that cp.async can fetch. Each place is an offset and then coordinates; the two places add up.

    `outer_place` is in terms of the variables `batch` and `outer`, and `depth_place` of `depth`. An element is zero
    unless each coordinate is in the range of its limit.
    """

    buffer: int
    outer_place: tuple[Index, ...]
    depth_place: tuple[Index, ...]
    depths: Dim
    limits: tuple[Dim, ...] = ()
    transposed: bool = False
    packing: ElementPacking | None = None


@lru_cache(maxsize=256)
def addressing(problem: Gemm, operand: Operand, axis: Index) -> Addressing | None:
    layout, depths = operand.layout, extent_of(problem.depth)
    dtype = problem.format.dtype if operand == problem.left else problem.format.right_dtype
    if not isinstance(layout, Weights | Image | Strided) or problem.slots[layout.buffer].dtype != dtype:
        return None

    batch, outer = ix.variable("batch", extent_of(problem.batch)), ix.variable("outer", extent_of(axis))
    depth = ix.variable("depth", depths)
    if isinstance(layout, Image):
        return _image_addressing(problem, layout, batch, outer, depth)
    if isinstance(layout, Weights):
        return _weight_addressing(problem, layout, outer)

    start = ix.substitute(layout.start, ix.bind([problem.batch], [batch]))
    line = outer * layout.outer_stride
    along_depth = layout.depth_stride == 1 and ix.divides(vector_elements(problem), line)
    if not along_depth and dtype.bytes == 1:
        return None
    return Addressing(
        layout.buffer, (start + line,), (depth * layout.depth_stride,), depths, transposed=not along_depth
    )


def _weight_addressing(problem: Gemm, weights: Weights, column: Index) -> Addressing:
    """Of what `StepPacking` makes, or of the shared layout."""
    columns, depths = ix.concrete(extent_of(problem.column)), extent_of(problem.depth)
    step = step_depth(problem)
    padded = ix.round_up(depths, step)
    depth = ix.variable("depth", padded)
    if shared := SharedLayout.of(problem):
        locate = partial(shared.locate, (columns, shared.depth))
        return Addressing(weights.buffer, (locate(column, 0),), (locate(0, depth),), padded, packing=shared)

    outer_place = (problem.matrix * columns * padded + column * step,)
    depth_place = (depth // step * step * columns + depth % step,)
    packing = StepPacking(problem.format, columns, ix.concrete(depths))
    return Addressing(weights.buffer, outer_place, depth_place, padded, packing=packing)


def _image_addressing(problem: Gemm, image: Image, group: Index, row: Index, depth: Index) -> Addressing:
    images, *spatial, channels = image.shape
    channels //= extent_of(problem.batch)
    outputs = [window.outputs(extent) for window, extent in zip(image.windows, spatial, strict=True)]

    number, *pixel = ix.unflatten(row, [images, *outputs])
    *taps, channel = ix.unflatten(depth, [*(window.taps for window in image.windows), channels])
    corner = [window.source(output, 0) for window, output in zip(image.windows, pixel, strict=True)]
    reach = [tap * window.dilation for window, tap in zip(image.windows, taps, strict=True)]
    padded = [axis for axis, window in enumerate(image.windows) if window.before != 0 or window.after != 0]

    def place(start: Index, coordinates: list[Index]) -> tuple[Index, ...]:
        offset = ix.total(
            coordinate * stride for coordinate, stride in zip(coordinates, image.strides[1:], strict=False)
        )
        return start + offset, *(coordinates[axis] for axis in padded)

    outer_place = place(image.start + number * image.strides[0] + group * channels, corner)
    limits = tuple(spatial[axis] for axis in padded)
    return Addressing(image.buffer, outer_place, place(channel, reach), extent_of(problem.depth), limits)


class MmaLoader:
    """Brings in one operand, for depth groups of `threads` threads and tiles that span `outer` of `axis`.

    Its route is cp.async if that can address it, and otherwise a prologue.
    """

    def __init__(
        self, problem: Gemm, operand: Operand, axis: Index, outer: int, threads: int, groups: int,
        copy: Addressing | None = None,
    ) -> None:  # fmt: skip
        self.problem, self.axis, self.outer, self.threads = problem, axis, outer, threads
        self._element = operand.element
        self.stride = step_depth(problem) * groups
        self.passes = 8 * outer // threads

        copy = copy or addressing(problem, operand, axis)
        widths = (1, vector_elements(problem))
        self.route = copy or matrix_prologue(problem, operand.element, axis, (outer, self.stride), widths)
        self.prologue = self.route if isinstance(self.route, PrologueCode) else None
        self.transposed = copy is not None and copy.transposed
        self.packings = {copy.buffer: copy.packing} if copy and copy.packing else {}
        self.gathered_loads = self.passes * self.prologue.load_instructions if self.prologue else None

    @property
    def is_legal(self) -> bool:
        chunks = self.outer // vector_elements(self.problem)
        return 8 * self.outer % self.threads == 0 and not (self.transposed and self.threads % chunks)

    @property
    def needs_rounding(self) -> bool:
        """Whether fragments are rounded each time that they are read."""
        return self.problem.format is Format.TFLOAT32 and not self.prologue and not self.packings

    def buffers(self, stages: int) -> int:
        steps = ix.upper(ix.ceil_divide(extent_of(self.problem.depth), self.stride))
        return max(1, min(2 if self.prologue else stages, steps))

    def shared_bytes(self, stages: int) -> int:
        padding = 8 if self.transposed else 0
        return self.buffers(stages) * (self.outer + padding) * STEP_BYTES

    @property
    def registers(self) -> int:
        """About how many it occupies during the main loop."""
        if isinstance(self.route, PrologueCode):
            addresses = 0 if self.route.is_vectorised else 3 * self.route.width
            return self.passes * (self.route.registers + 6) + addresses + 8
        affine = not self.route.limits and ix.divides(self.outer, extent_of(self.axis))
        if self.transposed:
            return 4 + self.passes
        return 4 if affine else self.passes * (2 + len(self.route.limits))

    @property
    def starting_registers(self) -> int:
        """A prologue has its first two steps in flight together."""
        return 2 * self.registers if self.prologue else self.registers

    @property
    def instructions(self) -> float:
        """About how many a thread issues for each step."""
        if isinstance(self.route, PrologueCode):
            per_load = 3 if self.route.is_vectorised else 9
            return self.passes * (per_load * self.route.load_instructions + self.route.width + 6)
        return self.passes * (4 + 3 * len(self.route.limits)) + (16 if self.route.limits else 4)

    @property
    def step_bytes(self) -> int:
        """What a depth group reads from global memory in each step."""
        return self.outer * 8 * (self.prologue.bytes if self.prologue else 16)

    def definition(self, name: str, stages: int) -> str:
        if isinstance(self.route, PrologueCode):
            route, members = "Gathered", self.route.members()
            adjacent = self.route.is_vectorised or is_depth_adjacent(self.problem, self._element, self.axis)
            flags = {"CONSTANT": self.route.constant, "DEPTH_ADJACENT": adjacent}
        else:
            route, members = "CopiedTransposed" if self.transposed else "Copied", self._copy_members(self.route)
            flags = {"CONSTANT": self.problem.slots[self.route.buffer].access is Access.WEIGHT}

        head = [f"static constexpr Route ROUTE = Route::{route};"]
        return source.struct(name, [*head, *source.constants({"BUFFERS": self.buffers(stages), **flags}), *members])

    def _copy_members(self, copy: Addressing) -> list[str]:
        outers = extent_of(self.axis)
        flags = {
            "AXES": len(copy.limits),
            "ROUNDED": not self.needs_rounding,
            "RAGGED_OUTER": not ix.divides(self.outer, outers),
            "RAGGED_DEPTH": not ix.divides(self.stride, copy.depths),
            "WHOLE_CHUNKS": ix.divides(vector_elements(self.problem), outers if copy.transposed else copy.depths),
        }

        emitter = Emitter(self.problem)
        tests = [
            f"unsigned(a.coordinates[{axis}] + b.coordinates[{axis}]) < unsigned({emitter.index(limit)})"
            for axis, limit in enumerate(copy.limits)
        ]

        wide = is_wide(copy.outer_place[0], copy.depth_place[0])
        return [
            *source.constants(flags),
            f"static DEVICE auto data(const Parameters& p) {{ return p.b{copy.buffer}; }}",
            index_method(self.problem, "outers", outers),
            index_method(self.problem, "depths", copy.depths),
            self._place_method("outer_place(const Parameters& p, int batch, int outer)", copy.outer_place, wide),
            self._place_method("depth_place(const Parameters& p, int depth)", copy.depth_place, wide),
            source.method(
                f"bool inside(const Parameters& p, const {_place_type(wide)}& a, const {_place_type(wide)}& b)",
                [*emitter.lines, f"return {' && '.join(tests) or 'true'};"],
            ),
        ]

    def _place_method(self, signature: str, place: tuple[Index, ...], wide: bool) -> str:
        emitter = Emitter(self.problem)
        values = ", ".join([emitter.offset(place[0]), *map(emitter.index, place[1:])])
        return source.method(f"{_place_type(wide)} {signature}", [*emitter.lines, f"return {{{values}}};"])


class CodeLoader:
    """The same for a right operand of quantised weights, which takes the gathered route."""

    transposed = needs_rounding = False

    def __init__(self, problem: Gemm, layout: CodeLayout, columns: int, threads: int, groups: int) -> None:
        self.problem, self.layout = problem, layout
        self.passes, self.is_legal = 8 * columns // threads, 8 * columns % threads == 0
        self._stage_bytes = columns * STEP_BYTES
        self._buffers = min(2, math.ceil(layout.depth / (step_depth(problem) * groups)))

        self.gathered_loads = 2 * self.passes
        self.registers = self.passes * 7 + (16 if layout.coding == "Codebook" else 8)
        self.starting_registers = 2 * self.registers
        self.instructions = self.passes * (layout.instructions + 12)
        self.step_bytes = self._stage_bytes // layout.expansion
        self.packings = layout.packing(problem)

    def shared_bytes(self, stages: int) -> int:
        return self._buffers * self._stage_bytes

    def definition(self, name: str, stages: int) -> str:
        flags = {"BUFFERS": self._buffers, "CONSTANT": True, "DEPTH_ADJACENT": True}
        members = ["static constexpr Route ROUTE = Route::Gathered;", *source.constants(flags)]
        operand = source.struct(f"{name} : UnpackedOperand<Codes, Config::FORMAT>", members)
        return f"{codes.definition(self.problem, self.layout)}\n\n{operand}"


@dataclass(frozen=True)
class Resident:
    """A left operand that a chain has left in shared memory, with zeros up to a whole step of depth."""

    buffer: int
    pitch: int


class ResidentLoader:
    """It has nothing to bring in."""

    is_legal, transposed, gathered_loads = True, False, None
    registers = starting_registers = 2
    instructions = step_bytes = 0

    def __init__(self, problem: Gemm, matrix: Resident) -> None:
        self.matrix, self.needs_rounding = matrix, problem.format is Format.TFLOAT32

    def shared_bytes(self, stages: int) -> int:
        return 0

    def definition(self, name: str, stages: int) -> str:
        members = [
            "static constexpr Route ROUTE = Route::Resident;",
            *source.constants({"CONSTANT": True, "PITCH": self.matrix.pitch}),
            f"static DEVICE auto data(const Parameters& p) {{ return p.b{self.matrix.buffer}; }}",
        ]
        return source.struct(name, members)


def _place_type(wide: bool) -> str:
    return "Place<AXES, int64_t>" if wide else "Place<AXES>"
