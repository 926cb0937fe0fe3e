"""The two conversions between values and their codes. Every quantised operator of a file is spelled with them.

Each is an ordinary `Elementwise` of a tensor, a scale and a zero point. Expressions are interned, so a pass that comes
before any simplifying recognises one by building it again.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from mlcc.ir import ops
from mlcc.ir import scalar as sc
from mlcc.ir.builder import Builder
from mlcc.ir.graph import Node
from mlcc.ir.types import DType


@dataclass(frozen=True)
class Dequantised:
    """`(codes - zero) * scale`. With an integer scale the result is an integer too."""

    codes: Node
    scale: Node
    zero: Node
    dtype: DType

    @staticmethod
    def of(node: Node) -> Dequantised | None:
        if not isinstance(node.op, ops.Elementwise) or len(node.inputs) != 3:
            return None
        if node.op.expression is not _dequantise(node.dtype, *_arguments(node)):
            return None
        codes, scale, zero = node.inputs
        return Dequantised(codes, scale, zero, node.dtype) if codes.shape == node.shape else None

    def build(self, builder: Builder) -> Node:
        return builder.map(partial(_dequantise, self.dtype), self.codes, self.scale, self.zero, dtype=self.dtype)


@dataclass(frozen=True)
class Quantised:
    """`values / scale`, rounded to the nearest, plus `zero`, and saturated. The zero point has the codes' type."""

    values: Node
    scale: Node
    zero: Node

    @staticmethod
    def of(node: Node) -> Quantised | None:
        if not isinstance(node.op, ops.Elementwise) or len(node.inputs) != 3 or node.inputs[2].dtype is not node.dtype:
            return None
        values, scale, zero = node.inputs
        is_code = node.dtype.is_float8 or (node.dtype.is_integer and node.dtype.bytes <= 2)
        if not is_code or node.op.expression is not _quantise(node.dtype, 0, *_arguments(node)):
            return None
        return Quantised(values, scale, zero) if values.shape == node.shape else None

    def build(self, builder: Builder, bits: int = 0) -> Node:
        """`bits` narrows the range of an integer type."""
        dtype = self.zero.dtype
        return builder.map(partial(_quantise, dtype, bits), self.values, self.scale, self.zero, dtype=dtype)


def _arguments(node: Node) -> list[sc.Scalar]:
    return [sc.argument(position, operand.dtype) for position, operand in enumerate(node.inputs)]


def _dequantise(dtype: DType, code: sc.Scalar, scale: sc.Scalar, zero: sc.Scalar) -> sc.Scalar:
    wide = DType.FLOAT32 if dtype.is_float else DType.INT32
    exact = DType.INT32 if code.dtype is DType.INT32 else wide  # Float32 does not hold every sum.
    steps = sc.cast(code, exact) - sc.cast(zero, exact)
    return sc.cast(sc.cast(steps, wide) * sc.cast(scale, wide), dtype)


def _quantise(dtype: DType, bits: int, value: sc.Scalar, scale: sc.Scalar, zero: sc.Scalar) -> sc.Scalar:
    steps = sc.cast(value, DType.FLOAT32) / sc.cast(scale, DType.FLOAT32)
    if dtype.is_float8:
        return sc.call(f"round_to_{dtype}", steps + zero)

    # Clamping comes first, so that rounding needs no conversion instruction. An odd zero point must not move the ties.
    count = 2 ** (bits or 8 * dtype.bytes)
    low = -count // 2 if np.iinfo(dtype.numpy).min else 0
    origin = sc.cast(zero, DType.FLOAT32)
    clamped = sc.call("minimum", sc.call("maximum", steps, low - origin), low + count - 1 - origin)
    return sc.cast(sc.call("nearest_integer", clamped) + sc.cast(zero, DType.INT32), dtype)
