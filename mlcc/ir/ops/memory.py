"""How a value gets out of a branch, or from one trip of a loop to the next: it is assigned to memory and fetched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlcc.errors import InternalError
from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.ops.sources import Stored
from mlcc.ir.types import Array, DType, TensorType

ROW_ALIGNMENT = 16  # Bytes. Kernels expect this of every tensor, so offsets into a `Local` are multiples of it.


@dataclass(frozen=True, eq=False)
class Local:
    """A variable of a procedure, with room for some elements. One that is `state` keeps its value between runs."""

    dtype: DType
    elements: int
    is_state: bool = False


@dataclass(frozen=True)
class Fetch(Stored):
    """The dense tensor that starts `offset` elements into a local.

    Its inputs are values that may have been assigned there. They are not read, but let analyses follow the data.
    """

    local: Local
    shape: ix.Shape
    offset: ix.Dim = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(self.local.dtype, self.shape)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        raise InternalError("a local has a value only while its procedure runs")
