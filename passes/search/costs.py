"""What the search needs to know about time, and when it believes that one graph is faster than another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Literal, Protocol, TypeAlias

from mlcc.ir import Graph

_ESTIMATE_ERROR = 0.1  # The share of a kernel's time by which its estimate may be wrong.

_HIDDEN_SHARE = 0.5  # Of the shorter of two kernels that run side by side. Removing it saves less than its time.

_KEY, _FAMILY = attrgetter("key"), attrgetter("family")


class KernelCost(Protocol):
    """One launch. `estimate_us` and `time_us` may be slow to find, so the search asks for them sparingly."""

    @property
    def key(self) -> Hashable:
        """Equal for equal kernels."""

    @property
    def family(self) -> Hashable:
        """Equal for kernels that take about the same time, and whose estimates are wrong by about the same."""

    @property
    def overlaps(self) -> bool:
        """Whether it runs beside the launch before it."""

    @property
    def least_us(self) -> float:
        """A time that no schedule beats."""

    @property
    def estimate_us(self) -> float:
        """Its best schedule's estimate, whatever has been measured."""

    @property
    def measured(self) -> bool: ...

    @property
    def measurement_error(self) -> float:
        """The share of its time by which a measurement may be wrong."""

    @property
    def time_us(self) -> float:
        """The time that the manifest would show: from a record, or else the estimate."""


Kernels: TypeAlias = Sequence[KernelCost]
Cost: TypeAlias = Callable[[Graph], Kernels]  # The launches of a canonical graph, after precision and fusion.


def total_us(kernels: Kernels) -> float:
    return sum(kernel.time_us for kernel in kernels)


def difference(before: Kernels, after: Kernels) -> tuple[list[KernelCost], list[KernelCost]]:
    """The kernels that go, and those that come."""
    return _unmatched(before, after, _KEY), _unmatched(after, before, _KEY)


def _unmatched(kernels: Kernels, others: Kernels, key: Callable[[KernelCost], Hashable]) -> list[KernelCost]:
    spare = Counter(map(key, others))
    left = []
    for kernel in kernels:
        spare[key(kernel)] -= 1
        if spare[key(kernel)] < 0:
            left.append(kernel)
    return left


@dataclass(frozen=True)
class Gain:
    """The time that a change saves, give or take `doubt_us`."""

    us: float
    doubt_us: float
    source: Literal["measured", "predicted"] = "predicted"

    @property
    def is_clear(self) -> bool:
        return self.us > self.doubt_us

    @staticmethod
    def estimated(before: Kernels, after: Kernels, time_us: Callable[[KernelCost], float]) -> Gain:
        """Errors count only for the kernels that have no relative on the other side, as those of relatives cancel."""
        gone, new = difference(before, after)
        unrelated = (*_unmatched(gone, new, _FAMILY), *_unmatched(new, gone, _FAMILY))
        gain = Gain._if_measured(before, after, time_us)
        doubt_us = gain.doubt_us + _ESTIMATE_ERROR * sum(map(time_us, unrelated))
        # Each kernel is estimated as if it had the L2 cache to itself, which flatters work that is cut into more parts.
        return Gain(gain.us, max(doubt_us, gain.us) if len(new) > len(gone) else doubt_us)

    @staticmethod
    def between(before: Kernels, after: Kernels) -> Gain:
        """By the best evidence. No estimate is clearly better than a measurement."""
        gone, new = difference(before, after)
        if gone and all(kernel.measured for kernel in (*gone, *new)):
            return Gain._if_measured(before, after, lambda kernel: kernel.time_us)
        if any(kernel.measured for kernel in gone) and not all(kernel.measured for kernel in new):
            return Gain(total_us(gone) - total_us(new), float("inf"))
        return Gain.estimated(before, after, lambda kernel: kernel.time_us)

    @staticmethod
    def _if_measured(before: Kernels, after: Kernels, time_us: Callable[[KernelCost], float]) -> Gain:
        def overlapped_us(kernels: Kernels) -> float:
            return sum(min(time_us(first), time_us(second)) for first, second in pairwise(kernels) if second.overlaps)

        gone, new = difference(before, after)
        lost_overlap_us = max(overlapped_us(before) - overlapped_us(after), 0)
        noise_us = sum(kernel.measurement_error * time_us(kernel) for kernel in (*gone, *new))
        saved_us = sum(map(time_us, gone)) - sum(map(time_us, new))
        return Gain(saved_us, noise_us + _HIDDEN_SHARE * lost_overlap_us, "measured")


class QuickEstimates:
    """Quick times for the many graphs that will lose: a family's first estimate stands for all its members.

    It never looks at records, so `mlcc tune` and a later compile come to the same alternatives.
    """

    def __init__(self) -> None:
        self._by_family: dict[Hashable, float] = {}

    @property
    def count(self) -> int:
        return len(self._by_family)

    def time_us(self, kernel: KernelCost) -> float:
        if kernel.family not in self._by_family:
            self._by_family[kernel.family] = kernel.estimate_us
        return self._by_family[kernel.family]

    def total_us(self, kernels: Kernels, limit: float = float("inf")) -> float | None:
        """Their time, or None as soon as it is plain, with estimates still to make, that it is above `limit`."""
        for kernel in sorted(kernels, key=lambda kernel: -kernel.least_us):
            if kernel.family not in self._by_family:
                if sum(self._by_family.get(other.family, other.least_us) for other in kernels) > limit:
                    return None
                self.time_us(kernel)
        return sum(map(self.time_us, kernels))
