"""Enumerates the steps that apply to a convolution. Axis 0 is the batch, and the image's axes follow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir import ops
from mlcc.ir.ops import Window
from mlcc.passes.mutation.folds import Fold, FoldAxis
from mlcc.passes.mutation.products import VECTOR, Extents, Product
from mlcc.passes.mutation.steps import (
    IndexMap,
    Label,
    MutationStep,
    Position,
    StepKind,
    StepPart,
    ceil_divide,
    put,
    stretch,
    swapped,
    unchanged,
)

SIDE_BY_SIDE, TILES, DILATION = "batch-to-image", "tiles-to-batch", "dilation-to-batch"


class ConvSteps:
    """`factors` are those to split axes by, besides the ones that the product suggests."""

    def __init__(self, product: Product, op: ops.Conv, factors: Sequence[int], *, changes_channels: bool) -> None:
        self.product, self.op, self.factors, self.changes_channels = product, op, factors, changes_channels
        self.x, self.weights = product.shapes[:2]
        self.windows = (Window(1), *op.windows)
        self.axes = tuple(
            FoldAxis(extent, outputs, window.stride, ix.concrete(window.before))
            for extent, outputs, window in zip(self.x[:-1], product.shape[:-1], self.windows, strict=True)
        )
        self.image_axes = range(1, len(self.windows))
        usual = ("depth", "height", "width")[3 - len(op.windows) :] if len(op.windows) <= 3 else ()
        self.names = ("batch", *(usual or (f"axis{axis}" for axis in self.image_axes)))

    def of_kind(self, kind: StepKind) -> Iterator[MutationStep]:
        match kind:
            case StepKind.SLICE:
                return self._slices()
            case StepKind.FOLD:
                return itertools.chain(self._folds(), self._folds_into_channels())
            case StepKind.PAD:
                return self._padded_channels()
        return itertools.chain(self._as_matmul(), self._splits(), self._transposed())

    def _conv(
        self, x: Extents, windows: Sequence[Window], weights: Extents | None = None, *, has_gaps: bool = False
    ) -> Product:
        shapes = (x, weights or self.weights, *self.product.shapes[2:])
        return Product(ops.Conv(tuple(windows[1:]), self.op.groups, self.op.sparse or has_gaps), shapes)

    def _step(self, label: Label, product: Product, *entries: IndexMap) -> MutationStep:
        """One that leaves each result in its place."""
        return MutationStep(label, (StepPart(product, entries),), unchanged(self.product.shape))

    # ---- Reshape and transpose ----

    def _folds(self) -> Iterator[MutationStep]:
        targets = (0, *reversed(self.image_axes))
        choices = itertools.product(range(len(self.axes)), targets, (False, True), (False, True))
        for source, target, phases, interleaved in choices:
            if self._may_matter(source, target, phases, interleaved):
                window = self.windows[target]
                gap = 0 if interleaved else max(ix.concrete(window.before), ix.concrete(window.after))
                for factor, zeros in itertools.product(self._factors(source, phases), dict.fromkeys((0, gap))):
                    if step := self._folded(Fold(self.axes, source, target, factor, phases, interleaved, zeros)):
                        yield step

    def _may_matter(self, source: int, target: int, phases: bool, interleaved: bool) -> bool:
        """Rules out the folds that only renumber the rows of the same product, and those that no stride can follow."""
        reorders_images = (source == 0 and phases) or (target == 0 and interleaved)
        meets_window = self.windows[source].taps > 1 or (source == 0 and self.windows[target].taps > 1)
        is_identity = source == target and phases == interleaved
        return meets_window and not (reorders_images or is_identity or (interleaved and self.axes[target].stride > 1))

    def _factors(self, axis: int, phases: bool) -> list[int]:
        if phases:  # Taps stay in one phase only if the factor divides their distance.
            dilation = self.windows[axis].dilation
            factors = dict.fromkeys((dilation, *self.factors))
            return [factor for factor in factors if factor > 1 and dilation % factor == 0]
        batch = self.axes[0].extent
        exact = [factor for factor in range(2, batch + 1) if batch % factor == 0][:1] if axis == 0 else []
        return list(dict.fromkeys((*exact, *self.factors)))

    def _folded(self, fold: Fold) -> MutationStep | None:
        if fold.has_empty_part:
            return None
        windows, extents, outputs = list(self.windows), fold.extents, fold.outputs
        for axis in self.image_axes:
            if axis in (fold.source, fold.target):
                if (window := next(_windows_after(fold, axis, windows[axis]), None)) is None:
                    return None
                windows[axis] = _fitted(window, extents[axis], outputs[axis])
        entry = IndexMap((*extents, self.x[-1]), fold.enter)
        part = StepPart(self._conv(entry.shape, windows), (entry,))
        return MutationStep(self._fold_label(fold), (part,), IndexMap(self.product.shape, fold.leave))

    def _fold_label(self, fold: Fold) -> Label:
        taken = "batch" if fold.source == 0 else "dilation" if fold.phases else "tiles"
        manner = "into" if fold.interleaved else "spaced-to" if fold.gap else "to"
        place = "line" if fold.target == fold.source else self.names[fold.target]
        family = f"{taken}-{manner}-{place if place in ('batch', 'line') else 'image'}"
        return Label(StepKind.FOLD, family, f"{taken}-{manner}-{place}", fold.factor, fold.source or None)

    def _folds_into_channels(self) -> Iterator[MutationStep]:
        """A factor that moves between two summed axes moves in both operands."""
        for axis in self.image_axes if self.changes_channels else ():
            window = self.windows[axis]
            if window.stride > 1 and window.taps > 1 and window.dilation == 1:
                yield self._folded_into_channels(axis, window.stride)

    def _folded_into_channels(self, axis: int, factor: int) -> MutationStep:
        channels = self.x[-1]
        before, shift = divmod(self.axes[axis].before, factor)

        def entry(shape: Extents, start: int) -> IndexMap:
            def source(at: Position) -> Position:
                phase, channel = at[-1] // channels, at[-1] % channels
                return (*put(at[:-1], axis, at[axis] * factor + phase - start), channel)

            pixels = put(shape[:-1], axis, ceil_divide(shape[axis] + start, factor))
            return IndexMap((*pixels, channels * factor), source)

        x, weights = entry(self.x, shift), entry(self.weights, 0)
        window = _fitted(Window(weights.shape[axis], before=before), x.shape[axis], self.axes[axis].outputs)
        label = Label(StepKind.FOLD, "stride-to-channels", "stride-to-channels", factor, axis)
        has_gaps = self.windows[axis].taps % factor != 0
        product = self._conv(x.shape, put(self.windows, axis, window), weights.shape, has_gaps=has_gaps)
        return self._step(label, product, x, weights)

    def _transposed(self) -> Iterator[MutationStep]:
        for first, second in itertools.combinations(self.image_axes, 2):
            if (self.x[first], self.windows[first]) != (self.x[second], self.windows[second]):
                yield self._swap(first, second)

    def _swap(self, first: int, second: int) -> MutationStep:
        def source(at: Position) -> Position:
            return swapped(at, first, second)

        x, weights = (IndexMap(swapped(shape, first, second), source) for shape in (self.x, self.weights))
        part = StepPart(self._conv(x.shape, swapped(self.windows, first, second), weights.shape), (x, weights))
        label = Label(StepKind.FINISH, "swap", f"swap-{self.names[first]}-{self.names[second]}")
        return MutationStep(label, (part,), IndexMap(self.product.shape, source))

    # ---- Slice, pad, split and concat ----

    def _slices(self) -> Iterator[MutationStep]:
        """Leaves out the elements that no tap meets."""
        for axis in self.image_axes:
            window = self.windows[axis]
            factor = math.gcd(window.stride, window.dilation if window.taps > 1 else 0)
            before, shift = divmod(self.axes[axis].before, factor)
            if factor > 1:
                x = stretch(self.x, axis, ceil_divide(self.x[axis] + shift, factor), -shift, factor)
                window = Window(window.taps, window.stride // factor, ceil_divide(window.dilation, factor), before)
                windows = put(self.windows, axis, _fitted(window, x.shape[axis], self.axes[axis].outputs))
                label = Label(StepKind.SLICE, "stride-to-slice", "stride-to-slice", factor, axis)
                yield self._step(label, self._conv(x.shape, windows), x)

    def _padded_channels(self) -> Iterator[MutationStep]:
        if self.changes_channels and self.x[-1] % VECTOR:
            channels = ceil_divide(self.x[-1], VECTOR) * VECTOR
            x, weights = (stretch(shape, len(shape) - 1, channels) for shape in (self.x, self.weights))
            label = Label(StepKind.PAD, "pad", "pad-channels", channels)
            yield self._step(label, self._conv(x.shape, self.windows, weights.shape), x, weights)

    def _splits(self) -> Iterator[MutationStep]:
        """Each half gets a convolution of its own, which does not see the other half."""
        for axis, whole in enumerate(self.axes):
            half = ceil_divide(whole.outputs, 2)
            seam = half * whole.stride
            if half < whole.outputs and seam < whole.extent:
                parts = []
                for start, stop, outputs in ((0, seam, half), (seam, whole.extent, whole.outputs - half)):
                    x = stretch(self.x, axis, stop - start, start)
                    windows = put(self.windows, axis, _fitted(self.windows[axis], stop - start, outputs))
                    parts.append(StepPart(self._conv(x.shape, windows), (x,)))
                if parts[0].product.shape[axis] == half:
                    label = Label(StepKind.FINISH, "split", f"split-{self.names[axis]}")
                    yield MutationStep(label, tuple(parts), unchanged(self.product.shape), axis)

    # ---- Another operator ----

    def _as_matmul(self) -> Iterator[MutationStep]:
        is_pointwise = all(window == Window(1, dilation=window.dilation) for window in self.windows)
        if not is_pointwise or self.op.groups > 1 or self.op.sparse:
            return

        pixels = self.x[:-1]
        filters, *taps, channels = self.weights
        x = IndexMap((math.prod(pixels), channels), lambda at: (*ix.unflatten(at[0], pixels), at[1]))
        weights = IndexMap((channels, filters), lambda at: (at[1], *[0] * len(taps), at[0]))
        part = StepPart(Product(ops.MatMul(), (x.shape, weights.shape, *self.product.shapes[2:])), (x, weights))
        leave = IndexMap(self.product.shape, lambda at: (ix.flatten(at[:-1], pixels), at[-1]))
        yield MutationStep(Label(StepKind.FINISH, "as-matmul", "as-matmul"), (part,), leave)


def _windows_after(fold: Fold, axis: int, window: Window) -> Iterator[Window]:
    """Tries the window as it is, shrunk and spread. Its taps must land as far apart in the image as they did."""
    origin = (0,) * len(fold.axes)
    start = fold.enter(origin)
    for spread, shrink in ((1, 1), (1, fold.factor), (fold.factor, 1)):
        dilation, rest = divmod(window.dilation * spread, shrink)
        if not rest and fold.enter(put(origin, axis, spread)) == put(start, axis, start[axis] + shrink):
            yield replace(window, dilation=dilation, before=window.before * spread // shrink)


def _fitted(window: Window, extent: int, outputs: int) -> Window:
    """The window with the least padding at the end that gives that many results."""
    needed = (outputs - 1) * window.stride + window.reach + 1 - ix.concrete(window.before)
    return replace(window, after=max(needed - extent, 0))
