"""Starts each copy to the device early, so that it runs beside the kernels before its own."""

from __future__ import annotations

from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir.control import Branch, Loop, Step, Steps, with_bodies
from mlcc.memory.layout import Costs, Layout
from mlcc.plan.kernels import Action, Copy, Home, Kernel, Wait

_LEAD = 4  # A copy starts at most this many times its own duration ahead.
_MOST_UNDER_WAY = 3  # In copies of its own size.


def prefetch(layout: Layout, costs: Costs, limit: int) -> Layout:
    """As far as the live tensors stay within `limit` bytes. The copies keep their order."""
    live_bytes = dict(layout.arena.live_bytes)

    def place(copy: Copy, earlier: list[Action | Step[Action]]) -> None:
        size, position = copy.destination.most_bytes, len(earlier)
        lead_us, passed = _LEAD * costs.copy_us(ix.concrete(copy.bytes)), 0
        while position and lead_us > 0 and passed < _MOST_UNDER_WAY * size:
            step = earlier[position - 1]
            if not isinstance(step, Action) or _comes_first(step, copy) or live_bytes[step] + size > limit:
                break
            live_bytes[copy] = live_bytes[step] = live_bytes[step] + size
            lead_us -= costs.launch_us(step) if isinstance(step, Kernel) else 0
            passed += step.buffers[0].most_bytes if isinstance(step, Wait) else 0
            position -= 1
        earlier.insert(position, copy)

    def hoisted(steps: Steps[Action]) -> Steps[Action]:
        done: list[Action | Step[Action]] = []
        for step in steps:
            if isinstance(step, Copy) and step.is_inbound:
                place(step, done)
            else:
                done.append(with_bodies(step, hoisted) if isinstance(step, Branch | Loop) else step)
        return tuple(done)

    return replace(layout, steps=hoisted(layout.steps))


def _comes_first(step: Action, copy: Copy) -> bool:
    """An earlier copy, or what puts the source on the host."""
    return (isinstance(step, Copy) and step.is_inbound) or (
        copy.source.home is Home.HOST_ARENA and copy.source in step.buffers
    )
