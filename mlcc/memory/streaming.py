"""Leaves weights on the host. Each is copied into the arena for its kernel, so the slots are planned like tensors."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import replace

from mlcc.ir import DType
from mlcc.ir import scalar as sc
from mlcc.ir.control import Steps, expand
from mlcc.memory.layout import Layout
from mlcc.plan.kernels import Action, Buffer, Copy, Home, Kernel, Wait
from mlcc.problems import LoopNest, RowNest
from mlcc.targets.executable import Executable
from mlcc.targets.template import Packing
from mlcc.targets.weights import ALIGNMENT, WeightFile, WeightWriter

_SLOTS = 2  # One is filled while a kernel reads the other.
_SMALL = 64  # An array this many times smaller than the largest is not worth a copy of its own.


class Weights:
    """The distinct arrays that a library would store. Only packing them shows their sizes, and which are equal."""

    def __init__(self, executable: Executable) -> None:
        self._on_host: dict[tuple[Buffer, Packing | None], Buffer] = {}
        self._copied: dict[Buffer, None] = {}  # Those that some kernel reads whole, in the order of their first use.
        by_offset: dict[int, Buffer] = {}
        with open(os.devnull, "wb") as nowhere:
            writer = WeightWriter(WeightFile(nowhere), executable.plan)
            for port in (port for port in executable.plan.inputs if port.default is not None):
                writer.add_default(port)
            self._least_bytes = max(writer.bytes, ALIGNMENT)

            for launch in executable.launches:
                for slot, buffer in _weights_of(launch.kernel):
                    packing = launch.usual.code.packing.get(slot)
                    offset = writer.add_buffer(buffer, packing)
                    elements = writer.lengths[offset] // buffer.dtype.bytes
                    stored = replace(buffer, home=Home.HOST_WEIGHT, elements=elements, packing=packing)
                    self._on_host[buffer, packing] = by_offset.setdefault(offset, stored)
                    self._copied |= {} if _only_looks_up(launch.kernel, slot) else {by_offset[offset]: None}
        self.bytes = max(writer.bytes, ALIGNMENT)

    def choose_resident(self, room: int) -> set[Buffer]:
        """Those that fit into `room` beside the slots. They are spread evenly, so that the link never idles."""
        room -= self._least_bytes
        by_size = sorted(self._copied, key=lambda weight: -weight.most_bytes)
        resident: set[Buffer] = set()

        def keep(weight: Buffer) -> None:
            nonlocal room
            if weight.most_bytes <= room:
                resident.add(weight)
                room -= weight.most_bytes

        # The slots must hold the largest that is copied. So a few outsize ones take less room if they stay.
        taken, kept, slot_bytes = 0, 0, by_size[0].most_bytes if by_size else 0
        for count, weight in enumerate(by_size):
            if taken + _SLOTS * weight.most_bytes <= room and weight.most_bytes * _SLOTS <= slot_bytes:
                kept, slot_bytes = count, weight.most_bytes
            taken += weight.most_bytes
        for weight in by_size[:kept]:
            keep(weight)
        room -= _SLOTS * slot_bytes
        for weight in (weight for weight in reversed(by_size) if weight.most_bytes * _SMALL <= slot_bytes):
            keep(weight)

        others = [weight for weight in self._copied if weight not in resident]
        share, owed = room / max(sum(weight.most_bytes for weight in others), 1), 0.0
        for weight in others:
            owed += weight.most_bytes * share
            if owed >= weight.most_bytes / 2:
                owed -= weight.most_bytes
                keep(weight)
        return resident

    def stream(self, layout: Layout, resident: Collection[Buffer]) -> Layout:
        """Each copy comes just before its kernel. A table that is only looked up in is read where it lies."""

        def with_copies(action: Action) -> Iterator[Action]:
            if not isinstance(action, Kernel):
                yield action
                return
            buffers, copies = list(action.buffers), []
            for slot, buffer in _weights_of(action):
                stored = self._on_host[buffer, layout.launches[action].usual.code.packing.get(slot)]
                if stored not in resident and _only_looks_up(action, slot):
                    buffers[slot] = stored
                elif stored not in resident:
                    buffers[slot] = Buffer(Home.ARENA, DType.UINT8, stored.most_bytes)
                    copies.append(Copy(stored, buffers[slot]))
            yield from copies
            yield from map(Wait, copies)
            yield layout.changed(action, buffers=tuple(buffers))

        weights_bytes = self._least_bytes + sum(weight.most_bytes for weight in resident)
        steps: Steps[Action] = expand(layout.steps, with_copies)  # type: ignore[arg-type]
        return replace(layout, steps=steps, weights_bytes=weights_bytes)


def _weights_of(kernel: Kernel) -> list[tuple[int, Buffer]]:
    return [(slot, buffer) for slot, buffer in enumerate(kernel.buffers) if buffer.home is Home.WEIGHT]


def _only_looks_up(kernel: Kernel, slot: int) -> bool:
    """Whether it takes a few rows that its data chooses, as from an embedding."""
    problem = kernel.problem
    if not isinstance(problem, LoopNest | RowNest) or problem.work().bytes >= kernel.buffers[slot].most_bytes:
        return False
    return all(sc.lookups_in(load) for load in problem.loads() if load.buffer == slot)
