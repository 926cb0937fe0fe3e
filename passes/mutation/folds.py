"""The reshape-and-transpose step: split a factor off one axis, and merge it into another."""

from __future__ import annotations

from dataclasses import dataclass

from mlcc.ir.index import Index
from mlcc.passes.mutation.products import Extents
from mlcc.passes.mutation.steps import Position, ceil_divide, put


@dataclass(frozen=True)
class FoldAxis:
    """An axis of a product: `outputs` results, `stride` apart, come from `extent` inputs and `before` zeros."""

    extent: int
    outputs: int
    stride: int = 1
    before: int = 0


@dataclass(frozen=True)
class Fold:
    """Cuts axis `source` into `factor` parts, padded to one size, and lays them out along axis `target`."""

    axes: tuple[FoldAxis, ...]
    source: int
    target: int
    factor: int
    phases: bool = False  # Whether the inner digit picks the part. Otherwise the outer does, and parts are tiles.
    interleaved: bool = False  # Whether the part becomes the target's inner digit. Otherwise they lie side by side.
    gap: int = 0  # Zeros between parts that lie side by side.

    @property
    def has_empty_part(self) -> bool:
        spacing = 1 if self.phases else self._part.outputs
        return (self.factor - 1) * spacing >= self.axes[self.source].outputs

    @property
    def extents(self) -> Extents:
        """Of the folded input."""
        extents = put([axis.extent for axis in self.axes], self.source, self._part.extent)
        length = self._held.extent if self.interleaved else self._slot * self._held.stride
        return put(extents, self.target, self.factor * length)

    @property
    def outputs(self) -> Extents:
        """The least extents of the folded result."""
        outputs = put([axis.outputs for axis in self.axes], self.source, self._part.outputs)
        spacing = self._held.outputs if self.interleaved else self._slot
        return put(outputs, self.target, (self.factor - 1) * spacing + self._held.outputs)

    def enter(self, at: Position) -> Position:
        """Where an element of the folded input comes from."""
        merged = at[self.target]
        if self.interleaved:
            part, at = merged % self.factor, put(at, self.target, merged // self.factor)
        else:
            pitch = self._slot * self._held.stride
            part, at = merged // pitch, put(at, self.target, merged % pitch)

        if self.phases:
            axis = self.axes[self.source]
            return put(at, self.source, at[self.source] * self.factor + part * axis.stride - axis.before % self.factor)
        return put(at, self.source, part * self._part.extent + at[self.source])

    def leave(self, at: Position) -> Position:
        """Where an element of the original result is in the folded one."""
        whole, length = at[self.source], self._part.outputs
        part: Index = whole % self.factor if self.phases else whole // length
        at = put(at, self.source, whole // self.factor if self.phases else whole % length)
        merged = at[self.target] * self.factor + part if self.interleaved else part * self._slot + at[self.target]
        return put(at, self.target, merged)

    @property
    def _part(self) -> FoldAxis:
        """The source axis of one part."""
        axis = self.axes[self.source]
        outputs = ceil_divide(axis.outputs, self.factor)
        if self.phases:  # Padding that is not a whole number of steps becomes part of the input.
            return FoldAxis(ceil_divide(axis.extent + axis.before % self.factor, self.factor), outputs, axis.stride)
        outputs = max(outputs, ceil_divide(axis.extent, self.factor * axis.stride))
        return FoldAxis(outputs * axis.stride, outputs, axis.stride)

    @property
    def _held(self) -> FoldAxis:
        """The target axis of one part."""
        return self._part if self.target == self.source else self.axes[self.target]

    @property
    def _slot(self) -> int:
        """The results from one part to the next, side by side. Each part starts at a multiple of the stride."""
        held = self._held
        return max(held.outputs, ceil_divide(held.extent + self.gap, held.stride))
