"""The operands of matrix kernels, and how they lie in memory.

`Strided.of` and `Image.of` are the only places that recognise a layout. Templates use them to tell fusion what they
can address, and lowering uses them to describe what fusion arranged.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Conv, Unpack, Window
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array
from mlcc.problems.base import count_points, extent_of
from mlcc.problems.keys import tagged


@dataclass(frozen=True)
class Strided:
    """A matrix in a buffer of the format's own type, at `start + outer * outer_stride + depth * depth_stride`.

    `start` may depend on the batch variable. One of the strides is 1; the other, and `start`, are whole vectors.
    """

    buffer: int
    start: Index
    outer_stride: Dim
    depth_stride: Dim

    tag = "Strided"

    @staticmethod
    def of(element: sc.Scalar, outer: Index, depth: Index, vector: int) -> Strided | None:
        """The layout of a matrix with this element, if it has one whose lines start at multiples of `vector`."""
        if (linear := _linear_load(element, (outer, depth))) is None:
            return None
        buffer, start, (outer_stride, depth_stride) = linear

        # An axis of extent 1 has no stride of its own, so it gets the one that suits.
        if depth == 0:
            depth_stride = ix.round_up(ix.upper(extent_of(outer)), vector) if outer_stride == 1 else 1
        if outer == 0:
            outer_stride = ix.round_up(ix.upper(extent_of(depth)), vector) if depth_stride == 1 else 1

        if 1 not in (outer_stride, depth_stride):
            return None
        layout = Strided(buffer, start, outer_stride, depth_stride)
        return layout if _is_aligned(start, [layout.pitch], vector) else None

    @property
    def is_transposed(self) -> bool:
        """Whether memory is adjacent along the outer axis, and not along the depth."""
        return self.depth_stride != 1

    @property
    def pitch(self) -> Dim:
        return self.depth_stride if self.is_transposed else self.outer_stride

    @property
    def key(self) -> str:
        return tagged(self.tag, self.buffer, self.start, self.outer_stride, self.depth_stride)


@dataclass(frozen=True)
class Image:
    """A convolution's input, channels last and adjacent, in a buffer of the format's own type.

    The GEMM's rows are output pixels, its batch is the group, and its depth runs over taps and then over the
    group's channels. `start`, the strides and the channels of a group are whole vectors.
    """

    buffer: int
    start: Dim
    shape: ix.Shape  # [images, *spatial, channels of all groups]
    strides: ix.Shape
    windows: tuple[Window, ...]

    tag = "Image"

    @staticmethod
    def of(element: sc.Scalar, shape: ix.Shape, conv: Conv, vector: int) -> Image | None:
        """The layout of an input whose element at `axes_of(shape)` is this, if it has one."""
        if (linear := _linear_load(element, ix.axes_of(shape))) is None:
            return None
        buffer, start, strides = linear
        if strides[-1] != 1:
            return None

        for axis in reversed(range(len(shape) - 1)):
            if shape[axis] == 1:
                strides[axis] = strides[axis + 1] * shape[axis + 1]
        is_aligned = _is_aligned(start, [shape[-1] // conv.groups, *strides[:-1]], vector)
        return Image(buffer, start, shape, tuple(strides), conv.windows) if is_aligned else None

    @property
    def key(self) -> str:
        return tagged(self.tag, self.buffer, self.start, self.shape, self.strides, _window_keys(self.windows))


@dataclass(frozen=True)
class Weights:
    """A constant array `[1 or batches, outer, depth]` in a buffer of its own, which a template may repack.

    If it is `shared` with other problems, every template of a backend must pack it alike.
    """

    buffer: int
    batched: bool
    shared: bool = False
    pick: Index | None = None  # The matrix that a batch multiplies by, if data chooses it.

    tag = "Weights"

    @property
    def key(self) -> str:
        return tagged(self.tag, self.buffer, self.batched, *["shared"] * self.shared, *_pick_key(self.pick))


@dataclass(frozen=True)
class Codes:
    """Quantised weights, as the inputs of `op` in buffers of their own, which a template may repack.

    The codes and the parameters both start with the axes `[1 or batches, outer]`.
    """

    buffer: int
    batched: bool
    op: Unpack
    parameters: int
    has_zero: bool  # Whether a zero point follows each scale.
    codebook: int | None
    pick: Index | None = None  # As for `Weights`.

    tag = "Codes"

    @property
    def key(self) -> str:
        packing = self.op.bits, self.op.group, self.parameters, self.has_zero, self.codebook
        flags = *["bytes"] * self.op.byte_inputs, *_pick_key(self.pick)
        return tagged(self.tag, self.buffer, self.batched, *packing, *flags)


@dataclass(frozen=True)
class Patches:
    """The input of a convolution that is no `Image`, for a template that evaluates each of its elements just once.

    The GEMM's depth runs over taps and then channels or, if `channels_first`, the other way round.
    """

    element: sc.Scalar  # In terms of `axes_of(shape)`.
    shape: ix.Shape  # [images, *spatial, channels of all groups]
    windows: tuple[Window, ...]
    channels_first: bool

    @property
    def key(self) -> str:
        return tagged("Patches", self.element, self.shape, _window_keys(self.windows), self.channels_first)


@dataclass(frozen=True)
class Operand:
    """A matrix. `element` always says what it holds; `layout`, if there is one, allows copying it in bulk."""

    element: sc.Scalar
    layout: Strided | Image | Weights | Codes | None = None
    patches: Patches | None = None

    @property
    def key(self) -> str:
        return tagged("Operand", self.element, self.layout, self.patches)

    def matrices(self, evaluator: Evaluator, outer: Index, depth: Index) -> Array:
        """`[batch, outer, depth]`, at the evaluator's values of batch and `outer`, and at all of `depth`."""
        outers = evaluator.index(outer).reshape(1, -1, 1)
        depths = np.arange(count_points([depth], evaluator.sizes))
        values = evaluator.over({outer: outers, depth: depths}).scalar(self.element)
        exact = np.float32 if self.element.dtype.is_float else np.float64  # Sums of bytes can pass 2^24.
        return np.broadcast_to(values, np.broadcast_shapes(values.shape, outers.shape, depths.shape)).astype(exact)


def _linear_load(element: sc.Scalar, variables: Sequence[Index]) -> tuple[int, Index, list[Dim]] | None:
    """A plain load's buffer, and its address as a start plus a stride for each variable."""
    if not isinstance(element, sc.Load) or element.mask or sc.lookups_in(element):
        return None
    start, strides = element.offset, []
    for variable in variables:
        if (linear := stride_along(start, variable)) is None:
            return None
        start, stride = linear
        strides.append(stride)
    return element.buffer, start, strides


def _is_aligned(start: Index, strides: Sequence[Dim], vector: int) -> bool:
    goes_forwards = ix.never_negative(start) and all(ix.never_negative(stride) and stride != 0 for stride in strides)
    return goes_forwards and all(ix.divides(vector, offset) for offset in (start, *strides))


def _pick_key(pick: Index | None) -> list[str]:
    return [] if pick is None else ["picked"]  # The operand's element has the rest.


def _window_keys(windows: Sequence[Window]) -> list[str]:
    return [
        tagged("Window", window.taps, window.stride, window.dilation, window.before, window.after) for window in windows
    ]
