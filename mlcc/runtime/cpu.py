"""This machine's processor, and the targets that are processors."""

from __future__ import annotations

import platform
from functools import cache
from pathlib import Path
from typing import NamedTuple

CPU_TARGETS = ("cpu", "x86-64-v3", "x86-64-v4", "aarch64")
CPU_SECTION = b".mlcc_cpu"  # Only a library for one of those has it.


class Cpu(NamedTuple):
    name: str
    features: frozenset[str]


@cache
def find_cpu() -> Cpu:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    features = facts.get("flags") or facts.get("Features", "")
    return Cpu(facts.get("model name", platform.machine()), frozenset(features.split()))
