"""The GPUs that mlcc compiles for, as data."""

from __future__ import annotations

import re
from dataclasses import dataclass

from mlcc.errors import DeviceError, InputError
from mlcc.runtime.cpu import CPU_TARGETS


@dataclass(frozen=True)
class Target:
    """An architecture's limits, with the size and rates of a typical card for estimating times."""

    capability: int
    card: str
    multiprocessors: int
    shared_bytes_per_block: int
    threads_per_multiprocessor: int
    clock_ghz: float
    memory_gb_per_s: int
    l2_bytes: int
    tensor_tflops: int  # Dense fp16 with fp32 sums.

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def nvcc_architecture(self) -> str:
        """wgmma exists only in the architecture-specific `90a`."""
        return "90a" if self.has_wgmma else str(self.capability)

    @property
    def shared_bytes_per_multiprocessor(self) -> int:
        return self.shared_bytes_per_block + self.reserved_shared_bytes

    @property
    def reserved_shared_bytes(self) -> int:
        """That the driver takes for each block."""
        return KIB if self.capability >= 80 else 0

    @property
    def cycles_per_us(self) -> float:
        return self.clock_ghz * 1e3

    @property
    def bytes_per_us(self) -> float:
        return self.memory_gb_per_s * 1e3

    @property
    def float32_lanes(self) -> int:
        """Of a multiprocessor."""
        return 64 if self.capability <= 80 else 128

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90


KIB, MIB = 1 << 10, 1 << 20

TARGETS = {
    target.name: target
    for target in (
        Target(75, "T4", 40, 64 * KIB, 1024, 1.59, 320, 4 * MIB, 65),
        Target(80, "A100", 108, 163 * KIB, 2048, 1.41, 1900, 40 * MIB, 312),
        Target(86, "A10", 72, 99 * KIB, 1536, 1.70, 600, 6 * MIB, 125),
        Target(87, "Jetson AGX Orin", 16, 163 * KIB, 1536, 1.30, 204, 4 * MIB, 42),
        Target(89, "L40S", 142, 99 * KIB, 1536, 2.52, 864, 96 * MIB, 362),
        Target(90, "H100", 132, 227 * KIB, 2048, 1.75, 3000, 50 * MIB, 798),
        Target(100, "B200", 148, 227 * KIB, 2048, 1.90, 8000, 126 * MIB, 2250),
        Target(103, "B300", 148, 227 * KIB, 2048, 1.90, 8000, 126 * MIB, 2250),
        Target(120, "RTX 5090", 170, 99 * KIB, 1536, 2.41, 1792, 96 * MIB, 209),
        Target(121, "GB10", 48, 99 * KIB, 1536, 2.42, 273, 24 * MIB, 100),
    )
}
DEFAULT_TARGET = TARGETS["sm_90"]


def find_target(name: str) -> Target:
    """The target that `name` spells: `sm_90`, `SM_90`, `sm90`, `sm_90a` and `9.0` are all one."""
    match = re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)a?", name.strip().lower())
    if match and (target := TARGETS.get(f"sm_{match[1]}{match[2]}")):
        return target
    raise InputError(f"unknown target {name!r}", needed=f"one of {', '.join([*TARGETS, 'native', *CPU_TARGETS])}")


def target_of_gpu(name: str) -> Target:
    """The target for the GPU that this machine turned out to have."""
    if name not in TARGETS:
        raise DeviceError(f"mlcc cannot compile for this GPU, which is {name}", needed=f"one of {', '.join(TARGETS)}")
    return TARGETS[name]
