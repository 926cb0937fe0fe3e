"""Places all intermediate tensors in one allocation, reusing the memory of those that are dead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mlcc.plan.kernels import Arena, Buffer, Home, Kernel

ALIGNMENT = 256


def plan_arena(kernels: Sequence[Kernel]) -> Arena:
    """Tries a few orders of first-fit placement, and stops at one that reaches the peak of live tensors."""
    lives = _lifetimes(kernels)
    live_bytes: dict[int, int] = defaultdict(int)
    for buffer, steps in lives.items():
        for step in steps:
            live_bytes[step] += _size(buffer)
    peak = max(live_bytes.values(), default=0)
    orders = (
        lambda buffer: (-_size(buffer), 0),
        lambda buffer: (-max(live_bytes[step] for step in lives[buffer]), -_size(buffer)),
        lambda buffer: (-_size(buffer) * len(lives[buffer]), 0),
        lambda buffer: (-len(lives[buffer]), -_size(buffer)),
    )
    best: Arena | None = None
    for order in orders:
        offsets = _first_fit(sorted(lives, key=order), lives)
        arena = Arena(offsets, max((offsets[one] + _size(one) for one in offsets), default=0), peak)
        if best is None or arena.bytes < best.bytes:
            best = arena
        if best.bytes == peak:
            break
    return best or Arena({}, 0, 0)


def _size(buffer: Buffer) -> int:
    return -(-buffer.most_bytes // ALIGNMENT) * ALIGNMENT


def _lifetimes(kernels: Sequence[Kernel]) -> dict[Buffer, range]:
    """The steps at which each buffer holds data. Kernels that overlap are one step."""
    lives: dict[Buffer, range] = {}
    step = 0
    for kernel in kernels:
        step += not kernel.overlaps_previous
        for buffer in kernel.buffers:
            if buffer.home is Home.ARENA:
                lives[buffer] = range(lives[buffer].start if buffer in lives else step, step + 1)
    return lives


def _first_fit(buffers: Sequence[Buffer], lives: Mapping[Buffer, range]) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    occupied: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for buffer in buffers:
        offset = 0
        for start, end in sorted({span for step in lives[buffer] for span in occupied[step]}):
            if offset + _size(buffer) <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for step in lives[buffer]:
            occupied[step].append((offset, offset + _size(buffer)))
    return offsets
