"""Coordinate descent over a model's schedules, on noisy timings of the whole model."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from mlcc.ir import Array

Picks: TypeAlias = tuple[int, ...]  # For each task, which of its finalists runs.
Stopwatch: TypeAlias = Callable[[Sequence[Picks]], Array]  # Times `[round, alternative]`, taking turns.

_STANDARD_ERRORS = 2.5
_LEAST_GAIN = 3e-4  # Of the model's time. Two graphs of the very same launches differ by about this.
_MOST_SWEEPS = 3


@dataclass(frozen=True)
class Optimum:
    """The best picks that were found, and the whole model's time without and with them."""

    picks: Picks
    untuned_us: float
    tuned_us: float


def is_faster(challenger: Array, incumbent: Array) -> bool:
    """Whether paired timings show a gain beyond their noise. Medians keep a stalled round from deciding it."""
    gains = incumbent - challenger
    gain = np.median(gains)
    standard_error = 1.86 * np.median(np.abs(gains - gain)) / math.sqrt(len(gains))  # Of a median, if noise is normal.
    return bool(gain > max(_STANDARD_ERRORS * standard_error, _LEAST_GAIN * np.median(incumbent)))


def descend(
    counts: Sequence[int], untuned: Picks, starts: Sequence[Picks], watch: Stopwatch, deadline: float
) -> Optimum:
    """Changes one task at a time, in their order, from the best of `starts`. It keeps `untuned` unless beaten."""
    best = _winner(untuned, starts, watch)
    for _ in range(_MOST_SWEEPS):
        before = best
        for task, count in enumerate(counts):
            if time.monotonic() < deadline:
                best = _winner(best, [(*best[:task], pick, *best[task + 1 :]) for pick in range(count)], watch)
        if best == before:
            break

    times = np.concatenate([watch([untuned, best]), watch([best, untuned])[:, ::-1]])
    untuned_us, tuned_us = map(float, np.median(times, axis=0))
    if best != untuned and is_faster(times[:, 1], times[:, 0]):
        return Optimum(best, untuned_us, tuned_us)
    return Optimum(untuned, untuned_us, untuned_us)


def _winner(incumbent: Picks, challengers: Sequence[Picks], watch: Stopwatch) -> Picks:
    """The fastest of many is partly the luckiest, so it has to win a second time, on its own and going first."""
    challengers = [picks for picks in dict.fromkeys(challengers) if picks != incumbent]
    if not challengers:
        return incumbent

    times = watch([incumbent, *challengers])
    fastest = int(np.argmin(np.median(times[:, 1:] - times[:, :1], axis=0)))
    if not is_faster(times[:, 1 + fastest], times[:, 0]):
        return incumbent

    again = watch([challengers[fastest], incumbent])
    return challengers[fastest] if is_faster(again[:, 0], again[:, 1]) else incumbent
