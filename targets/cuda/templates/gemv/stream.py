"""The GEMV template, which streams its weights at the speed of memory. See gemv/stream.cuh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.plan.absorption import Absorption, Prologue
from mlcc.plan.constants import picked_weights, weights_form
from mlcc.problems import Format, Gemm, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import VECTOR_BYTES, Coverage, CudaTemplate
from mlcc.targets.cuda.templates.gemm import codes, tiled
from mlcc.targets.cuda.templates.gemm.codes import CodeLayout
from mlcc.targets.cuda.templates.gemm.shared_weights import SharedLayout
from mlcc.targets.cuda.templates.gemv.prologue import GemvPrologue
from mlcc.targets.gpus import KIB, Target
from mlcc.targets.template import ElementPacking, Knobs

_STRIP = 8  # Columns.
_FRAGMENT_WORDS = 4  # Along the depth.
_FRAGMENT_BYTES = _STRIP * _FRAGMENT_WORDS * VECTOR_BYTES
_WARPS = (8, 4)
_RING_BYTES = (96 * KIB, 64 * KIB, 32 * KIB, 16 * KIB)
_MOST_STAGES = 16
_MOST_FRAGMENTS = 8
_PREFETCHED_BYTES = 96 * KIB
_ROWS_TIMES_STRIPS = 16  # In a round, so that 64 threads finish it.
_MOST_LEFT_BYTES = 64 * KIB  # It must fit in shared memory on every target, beside some of the weights.
_MOST_CODE_PADDING = 384  # Of a row, beyond that of dense weights, since a fragment of codes is deeper.
_MOST_LEFT_OPERATIONS = 1 << 17  # For one block: about a microsecond, which is less than a launch.
_MOST_PRODUCTS = 2  # As for a gate and what it gates.
_HANDOVER_US = 0.7  # What memory idles for between two kernels whose rings are resident together.
_LATE_RELEASE_US = 0.1
_CROWDING_US = 1.0  # If the next kernel's block does not fit beside this one.
_PREFETCH_GAIN_US = 0.5  # Memory stays busy through the handover. Measured in a 1B decoder on an H100.
_LATENCY_US = 1.5  # Of memory under load. A ring covers it if it holds as many bytes as arrive in that time.


@dataclass(frozen=True)
class _StripPacking(ElementPacking):
    """`[column, depth]` to `[strip, fragment, column, depth]`, with zeros up to whole strips and to `padded_depth`."""

    columns: int
    padded_depth: int
    format: Format

    def __call__(self, weights: Array) -> Array:
        matrix = tiled.round_weights(weights.reshape(self.columns, -1), self.format)
        padding = [(0, -self.columns % _STRIP), (0, self.padded_depth - matrix.shape[1])]
        matrix = np.ascontiguousarray(np.pad(matrix, padding) if np.any(padding) else matrix)
        pieces = matrix.view(np.uint8).view(f"V{_FRAGMENT_WORDS * VECTOR_BYTES}")
        strips = pieces.reshape(-1, _STRIP, pieces.shape[1]).swapaxes(1, 2)
        return np.ascontiguousarray(strips).view(np.uint8).view(matrix.dtype)

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        run = _FRAGMENT_WORDS * VECTOR_BYTES // self.format.dtype.bytes
        fragment = column // _STRIP * (self.padded_depth // run) + depth // run
        return (fragment * _STRIP + column % _STRIP) * run + depth % run


def _depth_fragments(problem: Gemm) -> int:
    if layout := CodeLayout.of(problem):
        return layout.fragments
    words = ix.concrete(extent_of(problem.depth)) / tiled.vector_elements(problem)
    return math.ceil(words / _FRAGMENT_WORDS)


class _StreamConfig:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Gemm, knobs: Knobs) -> None:
        self.warps, self.strips, self.fragments, self.stages = (
            int(knobs[name]) for name in ("warps", "strips", "fragments", "stages")
        )
        self.threads = 32 * self.warps
        self.slots = problem.weight_slots
        matrices = len(self.slots)

        self.rows, self.columns = ix.upper(extent_of(problem.row)), ix.concrete(extent_of(problem.column))
        self.all_strips = math.ceil(self.columns / _STRIP)
        self.blocks = math.ceil(self.all_strips / self.strips)
        self.round = min(self.strips, max(1, _ROWS_TIMES_STRIPS // self.rows // matrices))

        self.steps = math.ceil(_depth_fragments(problem) / self.warps / self.fragments)
        self.block_steps = self.strips * matrices * self.steps
        # Past the depth, a warp copies zeros from memory, or in the shared layout what another has brought into L2.
        copied = self.steps * self.warps * self.fragments
        self.read_share = (1 + 2 * shared.steps / copied) / 2 if (shared := SharedLayout.of(problem)) else 1
        self.codes = layout = CodeLayout.of(problem)
        self.expansion = layout.expansion if layout else 1
        self.step_bytes = self.warps * self.fragments * (_FRAGMENT_BYTES + (layout.parameter_bytes if layout else 0))

        teams = 1 << (self.rows - 1).bit_length()  # One for each row, up to a power of two.
        words = self.steps * self.warps * self.fragments * _FRAGMENT_WORDS * self.expansion
        self.prologue = GemvPrologue(problem, self.threads // teams, words)

    @property
    def shared_bytes(self) -> int:
        ring = ix.round_up(self.stages * (self.step_bytes + 8 * self.warps), 128)
        left = self.rows * (self.prologue.words + 4) * VECTOR_BYTES
        round_sums = self.warps * len(self.slots) * self.rows * self.round * _STRIP * 4
        sums = 2 * round_sums if self.strips > self.round else round_sums
        totals = (len(self.prologue.statistics) + 1) * self.warps * 8
        return ix.concrete(ix.round_up(ring + left + sums + totals, 128))


class StreamGemv(CudaTemplate[Gemm]):
    """Knobs: `warps`; the `strips` of 8 columns in a block; the `fragments` of 512 bytes that a warp copies in a step;
    the `stages` of its ring; how many more steps are `prefetched` into L2 before the wait; whether a `copy` is `bulk`
    or `async`; and whether the next kernel's `release` comes on `entry` or after the `wait`."""

    name = "stream"
    solves = Gemm
    former_names = ("fused_stream",)

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        """Every block holds all the rows, so it may as well compute them, norm and all."""
        if not isinstance(node.op, ops.MatMul) or picked_weights(node):
            return None
        left, weights = node.inputs
        elements, height = ix.upper(left.type.elements), ix.upper(node.shape[-2])
        padded = elements + (height * _MOST_CODE_PADDING if weights.array is None else 0)
        is_small = height <= tiled.FEW_ROWS and padded * format.dtype.bytes <= _MOST_LEFT_BYTES
        if weights_form(node) is None or ix.product(node.shape[:-2]) != 1 or not is_small:
            return None

        rows = Prologue(most_cost=_MOST_LEFT_OPERATIONS // max(elements, 1), reduces_rows=True)
        return Absorption(format, (rows, Prologue()), VECTOR_BYTES, most_products=_MOST_PRODUCTS)

    def may_release_on_entry(self, problem: Gemm) -> bool:
        return tiled.is_gemv(problem)

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if not tiled.is_gemv(problem) or len(problem.weight_slots) < len(problem.rights):
            return

        strips = math.ceil(ix.concrete(extent_of(problem.column)) / _STRIP / self.target.multiprocessors)
        for warps in _WARPS:
            # Steps of equal length, for a few limits on that length.
            per_warp = math.ceil(_depth_fragments(problem) / warps)
            step_counts = (math.ceil(per_warp / most) for most in (_MOST_FRAGMENTS, _MOST_FRAGMENTS // 2, 2))
            counts = {math.ceil(per_warp / steps) for steps in step_counts}
            if SharedLayout.of(problem):  # A step of that layout is two fragments.
                counts = {count + count % 2 for count in counts}
            for fragments in sorted(counts, reverse=True):
                yield from self._with_rings(problem, {"warps": warps, "strips": strips, "fragments": fragments})

    def _with_rings(self, problem: Gemm, shape: Knobs) -> Iterator[Knobs]:
        lean = _StreamConfig(problem, {**shape, "stages": 1})
        counts = {min(max(ring // lean.step_bytes, 1), lean.block_steps, _MOST_STAGES) for ring in _RING_BYTES}
        for stages in sorted(counts, reverse=True):
            staged = {**shape, "stages": stages}
            if _StreamConfig(problem, staged).shared_bytes <= self.target.shared_bytes_per_block:
                beyond = min(lean.block_steps - stages, _PREFETCHED_BYTES // lean.step_bytes, 32)
                yield from ({**staged, **mode} for mode in _copy_modes(self.target, beyond))

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        config = _StreamConfig(problem, knobs)
        handover_us = _HANDOVER_US
        if knobs["release"] == "wait":
            handover_us += _LATE_RELEASE_US
        if occupancy.crowds_next_kernel(self.target, config.shared_bytes):
            handover_us += _CROWDING_US
        if knobs["prefetched"]:
            handover_us -= _PREFETCH_GAIN_US

        prologue = config.prologue
        pass_cycles = prologue.width * prologue.operations * 2 + 40 * prologue.loads
        prologue_us = (prologue.passes * pass_cycles + 100 * prologue.phases) / self.target.cycles_per_us
        streaming_us = costs.with_memory(self._computing_us(problem, config), self._moving_us(config, knobs))
        return handover_us + prologue_us / 2 + streaming_us

    def _moving_us(self, config: _StreamConfig, knobs: Knobs) -> float:
        time_us = config.read_share * config.blocks * config.block_steps * config.step_bytes / self.target.bytes_per_us
        if config.block_steps > config.stages:
            in_flight = config.blocks * config.stages * config.step_bytes
            time_us *= max(1, _LATENCY_US * self.target.bytes_per_us / in_flight)

        async_penalty = 0.02 if knobs["copy"] == "async" else 0
        return time_us * (1 + 0.02 / config.stages + 0.02 / config.fragments + async_penalty)

    def _computing_us(self, problem: Gemm, config: _StreamConfig) -> float:
        # Cycles to read the left operand from shared memory, for each fragment. mma takes rows in eights.
        if problem.format is Format.FLOAT32:
            reads: float = config.rows
        else:
            reads = 8 if config.rows > 8 else config.rows / 2

        unpacking = config.codes.instructions / 4 if config.codes else 0  # Four warps issue at a time.
        throughput = config.warps * config.fragments * (4 + (reads + unpacking) * config.expansion)
        latency = 120 + 25 * config.fragments * config.expansion
        return config.block_steps * max(throughput, latency) / self.target.cycles_per_us

    def generate(self, problem: Gemm, knobs: Knobs) -> CudaKernel:
        config = _StreamConfig(problem, knobs)
        definitions = [
            *([codes.definition(problem, config.codes)] if config.codes else []),
            _config_definition(problem, config, knobs),
            config.prologue.definition(),
            tiled.epilogue_of(problem, 2, len(problem.rights)).definition(),
            "using Kernel = stream::Gemv<Config, Left, Epilogue>;",
        ]

        # Few registers leave room for an attention kernel between two of these, but only simple formulas do with few.
        is_simple = config.rows <= 8 and config.prologue.loads <= 3 and not problem.exact and not config.codes
        resident = 4 if is_simple and config.prologue.operations + tiled.epilogue_cost(problem)[0] <= 24 else 2
        padded_depth = config.prologue.words * config.prologue.width
        packing = SharedLayout.of(problem) or _StripPacking(config.columns, padded_depth, problem.format)
        return CudaKernel(
            problem=problem,
            header="gemv/stream.cuh",
            definitions=definitions,
            resident=resident,
            blocks=config.blocks * ix.minimum(extent_of(problem.row), 1),
            threads=config.threads,
            shared_bytes=config.shared_bytes,
            packing=config.codes.packing(problem) if config.codes else dict.fromkeys(config.slots, packing),
        )

    def coverage(self, problem: Gemm, knobs: Knobs, tiles: Array) -> Coverage:
        return Coverage.of_pieces((problem.column, tiles, _STRIP * int(knobs["strips"])))


def _copy_modes(target: Target, beyond: int) -> Iterator[Knobs]:
    """The knobs that do not change the kernel's shape. `beyond` steps could be prefetched."""
    if not target.has_dependent_launch:
        yield {"prefetched": 0, "copy": "async", "release": "wait"}
        return
    yield {"prefetched": 0, "copy": "async", "release": "entry"}
    for prefetched, release in itertools.product(sorted({0, beyond}), ("entry", "wait")):
        yield {"prefetched": prefetched, "copy": "bulk", "release": release}


def _config_definition(problem: Gemm, config: _StreamConfig, knobs: Knobs) -> str:
    settings = {
        "WARPS": config.warps,
        "ROWS": config.rows,
        "MATRICES": len(config.slots),
        "ALL_STRIPS": config.all_strips,
        "STRIPS": config.strips,
        "ROUND": config.round,
        "STEPS": config.steps,
        "FRAGMENTS": config.fragments,
        "STAGES": config.stages,
        "PREFETCHED": int(knobs["prefetched"]),
        "TEAM": config.prologue.team,
        "REDUCTIONS": len(config.prologue.statistics),
        "SHARED_BYTES": config.shared_bytes,
        "BULK": knobs["copy"] == "bulk",
        "RELEASES_ON_ENTRY": knobs["release"] == "entry",
        "ROUNDS_TO_TF32": problem.format is Format.TFLOAT32,
    }

    on_tensor_cores = f"TensorCoreSums<ROWS, ptx::Format::{problem.format.value}>"
    unpacked = Format.TFLOAT32 if problem.format is Format.FLOAT32 else problem.format
    dense = f"SharedDense<{2 * shared.steps}>" if (shared := SharedLayout.of(problem)) else "Dense"
    chosen = "".join(f"matrix == {number} ? p.b{slot} : " for number, slot in enumerate(config.slots[:-1]))
    members = [
        *source.constants(settings),
        f"using Element = {source.C_TYPES[problem.format.dtype]};",
        f"using Weights = stream::{f'Quantised<Codes, ptx::Format::{unpacked}>' if config.codes else dense};",
        f"using Sums = stream::{'FloatSums<ROWS>' if problem.format is Format.FLOAT32 else on_tensor_cores};",
        source.method(
            "const void* weights(const Parameters& p, int matrix)", [f"return {chosen}p.b{config.slots[-1]};"]
        ),
    ]
    return source.struct("Config", members)


TEMPLATES = (StreamGemv,)
