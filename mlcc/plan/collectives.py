"""Lets each exchange with other ranks run beside the launches, until one of those needs its memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping

from mlcc.ir.control import Branch, Check, Exchange, Let, Loop, Step, Steps, with_bodies
from mlcc.ir.ops import Local
from mlcc.plan.kernels import Action, Buffer, Collective, Kernel, Wait


def start_and_wait(steps: Steps[Kernel], buffers: Mapping[Local, Buffer]) -> Steps[Action]:
    """Afterwards each exchange is a `Collective` and a `Wait`. They end in the order in which they started."""
    pending: deque[Collective] = deque()

    def wait_for(used: set[Buffer] | None) -> Iterator[Wait]:
        while any(used is None or not used.isdisjoint(collective.buffers) for collective in pending):
            yield Wait(pending.popleft())

    placed: list[Action | Step[Action]] = []
    for step in steps:
        if isinstance(step, Exchange):
            collective = Collective(step, tuple(buffers[parcel.local] for parcel in step.parcels))
            placed += [*wait_for(set(collective.buffers)), collective]
            pending.append(collective)
        elif isinstance(step, Kernel):
            placed += [*wait_for({buffer.whole for buffer in step.buffers}), step]
        elif isinstance(step, Branch | Loop):
            placed += [*wait_for(None), with_bodies(step, lambda body: start_and_wait(body, buffers))]
        else:
            placed += [step] if isinstance(step, Let | Check) else [*wait_for(None), step]
    return *placed, *wait_for(None)
