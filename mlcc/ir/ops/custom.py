"""An operator whose code a plugin supplies. To the passes it is a black box."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlcc.errors import InternalError
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.base import Op, Tensor
from mlcc.ir.scalar import Scalar
from mlcc.ir.types import Array, DType, TensorType


class SourceFile(NamedTuple):
    name: str
    text: str


class Geometry(NamedTuple):
    """How the code is launched."""

    blocks: Dim
    arguments: tuple[Dim | float, ...]
    threads: int
    shared_bytes: int


class Rules(ABC):
    """A plugin's functions, at one node's attributes."""

    @abstractmethod
    def result(self, inputs: Sequence[TensorType]) -> TensorType: ...

    @abstractmethod
    def geometry(self, inputs: Sequence[TensorType]) -> Geometry: ...

    @abstractmethod
    def reference(self, inputs: Sequence[Array]) -> Array: ...


@dataclass(frozen=True)
class Custom(Op):
    """Its inputs and its result are dense in memory, in the file's own types."""

    title: str
    attributes: str  # Spelled out, to tell nodes apart.
    dtypes: tuple[DType, ...] = field(repr=False)
    cuda: SourceFile | None = field(repr=False)
    cpp: SourceFile | None = field(repr=False)
    rules: Rules = field(repr=False, compare=False)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        if tuple(operand.dtype for operand in inputs) != self.dtypes:
            raise InternalError(f"a pass has changed the type of an input of {self.title}")
        return self.rules.result(inputs)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return self.rules.reference(inputs)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> Scalar:
        raise InternalError(f"{self.title} has no formula")
