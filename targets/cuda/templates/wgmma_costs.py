"""How long a wgmma kernel takes: the slowest of its pipes in each step, and what does not overlap with them."""

from __future__ import annotations

from dataclasses import dataclass

from mlcc.targets.gpus import Target


@dataclass(frozen=True)
class Load:
    """A launch, reduced to what its time depends on."""

    tiles: int
    steps: float  # For each tile, in each block of its cluster.
    tile_m: int
    tile_n: int
    consumers: int
    turns: int
    depth_groups: int
    cluster: int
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
class Rates:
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


def estimate_us(load: Load, target: Target, rates: Rates = Rates()) -> float:
    def slowest(*times: float) -> float:
        return float(sum(time**rates.overlap for time in times) ** (1 / rates.overlap))

    # A cluster's blocks must share a processing cluster of 16 or so multiprocessors, which strands a few.
    usable = target.multiprocessors if load.cluster <= 2 else target.multiprocessors * 10 // 11
    blocks = load.tiles * load.cluster
    each = -(-blocks // usable)  # Tiles on the busiest multiprocessor.
    together = 1 if load.persistent else min(each, load.resident)
    step_bytes = load.left_bytes + load.right_bytes
    slabs = load.tile_m / 64
    step_us = slowest(
        rates.cycle_us * slabs * max(2 * load.tile_n, 64 + load.tile_n),  # The tensor cores, or their operands.
        rates.cycle_us * rates.least_step_cycles / (load.depth_groups * together),
        step_bytes / rates.multiprocessor_bytes_per_us,
        step_bytes * min(blocks, usable) / rates.l2_bytes_per_us,
        rates.ring_latency_us / (load.stages * together) if load.steps * each > load.stages * together else 0,
    )
    elements = load.tile_m * load.tile_n / load.cluster
    epilogue_us = rates.tile_us + slowest(
        rates.cycle_us * rates.instruction_cycles * elements * load.epilogue_instructions / 128,
        elements * load.epilogue_bytes / rates.store_bytes_per_us,
    )
    loop_us = load.steps * step_us
    if load.turns > 1 or together > 1:
        busy_us = loop_us + epilogue_us + (each - 1) * slowest(loop_us, epilogue_us * 0.7)
    else:
        busy_us = each * (loop_us + epilogue_us)
    busy_us += 0 if load.persistent else (-(-each // together) - 1) * rates.wave_us
    if load.cluster > 1:
        sent_bytes = 4 * load.tile_m * load.tile_n * load.depth_groups * (1 - 1 / load.cluster)
        busy_us += each * (rates.cluster_us + sent_bytes / rates.cluster_bytes_per_us)
    busy_us += rates.depth_group_us * (load.depth_groups > 1)

    # With no room beside it, the next kernel cannot load its weights early.
    crowded = min(1.0, max(0.0, 2 * min(blocks, usable * together) / (usable * load.resident) - 1))
    spilled = max(0, load.activation_bytes - target.l2_bytes // 3) * 1.5
    cold = load.weight_bytes * crowded + min(spilled, load.activation_bytes)
    memory_us = cold / (target.memory_gb_per_s * 1e3 * rates.memory_efficiency)
    return rates.launch_us + rates.crowding_us * crowded + slowest(busy_us, memory_us)


def features_of(load: Load, target: Target) -> dict[str, float]:
    """The load and its ratios, for the tuner's cost model."""
    blocks = load.tiles * load.cluster
    each = -(-blocks // target.multiprocessors)
    return {
        **{name: float(value) for name, value in vars(load).items()},
        "blocks_per_multiprocessor": blocks / target.multiprocessors,
        "occupancy": blocks / (target.multiprocessors * load.resident),
        "last_wave": blocks / (each * target.multiprocessors),
        "steps_per_stage": load.steps / load.stages,
        "steps_per_multiprocessor": load.steps * each,
        "ring_bytes": load.stages * (load.left_bytes + load.right_bytes),
        "tile_elements": load.tile_m * load.tile_n,
    }
