"""A kernel's form, and whether a GPU has run it.

Kernels of one form take the same paths through their template, so they use the same instructions and barriers. Tile
sizes, shapes and fused arithmetic are no part of it. A form is a line of words, such as
`sm_90 wgmma Float16 order=one_tile split_k`.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path

from mlcc.problems import Chain, Codes, Gemm, Problem, Weights
from mlcc.targets.executable import Launch
from mlcc.targets.template import Schedule

RUN_ON_HARDWARE = Path(__file__).with_name("run_on_hardware.txt")  # Written by `python -m benchmarks.publish`.

# The knobs that select a path: modes by their value, and switches when they differ from the value that means "off".
_MODES = {"copy", "order"}
_SWITCHES = {"depth_groups": 1, "patch_width": 0, "split_k": 1, "split_n": 1}
_SIZES = {(name, "patch_width") for name in ("stem", "chain", "depthwise")}  # There the knob has no "off".


def form_of(architecture: str, schedule: Schedule, number_format: str, *, in_megakernel: bool = False) -> str:
    words = [architecture, schedule.template, number_format]
    for knob, value in sorted(schedule.knobs.items()):
        if knob in _MODES:
            words.append(f"{knob}={value}")
        elif knob in _SWITCHES and value != _SWITCHES[knob] and (schedule.template, knob) not in _SIZES:
            words.append(knob)

    if in_megakernel:
        words.append("megakernel")
    return " ".join(words)


def forms_of(architecture: str, launch: Launch, *, in_megakernel: bool) -> list[str]:
    """The distinct forms of a launch's variants. The first is the one that runs at the usual sizes."""
    problem = launch.kernel.problem
    number_format = " ".join([problem.operand_format, *_traits(problem)])
    schedules = (variant.schedule for variant in (launch.usual, *launch.variants))
    forms = (form_of(architecture, schedule, number_format, in_megakernel=in_megakernel) for schedule in schedules)
    return list(dict.fromkeys(forms))


def _traits(problem: Problem) -> list[str]:
    """What selects a path, besides the knobs."""
    if isinstance(problem, Chain):
        return ["-".join(link.title.lower() for link in problem.links)]
    if not isinstance(problem, Gemm):
        return []
    weights = problem.right.layout
    is_shared = isinstance(weights, Weights) and weights.shared
    traits = {
        "packed": isinstance(weights, Codes),
        "shared": is_shared,
        "grouped": problem.is_grouped,
        "moments": problem.moments,
    }
    return [name for name, holds in traits.items() if holds]


@cache
def forms_run_on_hardware() -> frozenset[str]:
    """The forms that have given right results on a GPU."""
    return frozenset(RUN_ON_HARDWARE.read_text(encoding="utf-8").splitlines())
