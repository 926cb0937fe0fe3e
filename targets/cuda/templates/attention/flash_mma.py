"""Flash attention with cp.async and mma.sync. It takes every attention problem, on every target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.plan.absorption import Absorption
from mlcc.problems import AttentionProblem, Format
from mlcc.targets.common.widths import is_wide
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.kernel import TensorMap
from mlcc.targets.cuda.templates.attention.absorption import flash_absorption
from mlcc.targets.cuda.templates.attention.flash import (
    FlashAttention,
    FlashTiling,
    head_sizes,
    most_steps,
    sequence_lengths,
)
from mlcc.targets.template import Knobs

_SMALLEST: Knobs = {"tile_m": 16, "tile_n": 16, "depth_groups": 1}


class MmaAttention(FlashAttention):
    """Knobs: `tile_m` queries by `tile_n` keys a step; the `depth_groups` that share the keys."""

    name = "mma_attention"
    mainloop = "mma"

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        return flash_absorption(node, format)

    def settings(self, problem: AttentionProblem, sizes: Sizes) -> Iterator[Knobs]:
        queries, keys = sequence_lengths(problem, sizes)
        for tile_m, tile_n, depth_groups in itertools.product((32, 64, 128), (16, 32, 64), (1, 2)):
            is_half_full = tile_m <= max(2 * queries, 32) and tile_n * depth_groups <= max(2 * keys, 16)
            if is_half_full and tile_m * depth_groups <= 128:
                yield {"tile_m": tile_m, "tile_n": tile_n, "depth_groups": depth_groups}

    def fitting(self, problem: AttentionProblem, sizes: Sizes) -> list[Knobs]:
        return super().fitting(problem, sizes) or [_SMALLEST]

    def tiling(self, problem: AttentionProblem, knobs: Knobs) -> FlashTiling:
        tile_m, tile_n, depth_groups = (int(knobs[name]) for name in ("tile_m", "tile_n", "depth_groups"))
        stages = min(most_steps(problem, tile_n, depth_groups), 2)

        head, value_head = head_sizes(problem)
        depth_unit, column_unit = (8, 32) if problem.format is Format.TFLOAT32 else (16, 16)
        depth, columns = head + -head % depth_unit, value_head + -value_head % column_unit
        return FlashTiling(problem, tile_m, tile_n, depth_groups, stages, depth, columns)

    def matrix_bytes(self, tiling: FlashTiling) -> int:
        key_row, value_row = (size * tiling.problem.format.dtype.bytes + 16 for size in (tiling.depth, tiling.columns))
        stage_bytes = tiling.tile_n * (key_row + value_row)
        return tiling.tile_m * key_row + tiling.depth_groups * tiling.stages * stage_bytes

    def registers(self, tiling: FlashTiling) -> int:
        return tiling.tile_n // 2 + tiling.columns // 2 + tiling.scoring_registers + 88

    def step_cycles(self, tiling: FlashTiling) -> float:
        row_bytes = (tiling.depth + tiling.columns) * tiling.problem.format.dtype.bytes
        # Each warp reads the whole block from shared memory, and mma.sync reaches half of wgmma's rate.
        bytes_per_cycle = 1e3 * self.target.tensor_tflops / (self.target.clock_ghz * self.target.multiprocessors) / 64
        multiplying = row_bytes / min(bytes_per_cycle, 32)
        copying = row_bytes / tiling.tile_m * (0.75 if tiling.problem.format is Format.TFLOAT32 else 0.25)
        return 350 + tiling.tile_n * (6 + multiplying + copying)

    def addressing(self, tiling: FlashTiling) -> tuple[Sequence[str], tuple[TensorMap, ...]]:
        problem = tiling.problem
        element = source.C_TYPES[problem.format.dtype]
        members = []
        for name, matrix in zip(("query", "key", "value"), problem.layouts, strict=True):
            row = problem.query if name == "query" else problem.key
            wide = is_wide(row * matrix.outer_stride) or is_wide(matrix.outer_stride)
            kind = f"attention::Rows<{element}, int64_t>" if wide else f"attention::Rows<{element}>"

            emitter = Emitter(problem)
            start = emitter.offset(ix.substitute(matrix.start, ix.bind([problem.batch], [tiling.score.batch])))
            result = f"return {{p.b{matrix.buffer} + ({start}), {emitter.offset(matrix.outer_stride)}}};"
            signature = f"{kind} {name}_rows(const Parameters& p, int batch)"
            members.append(source.method(signature, [*emitter.lines, result]))
        return members, ()


TEMPLATES = (MmaAttention,)
