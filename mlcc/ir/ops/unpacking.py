"""Quantised weights, which stay packed until a kernel has them in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.ops.base import Op, Tensor
from mlcc.ir.types import Array, DType, TensorType

CODEBOOK_LEVELS = 16


@dataclass(frozen=True)
class Unpack(Op):
    """A matrix `[rows, depth]` of `level * scale`, with a scale for each `group` of a row. It is never folded.

    Inputs: the codes `[rows, bytes]`, the parameters `[rows or 1, groups, 1 or 2]`, and optionally a codebook `[16]`.
    Codes of 4 bits lie two to a byte, the low bits first. A level is a float8 code itself, or the codebook's entry, or
    the code less its zero point. That is the second parameter, or else the middle of the codes' range.

    With `byte_inputs`, a product may round what it multiplies the matrix by to bytes, with a scale for each group.
    """

    depth: int
    bits: int
    group: int
    byte_inputs: bool = False

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        codes, parameters, *_ = inputs
        extents = ix.ceil_divide(self.depth * self.bits, 8), ix.ceil_divide(self.depth, self.group)
        if (codes.shape[1], parameters.shape[1]) != extents:
            raise ShapeError(f"{codes} and {parameters} do not make rows of {self.depth} weights")
        return TensorType(DType.FLOAT32, (codes.shape[0], self.depth))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        codes, parameters, *codebook = inputs
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)[:, : self.depth]
        scales, *zeros = np.moveaxis(parameters.astype(np.float32)[:, np.arange(self.depth) // self.group], -1, 0)

        levels = codebook[0][codes] if codebook else codes.astype(np.float32)
        if codes.dtype == np.uint8 and not codebook:
            levels -= zeros[0] if zeros else self.middle
        return np.asarray(levels * scales)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        codes, parameters, *codebook = inputs
        row, depth = index
        code = codes[row, depth * self.bits // 8]
        if self.bits == 4:
            code = sc.where(sc.holds([depth % 2 - 1]), sc.call("shift_right", code, 4), code & 15)

        level = codebook[0][(sc.lookup(code, CODEBOOK_LEVELS),)] if codebook else sc.cast(code, DType.FLOAT32)
        if code.dtype is DType.UINT8 and not codebook:
            level -= parameters[row, depth // self.group, 1] if parameters.shape[-1] == 2 else self.middle
        return level * parameters[row, depth // self.group, 0]
