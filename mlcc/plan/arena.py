"""Places all intermediate tensors in one allocation, reusing the memory of those that are dead."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mlcc.ir.control import Branch, Loop, Read, Steps
from mlcc.plan.kernels import Action, Arena, Buffer, Home, Kernel


def plan_arena(
    steps: Steps[Action],
    alignment: int,
    reads: Mapping[Read, Buffer],
    state: Iterable[Buffer] = (),
    home: Home = Home.ARENA,
) -> Arena:
    """Tries a few orders of first-fit placement, and stops at one that reaches the peak of live tensors.

    The `state` gets its place even if no kernel uses it.
    """
    lifetimes = _Lifetimes(steps, reads, state, home)
    lives = lifetimes.lives
    sizes = {buffer: buffer.most_bytes + -buffer.most_bytes % alignment for buffer in lives}

    live_bytes = np.zeros(lifetimes.time + 2, np.int64)
    for buffer, life in lives.items():
        live_bytes[life.start : life.stop] += sizes[buffer]
    peak = int(live_bytes.max())

    def fullest(life: range) -> int:
        return int(live_bytes[life.start : life.stop].max())

    orders = (
        lambda buffer: (-sizes[buffer], 0),  # The largest first.
        lambda buffer: (-fullest(lives[buffer]), -sizes[buffer]),  # Those of the fullest step.
        lambda buffer: (-sizes[buffer] * len(lives[buffer]), 0),  # The most bytes times steps.
        lambda buffer: (-len(lives[buffer]), -sizes[buffer]),  # The longest lived.
    )
    arenas = []
    for order in orders:
        offsets = _first_fit(sorted(lives, key=order), lives, sizes)
        end = max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)
        arenas.append(Arena(offsets, end, peak))
        if end == peak:
            break

    best = min(arenas, key=lambda arena: arena.bytes)
    windows = (x for action in lifetimes.times for x in action.buffers if x.window and x.home is home)
    offsets = {**best.offsets, **{buffer: best.offsets[buffer.whole] for buffer in windows}}
    return Arena(offsets, best.bytes, peak, {action: int(live_bytes[at]) for action, at in lifetimes.times.items()})


class _Lifetimes:
    """The times at which each buffer holds data. Time follows reading order, and kernels that overlap share one."""

    def __init__(self, steps: Steps[Action], reads: Mapping[Read, Buffer], state: Iterable[Buffer], home: Home) -> None:
        self.lives: dict[Buffer, range] = dict.fromkeys(state, range(1, 2))
        self.times: dict[Action, int] = {}
        self.time = 0
        self._reads, self._home = reads, home
        self._loops: list[range] = []
        self._carried: set[Buffer] = set()
        self._visit(steps)

        for buffer, life in self.lives.items():
            # What enters a loop, leaves it or goes round it has to outlast every trip.
            ends_inside = ((loop, (life[0] in loop) + (life[-1] in loop)) for loop in self._loops)
            crossed = [loop for loop, ends in ends_inside if ends == 1 or (ends and buffer in self._carried)]
            spans = [range(1, max(self.time, 1) + 1)] if buffer.is_state else [life, *crossed]
            self.lives[buffer] = range(min(span.start for span in spans), max(span.stop for span in spans))

    def _visit(self, steps: Steps[Action]) -> None:
        for step in steps:
            if isinstance(step, Action):
                self.time += not (isinstance(step, Kernel) and step.overlaps_previous)
                self.times[step] = self.time
                self._touch(step.buffers)
            elif isinstance(step, Read):
                self.time += 1
                self._touch([self._reads[step]])

            start = self.time + 1
            if isinstance(step, Branch):
                self._visit((*step.taken, *step.otherwise))
            elif isinstance(step, Loop):
                self._visit(step.body)
                self._loops.append(range(start, self.time + 1))

    def _touch(self, buffers: Sequence[Buffer]) -> None:
        self._carried.update(buffer.whole for buffer in buffers if buffer.window)
        for whole in (buffer.whole for buffer in buffers if buffer.home is self._home):
            first = self.lives[whole].start if whole in self.lives else self.time
            self.lives[whole] = range(first, self.time + 1)


def _first_fit(
    buffers: Sequence[Buffer], lives: Mapping[Buffer, range], sizes: Mapping[Buffer, int]
) -> dict[Buffer, int]:
    births, deaths = (np.array([lives[buffer][end] for buffer in buffers]) for end in (0, -1))
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    for number, buffer in enumerate(buffers):
        met = np.flatnonzero((births[:number] <= deaths[number]) & (deaths[:number] >= births[number]))
        met = met[np.lexsort((ends[met], starts[met]))]
        floors = np.maximum.accumulate(np.append(0, ends[met]))  # Of the gap below each, and above them all.
        fits = np.append(floors[:-1] + sizes[buffer] <= starts[met], True)
        starts[number] = floors[fits.argmax()]
        ends[number] = starts[number] + sizes[buffer]
    return dict(zip(buffers, starts.tolist(), strict=True))
