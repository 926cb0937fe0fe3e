"""What every operator states about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlcc.errors import ShapeError
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index, Shape
from mlcc.ir.scalar import Scalar, cast
from mlcc.ir.types import Array, DType, TensorType


@dataclass(frozen=True)
class Tensor:
    """An input as `Op.element` sees it: `tensor[index]` is an expression for one of its elements."""

    type: TensorType
    read: Callable[[tuple[Index, ...]], Scalar]

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def __getitem__(self, index: Sequence[Index]) -> Scalar:
        """Axes of size 1 broadcast."""
        return self.read(tuple(0 if extent == 1 else at for at, extent in zip(index, self.shape, strict=True)))


class Op(ABC):
    """An operator with one result. Its maths is stated here and nowhere else. Operators are immutable values."""

    # Such an operator's result has exactly the inferred type. Any other's may be stored as any float type that
    # has the same arithmetic type.
    only_moves_data: ClassVar[bool] = False

    @abstractmethod
    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        """The result's type, or a `ShapeError`."""

    @abstractmethod
    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        """The result, computed by NumPy. The caller rounds it to the node's type. It may alias an input."""

    @abstractmethod
    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> Scalar:
        """The result's element at `index`."""

    @property
    def name(self) -> str:
        return type(self).__name__


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The common shape of operands of equal rank, in which only a static 1 stretches."""
    result: list[Dim] = []
    fits = len({len(shape) for shape in shapes}) == 1
    for dims in zip(*shapes, strict=False):
        stretched = [dim for dim in dict.fromkeys(dims) if dim != 1]
        fits &= len(stretched) <= 1
        result.append(stretched[0] if stretched else 1)
    if not fits:
        raise ShapeError("shapes do not broadcast", found=" and ".join(str(list(shape)) for shape in shapes))
    return tuple(result)


def common_dtype(inputs: Sequence[TensorType]) -> DType:
    """The inputs' type if they agree, or else the arithmetic type that they share."""
    for dtypes in ({operand.dtype for operand in inputs}, {operand.dtype.arithmetic for operand in inputs}):
        if len(dtypes) == 1:
            return dtypes.pop()
    raise ShapeError("operands must have one element type", found=" and ".join(map(str, inputs)))


def product_dtype(operands: Sequence[TensorType]) -> DType:
    """That of the sums of two operands' products. Unsigned bytes times signed ones sum to int32."""
    if [operand.dtype for operand in operands] == [DType.UINT8, DType.INT8]:
        return DType.INT32
    dtype = common_dtype(operands)
    return dtype.arithmetic if dtype.is_float8 else dtype


def factors(*operands: Array) -> list[Array]:
    """The two operands of a product, in the type of its sums."""
    dtype = product_dtype([TensorType(DType.of(operand.dtype), ()) for operand in operands]).arithmetic
    return [operand.astype(dtype.numpy, copy=False) for operand in operands]


def times(left: Scalar, right: Scalar) -> Scalar:
    """One term of a product."""
    return left * right if left.dtype is right.dtype else cast(left, DType.INT32) * cast(right, DType.INT32)


def check_axis(axis: int, operand: TensorType) -> None:
    if not 0 <= axis < operand.rank:
        raise ShapeError(f"axis {axis} is out of range for {operand}")


def replaced(items: Sequence[Index], position: int, item: Index) -> tuple[Index, ...]:
    return (*items[:position], item, *items[position + 1 :])
