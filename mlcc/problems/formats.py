"""The number formats of matrix operands."""

from __future__ import annotations

from enum import StrEnum

from mlcc.ir.types import DType


class Format(StrEnum):
    """What a matrix product's operands are rounded to. Sums are float32, or int32 for `INT8`."""

    FLOAT16 = "Float16"
    BFLOAT16 = "BFloat16"
    TFLOAT32 = "TFloat32"  # Rounded to nearest, which tensor cores do not do by themselves.
    FLOAT32 = "Float32"
    INT8 = "Int8"  # Unsigned bytes on the left, and signed ones on the right.
    FLOAT8 = "Float8"  # e4m3.

    @staticmethod
    def of(left: DType, right: DType, *, exact: bool) -> Format:
        """For operands that are stored in these types. `exact` forbids rounding float32."""
        if (left, right) == (DType.UINT8, DType.INT8):
            return Format.INT8
        if left is right is DType.FLOAT8_E4M3:
            return Format.FLOAT8
        if left is right and left.is_half:
            return Format.FLOAT16 if left is DType.FLOAT16 else Format.BFLOAT16
        return Format.FLOAT32 if exact else Format.TFLOAT32

    @property
    def dtype(self) -> DType:
        """The type that holds a left operand in memory."""
        return _DTYPES.get(self, DType.FLOAT32)

    @property
    def right_dtype(self) -> DType:
        return DType.INT8 if self is Format.INT8 else self.dtype

    @property
    def sum_dtype(self) -> DType:
        return DType.INT32 if self is Format.INT8 else DType.FLOAT32


_DTYPES = {
    Format.FLOAT16: DType.FLOAT16,
    Format.BFLOAT16: DType.BFLOAT16,
    Format.INT8: DType.UINT8,
    Format.FLOAT8: DType.FLOAT8_E4M3,
}
