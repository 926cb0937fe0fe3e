"""A plan with code for each of its kernels: what scheduling hands to a backend to emit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias

from mlcc.ir import index as ix
from mlcc.plan.kernels import Kernel, Plan
from mlcc.problems import Problem
from mlcc.targets.template import Code, Schedule

Chooser: TypeAlias = Callable[[Problem, Sequence[Schedule]], Schedule]  # Overrides the ranking.


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    time_us: float
    measured: bool = False


@dataclass(frozen=True)
class Variant(Generic[Code]):
    """One way to run a kernel, used while the launch's `work` is at most `limit`."""

    limit: int
    schedule: Schedule
    code: Code
    time_us: float
    measured: bool


class Prefetch(NamedTuple):
    """The weights in a slot of a later launch, to be pulled into the cache."""

    launch: int
    slot: int


@dataclass(frozen=True)
class Launch(Generic[Code]):
    """A kernel with its code. The variants go by rising limit, and a kernel of static shape has just one."""

    kernel: Kernel
    work: ix.Dim
    variants: tuple[Variant[Code], ...]

    @property
    def usual(self) -> Variant[Code]:
        """The variant that runs at the usual sizes."""
        return next(variant for variant in self.variants if ix.concrete(self.work) <= variant.limit)


@dataclass(frozen=True)
class TileTask:
    """Some tiles of a launch. One with no tiles only waits, for a task that has too many counters to poll at once.

    The times are predictions: when the queue gets to it, when its inputs are there too, and when it ends.
    """

    launch: int
    tiles: range
    queue: int
    waits: tuple[int, ...]
    signal: int | None
    start_us: float
    ready_us: float
    end_us: float


@dataclass(frozen=True)
class Megakernel:
    """All launches as one. Each task comes after all that it waits for, and each queue keeps that order."""

    tasks: tuple[TileTask, ...]
    time_us: float
    patience: int  # Polls before a wait gives up.

    @property
    def queues(self) -> int:
        return max(task.queue for task in self.tasks) + 1

    @property
    def counters(self) -> int:
        return len({task.signal for task in self.tasks} - {None})


@dataclass(frozen=True)
class Executable(Generic[Code]):
    plan: Plan
    launches: tuple[Launch[Code], ...]
    megakernel: Megakernel | None = None  # If there is one, the launches are its parts.
