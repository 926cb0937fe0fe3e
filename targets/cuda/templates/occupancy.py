"""Occupancy: how many blocks a multiprocessor holds at once, and what each may then use."""

from __future__ import annotations

import math

from mlcc.targets.gpus import Target

WARP = 32
SCHEDULERS = 4  # Of a multiprocessor. Each has a quarter of the registers, and its own warps.
REGISTER_FILE = 65536
MOST_REGISTERS = 255  # Of a thread.

_LANE_REGISTERS = REGISTER_FILE // SCHEDULERS // WARP  # That a scheduler divides among its warps.
_REGISTER_GRANULE = 8
_MOST_PLANNED_REGISTERS = 248  # Our counts are estimates, and a spill is a fault.
_MOST_USEFUL_BLOCKS = 4


def register_limit(threads: int, resident: int = 1) -> int:
    """What each thread may use, if `resident` blocks are to fit."""
    warps_per_scheduler = math.ceil(math.ceil(threads / WARP) * resident / SCHEDULERS)
    available = _LANE_REGISTERS // warps_per_scheduler
    return min(_MOST_PLANNED_REGISTERS, available - available % _REGISTER_GRANULE)


def shared_limit(target: Target, resident: int) -> int:
    """The shared memory that each block may use, if `resident` are to fit."""
    return target.shared_bytes_per_multiprocessor // resident - target.reserved_shared_bytes


def blocks_by_registers(threads: int, registers: int) -> int:
    warps_per_scheduler = _LANE_REGISTERS // (registers + -registers % _REGISTER_GRANULE)
    return warps_per_scheduler * SCHEDULERS * WARP // threads


def blocks_by_shared_memory(target: Target, shared_bytes: int) -> int:
    return target.shared_bytes_per_multiprocessor // max(shared_bytes + target.reserved_shared_bytes, 1)


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor runs at once, up to the number beyond which more do not help."""
    by_threads = target.threads_per_multiprocessor // threads
    most = min(blocks_by_shared_memory(target, shared_bytes), by_threads, _MOST_USEFUL_BLOCKS)
    return max((count for count in range(1, most + 1) if registers <= register_limit(threads, count)), default=1)


def crowds_next_kernel(target: Target, shared_bytes: int) -> bool:
    """Whether a block leaves no room for one like it, so that the next kernel cannot start early."""
    return shared_bytes > shared_limit(target, 2)
