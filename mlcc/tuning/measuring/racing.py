"""A job that checks a model's megakernel against its ordinary build, and times the two in turns."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mlcc.api import load
from mlcc.errors import CheckError
from mlcc.ir import Array
from mlcc.runtime import Model
from mlcc.verify.comparison import compare

_TURNS, _ROUNDS = 5, 3


@dataclass(frozen=True)
class Racing:
    launches: Path
    megakernel: Path
    feeds: Mapping[str, Array]
    bounds: Mapping[str, float]  # For each output.
    emulated: bool = False

    def run(self) -> Iterator[list[float]]:
        """Yields the microseconds of the launches and of the megakernel, or fails if they disagree."""
        with load(self.launches, self.emulated) as launches, load(self.megakernel, self.emulated) as megakernel:
            self._check(launches, megakernel)
            times: dict[Model, list[float]] = {launches: [], megakernel: []}
            for model in _TURNS * list(times):
                times[model] += model.benchmark(self.feeds, rounds=_ROUNDS)
            self._check(launches, megakernel)  # Its counters have come a long way by now.
        yield [statistics.median(own) for own in times.values()]

    def _check(self, launches: Model, megakernel: Model) -> None:
        names = list(self.bounds)
        pairs = zip(names, megakernel.run(names, self.feeds), launches.run(names, self.feeds), strict=True)
        for name, found, expected in pairs:
            if fault := compare(found, expected, self.bounds[name]).fault:
                raise CheckError(f"the two forms disagree on output {name!r}: {fault}")
