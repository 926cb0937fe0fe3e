"""The latencies, rates and instruction counts that the templates' estimates share. They are an H100's."""

from __future__ import annotations

import math

from mlcc.targets.gpus import Target

LAUNCH_US = 0.45  # What a dependent launch adds to the latencies that are counted apart.
MEMORY_LATENCY_CYCLES = 400  # Of a load under way with many others, some of which miss L2.
SHUFFLE_CYCLES, BARRIER_CYCLES, CLUSTER_BARRIER_CYCLES = 28, 70, 700
L2_BYTES_PER_CYCLE = 40  # What one multiprocessor can draw.
CLUSTERED_SHARE = 0.85  # Of the multiprocessors, which come in groups that clusters do not divide evenly.

_MMA_SHARE_OF_PEAK = {90: 0.74, 100: 0.3, 103: 0.3}  # These reach their peak only with newer instructions.

# Two counts of what a primitive costs. Each belongs with the rates that were fitted on top of it.
_SIMPLE_PRIMITIVES = frozenset({
    "add", "subtract", "multiply", "unfused_multiply", "negate", "abs", "maximum", "minimum", "where", "cast",
    "equal", "less", "less_equal", "bit_and", "bit_or", "bit_xor", "bit_not", "is_nan",
})  # fmt: skip
_EPILOGUE_INSTRUCTIONS = {"erf": 8, "tanh": 3, "sigmoid": 6, "exp": 3, "divide": 3, "power": 40}


def nest_instructions(primitive: str) -> int:
    return 1 if primitive in _SIMPLE_PRIMITIVES else 8


def epilogue_instructions(primitive: str) -> int:
    return _EPILOGUE_INSTRUCTIONS.get(primitive, 1)


def mma_cycles(target: Target, instructions: float) -> float:
    """What a multiprocessor's tensor cores take. One mma.sync costs the same in every format."""
    flops_per_cycle = target.tensor_tflops * 1e3 / target.multiprocessors / target.clock_ghz
    return instructions * 2 * 16 * 8 * 16 / (flops_per_cycle * _MMA_SHARE_OF_PEAK.get(target.capability, 1.0))


def overlapped(*cycles: float) -> float:
    """Units that work side by side, though never perfectly: the slowest, and a part of the next."""
    slowest, second, *_ = sorted(cycles, reverse=True)
    return slowest + 0.35 * second


def grid_us(target: Target, tiles: int, resident: int, busy_cycles: float, waiting_cycles: float) -> float:
    """Each tile keeps its multiprocessor busy, and also waits, which other resident blocks can make use of."""
    tiles_each = math.ceil(tiles / target.multiprocessors)
    waves = math.ceil(tiles_each / resident)
    latency_bound = waves * (busy_cycles + waiting_cycles)
    throughput_bound = tiles_each * busy_cycles + waiting_cycles
    return max(latency_bound, throughput_bound) / target.cycles_per_us


def with_memory(computing_us: float, moving_us: float) -> float:
    """The longer of the two, and a little of the other, so that a kernel bound by memory still prefers less work."""
    return max(computing_us, moving_us) + 0.1 * min(computing_us, moving_us)
