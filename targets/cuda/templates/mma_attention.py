"""Fused attention with cp.async and mma.sync. It takes every attention problem, on every target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.plan.problems import AttentionProblem, Format, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter
from mlcc.targets.cuda.template import Knobs, TensorMap
from mlcc.targets.cuda.templates.attention_tiling import AttentionTemplate, Tiling, head_sizes, most_steps
from mlcc.targets.cuda.widths import is_wide
from mlcc.targets.gpus import Target

_SMALLEST: Knobs = {"queries": 16, "keys": 16, "teams": 1}


class MmaAttention(AttentionTemplate):
    """Knobs: a block's `queries`, the `keys` of a step, and the `teams` that split the keys."""

    name = "mma_attention"
    engine = "mma"

    def settings(self, problem: AttentionProblem, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        queries, keys = (ix.concrete(extent_of(one), sizes) for one in (problem.query, problem.key))
        for height, width, teams in itertools.product((32, 64, 128), (16, 32, 64), (1, 2)):
            is_too_large = height > max(2 * queries, 32) or width * teams > max(2 * keys, 16) or height * teams > 128
            if not is_too_large:
                yield {"queries": height, "keys": width, "teams": teams}

    def fitting(self, problem: AttentionProblem, target: Target, sizes: Sizes) -> list[Knobs]:
        return super().fitting(problem, target, sizes) or [_SMALLEST]

    def tiling(self, problem: AttentionProblem, knobs: Knobs) -> Tiling:
        queries, keys, teams = (int(knobs[name]) for name in ("queries", "keys", "teams"))
        multiples = (8, 32) if problem.format is Format.TFLOAT32 else (16, 16)
        depth, columns = (-(-size // one) * one for size, one in zip(head_sizes(problem), multiples, strict=True))
        return Tiling(problem, queries, keys, teams, min(most_steps(problem, keys, teams), 2), depth, columns)

    def matrix_bytes(self, tiling: Tiling) -> int:
        key_row, value_row = (size * tiling.problem.format.dtype.bytes + 16 for size in (tiling.depth, tiling.columns))
        return tiling.queries * key_row + tiling.teams * tiling.stages * tiling.keys * (key_row + value_row)

    def registers(self, tiling: Tiling) -> int:
        return tiling.keys // 2 + tiling.columns // 2 + tiling.scoring_registers + 88

    def step_cycles(self, tiling: Tiling, target: Target) -> float:
        row_bytes = (tiling.depth + tiling.columns) * tiling.problem.format.dtype.bytes
        # Each warp reads the whole block from shared memory, and mma.sync reaches half of wgmma's rate.
        bytes_per_cycle = 1e3 * target.tensor_tflops / (target.clock_ghz * target.multiprocessors) / 64
        multiplying = row_bytes / min(bytes_per_cycle, 32)
        copying = row_bytes / tiling.queries * (0.75 if tiling.problem.format is Format.TFLOAT32 else 0.25)
        return 350 + tiling.keys * (6 + multiplying + copying)

    def addressing(self, tiling: Tiling) -> tuple[Sequence[str], tuple[TensorMap, ...]]:
        problem, members = tiling.problem, []
        element = source.C_TYPES[problem.format.dtype]
        for name, matrix in (("query", problem.queries), ("key", problem.keys), ("value", problem.values)):
            row = problem.query if name == "query" else problem.key
            wide = is_wide(row * matrix.outer_stride) or is_wide(matrix.outer_stride)
            kind = f"attention::Rows<{element}, int64_t>" if wide else f"attention::Rows<{element}>"
            emitter = Emitter(problem)
            start = emitter.offset(ix.substitute(matrix.start, ix.bind([problem.batch], [tiling.score.batch])))
            result = f"return {{p.b{matrix.buffer} + ({start}), {emitter.offset(matrix.outer_stride)}}};"
            members.append(
                source.method(f"{kind} {name}_rows(const Parameters& p, int batch)", [*emitter.lines, result])
            )
        return members, ()


TEMPLATES = (MmaAttention(),)
