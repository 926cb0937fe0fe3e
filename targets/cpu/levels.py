"""The instruction sets that a library can be compiled for."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from mlcc.errors import InputError
from mlcc.runtime.cpu import find_cpu


@dataclass(frozen=True)
class Level:
    name: str
    machine: str  # As `uname -m` prints it.
    lanes: int  # Of float32 in a vector.
    registers: int
    compiler_flags: tuple[str, ...]
    features: frozenset[str]  # What Linux lists for a processor that has it.
    support_test: str  # The same, as C++.


_V3 = frozenset({"avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


def _x86(name: str, lanes: int, registers: int, features: frozenset[str]) -> Level:
    # GCC's generic tuning splits unaligned loads, and prefers vectors of half the width.
    unsplit = "-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"
    flags = f"-march={name}", *unsplit, f"-mprefer-vector-width={32 * lanes}"
    named = sorted(feature.replace("bmi1", "bmi") for feature in features - {"abm"})
    test = " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in named)
    return Level(name, "x86_64", lanes, registers, flags, features, test)


LEVELS = {
    level.name: level
    for level in (
        _x86("x86-64-v4", 16, 32, _V4),
        _x86("x86-64-v3", 8, 16, _V3),
        Level("aarch64", "aarch64", 4, 32, ("-march=armv8-a",), frozenset({"asimd"}), "true"),
    )
}


def runs_here(level: Level) -> bool:
    return level.machine == platform.machine() and level.features <= find_cpu().features


def find_level(name: str) -> Level:
    """`cpu` is the best that this machine has."""
    if name != "cpu":
        return LEVELS[name]
    if level := next(filter(runs_here, LEVELS.values()), None):
        return level
    message = f"this processor ({find_cpu().name}) has none of the levels that mlcc compiles for"
    raise InputError(message, needed="AVX2 or NEON", hint=f"name another machine's: {', '.join(LEVELS)}")
