"""An executable's steps while they are being changed, with the memory and the time that they take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from mlcc.ir import index as ix
from mlcc.ir.control import Branch, Loop, Steps
from mlcc.plan.arena import plan_arena
from mlcc.plan.kernels import Action, Arena, Copy, Home, Kernel, Plan, Wait
from mlcc.problems import Problem
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Executable, Launch


class Costs:
    """Times are estimates and never records, so that a refit comes to the same steps."""

    def __init__(self, executable: Executable, backend: Backend) -> None:
        self.backend = backend
        self._launches = {launch.kernel.problem: launch for launch in executable.launches}
        self._estimate = cache(self._estimate_us)
        self.launch_us: Callable[[Kernel], float] = cache(lambda kernel: self._estimate(kernel.problem))

    def _estimate_us(self, problem: Problem) -> float:
        schedule = self._launches[problem].usual.schedule
        estimate = self.backend.templates[schedule.template].estimate(problem, schedule.knobs, {})
        return max(estimate, self.backend.least_launch_us)

    def copy_us(self, size: int) -> float:
        return self.backend.host_link.time_us(size)

    def run_us(self, steps: Steps[Action]) -> float:
        """Launches queue on the device, and copies on the link. On a CPU, one thread does both."""
        now = link_is_free = 0.0
        arrivals = {}
        for step in _usual_path(steps):
            if isinstance(step, Kernel):
                now += self.launch_us(step)
            elif isinstance(step, Copy):
                link_is_free = arrivals[step] = max(now, link_is_free) + self.copy_us(ix.concrete(step.bytes))
                now = link_is_free if self.backend.is_host else now
            elif isinstance(step, Wait) and isinstance(step.transfer, Copy):
                now = max(now, arrivals[step.transfer])
        return now


def _usual_path(steps: Steps[Action]) -> Iterator[Any]:
    """One side of each branch, and one trip of each loop."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from _usual_path(step.taken if ix.concrete(step.condition) else step.otherwise)
        elif isinstance(step, Loop):
            yield from _usual_path(step.body)


@dataclass(frozen=True)
class Layout:
    """`launches` has an entry for each kernel of the steps, and perhaps for others."""

    plan: Plan  # As it was scheduled.
    steps: Steps[Action]
    launches: dict[Kernel, Launch]
    weights_bytes: int  # On the device.
    alignment: int

    def changed(self, kernel: Kernel, **changes: Any) -> Kernel:
        """The same code in a launch of its own. It overlaps no other, since it may have a new neighbour."""
        new = replace(kernel, overlaps_previous=False, **changes)
        self.launches[new] = replace(self.launches[kernel], kernel=new)
        return new

    @cached_property
    def arena(self) -> Arena:
        return plan_arena(self.steps, self.alignment, self.plan.reads, self.plan.state_buffers.values())

    @property
    def bytes(self) -> int:
        """What `--memory` bounds."""
        return self.weights_bytes + self.arena.bytes

    def finish(self) -> Executable:
        host_arena = plan_arena(self.steps, self.alignment, self.plan.reads, home=Home.HOST_ARENA)
        plan = replace(self.plan, steps=self.steps, arena=self.arena, host_arena=host_arena)
        return Executable(plan, tuple(self.launches[kernel] for kernel in plan.kernels))
