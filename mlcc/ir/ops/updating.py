"""The one operator that works in place: it is how a run writes to a context's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlcc.errors import ShapeError
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes, concrete_shape
from mlcc.ir.index import Index, Shape
from mlcc.ir.ops.base import Op, Tensor
from mlcc.ir.ops.indexing import Axes, Scatter, addressed
from mlcc.ir.types import Array, TensorType


@dataclass(frozen=True)
class Update(Op):
    """A `Scatter` whose result takes the memory of its data, and whose positions count from `corner`.

    Inputs: data, updates, the indices. With no indices, the axes are data's own, and the updates are one block.
    Whoever adds one sees to it that nothing later reads what it overwrites.
    """

    only_moves_data = True

    axes: Axes
    corner: Shape

    @staticmethod
    def block(corner: Shape) -> Update:
        return Update(tuple(range(len(corner))), corner)

    @property
    def is_indexed(self) -> bool:
        return None in self.axes

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        if self.is_indexed and any(start != 0 for start in self.corner):
            raise ShapeError("indices count from the start of their data")
        return Scatter(self.axes).infer(inputs)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        if self.is_indexed:
            return Scatter(self.axes).reference(inputs, sizes)
        result, updates = inputs[0].copy(), inputs[1]
        starts = concrete_shape(self.corner, sizes)
        result[*(slice(start, start + extent) for start, extent in zip(starts, updates.shape, strict=True))] = updates
        return result

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        if self.is_indexed:
            return Scatter(self.axes).element(inputs, index)
        data, updates = inputs
        position = [at - start for at, start in zip(index, self.corner, strict=True)]
        inside = [side for pair in zip(position, updates.shape, strict=True) for side in sc.in_range(*pair)]
        return sc.guard(inside, lambda: updates[position], data[index])

    def destination(self, inputs: Sequence[Tensor], position: Sequence[Index]) -> tuple[Index, ...]:
        """Where the update at `position` goes."""
        relative = addressed(self.axes, inputs[0].shape, inputs[2:], position)
        return tuple(start + at for start, at in zip(self.corner, relative, strict=True))
