"""How the micro-kernel gets at a GEMM's operands: the left one by lines, and the right one in panels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Tensor, Window
from mlcc.ir.ops.windows import read_window
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array, DType, TensorType
from mlcc.problems import Gemm, Image, Patches, Problem, Weights, extent_of
from mlcc.targets.common.source import braced, constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.templates.staging import stage

FEW_CHANNELS = 8  # With fewer, finding each tap's line would take longer than multiplying it.


def line_start(problem: Problem, element: sc.Scalar, depth: Index) -> sc.Load | None:
    """The first element of a line of float32 that lies adjacent in memory, if this is an element of one."""
    if not isinstance(element, sc.Load) or problem.slots[element.buffer].dtype is not DType.FLOAT32:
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
    axes = ix.axes_of(source.shape)
    return Tensor(TensorType(DType.FLOAT32, source.shape), lambda at: sc.substitute(source.element, ix.bind(axes, at)))


def output_pixels(source: Patches) -> ix.Shape:
    spatial = (window.outputs(extent) for window, extent in zip(source.windows, source.shape[1:-1], strict=True))
    return source.shape[0], *spatial


@dataclass(frozen=True)
class Lines:
    """A row is a position in the shape `places`, and its depth runs over `segments` and then along a line."""

    places: ix.Shape
    segments: ix.Shape
    length: Dim
    stride: int = 1
    staged: ix.Shape | None = None  # The shape of the copy that the lines are in, if they need one.


def plan_lines(problem: Gemm) -> Lines:
    source = convolved(problem)
    if source is None:
        rows, depth = extent_of(problem.row), extent_of(problem.depth)
        batches = extent_of(problem.batch) if problem.left.element.depends_on(problem.batch) else 1
        is_in_place = line_start(problem, problem.left.element, problem.depth) is not None
        return Lines((rows,), (), depth, staged=None if is_in_place else (batches, rows, depth))

    pixels, taps = output_pixels(source), tuple(window.taps for window in source.windows)
    channels = source.shape[-1] // extent_of(problem.batch)
    is_in_place = isinstance(problem.left.layout, Image) and problem.format.dtype is DType.FLOAT32
    if is_in_place and ix.upper(channels) >= FEW_CHANNELS:
        return Lines(pixels, taps, channels)

    # With the padding written out, a line may run on across the taps of the last axis.
    padded = [
        (count - 1) * window.stride + window.reach + 1 for window, count in zip(source.windows, pixels[1:], strict=True)
    ]
    dilation = source.windows[-1].dilation
    if source.channels_first:
        return Lines(pixels, (channels, *taps[:-1]), taps[-1], dilation, (pixels[0], source.shape[-1], *padded))
    staged = pixels[0], *padded, source.shape[-1]
    if dilation == 1 and problem.batch == 0:
        return Lines(pixels, taps[:-1], taps[-1] * channels, staged=staged)
    return Lines(pixels, taps, channels, staged=staged)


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
    address = finding.address(start.buffer, start.offset) if isinstance(start, sc.Load) else "zeros"
    if isinstance(start, sc.Load) and start.mask:
        address = f"{finding.conditions(start.mask)} ? {address} : zeros"

    members = [
        *constants({"STRIDE": lines.stride}),
        f"struct Place {{ int digits[{len(place)}]; }};",
        *([f"static inline float zeros[{ix.upper(lines.length)}];"] if address.endswith("zeros") else []),
        index_method(problem, "segments", ix.product(lines.segments)),
        index_method(problem, "length", ix.maximum(lines.length, 0)),
        method("Place", "locate", ["row"], [*locating.lines, f"return {braced(digits)};"]),
        method("const float*", "line", ["batch", "Place place", "segment"], [*finding.lines, f"return {address};"]),
    ]
    return struct("Left", members)


def _row_line(writer: KernelWriter, problem: Gemm, lanes: int, row: Index) -> sc.Scalar:
    def element(*index: Index) -> sc.Scalar:
        return sc.substitute(problem.left.element, ix.bind([problem.batch, problem.row, problem.depth], index))

    if shape := plan_lines(problem).staged:
        return stage(writer, lanes, shape, element)[0 if shape[0] == 1 else problem.batch, row, 0]
    return element(problem.batch, row, 0)


def _pixel_line(
    writer: KernelWriter, problem: Gemm, lanes: int, source: Patches, pixel: Sequence[Index], segment: Sequence[Index]
) -> sc.Scalar:
    x, shape = as_tensor(source), plan_lines(problem).staged
    first_channel = problem.batch * (source.shape[-1] // extent_of(problem.batch))
    if shape is None:
        return read_window(x, source.windows, pixel, segment, first_channel, 0)

    shifts = [Window(1, before=window.before) for window in source.windows]

    def element(image: Index, *rest: Index) -> sc.Scalar:
        channel, spatial = (rest[0], rest[1:]) if source.channels_first else (rest[-1], rest[:-1])
        return read_window(x, shifts, (image, *spatial), [0] * len(shifts), channel, 0)

    channel, taps = (segment[0], segment[1:]) if source.channels_first else (0, segment)
    spatial = [
        at * window.stride + tap * window.dilation
        for window, at, tap in zip(source.windows, pixel[1:], (*taps, 0), strict=False)
    ]
    index = (first_channel + channel, *spatial) if source.channels_first else (*spatial, first_channel)
    return stage(writer, lanes, shape, element)[(pixel[0], *index)]


# ---- The right operand ----


def into_panels(matrices: Array, width: int) -> Array:
    """From `[..., column, depth]` to `[..., panel, depth, width]`, with zeros past the last column."""
    *batches, columns, depth = matrices.shape
    padded = (
        np.pad(matrices, [*[(0, 0)] * len(batches), (0, -columns % width), (0, 0)]) if columns % width else matrices
    )
    return padded.reshape(*batches, -1, width, depth).swapaxes(-1, -2)


@dataclass(frozen=True)
class Panels:
    width: int

    def __call__(self, weights: Array) -> Array:
        return into_panels(weights, self.width)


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


def right_definition(writer: KernelWriter, problem: Gemm, lanes: int, width: int) -> str:
    right, columns, depth = problem.right, count_of(problem.column), count_of(problem.depth)
    is_batched = right.element.depends_on(problem.batch)
    if isinstance(right.layout, Weights):
        slot = right.layout.buffer
    else:

        def element(*index: Index) -> sc.Scalar:
            return sc.substitute(right.element, ix.bind([problem.batch, problem.column, problem.depth], index))

        stage_panels(writer, lanes, width, (extent_of(problem.batch) if is_batched else 1,), columns, (depth,), element)
        slot = len(writer.problem.slots) - 1

    emitter = Emitter(writer.problem)
    address = emitter.address(slot, problem.batch * ix.round_up(columns, width) * depth if is_batched else 0)
    return struct("Right", [method("const auto*", "panels", ["batch"], [*emitter.lines, f"return {address};"])])
