"""Chooses schedules that can share one persistent kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from mlcc.errors import InputError, ModelError
from mlcc.ir import index as ix
from mlcc.plan.kernels import Plan
from mlcc.plan.problems import Problem
from mlcc.schedules.forms import latest_race
from mlcc.schedules.ranking import Candidate, bad_schedules, generate, ranked
from mlcc.schedules.records import Records
from mlcc.schedules.selection import Chooser
from mlcc.schedules.tasks import Task, plan_key
from mlcc.targets.cuda.megakernel.block import LAST_RESORT, ROOMS, Room, part_shared_bytes
from mlcc.targets.cuda.megakernel.host import check_arguments
from mlcc.targets.cuda.megakernel.tasks import Megakernel, plan_megakernel, task_time_us
from mlcc.targets.cuda.template import Launch, Variant
from mlcc.targets.gpus import Target


def key_of(plan: Plan) -> str:
    return plan_key(Task.of(kernel.problem) for kernel in plan.kernels)


def megakernel_won(plan: Plan, target: Target, records: Records) -> bool:
    """Whether the records show the megakernel to be the faster form of this model."""
    for races in (records.own.races, records.shipped.races):
        if races and (race := latest_race(races, key_of(plan), target)):
            return race.megakernel_won
    return False


def schedule_megakernel(
    plan: Plan, target: Target, choose: Chooser | None = None, records: Records | None = None
) -> tuple[tuple[Launch, ...], Megakernel]:
    """The parts of a plan that has kernels, and their tasks. `choose` picks among the schedules that fit."""
    if plan.sizes:
        size = plan.sizes[0]
        raise InputError(
            "a megakernel's tasks are laid out when compiling, so its sizes must be fixed",
            found=f"dimension {size.name!r} ranges from {size.low} to {size.high}",
            hint=f"--dim {size.name}={size.usual}, or leave out --megakernel",
        )
    uses = Counter(kernel.problem for kernel in plan.kernels)
    shared_bytes = part_shared_bytes(list(uses), target)
    menus = {problem: _Menu(problem, target, records or Records.load(), shared_bytes) for problem in uses}

    def total_us(room: Room) -> tuple[int, float]:
        found = {problem: menu.best(room) for problem, menu in menus.items()}
        times = [uses[problem] * _time_us(one, target) for problem, one in found.items() if one]
        return -len(times), sum(times)

    room, variants = min(ROOMS, key=total_us), {}
    for kernel in plan.kernels:
        if kernel.problem not in variants:
            menu = menus[kernel.problem]
            variant = menu.best(room, choose) or menu.leanest()
            if variant is None:
                raise ModelError(
                    f"kernel {kernel.name} has no schedule that fits in a megakernel",
                    found=f"the nodes {', '.join(kernel.origins[:4])}",
                    hint="compile the model with --no-megakernel",
                )
            variants[kernel.problem] = variant
    launches = tuple(Launch(kernel, 1, (variants[kernel.problem],)) for kernel in plan.kernels)
    check_arguments(plan, launches)
    return launches, plan_megakernel(plan, launches, target)


def _time_us(variant: Variant, target: Target) -> float:
    return task_time_us(variant.time_us, ix.concrete(variant.code.blocks), target)


class _Menu:
    """A problem's schedules, each generated only when it is looked at."""

    def __init__(self, problem: Problem, target: Target, records: Records, shared_bytes: int) -> None:
        self._problem, self._target, self._shared_bytes = problem, target, shared_bytes
        task = Task.of(problem)
        candidates, bad = ranked(task, target, records), bad_schedules(task, target, records)
        self._candidates = [one for one in candidates if one.schedule not in bad] or candidates
        self._variants: dict[Candidate, Variant] = {}

    def _variant(self, candidate: Candidate) -> Variant:
        if candidate not in self._variants:
            code = generate(self._problem, candidate.schedule, self._target)
            # What was measured was a launch of its own.
            self._variants[candidate] = Variant(1, candidate.schedule, code, candidate.time_us, measured=False)
        return self._variants[candidate]

    def _fits(self, variant: Variant, room: Room) -> bool:
        return variant.code.cluster == 1 and room.holds(self._problem, variant.code, self._shared_bytes)

    def _fitting(self, room: Room) -> Iterator[Variant]:
        return (variant for variant in map(self._variant, self._candidates) if self._fits(variant, room))

    def best(self, room: Room, choose: Chooser | None = None) -> Variant | None:
        if choose:
            fitting = {variant.schedule: variant for variant in self._fitting(room)}
            return fitting[choose(self._problem, list(fitting))] if fitting else None
        best: Variant | None = None
        for candidate in self._candidates:
            if best is None or task_time_us(candidate.time_us, 1, self._target) < _time_us(best, self._target):
                variant = self._variant(candidate)
                is_better = best is None or _time_us(variant, self._target) < _time_us(best, self._target)
                best = variant if is_better and self._fits(variant, room) else best
        return best

    def leanest(self) -> Variant | None:
        """For a problem that has nothing within the room."""
        return min(self._fitting(LAST_RESORT), key=lambda one: (one.code.threads, one.code.registers), default=None)
