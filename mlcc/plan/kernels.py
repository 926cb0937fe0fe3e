"""The plan: which kernels run, in what order, on which memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from mlcc.ir import index as ix
from mlcc.ir.types import Array, DType, TensorType
from mlcc.problems import Access, Problem


class Home(Enum):
    """Who provides a buffer's memory."""

    INPUT = "input"
    OUTPUT = "output"
    ARENA = "arena"
    WEIGHT = "weight"


@dataclass(frozen=True, eq=False)
class Buffer:
    home: Home
    dtype: DType
    elements: ix.Dim
    array: Array | None = None  # A weight's values, in row-major order but not necessarily contiguous.

    @property
    def most_bytes(self) -> int:
        """Its size when every run-time dimension is at its largest."""
        return ix.upper(self.elements) * self.dtype.bytes


@dataclass(frozen=True)
class Port:
    """An input or an output of the model: a dense row-major tensor. An input with a `default` is optional."""

    name: str
    type: TensorType
    buffer: Buffer
    default: Array | None = None


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. `buffers[i]` fills the problem's slot i."""

    name: str  # A C identifier that says what it does, such as `conv3x3_add_maximum`. Not unique.
    problem: Problem
    buffers: tuple[Buffer, ...]
    origins: tuple[str, ...]
    overlaps_previous: bool = False  # It shares no data with the launch before it, so it need not wait for it.

    def shares_data_with(self, other: Kernel) -> bool:
        """Whether either writes what the other uses."""
        pairs = (self, other), (other, self)
        return any(not set(writer.accessed(Access.WRITE)).isdisjoint(user.buffers) for writer, user in pairs)

    def accessed(self, access: Access) -> list[Buffer]:
        return [buffer for buffer, slot in zip(self.buffers, self.problem.slots, strict=True) if slot.access is access]


@dataclass(frozen=True)
class Arena:
    """One allocation for all intermediate tensors, planned at the largest sizes."""

    offsets: Mapping[Buffer, int]  # In bytes.
    bytes: int
    peak_live_bytes: int


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sizes: tuple[ix.Size, ...]
    kernels: tuple[Kernel, ...]
    arena: Arena

    @property
    def weights(self) -> set[Buffer]:
        return {buffer for kernel in self.kernels for buffer in kernel.buffers if buffer.home is Home.WEIGHT}
