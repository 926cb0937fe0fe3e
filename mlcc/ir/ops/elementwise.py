"""Operators that compute each element from the elements at the same place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Index
from mlcc.ir.ops.base import Op, Tensor, broadcast_shapes
from mlcc.ir.types import Array, DType, TensorType, widen


@dataclass(frozen=True)
class Elementwise(Op):
    """`expression`, in which `Argument(i)` is input i. The inputs have equal rank, and axes of size 1 broadcast."""

    expression: sc.Scalar

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        check_arguments(self.expression, [operand.dtype for operand in inputs])
        floats = {operand.dtype for operand in inputs if operand.dtype.is_float}
        keeps_half = self.expression.dtype is DType.FLOAT32 and len(floats) == 1 and min(floats, key=str).is_half
        dtype = floats.pop() if keeps_half else self.expression.dtype
        return TensorType(dtype, broadcast_shapes(*(operand.shape for operand in inputs)))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        shape = np.broadcast_shapes(*(array.shape for array in inputs))
        return np.broadcast_to(Evaluator(sizes, arguments=inputs).scalar(self.expression), shape)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        return sc.apply(self.expression, [operand[index] for operand in inputs])

    @property
    def is_copy(self) -> bool:
        """Whether it at most changes how a value is stored."""
        return isinstance(self.expression, sc.Argument)


def check_arguments(expression: sc.Scalar, dtypes: Sequence[DType]) -> None:
    for node in sc.walk(expression):
        if isinstance(node, sc.Argument) and (
            node.position >= len(dtypes) or dtypes[node.position].arithmetic is not node.dtype
        ):
            raise ShapeError(f"operand {node.position} must be {node.dtype}", found=", ".join(map(str, dtypes)))


@dataclass(frozen=True)
class BatchNorm(Op):
    """Inference batch normalisation over the last axis. Inputs: x, then the vectors scale, shift, mean, variance."""

    epsilon: float

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        x, *statistics = inputs
        if len(statistics) != 4 or any(statistic.shape != x.shape[-1:] for statistic in statistics):
            raise ShapeError("batch norm needs four vectors with one value per channel", found=str(list(inputs)))
        return x

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        x, scale, shift, mean, variance = map(widen, inputs)
        return np.asarray((x - mean) * (scale / np.sqrt(variance + self.epsilon)) + shift)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        x = inputs[0][index]
        scale, shift, mean, variance = (sc.cast(statistic[index[-1:]], x.dtype) for statistic in inputs[1:])
        return (x - mean) * (scale / sc.call("sqrt", variance + self.epsilon)) + shift
