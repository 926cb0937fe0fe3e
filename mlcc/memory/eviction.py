"""Keeps the live tensors within a limit, by dropping some and bringing them back before their next use.

It plays a run through, as dynamic tensor rematerialisation does (Kirisame et al., 2021), but it knows the future. When
memory is full, that tensor goes which frees the most bytes for the longest, per microsecond of getting it back. So
cheap formulas go first. A tensor beside dropped ones costs their time too, which leaves checkpoints between segments.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from mlcc.ir.control import Read, Step, Steps, walk
from mlcc.memory.layout import Costs, Layout
from mlcc.plan.kernels import Action, Buffer, Copy, Home, Kernel, Wait
from mlcc.problems import Access

_MOST_REPEATED = 2  # The time of the launches that are repeated, in runs.
_THRASHING = 4  # Each time that a launch is repeated, the next time counts this much more.
_LONGEST_CHAIN = 200  # Launches that wait for each other's operands to come back.


class _NoRoomError(Exception):
    pass


def evict(layout: Layout, costs: Costs, limit: int) -> Layout | None:
    """Steps whose live tensors stay within `limit` bytes, if any are found. Nothing moves inside a branch or a loop."""
    try:
        return replace(layout, steps=_Run(layout, costs, _Uses(layout), limit).play())
    except _NoRoomError:
        return None


class _Uses:
    """Who reads and writes each tensor, by the positions of the outermost steps."""

    def __init__(self, layout: Layout) -> None:
        self.of_step: list[list[Buffer]] = []
        self.positions: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.writers: defaultdict[Buffer, list[Kernel]] = defaultdict(list)
        self.readers: defaultdict[Buffer, list[Kernel]] = defaultdict(list)
        kernels = [step for step in layout.steps if isinstance(step, Kernel)]
        self.operands = {kernel: _tensors(kernel, Access.READ) for kernel in kernels}
        self.results = {kernel: _tensors(kernel, Access.WRITE) for kernel in kernels}
        self.last_write: dict[Buffer, int] = {}
        self.pinned: set[Buffer] = set()  # Those that must stay where they are.
        self.horizon = len(layout.steps)  # From here on, what earlier launches read may have been overwritten.

        for position, step in enumerate(layout.steps):
            used = list(_buffers_in(step, layout))
            self.of_step.append([*dict.fromkeys(x.whole for x in used if x.home is Home.ARENA)])
            self.pinned.update(x.whole for x in used if x.window or x.is_state or not isinstance(step, Kernel))
            for buffer in self.of_step[-1]:
                self.positions[buffer].append(position)
            self._note_accesses(position, step, used)

    def _note_accesses(self, position: int, step: Action | Step[Action], used: list[Buffer]) -> None:
        written = step.accessed(Access.WRITE) if isinstance(step, Kernel) else [x for x in used if x.is_state]
        for buffer in (x.whole for x in written):
            self.last_write[buffer] = position
            if buffer.is_state or self.readers[buffer]:
                self.horizon = min(self.horizon, position)
        if isinstance(step, Kernel):
            for buffer in step.buffers:
                (self.writers if buffer in written else self.readers)[buffer.whole].append(step)

    def producer(self, buffer: Buffer) -> Kernel | None:
        """The one launch that makes the tensor, if repeating that changes nothing else."""
        results = [x.whole for kernel in self.writers[buffer] for x in kernel.accessed(Access.WRITE)]
        is_alone = results and all(len(self.writers[x]) == 1 and x not in self.pinned for x in results)
        return self.writers[buffer][0] if is_alone else None

    def next_use(self, buffer: Buffer, now: int) -> int | None:
        positions = self.positions[buffer]
        return positions[bisect_left(positions, now)] if positions[-1] >= now else None


def _buffers_in(step: Action | Step[Action], layout: Layout) -> Iterator[Buffer]:
    itself: Steps[Action] = (step,)
    for inner in walk(itself):
        if isinstance(inner, Action):
            yield from inner.buffers
        elif isinstance(inner, Read):
            yield layout.plan.reads[inner]


def _tensors(kernel: Kernel, access: Access) -> list[Buffer]:
    return [x.whole for x in kernel.accessed(access) if x.home is Home.ARENA and not x.whole.is_state]


class _Run:
    def __init__(self, layout: Layout, costs: Costs, uses: _Uses, limit: int) -> None:
        self._layout, self._costs, self._uses = layout, costs, uses
        state = {*layout.plan.state_buffers.values(), *(x for x in uses.positions if x.is_state)}
        self._sizes = {x: x.most_bytes + -x.most_bytes % layout.alignment for x in (*uses.positions, *state)}
        self._producers = {buffer: uses.producer(buffer) for buffer in uses.positions}
        self._free = limit - sum(self._sizes[buffer] for buffer in state)
        self._spare_us = _MOST_REPEATED * costs.run_us(layout.steps)

        self._now = 0
        self._resident: dict[Buffer, Buffer] = {}  # For each tensor in memory, the buffer that holds it this time.
        self._dropped: set[Buffer] = set()  # Those with a later use that only their launches can bring back.
        self._on_host: dict[Buffer, Buffer] = {}
        self._locks: Counter[Buffer] = Counter()
        self._repeats: Counter[Kernel] = Counter()
        self._steps: list[list[Action | Step[Action]]] = []  # Each is followed by the copies of what it has written.
        self._written_at: dict[Buffer, int] = {}

    def play(self) -> Steps[Action]:
        for position, step in enumerate(self._layout.steps):
            self._now = position
            used = [buffer for buffer in self._uses.of_step[self._now] if not buffer.is_state]
            if not isinstance(step, Kernel):  # What only a branch or a loop uses is for the arena's planner.
                used = [buffer for buffer in used if len(self._uses.positions[buffer]) > 1]
            results = [buffer for buffer in used if self._uses.positions[buffer][0] == self._now]
            self._take(step, [buffer for buffer in used if buffer not in results], results, depth=0)

            for buffer in [x for x in self._resident if self._uses.positions[x][-1] <= self._now]:
                self._release(buffer)
        return tuple(step for group in self._steps for step in group)

    def _take(self, step: Action | Step[Action], operands: list[Buffer], results: list[Buffer], depth: int) -> None:
        # An operand is held only from when it is next in turn. Otherwise a long chain would hold one at each link.
        for buffer in sorted(operands, key=lambda x: (x in self._resident, -self._uses.positions[x][0])):
            self._bring_back(buffer, depth)
            self._locks[buffer] += 1
        self._locks.update(results)
        for buffer in results:
            self._allocate(buffer, is_first=depth == 0)

        if isinstance(step, Kernel):
            self._written_at |= dict.fromkeys(step.accessed(Access.WRITE), len(self._steps))
            buffers = tuple(self._resident.get(buffer, buffer) for buffer in step.buffers)
            step = self._layout.changed(step, buffers=buffers, recomputes=depth > 0)
        self._steps.append([step])
        self._locks.subtract([*operands, *results])

    def _bring_back(self, buffer: Buffer, depth: int) -> None:
        if buffer in self._resident:
            return
        if buffer in self._on_host:
            self._allocate(buffer)
            copy = Copy(self._on_host[buffer], self._resident[buffer])
            self._steps.append([copy, Wait(copy)])
            return

        if not (kernel := self._producers[buffer]) or depth > _LONGEST_CHAIN or self._spare_us < 0:
            raise _NoRoomError
        self._spare_us -= self._costs.launch_us(kernel)
        self._repeats[kernel] += 1
        self._take(kernel, self._uses.operands[kernel], self._uses.results[kernel], depth + 1)

    # ---- Making room ----

    def _allocate(self, buffer: Buffer, *, is_first: bool = False) -> None:
        if buffer in self._resident:  # A repeated launch writes the same values again.
            return
        while self._free < self._sizes[buffer]:
            self._evict()
        self._free -= self._sizes[buffer]
        self._resident[buffer] = buffer if is_first else replace(buffer)
        self._dropped.discard(buffer)

    def _release(self, buffer: Buffer) -> None:
        del self._resident[buffer]
        self._free += self._sizes[buffer]

    def _evict(self) -> None:
        gains: dict[Buffer, int] = {}  # In bytes times steps.
        for buffer in (x for x in self._resident if not self._locks[x] and x not in self._uses.pinned):
            if (wanted := self._uses.next_use(buffer, self._now)) is None:
                return self._release(buffer)  # It came back only to make another.
            gains[buffer] = max(self._sizes[buffer], 1) * (wanted - self._now + 1)

        best_score, victim, swaps = math.inf, None, False
        for buffer in sorted(gains, key=lambda x: -gains[x]):
            swap_us = self._swap_us(buffer)
            most_us = min(swap_us, best_score * gains[buffer])
            recompute_us = math.inf if buffer in self._on_host else self._recompute_us(buffer, most_us)
            if (score := min(recompute_us, swap_us) / gains[buffer]) < best_score:
                best_score, victim, swaps = score, buffer, swap_us < recompute_us
        if victim is None:
            raise _NoRoomError

        if not swaps:
            self._dropped.add(victim)
        elif victim not in self._on_host:
            self._swap_out(victim)
        self._release(victim)

    def _swap_out(self, buffer: Buffer) -> None:
        """The copy starts as soon as the tensor is written, since that takes no more memory."""
        self._on_host[buffer] = replace(buffer, home=Home.HOST_ARENA)
        copy = Copy(self._resident[buffer], self._on_host[buffer])
        self._steps[self._written_at[buffer]].append(copy)
        self._steps.append([Wait(copy)])

    # ---- What it costs to get a tensor back ----

    def _swap_us(self, buffer: Buffer) -> float:
        if self._costs.backend.is_host or self._uses.last_write.get(buffer, self._now) >= self._now:
            return math.inf
        return self._costs.copy_us(self._sizes[buffer]) * (1 if buffer in self._on_host else 2)

    def _recompute_us(self, buffer: Buffer, most_us: float) -> float:
        """Infinite if it is impossible, or above `most_us`."""
        total_us = 0.0 if self._uses.positions[buffer][-1] < self._uses.horizon else math.inf
        for kernel in self._repeated_for(buffer):
            total_us += self._costs.launch_us(kernel) * _THRASHING ** self._repeats[kernel] if kernel else math.inf
            if total_us > most_us or total_us == math.inf:
                return math.inf
        return total_us

    def _repeated_for(self, buffer: Buffer) -> Iterator[Kernel | None]:
        """Its own launch, those for what will be missing then, and those that need it in turn. None cannot be."""
        uses, wanted = self._uses, self._uses.next_use(buffer, self._now) or self._now
        seen: set[Kernel | None] = set()
        missing = [buffer]
        while missing:
            if (kernel := self._producers[missing.pop()]) not in seen:
                seen.add(kernel)
                yield kernel
                missing += [x for x in uses.operands[kernel] if self._will_be_missing(x, wanted)] if kernel else []

        needed = [buffer]
        while needed:
            for kernel in uses.readers[needed.pop()]:
                if kernel not in seen and (dropped := [x for x in uses.results[kernel] if x in self._dropped]):
                    seen.add(kernel)
                    yield kernel
                    needed += dropped

    def _will_be_missing(self, buffer: Buffer, then: int) -> bool:
        return buffer not in self._on_host and (buffer in self._dropped or self._uses.positions[buffer][-1] < then)
