"""How the micro-kernel gets at a GEMM's operands: the left one by lines, and the right one in panels.

Lines are measured in its steps, each of which takes a float, or a *word* of four channels of bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Tensor, Window
from mlcc.ir.ops.windows import read_window
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array, DType, TensorType
from mlcc.problems import Format, Gemm, Image, Patches, Problem, Weights, extent_of
from mlcc.targets.common.source import braced, constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.templates.staging import stage
from mlcc.targets.template import ElementPacking, Packing

FEW_CHANNELS = 8  # With fewer steps, finding each tap's line would take longer than multiplying it.
WORD = 4


def terms_in_step(problem: Gemm) -> int:
    return WORD if problem.format is Format.INT8 else 1


def line_start(problem: Problem, element: sc.Scalar, depth: Index) -> sc.Load | None:
    """The first element of a line that lies adjacent in memory and needs no widening, if this is an element of one."""
    if not isinstance(element, sc.Load) or problem.slots[element.buffer].dtype is not element.dtype:
        return None
    start = sc.substitute(element, ix.bind([depth], [0]))
    is_adjacent = depth == 0 or (stride_along(element.offset, depth) or (0, 0))[1] == 1
    is_whole = not any(ix.depends_on(condition, depth) for condition in element.mask)
    return start if is_adjacent and is_whole and isinstance(start, sc.Load) else None


def convolved(problem: Gemm) -> Patches | None:
    """The input of a convolution that is not simply a matrix product."""
    image = problem.left.layout
    if not isinstance(image, Image):
        return problem.left.patches
    offset = image.start + ix.total(
        at * stride for at, stride in zip(ix.axes_of(image.shape), image.strides, strict=True)
    )
    element = sc.load(problem.slots[image.buffer].dtype, image.buffer, offset)
    return Patches(element, image.shape, image.windows, channels_first=False)


def as_tensor(source: Patches) -> Tensor:
    axes, own = ix.axes_of(source.shape), TensorType(source.element.dtype, source.shape)
    return Tensor(own, lambda at: sc.substitute(source.element, ix.bind(axes, at)))


def output_pixels(source: Patches) -> ix.Shape:
    spatial = (window.outputs(extent) for window, extent in zip(source.windows, source.shape[1:-1], strict=True))
    return source.shape[0], *spatial


def _depth_digits(problem: Gemm) -> tuple[Dim, Dim, Dim]:
    """The depth as taps before the channels, the channels, and taps after them."""
    source = convolved(problem)
    taps = ix.product(window.taps for window in source.windows) if source else 1
    channels = extent_of(problem.depth) // taps
    return (1, channels, taps) if source and source.channels_first else (taps, channels, 1)


def _or_zero(position: Index, extent: Dim, element: Callable[[], sc.Scalar], dtype: DType) -> sc.Scalar:
    return sc.guard([extent - 1 - position], element, sc.literal(0, dtype))


def _word(first: Index, extent: Dim, byte: Callable[[Index], sc.Scalar]) -> sc.Scalar:
    """The bytes from `first` on as an int32, with zeros from `extent` on."""

    def shifted(place: int) -> sc.Scalar:
        value = _or_zero(first + place, extent, lambda: sc.cast(byte(first + place), DType.INT32), DType.INT32)
        return (value & 255) * (1 << 8 * place)

    return reduce(sc.Scalar.__or__, map(shifted, range(WORD)))


# ---- The left operand ----


@dataclass(frozen=True)
class Lines:
    """A row is a position in the shape `places`, and its depth runs over `segments` and then along a line."""

    places: ix.Shape
    segments: ix.Shape
    length: Dim
    stride: int = 1
    staged: ix.Shape | None = None  # The shape in steps of the copy that the lines are in, if they need one.

    @property
    def steps(self) -> Dim:
        return ix.product(self.segments) * self.length


@lru_cache(maxsize=512)
def plan_lines(problem: Gemm) -> Lines:
    source, terms = convolved(problem), terms_in_step(problem)
    _, channels, _ = _depth_digits(problem)
    steps, is_whole = ix.ceil_divide(channels, terms), ix.divides(terms, channels)
    if source is None:
        rows = extent_of(problem.row)
        batches = extent_of(problem.batch) if problem.left.element.depends_on(problem.batch) else 1
        is_in_place = is_whole and line_start(problem, problem.left.element, problem.depth) is not None
        return Lines((rows,), (), steps, staged=None if is_in_place else (batches, rows, steps))

    pixels, taps = output_pixels(source), tuple(window.taps for window in source.windows)
    is_in_place = isinstance(problem.left.layout, Image) and not problem.format.dtype.is_half
    if is_in_place and ix.upper(steps) >= FEW_CHANNELS:
        return Lines(pixels, taps, steps)

    # With the padding written out, a line may run on across the taps of the last axis.
    padded = [
        (count - 1) * window.stride + window.reach + 1 for window, count in zip(source.windows, pixels[1:], strict=True)
    ]
    dilation, all_steps = source.windows[-1].dilation, extent_of(problem.batch) * steps
    if source.channels_first:
        return Lines(pixels, (steps, *taps[:-1]), taps[-1], dilation, (pixels[0], all_steps, *padded))
    staged = pixels[0], *padded, all_steps
    if dilation == 1 and problem.batch == 0:
        return Lines(pixels, taps[:-1], taps[-1] * steps, staged=staged)
    return Lines(pixels, taps, steps, staged=staged)


def left_definition(writer: KernelWriter, problem: Gemm, lanes: int) -> str:
    lines = plan_lines(problem)
    place = ix.axes_of(lines.places, "place")
    segment = ix.unflatten(ix.variable("segment", ix.product(lines.segments)), lines.segments)
    source = convolved(problem)
    start = (
        _pixel_line(writer, problem, lanes, source, place, segment)
        if source
        else _row_line(writer, problem, lanes, place[0])
    )

    locating = Emitter(writer.problem)
    digits = [locating.index(digit) for digit in ix.unflatten(ix.variable("row", extent_of(problem.row)), lines.places)]
    finding = Emitter(writer.problem)
    finding.write(
        f"[[maybe_unused]] const auto [{', '.join(f'place{axis}' for axis in range(len(place)))}] = place.digits;"
    )
    step = "Word" if problem.format is Format.INT8 else "float"
    address = (
        f"(const {step}*)({finding.address(start.buffer, start.offset)})" if isinstance(start, sc.Load) else "zeros"
    )
    if isinstance(start, sc.Load) and start.mask:
        address = f"{finding.conditions(start.mask)} ? {address} : zeros"

    members = [
        *constants({"STRIDE": lines.stride}),
        f"struct Place {{ int digits[{len(place)}]; }};",
        *([f"static inline {step} zeros[{ix.upper(lines.length)}];"] if address.endswith("zeros") else []),
        index_method(problem, "segments", ix.product(lines.segments)),
        index_method(problem, "length", ix.maximum(lines.length, 0)),
        method("Place", "locate", ["row"], [*locating.lines, f"return {braced(digits)};"]),
        method(f"const {step}*", "line", ["batch", "Place place", "segment"], [*finding.lines, f"return {address};"]),
    ]
    return struct("Left", members)


def _row_line(writer: KernelWriter, problem: Gemm, lanes: int, row: Index) -> sc.Scalar:
    left = problem.left.element

    def element(*index: Index) -> sc.Scalar:
        bindings = ix.bind([problem.batch, problem.row, problem.depth], index)
        return _or_zero(index[-1], extent_of(problem.depth), lambda: sc.substitute(left, bindings), left.dtype)

    if shape := plan_lines(problem).staged:
        staged = stage(writer, lanes, (*shape[:-1], shape[-1] * terms_in_step(problem)), element)
        return staged[0 if shape[0] == 1 else problem.batch, row, 0]
    return sc.substitute(left, ix.bind([problem.row, problem.depth], [row, 0]))


def _pixel_line(
    writer: KernelWriter, problem: Gemm, lanes: int, source: Patches, pixel: Sequence[Index], segment: Sequence[Index]
) -> sc.Scalar:
    x, shape, terms = as_tensor(source), plan_lines(problem).staged, terms_in_step(problem)
    _, channels, _ = _depth_digits(problem)
    if shape is None:
        return read_window(x, source.windows, pixel, segment, problem.batch * channels, 0)

    shifts = [Window(1, before=window.before) for window in source.windows]
    steps = ix.ceil_divide(channels, terms)

    def read(place: Sequence[Index], group: Index, channel: Index) -> sc.Scalar:
        return read_window(x, shifts, place, [0] * len(shifts), group * channels + channel, 0)

    def of_plane(image: Index, plane: Index, *spatial: Index) -> sc.Scalar:
        group, step = plane // steps, plane % steps
        if terms == 1:
            return read((image, *spatial), group, step)
        return _word(step * WORD, channels, lambda channel: read((image, *spatial), group, channel))

    def of_pixel(*index: Index) -> sc.Scalar:
        group, channel = index[-1] // (steps * terms), index[-1] % (steps * terms)
        return _or_zero(channel, channels, lambda: read(index[:-1], group, channel), x.type.dtype)

    step, taps = (segment[0], segment[1:]) if source.channels_first else (0, segment)
    spatial = [
        at * window.stride + tap * window.dilation
        for window, at, tap in zip(source.windows, pixel[1:], (*taps, 0), strict=False)
    ]
    if source.channels_first:
        return stage(writer, lanes, shape, of_plane)[(pixel[0], problem.batch * steps + step, *spatial)]
    staged = stage(writer, lanes, (*shape[:-1], shape[-1] * terms), of_pixel)
    return staged[(pixel[0], *spatial, problem.batch * steps * terms)]


# ---- The right operand ----


def into_panels(matrices: Array, width: int) -> Array:
    """From `[..., column, depth]` to `[..., panel, depth, width]`, with zeros past the last column."""
    *batches, columns, depth = matrices.shape
    padded = (
        np.pad(matrices, [*[(0, 0)] * len(batches), (0, -columns % width), (0, 0)]) if columns % width else matrices
    )
    return padded.reshape(*batches, -1, width, depth).swapaxes(-1, -2)


@dataclass(frozen=True)
class Panels(ElementPacking):
    width: int

    def __call__(self, weights: Array) -> Array:
        return into_panels(weights, self.width)

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        return (column // self.width * shape[1] + depth) * self.width + column % self.width


def stage_panels(
    writer: KernelWriter,
    lanes: int,
    width: int,
    leading: ix.Shape,
    columns: Dim,
    depth: ix.Shape,
    element: Callable[..., sc.Scalar],
) -> Tensor:
    """As `[*leading, panel, *depth, width]`, from `element(*leading, column, *depth)`."""

    def padded(*index: Index) -> sc.Scalar:
        panel, *inner, within = index[len(leading) :]
        column = panel * width + within
        value = element(*index[: len(leading)], column, *inner)
        return sc.guard([columns - 1 - column], lambda: value, sc.literal(0, value.dtype))

    return stage(writer, lanes, (*leading, ix.ceil_divide(columns, width), *depth, width), padded)


@dataclass(frozen=True)
class WordPanels:
    """Panels of words, for a depth that has these `_depth_digits`."""

    width: int
    digits: tuple[int, ...]

    def __call__(self, weights: Array) -> Array:
        before, channels, after = self.digits
        padded = np.pad(weights.reshape(-1, before, channels, after), [(0, 0), (0, 0), (0, -channels % WORD), (0, 0)])
        words = np.ascontiguousarray(padded.reshape(len(padded), before, -1, WORD, after).swapaxes(-1, -2))
        panels = into_panels(words.reshape(*weights.shape[:-1], -1).view(np.int32), self.width)
        return np.ascontiguousarray(panels).view(np.int8)


def weight_packing(problem: Gemm, width: int) -> Packing:
    if problem.format is Format.INT8:
        return WordPanels(width, tuple(map(ix.upper, _depth_digits(problem))))
    return Panels(width)


def right_definition(writer: KernelWriter, problem: Gemm, lanes: int, width: int) -> str:
    right, columns, steps = problem.right, count_of(problem.column), ix.maximum(plan_lines(problem).steps, 0)
    is_batched, has_words = right.element.depends_on(problem.batch), problem.format is Format.INT8

    def element(batch: Index, column: Index, depth: Index) -> sc.Scalar:
        return sc.substitute(
            right.element, ix.bind([problem.batch, problem.column, problem.depth], [batch, column, depth])
        )

    def word(batch: Index, column: Index, step: Index) -> sc.Scalar:
        before, channels, after = digits = _depth_digits(problem)
        first, middle, last = ix.unflatten(step, (before, ix.ceil_divide(channels, WORD), after))
        return _word(middle * WORD, channels, lambda at: element(batch, column, ix.flatten((first, at, last), digits)))

    if isinstance(right.layout, Weights):
        slot = right.layout.buffer
    else:
        batches = extent_of(problem.batch) if is_batched else 1
        stage_panels(writer, lanes, width, (batches,), columns, (steps,), word if has_words else element)
        slot = len(writer.problem.slots) - 1

    emitter = Emitter(writer.problem)
    matrix = problem.matrix if isinstance(right.layout, Weights) or not is_batched else problem.batch
    offset = emitter.offset(matrix * ix.round_up(columns, width) * steps)
    first = f"(const int32_t*)p.b{slot}" if has_words else f"p.b{slot}"
    return struct(
        "Right", [method("const auto*", "panels", ["batch"], [*emitter.lines, f"return {first} + ({offset});"])]
    )
