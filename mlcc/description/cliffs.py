"""Finds the kernels that take far longer than their work needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlcc.description import Json
from mlcc.description.reading import kernels_of_a_run

_LEAST_SHARE, _LEAST_RATIO = 0.2, 10
_LEAST_US = 10  # A shorter kernel is mostly the cost of being one.
_MOST_NAMES = 4


def describe_cliffs(manifest: Json) -> Iterator[str]:
    """A warning for each kernel that has over a fifth of a run's time, and ten times its roofline."""
    kernels: Sequence[Json] = kernels_of_a_run(manifest)
    total_us = sum(kernel["time_us"] for kernel in kernels)
    for kernel in kernels:
        time_us, roofline_us = kernel["time_us"], kernel["roofline_us"]
        if time_us > max(_LEAST_SHARE * total_us, _LEAST_RATIO * roofline_us, _LEAST_US):
            names = ", ".join(map(repr, kernel["nodes"][:_MOST_NAMES]))
            more = f" and {len(kernel['nodes']) - _MOST_NAMES} more" if len(kernel["nodes"]) > _MOST_NAMES else ""
            yield (
                f"the kernel {kernel['name']} is slow: its {kernel['time_source']} {time_us:,.0f} us are "
                f"{time_us / total_us:.0%} of a run, and its roofline is {roofline_us:.2g} us. "
                f"It computes {names}{more}"
            )
