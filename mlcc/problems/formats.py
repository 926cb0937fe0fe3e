"""The number formats of matrix operands."""

from __future__ import annotations

from enum import StrEnum

from mlcc.ir.types import DType


class Format(StrEnum):
    """What a matrix product's operands are rounded to. Sums are always float32."""

    FLOAT16 = "Float16"
    BFLOAT16 = "BFloat16"
    TFLOAT32 = "TFloat32"  # Rounded to nearest, which tensor cores do not do by themselves.
    FLOAT32 = "Float32"

    @staticmethod
    def of(left: DType, right: DType, *, exact: bool) -> Format:
        """For operands that are stored in these types. `exact` forbids rounding float32."""
        if left is right and left.is_half:
            return Format.FLOAT16 if left is DType.FLOAT16 else Format.BFLOAT16
        return Format.FLOAT32 if exact else Format.TFLOAT32

    @property
    def dtype(self) -> DType:
        """The type that holds it in memory."""
        return {Format.FLOAT16: DType.FLOAT16, Format.BFLOAT16: DType.BFLOAT16}.get(self, DType.FLOAT32)
