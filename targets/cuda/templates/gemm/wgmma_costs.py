"""How long a wgmma GEMM takes: the slowest of its pipes in each step, and what does not overlap with them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlcc.targets.gpus import Target


@dataclass(frozen=True)
class LaunchProfile:
    """A launch, reduced to what its time depends on.

    The fields' names are stored, as features, in the shipped examples of the tuner's cost model.
    """

    tiles: int
    steps: float  # For each tile, in each block of its cluster.
    tile_m: int
    tile_n: int
    consumers: int
    turns: int  # 2 for ping-pong.
    depth_groups: int
    cluster: int  # The knob `split_k`.
    stages: int
    persistent: bool
    resident: int  # How many blocks fit on a multiprocessor.
    left_bytes: float  # Fetched in each step.
    right_bytes: float
    epilogue_instructions: float  # For each element.
    epilogue_bytes: float
    weight_bytes: int  # Of the whole problem.
    activation_bytes: int


@dataclass(frozen=True)
class WgmmaRates:
    """Fitted to timings on an H100 by benchmarks/fit_estimates.py."""

    launch_us: float = 0.866
    cycle_us: float = 0.000552
    least_step_cycles: float = 190
    ring_latency_us: float = 0.441
    multiprocessor_bytes_per_us: float = 3.2e6
    l2_bytes_per_us: float = 2.55e7
    memory_efficiency: float = 1.05
    store_bytes_per_us: float = 7.13e4
    instruction_cycles: float = 1.06
    tile_us: float = 0.0242
    cluster_us: float = 0.277
    cluster_bytes_per_us: float = 2.17e4
    depth_group_us: float = 0.149
    crowding_us: float = 0.66
    wave_us: float = 0.682
    overlap: float = 1.69  # The exponent of the norm that blends competing limits: larger is closer to their maximum.

    def slowest(self, *times: float) -> float:
        return float(sum(time**self.overlap for time in times) ** (1 / self.overlap))


@dataclass(frozen=True)
class _Occupancy:
    multiprocessors: int  # Those that the launch can use.
    blocks: int
    tiles_each: int  # On the busiest multiprocessor.
    together: int  # How many of those are under way at once.

    @staticmethod
    def of(launch: LaunchProfile, target: Target) -> _Occupancy:
        # A cluster's blocks must share a processing cluster of 16 or so multiprocessors, which strands a few.
        usable = target.multiprocessors if launch.cluster <= 2 else target.multiprocessors * 10 // 11
        blocks = launch.tiles * launch.cluster
        tiles_each = math.ceil(blocks / usable)
        return _Occupancy(usable, blocks, tiles_each, 1 if launch.persistent else min(tiles_each, launch.resident))


def estimate_us(launch: LaunchProfile, target: Target, rates: WgmmaRates = WgmmaRates()) -> float:
    grid = _Occupancy.of(launch, target)

    # With no room beside it, the next kernel cannot load its weights early.
    running = min(grid.blocks, grid.multiprocessors * grid.together)
    crowded = min(1.0, max(0.0, 2 * running / (grid.multiprocessors * launch.resident) - 1))

    evicted = max(0, launch.activation_bytes - target.l2_bytes // 3) * 1.5
    cold_bytes = launch.weight_bytes * crowded + min(evicted, launch.activation_bytes)
    memory_us = cold_bytes / (target.memory_gb_per_s * 1e3 * rates.memory_efficiency)
    return rates.launch_us + rates.crowding_us * crowded + rates.slowest(_busy_us(launch, grid, rates), memory_us)


def _busy_us(launch: LaunchProfile, grid: _Occupancy, rates: WgmmaRates) -> float:
    """Of the busiest multiprocessor."""
    loop_us = launch.steps * _step_us(launch, grid, rates)
    elements = launch.tile_m * launch.tile_n / launch.cluster
    epilogue_us = rates.tile_us + rates.slowest(
        rates.cycle_us * rates.instruction_cycles * elements * launch.epilogue_instructions / 128,
        elements * launch.epilogue_bytes / rates.store_bytes_per_us,
    )

    if launch.turns > 1 or grid.together > 1:  # One tile's epilogue overlaps another's main loop.
        busy_us = loop_us + epilogue_us + (grid.tiles_each - 1) * rates.slowest(loop_us, epilogue_us * 0.7)
    else:
        busy_us = grid.tiles_each * (loop_us + epilogue_us)

    if not launch.persistent:
        busy_us += (math.ceil(grid.tiles_each / grid.together) - 1) * rates.wave_us
    if launch.cluster > 1:
        sent_bytes = 4 * launch.tile_m * launch.tile_n * launch.depth_groups * (1 - 1 / launch.cluster)
        busy_us += grid.tiles_each * (rates.cluster_us + sent_bytes / rates.cluster_bytes_per_us)
    if launch.depth_groups > 1:
        busy_us += rates.depth_group_us
    return busy_us


def _step_us(launch: LaunchProfile, grid: _Occupancy, rates: WgmmaRates) -> float:
    step_bytes = launch.left_bytes + launch.right_bytes
    slabs = launch.tile_m / 64
    stages = launch.stages * grid.together
    return rates.slowest(
        rates.cycle_us * slabs * max(2 * launch.tile_n, 64 + launch.tile_n),  # The tensor cores, or their operands.
        rates.cycle_us * rates.least_step_cycles / (launch.depth_groups * grid.together),
        step_bytes / rates.multiprocessor_bytes_per_us,
        step_bytes * min(grid.blocks, grid.multiprocessors) / rates.l2_bytes_per_us,
        rates.ring_latency_us / stages if launch.steps * grid.tiles_each > stages else 0,
    )


def features_of(launch: LaunchProfile, target: Target) -> dict[str, float]:
    """The profile and its ratios, for the tuner's cost model."""
    blocks = launch.tiles * launch.cluster
    tiles_each = math.ceil(blocks / target.multiprocessors)
    return {
        **{name: float(value) for name, value in vars(launch).items()},
        "blocks_per_multiprocessor": blocks / target.multiprocessors,
        "occupancy": blocks / (target.multiprocessors * launch.resident),
        "last_wave": blocks / (tiles_each * target.multiprocessors),
        "steps_per_stage": launch.steps / launch.stages,
        "steps_per_multiprocessor": launch.steps * tiles_each,
        "ring_bytes": launch.stages * (launch.left_bytes + launch.right_bytes),
        "tile_elements": launch.tile_m * launch.tile_n,
    }
