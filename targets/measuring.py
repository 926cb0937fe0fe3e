"""What the tuner needs of a backend: a builder of candidate kernels, and a device to time them on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Generic, NamedTuple, Self

from mlcc.ir import Array
from mlcc.ir.evaluate import Sizes
from mlcc.targets.template import Code


class Status(StrEnum):
    """What became of a candidate."""

    MEASURED = "measured"  # Right, and timed on a device.
    PREDICTED = "predicted"
    WRONG = "wrong"
    FAILED = "failed"  # It did not compile, crashed or hung.
    SPILLS = "spills"  # Or the assembler undid its pipelining.

    @property
    def has_time(self) -> bool:
        return self in (Status.MEASURED, Status.PREDICTED)


@dataclass(frozen=True)
class Build:
    """Compiled candidates, by their digests. An emulated library has its kernels inside it, and empty images."""

    images: Mapping[str, bytes]
    faults: Mapping[str, tuple[Status, str]] = field(default_factory=dict)
    processors: int = 0  # Of the device that persistent kernels were compiled for.
    emulated_library: Path | None = None


class Builder(ABC, Generic[Code]):
    """Any thread may call it. It compiles no kernel twice."""

    jobs: int  # How many compilers it runs at once.
    batch: int  # How many kernels are worth compiling together.
    is_emulated: bool = False
    disturbs_device: bool = False  # The device is this machine's CPU, so nothing else may run while it measures.

    @abstractmethod
    def build(self, codes: Sequence[Code], worthwhile: Callable[[], bool] = lambda: True) -> Build:
        """A kernel that spills has an image and a fault. One that is not `worthwhile` by its turn has neither."""

    def close(self) -> None:
        """Called once, when the tuning is over."""


class Span(NamedTuple):
    """Some of a device's memory."""

    address: int = 0
    bytes: int = 0


@dataclass(frozen=True, eq=False)
class Call(Generic[Code]):
    """A candidate with all its arguments."""

    code: Code
    sizes: Sizes
    addresses: Sequence[int]  # One for each slot.
    overlaps_previous: bool = False
    prefetch: Span = field(default_factory=Span)


class Device(ABC, Generic[Code]):
    """The device or its emulator, for one job. Leaving it frees all that the job took. Failures are `DeviceError`s."""

    is_emulated: bool

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abstractmethod
    def allocate(self, count: int) -> int:
        """The address of `count` bytes, aligned and padded as a model's buffers are."""

    @abstractmethod
    def fill(self, address: int, byte: int, count: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, count: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, array: Array) -> None: ...

    @abstractmethod
    def download(self, address: int, count: int) -> Array:
        """Bytes that stay valid until the next download."""

    @abstractmethod
    def time(self, chains: Sequence[Sequence[Call[Code]]], rounds: int, flush: Span) -> Array:
        """The microseconds `[round, chain]` of each chain in at least so many rounds, launched as a model's would be.

        They take turns, after a round to warm up. `flush` is overwritten before each, which empties the cache.
        """
