"""Places all intermediate tensors in one allocation, reusing the memory of those that are dead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from mlcc.plan.kernels import Arena, Buffer, Home, Kernel


def plan_arena(kernels: Sequence[Kernel], alignment: int) -> Arena:
    """Tries a few orders of first-fit placement, and stops at one that reaches the peak of live tensors."""
    lives = _lifetimes(kernels)
    sizes = {buffer: buffer.most_bytes + -buffer.most_bytes % alignment for buffer in lives}

    live_bytes: dict[int, int] = defaultdict(int)
    for buffer, steps in lives.items():
        for step in steps:
            live_bytes[step] += sizes[buffer]
    peak = max(live_bytes.values(), default=0)

    orders = (
        lambda buffer: (-sizes[buffer], 0),  # The largest first.
        lambda buffer: (-max(live_bytes[step] for step in lives[buffer]), -sizes[buffer]),  # Those of the fullest step.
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
    return min(arenas, key=lambda arena: arena.bytes)


def _lifetimes(kernels: Sequence[Kernel]) -> dict[Buffer, range]:
    """The steps at which each buffer holds data. Kernels that overlap are one step."""
    lives: dict[Buffer, range] = {}
    step = 0
    for kernel in kernels:
        if not kernel.overlaps_previous:
            step += 1
        for buffer in kernel.buffers:
            if buffer.home is Home.ARENA:
                first = lives[buffer].start if buffer in lives else step
                lives[buffer] = range(first, step + 1)
    return lives


def _first_fit(
    buffers: Sequence[Buffer], lives: Mapping[Buffer, range], sizes: Mapping[Buffer, int]
) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    occupied: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for buffer in buffers:
        offset = 0
        for start, end in sorted({span for step in lives[buffer] for span in occupied[step]}):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for step in lives[buffer]:
            occupied[step].append((offset, offset + sizes[buffer]))
    return offsets
