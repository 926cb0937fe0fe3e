"""Chooses between evicting tensors and streaming weights. Each try is checked against its planned arena."""

from __future__ import annotations

import math
from bisect import bisect_left
from functools import cache, cached_property

from mlcc.errors import MemoryLimitError
from mlcc.memory.eviction import evict
from mlcc.memory.layout import Costs, Layout
from mlcc.memory.prefetching import prefetch
from mlcc.memory.streaming import Weights
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Executable

_RUNG = 0.97  # Limits on the live tensors fall by this factor. Unlike the budget, they are the same for every user.
_RUNGS = 150
_MOST_TRIES = 8
_TOLERABLE = 1.5  # If evicting alone makes a run at most this many times longer, the weights stay.


def fit_memory(executable: Executable, backend: Backend, budget: int) -> Executable:
    """The same results with at most `budget` bytes of weights and arena, or an error with the least that would do."""
    return _Fitter(executable, backend).fit(budget)


class _Fitter:
    def __init__(self, executable: Executable, backend: Backend) -> None:
        self._executable, self._costs, self._weights = executable, Costs(executable, backend), Weights(executable)
        plan, launches = executable.plan, {launch.kernel: launch for launch in executable.launches}
        self._plain = Layout(plan, plan.steps, launches, self._weights.bytes, backend.buffer_alignment)
        self._rung = cache(self._evicted)

    def fit(self, budget: int) -> Executable:
        plain = self._plain
        if plain.bytes <= budget:
            return self._executable

        found = []
        if (evicted := self._within(budget - plain.weights_bytes)) and evicted.bytes <= budget:
            found.append(self._prefetched(evicted, budget))
        if not found or self._time_us(found[0]) > _TOLERABLE * self._time_us(plain):
            tightest = self._weights.stream(plain, ())
            evicted = self._within(budget - (tightest.bytes - plain.arena.bytes))
            layouts = (self._streamed(layout, budget) for layout in {id(x): x for x in (plain, evicted) if x}.values())
            found += filter(None, layouts)
        if not found and self._least.bytes > budget:
            raise MemoryLimitError(budget, self._least.bytes)
        return min(found or [self._least], key=self._time_us).finish()

    def _time_us(self, layout: Layout) -> float:
        return self._costs.run_us(layout.steps)

    # ---- Tensors ----

    def _evicted(self, rung: int) -> Layout | None:
        limit = int(self._plain.arena.peak_live_bytes * _RUNG**rung)
        return evict(self._plain, self._costs, limit) if rung else self._plain

    def _within(self, room: int) -> Layout | None:
        """The highest rung whose arena fits."""
        if room <= 0:
            return None
        first = math.ceil(math.log(min(room / max(self._plain.arena.peak_live_bytes, 1), 1), _RUNG))
        layouts = map(self._rung, range(first, first + _MOST_TRIES))
        return next((layout for layout in layouts if layout and layout.arena.bytes <= room), None)

    @cached_property
    def _least(self) -> Layout:
        lowest = bisect_left(range(_RUNGS), True, 1, key=lambda rung: self._rung(rung) is None) - 1
        layouts = filter(None, map(self._rung, {0, *range(max(lowest - 2, 0), lowest + 1)}))
        options = (option for layout in layouts for option in (layout, self._weights.stream(layout, ())))
        return min(options, key=lambda layout: layout.bytes)

    # ---- Weights ----

    def _streamed(self, layout: Layout, budget: int) -> Layout | None:
        room = budget - layout.arena.bytes
        for left in reversed(range(_MOST_TRIES)) if room > 0 else ():
            resident = self._weights.choose_resident(room) if left else set()
            if (streamed := self._weights.stream(layout, resident)).bytes <= budget:
                return self._prefetched(streamed, budget)
            room -= streamed.bytes - budget
        return None

    def _prefetched(self, layout: Layout, budget: int) -> Layout:
        """Gaps make an arena larger than its live tensors, so the limit on those may have to fall."""
        limit = budget - layout.weights_bytes
        for _ in () if self._costs.backend.is_host else range(_MOST_TRIES):
            if (early := prefetch(layout, self._costs, limit)).bytes <= budget:
                return early
            limit = early.arena.peak_live_bytes - (early.bytes - budget)
        return layout
