"""Element types and tensor types."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from mlcc.ir.index import Dim, Shape, product

Array: TypeAlias = NDArray[Any]

MAX_STORED_BYTES = 2**38  # Of one tensor in a GPU's memory.


class DType(Enum):
    """An element type, named as NumPy names it.

    The half and float8 types only store. Arithmetic on them is done in float32, and a value that never leaves its
    kernel is never rounded. So narrowing a tensor costs no casts, and sums and squares cannot overflow on the way.
    """

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT8_E4M3 = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        return DType(np.dtype(dtype).name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.value, self.value))
        return dtype

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def largest(self) -> float:
        """The greatest finite value of a float type."""
        return float(ml_dtypes.finfo(self.numpy).max)  # type: ignore[no-untyped-call]

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_integer(self) -> bool:
        return "int" in self.value

    @property
    def is_half(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16)

    @property
    def is_float8(self) -> bool:
        return self in (DType.FLOAT8_E4M3, DType.FLOAT8_E5M2)

    @property
    def arithmetic(self) -> DType:
        """The type that values of this one are computed in."""
        return DType.FLOAT32 if self.is_half or self.is_float8 else self

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> Dim:
        return product(self.shape)

    @property
    def bytes(self) -> Dim:
        return self.elements * self.dtype.bytes

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def widen(array: Array) -> Array:
    """The array in its arithmetic type."""
    return array.astype(DType.of(array.dtype).arithmetic.numpy, copy=False)
