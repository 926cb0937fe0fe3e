"""A kernel's form, and whether a GPU has run it.

Kernels of one form take the same paths through their template, so they use the same instructions and barriers. Tile
sizes, shapes and fused arithmetic are no part of it. A form is a line of words, such as
`sm_90 wgmma Float16 order=one_tile split_k`.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path

from mlcc.targets.cuda.template import Launch, Schedule

RUN_ON_HARDWARE = Path(__file__).with_name("run_on_hardware.txt")  # Written by `python -m benchmarks.publish`.

# The knobs that select a path: modes by their value, and switches when they differ from the value that means "off".
_MODES = {"copy", "order"}
_SWITCHES = {"cluster": 1, "depth_groups": 1, "patch_width": 0, "split": 1, "split_k": 1, "teams": 1}


def form_of(architecture: str, schedule: Schedule, number_format: str | None, *, in_megakernel: bool = False) -> str:
    """`number_format` is that of a problem that has one, such as a product."""
    words = [architecture, schedule.template]
    if number_format:
        words.append(number_format)

    for knob, value in sorted(schedule.knobs.items()):
        if knob in _MODES:
            words.append(f"{knob}={value}")
        elif value != _SWITCHES.get(knob, value):
            words.append(knob)

    if in_megakernel:
        words.append("megakernel")
    return " ".join(words)


def forms_of(architecture: str, launch: Launch, *, in_megakernel: bool) -> list[str]:
    """The distinct forms of a launch's variants. The first is the one that runs at the usual sizes."""
    number_format = getattr(launch.kernel.problem, "format", None)
    schedules = (variant.schedule for variant in (launch.usual, *launch.variants))
    forms = (form_of(architecture, schedule, number_format, in_megakernel=in_megakernel) for schedule in schedules)
    return list(dict.fromkeys(forms))


@cache
def forms_run_on_hardware() -> frozenset[str]:
    """The forms that have given right results on a GPU."""
    return frozenset(RUN_ON_HARDWARE.read_text(encoding="utf-8").splitlines())
