"""The template for products of a few rows, which are bound by reading the weights. See stream_product.cuh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.groups import VECTOR_BYTES
from mlcc.ir.types import Array
from mlcc.plan.problems import Format, FusedProduct, Product, Weights, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, Template
from mlcc.targets.cuda.templates import tiled_product as tiled
from mlcc.targets.cuda.templates.stream_left import LeftRows
from mlcc.targets.gpus import KIB, Target

_STRIP = 8  # Columns.
_FRAGMENT_WORDS = 4  # Along the depth.
_FRAGMENT_BYTES = _STRIP * _FRAGMENT_WORDS * VECTOR_BYTES
_WARPS = (8, 4)
_RING_BYTES = (96 * KIB, 64 * KIB, 32 * KIB, 16 * KIB)
_MOST_STAGES = 16
_MOST_FRAGMENTS = 8
_PREFETCHED_BYTES = 96 * KIB
_ROWS_TIMES_STRIPS = 16  # In a round, so that 64 threads finish it.
_HANDOVER_US = 0.7  # What memory idles for between two kernels whose rings are resident together.
_PREFETCH_GAIN_US = 0.5  # Memory stays busy through the handover. Measured in a 1B decoder on an H100.
_LATENCY_US = 1.5  # Of memory under load. A ring covers it if it holds as many bytes as arrive in that time.


@dataclass(frozen=True)
class _Fragments:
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


def _depth_fragments(problem: Product) -> int:
    return math.ceil(
        ix.concrete(extent_of(problem.depth)) * problem.format.dtype.bytes / _FRAGMENT_WORDS / VECTOR_BYTES
    )


class _Kernel:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Product, knobs: Knobs) -> None:
        self.warps, self.strips, self.fragments, self.stages = (
            int(knobs[name]) for name in ("warps", "strips", "fragments", "stages")
        )
        self.threads, self.rows = 32 * self.warps, ix.upper(extent_of(problem.row))
        self.slots = [one.layout.buffer for one in problem.rights if isinstance(one.layout, Weights)]
        self.columns = ix.concrete(extent_of(problem.column))
        self.all_strips = math.ceil(self.columns / _STRIP)
        self.blocks = math.ceil(self.all_strips / self.strips)
        self.steps = math.ceil(_depth_fragments(problem) / self.warps / self.fragments)
        self.block_steps = self.strips * len(self.slots) * self.steps
        self.step_bytes = self.warps * self.fragments * _FRAGMENT_BYTES
        self.round = min(self.strips, max(1, _ROWS_TIMES_STRIPS // self.rows // len(self.slots)))
        words = self.steps * self.warps * self.fragments * _FRAGMENT_WORDS
        self.left = LeftRows(problem, self.threads >> (self.rows - 1).bit_length(), words)
        sums = self.warps * len(self.slots) * self.rows * self.round * _STRIP * 4 * (1 + (self.strips > self.round))
        ring = ix.round_up(self.stages * (self.step_bytes + 8 * self.warps), 128)
        left, totals = self.rows * (words + 4) * VECTOR_BYTES, (len(self.left.statistics) + 1) * self.warps * 8
        self.shared_bytes = ix.concrete(ix.round_up(ring + left + sums + totals, 128))


class StreamProduct(Template[Product]):
    """Knobs: `warps`; the `strips` of 8 columns in a block; the `fragments` of 512 bytes that a warp copies in a step;
    the `stages` of its ring; how many more steps are `prefetched` into L2 before the wait; whether a `copy` is `bulk`
    or `async`; and whether the next kernel's `release` comes on `entry` or after the `wait`."""

    name = "stream"
    solves: type[Product] = Product

    def candidates(self, problem: Product, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        if not problem.streams_weights:
            return
        strips = math.ceil(ix.concrete(extent_of(problem.column)) / _STRIP / target.multiprocessors)
        for warps in _WARPS:
            each = math.ceil(_depth_fragments(problem) / warps)
            lengths = {math.ceil(each / math.ceil(each / most)) for most in (_MOST_FRAGMENTS, _MOST_FRAGMENTS // 2, 2)}
            for fragments in sorted(lengths, reverse=True):
                shape = {"warps": warps, "strips": strips, "fragments": fragments}
                lean = _Kernel(problem, {**shape, "stages": 1})
                depths = {min(max(ring // lean.step_bytes, 1), lean.block_steps, _MOST_STAGES) for ring in _RING_BYTES}
                for stages in sorted(depths, reverse=True):
                    if _Kernel(problem, {**shape, "stages": stages}).shared_bytes <= target.shared_bytes_per_block:
                        beyond = min(lean.block_steps - stages, _PREFETCHED_BYTES // lean.step_bytes, 32)
                        yield from ({**shape, "stages": stages, **way} for way in _ways(target, beyond))

    def estimate(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        kernel = _Kernel(problem, knobs)
        bytes_per_us, cycles_per_us = target.memory_gb_per_s * 1e3, target.clock_ghz * 1e3
        in_flight = kernel.blocks * kernel.stages * kernel.step_bytes
        moving = kernel.blocks * kernel.block_steps * kernel.step_bytes / bytes_per_us
        moving *= max(1, _LATENCY_US * bytes_per_us / in_flight) if kernel.block_steps > kernel.stages else 1
        moving *= 1 + 0.02 / kernel.stages + 0.02 / kernel.fragments + 0.02 * (knobs["copy"] == "async")
        reads = kernel.rows if problem.format is Format.FLOAT32 else min(kernel.rows, 8) / 2 * (1 + (kernel.rows > 8))
        step = max(kernel.warps * kernel.fragments * (4 + reads), 120 + 25 * kernel.fragments)  # Or one warp's latency.
        computing = kernel.block_steps * step / cycles_per_us
        left = kernel.left
        rows = left.passes * (left.width * left.operations * 2 + 40 * left.loads) + 100 * left.phases
        is_crowded = 2 * (kernel.shared_bytes + KIB) > target.shared_bytes_per_multiprocessor
        handover = _HANDOVER_US + 0.1 * (knobs["release"] == "wait") + is_crowded
        handover -= _PREFETCH_GAIN_US * bool(knobs["prefetched"])
        return handover + rows / cycles_per_us / 2 + tiled.with_memory(computing, moving)

    def generate(self, problem: Product, knobs: Knobs, target: Target) -> KernelCode:
        kernel = _Kernel(problem, knobs)
        definitions = [
            _config(problem, kernel, knobs),
            kernel.left.definition(),
            tiled.epilogue_of(problem, 2).definition(),
            "using Kernel = stream::Product<Config, Left, Epilogue>;",
        ]
        # Few registers leave room for an attention kernel between two of these, but only simple formulas do with few.
        is_simple = kernel.rows <= 8 and kernel.left.loads <= 3 and not problem.exact
        resident = 4 if is_simple and kernel.left.operations + tiled.epilogue_cost(problem)[0] <= 24 else 2
        packing = _Fragments(kernel.columns, kernel.left.words * kernel.left.width, problem.format)
        return KernelCode(
            source.kernel_source(problem, "stream_product.cuh", definitions, kernel.threads, resident=resident),
            blocks=kernel.blocks * ix.minimum(extent_of(problem.row), 1),
            threads=kernel.threads,
            sizes=problem.sizes,
            shared_bytes=kernel.shared_bytes,
            packing=dict.fromkeys(kernel.slots, packing),
        )

    def coverage(self, problem: Product, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        return Coverage.of_pieces((problem.column, tiles, _STRIP * int(knobs["strips"])))


class FusedStreamProduct(StreamProduct):
    """The same kernel, for the products that no other template takes."""

    name = "fused_stream"
    solves = FusedProduct


def _ways(target: Target, beyond: int) -> Iterator[Knobs]:
    """The knobs that do not change the kernel's shape. `beyond` steps could be prefetched."""
    if not target.has_dependent_launch:
        yield {"prefetched": 0, "copy": "async", "release": "wait"}
        return
    yield {"prefetched": 0, "copy": "async", "release": "entry"}
    for prefetched, release in itertools.product(sorted({0, beyond}), ("entry", "wait")):
        yield {"prefetched": prefetched, "copy": "bulk", "release": release}


def _config(problem: Product, kernel: _Kernel, knobs: Knobs) -> str:
    settings = {
        "WARPS": kernel.warps,
        "ROWS": kernel.rows,
        "MATRICES": len(kernel.slots),
        "ALL_STRIPS": kernel.all_strips,
        "STRIPS": kernel.strips,
        "ROUND": kernel.round,
        "STEPS": kernel.steps,
        "FRAGMENTS": kernel.fragments,
        "STAGES": kernel.stages,
        "PREFETCHED": int(knobs["prefetched"]),
        "TEAM": kernel.left.team,
        "REDUCTIONS": len(kernel.left.statistics),
        "SHARED_BYTES": kernel.shared_bytes,
        "BULK": knobs["copy"] == "bulk",
        "RELEASES_ON_ENTRY": knobs["release"] == "entry",
        "ROUNDS_TO_TF32": problem.format is Format.TFLOAT32,
    }
    on_tensor_cores = f"TensorCoreSums<ROWS, ptx::Format::{problem.format.value}>"
    chosen = "".join(f"matrix == {number} ? p.b{slot} : " for number, slot in enumerate(kernel.slots[:-1]))
    members = [
        *source.constants(settings),
        f"using Element = {source.C_TYPES[problem.format.dtype]};",
        f"using Sums = stream::{'FloatSums<ROWS>' if problem.format is Format.FLOAT32 else on_tensor_cores};",
        source.method(
            "const void* weights(const Parameters& p, int matrix)", [f"return {chosen}p.b{kernel.slots[-1]};"]
        ),
    ]
    return source.struct("Config", members)


TEMPLATES = (StreamProduct(), FusedStreamProduct())
