"""Operators with no inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mlcc.errors import InternalError
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes, concrete_shape, grid
from mlcc.ir.ops.base import Op, Tensor
from mlcc.ir.types import Array, DType, TensorType


class Stored(Op):
    """A tensor that is in memory before the model runs, so it is read and never computed."""

    only_moves_data = True

    def element(self, inputs: Sequence[Tensor], index: tuple[ix.Index, ...]) -> sc.Scalar:
        raise InternalError(f"{self.name} has no formula")


@dataclass(frozen=True)
class Input(Stored):
    """A graph input. One with a `default` is optional."""

    label: str
    type: TensorType
    default: Array | None = field(default=None, compare=False, repr=False)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.type

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        if self.default is None:
            raise InternalError(f"input {self.label!r} was not fed")
        return self.default


@dataclass(frozen=True, eq=False)
class Constant(Stored):
    """Known values. The array may be a strided view of a mapped file, so nothing ever writes to it."""

    array: Array

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(DType.of(self.array.dtype), self.array.shape)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return self.array

    @cached_property
    def digest(self) -> str:
        """Equal for equal contents. It reads the whole array."""
        content = hashlib.sha256(repr(self.infer(())).encode())
        content.update(np.ascontiguousarray(self.array).reshape(-1).view(np.uint8).data)
        return content.hexdigest()


@dataclass(frozen=True)
class Generate(Op):
    """A tensor whose elements are a formula of their index, `axes_of(shape)`: a range, a fill, a causal mask."""

    shape: ix.Shape
    expression: sc.Scalar

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(self.expression.dtype, self.shape)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        shape = concrete_shape(self.shape, sizes)
        return np.broadcast_to(Evaluator(sizes, grid(ix.axes_of(self.shape), shape)).scalar(self.expression), shape)

    def element(self, inputs: Sequence[Tensor], index: tuple[ix.Index, ...]) -> sc.Scalar:
        return sc.substitute(self.expression, ix.bind(ix.axes_of(self.shape), index))
