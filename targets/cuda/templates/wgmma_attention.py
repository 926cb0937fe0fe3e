"""Fused attention with TMA and wgmma: sm_90, 16-bit formats, head sizes up to 128."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.plan.problems import AttentionProblem, Strided, extent_of
from mlcc.targets.cuda.emitter import index_method
from mlcc.targets.cuda.template import Knobs, TensorMap
from mlcc.targets.cuda.templates.attention_tiling import AttentionTemplate, Tiling, head_sizes, most_steps
from mlcc.targets.cuda.widths import fits_coordinate
from mlcc.targets.gpus import Target

_PANEL = 64  # Columns that span the 128-byte swizzle.
_KEY_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)


def _matrices(problem: AttentionProblem) -> dict[str, tuple[Strided, Dim, int]]:
    """Each operand with its number of rows and of columns, in the order of the kernel's tensor maps."""
    head, value_head = head_sizes(problem)
    return {
        "query": (problem.queries, extent_of(problem.query), head),
        "key": (problem.keys, extent_of(problem.key), head),
        "value": (problem.values, extent_of(problem.key), value_head),
    }


def _tensor_map(problem: AttentionProblem, name: str, box_rows: int) -> tuple[TensorMap, Index]:
    """A map whose third axis reaches every matrix of the batch, and the coordinate of this one on it.

    That axis steps by the common factor of the matrices' starts, so it serves any arrangement of heads.
    """
    matrix, rows, columns = _matrices(problem)[name]
    step = ix.common_factor(matrix.start) or columns
    coordinate = matrix.start // step
    shape = (columns, ix.maximum(rows, 1), ix.maximum(ix.span(coordinate)[1] + 1, 1))
    strides = (columns if rows == 1 else matrix.outer_stride, step)
    return TensorMap(matrix.buffer, 0, problem.format, shape, strides, (_PANEL, box_rows, 1)), coordinate


class WgmmaAttention(AttentionTemplate):
    """Knobs: a block's `queries`, the `keys` of a step, the `teams` that split the keys, and each team's `stages`."""

    name = "wgmma_attention"
    engine = "wgmma"

    def settings(self, problem: AttentionProblem, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        if not (target.has_wgmma and problem.format.dtype.is_half and max(head_sizes(problem)) <= 2 * _PANEL):
            return
        if not all(rows == 1 or ix.upper(matrix.outer_stride) > 0 for matrix, rows, _ in _matrices(problem).values()):
            return  # A tensor map cannot repeat or reverse rows.
        if not all(fits_coordinate(matrix.start) for matrix, _, _ in _matrices(problem).values()):
            return
        queries, keys = (ix.concrete(extent_of(one), sizes) for one in (problem.query, problem.key))
        covering = [next((one for one in _KEY_WIDTHS if one * steps >= keys), 128) for steps in (1, 2)]
        for width, (height, teams) in itertools.product(sorted({64, 128, *covering}), ((64, 1), (64, 2), (128, 1))):
            if width > covering[0] >= keys or (teams > 1 and width >= keys) or (height > 64 and queries <= 64):
                continue
            steps = most_steps(problem, width, teams)
            for stages in sorted({min(steps, one) for one in (2, 3, 4 if width <= 64 else 3)}):
                yield {"queries": height, "keys": width, "teams": teams, "stages": stages}

    def tiling(self, problem: AttentionProblem, knobs: Knobs) -> Tiling:
        head, value_head = head_sizes(problem)
        queries, keys, teams, stages = (int(knobs[name]) for name in ("queries", "keys", "teams", "stages"))
        return Tiling(problem, queries, keys, teams, stages, -(-head // 16) * 16, -(-value_head // _PANEL) * _PANEL)

    def matrix_bytes(self, tiling: Tiling) -> int:
        depth = -(-tiling.depth // _PANEL) * _PANEL
        return 2 * (tiling.queries * depth + tiling.teams * tiling.stages * tiling.keys * (depth + tiling.columns))

    def registers(self, tiling: Tiling) -> int:
        scores, weights, sums = tiling.keys // 2 + tiling.scoring_registers, tiling.keys // 4, tiling.columns // 2
        if tiling.most_steps > 1:
            return scores + weights + sums + (64 if tiling.revisits else 48)
        return (scores + sums if tiling.revisits else max(scores, weights + sums)) + 48

    def step_cycles(self, tiling: Tiling, target: Target) -> float:
        return 250 + tiling.keys * (6 + (tiling.depth + tiling.columns) / 64)

    def addressing(self, tiling: Tiling) -> tuple[Sequence[str], tuple[TensorMap, ...]]:
        problem, members, maps = tiling.problem, [], []
        for name in _matrices(problem):
            tensor_map, coordinate = _tensor_map(problem, name, tiling.queries if name == "query" else tiling.keys)
            coordinate = ix.substitute(coordinate, ix.bind([problem.batch], [tiling.score.batch]))
            members.append(index_method(problem, f"{name}_matrix", coordinate, {"batch": "int"}))
            maps.append(tensor_map)
        return members, tuple(maps)


TEMPLATES = (WgmmaAttention(),)
