"""The plan: which kernels run, in what order, on which memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple, TypeAlias

from mlcc.ir import index as ix
from mlcc.ir.control import Exchange, Loop, Read, Steps, defined_by, split_prelude, walk
from mlcc.ir.mesh import Rank
from mlcc.ir.ops import Local
from mlcc.ir.state import State
from mlcc.ir.types import Array, DType, TensorType
from mlcc.problems import Access, Problem


class Home(Enum):
    """Who provides a buffer's memory."""

    INPUT = "input"
    OUTPUT = "output"
    ARENA = "arena"
    WEIGHT = "weight"
    HOST_WEIGHT = "host weight"  # One for which the device has no room.
    HOST_ARENA = "host arena"  # Where tensors wait while they are swapped out.


class Window(NamedTuple):
    """A place inside a larger buffer, which may move from one trip of a loop to the next."""

    whole: Buffer
    offset: ix.Dim  # In elements.


@dataclass(frozen=True, eq=False)
class Buffer:
    home: Home
    dtype: DType
    elements: ix.Dim
    array: Array | None = None  # A weight's values, in row-major order but not necessarily contiguous.
    window: Window | None = None  # If it has no memory of its own.
    is_state: bool = False  # It keeps its values from one run to the next.
    packing: Callable[[Array], Array] | None = None  # How a weight on the host is stored.

    @property
    def whole(self) -> Buffer:
        return self.window.whole if self.window else self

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
    recomputes: bool = False  # It repeats an earlier launch, whose results were dropped to save memory.

    def shares_data_with(self, other: Kernel) -> bool:
        """Whether either writes what the other uses."""
        pairs = (self, other), (other, self)
        return any(not set(writer.accessed(Access.WRITE)).isdisjoint(user.buffers) for writer, user in pairs)

    def accessed(self, access: Access) -> list[Buffer]:
        return [buffer for buffer, slot in zip(self.buffers, self.problem.slots, strict=True) if slot.access is access]


@dataclass(frozen=True, eq=False)
class Copy:
    """Starts to copy between the host and the device, once the launches before it are over."""

    source: Buffer
    destination: Buffer

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.source, self.destination

    @property
    def bytes(self) -> ix.Dim:
        return self.source.elements * self.source.dtype.bytes

    @property
    def is_inbound(self) -> bool:
        return self.destination.home is Home.ARENA


@dataclass(frozen=True, eq=False)
class Collective:
    """Starts an exchange likewise. `buffers[i]` holds parcel i."""

    exchange: Exchange
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Wait:
    """Later launches wait for the transfer, which holds its memory until then. Both are in one list of steps."""

    transfer: Transfer

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.transfer.buffers


Transfer: TypeAlias = Copy | Collective  # It runs beside the launches.
Action: TypeAlias = Kernel | Transfer | Wait


@dataclass(frozen=True)
class Arena:
    """One allocation for all intermediate tensors, planned at the largest sizes."""

    offsets: Mapping[Buffer, int]  # In bytes.
    bytes: int
    peak_live_bytes: int
    live_bytes: Mapping[Action, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sizes: tuple[ix.Size, ...]  # Those that the caller sets.
    steps: Steps[Action]
    arena: Arena
    reads: Mapping[Read, Buffer] = field(default_factory=dict)  # Where each finds its size.
    random_state: Buffer | None = None  # Two int64: the key that the seed gave, and the number of runs since.
    state: State | None = None
    state_buffers: Mapping[Local, Buffer] = field(default_factory=dict)
    host_arena: Arena = field(default_factory=lambda: Arena({}, 0, 0))
    rank: Rank | None = None  # If it is one device's share of a model.

    @property
    def given_sizes(self) -> tuple[ix.Size, ...]:
        """Those that are known before a run: the caller's, and then the context's own."""
        return *self.sizes, *(self.state.sizes if self.state else ())

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """Each once, in reading order."""
        return tuple(step for step in walk(self.steps) if isinstance(step, Kernel))

    @cached_property
    def transfers(self) -> tuple[Transfer, ...]:
        return tuple(step for step in walk(self.steps) if isinstance(step, Copy | Collective))

    @property
    def inner_sizes(self) -> tuple[ix.Size, ...]:
        """Those that steps define."""
        return tuple(dict.fromkeys(size for step in walk(self.steps) for size in defined_by(step)))

    @property
    def has_loop(self) -> bool:
        return any(isinstance(step, Loop) for step in walk(self.steps))

    @cached_property
    def late_sizes(self) -> frozenset[ix.Size]:
        """Those that are known only once a run has got to them."""
        _, body = split_prelude(self.steps, self.given_sizes)
        return frozenset(size for step in walk(body) for size in defined_by(step))

    def bound_of(self, port: Port) -> ix.Shape:
        """The port's shape as far as it is known before a run, and otherwise the most that it can be."""
        return tuple(dim if self.late_sizes.isdisjoint(ix.leaves(dim)) else ix.upper(dim) for dim in port.type.shape)

    @property
    def weights(self) -> set[Buffer]:
        return {buffer for kernel in self.kernels for buffer in kernel.buffers if buffer.home is Home.WEIGHT}
