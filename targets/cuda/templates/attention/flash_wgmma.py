"""Flash attention with TMA and wgmma: sm_90, 16-bit formats, head sizes up to 128."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.problems import AttentionProblem, Strided, extent_of
from mlcc.targets.cuda.codegen.coordinates import fits_coordinate
from mlcc.targets.cuda.codegen.emitter import index_method
from mlcc.targets.cuda.kernel import TensorMap
from mlcc.targets.cuda.templates.attention.flash import (
    FlashAttention,
    FlashTiling,
    head_sizes,
    most_steps,
    sequence_lengths,
)
from mlcc.targets.template import Knobs

_PANEL = 64  # Columns that span the 128-byte swizzle.
_TILE_NS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)


def _matrices(problem: AttentionProblem) -> dict[str, tuple[Strided, Dim, int]]:
    """Each operand with its number of rows and of columns, in the order of the kernel's tensor maps."""
    head, value_head = head_sizes(problem)
    queries, keys, values = problem.layouts
    return {
        "query": (queries, extent_of(problem.query), head),
        "key": (keys, extent_of(problem.key), head),
        "value": (values, extent_of(problem.key), value_head),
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


def _is_supported(problem: AttentionProblem) -> bool:
    if not problem.format.dtype.is_half or max(head_sizes(problem)) > 2 * _PANEL:
        return False
    return all(  # A tensor map cannot repeat or reverse rows.
        (rows == 1 or ix.upper(matrix.outer_stride) > 0) and fits_coordinate(matrix.start)
        for matrix, rows, _ in _matrices(problem).values()
    )


def _covering_tile_n(keys: int, steps: int) -> int:
    """The narrowest that takes all the keys in so many steps, or else the usual one."""
    return next((tile_n for tile_n in _TILE_NS if tile_n * steps >= keys), 128)


class WgmmaAttention(FlashAttention):
    """Knobs: `tile_m` queries by `tile_n` keys a step; the `depth_groups` that share the keys, each with `stages`."""

    name = "wgmma_attention"
    mainloop = "wgmma"

    def settings(self, problem: AttentionProblem, sizes: Sizes) -> Iterator[Knobs]:
        if not self.target.has_wgmma or not _is_supported(problem):
            return

        queries, keys = sequence_lengths(problem, sizes)
        in_one_step, in_two_steps = (_covering_tile_n(keys, steps) for steps in (1, 2))
        tile_ns = sorted({64, 128, in_one_step, in_two_steps})
        for tile_n, (tile_m, depth_groups) in itertools.product(tile_ns, ((64, 1), (64, 2), (128, 1))):
            is_too_wide = tile_n > in_one_step >= keys
            idles_a_warpgroup = (depth_groups > 1 and tile_n >= keys) or (tile_m > 64 and queries <= 64)
            if is_too_wide or idles_a_warpgroup:
                continue

            steps = most_steps(problem, tile_n, depth_groups)
            for stages in sorted({min(steps, wanted) for wanted in (2, 3, 4 if tile_n <= 64 else 3)}):
                yield {"tile_m": tile_m, "tile_n": tile_n, "depth_groups": depth_groups, "stages": stages}

    def tiling(self, problem: AttentionProblem, knobs: Knobs) -> FlashTiling:
        head, value_head = head_sizes(problem)
        depth, columns = head + -head % 16, value_head + -value_head % _PANEL
        return FlashTiling(problem, **{name: int(value) for name, value in knobs.items()}, depth=depth, columns=columns)

    def matrix_bytes(self, tiling: FlashTiling) -> int:
        depth = tiling.depth + -tiling.depth % _PANEL
        stage_elements = tiling.tile_n * (depth + tiling.columns)
        return 2 * (tiling.tile_m * depth + tiling.depth_groups * tiling.stages * stage_elements)

    def registers(self, tiling: FlashTiling) -> int:
        scores = tiling.tile_n // 2 + tiling.scoring_registers
        weights, sums = tiling.tile_n // 4, tiling.columns // 2
        if tiling.most_steps > 1:
            return scores + weights + sums + (64 if tiling.revisits else 48)
        return (scores + sums if tiling.revisits else max(scores, weights + sums)) + 48

    def step_cycles(self, tiling: FlashTiling) -> float:
        return 250 + tiling.tile_n * (6 + (tiling.depth + tiling.columns) / 64)

    def addressing(self, tiling: FlashTiling) -> tuple[Sequence[str], tuple[TensorMap, ...]]:
        problem = tiling.problem
        members, maps = [], []
        for name in _matrices(problem):
            tensor_map, coordinate = _tensor_map(problem, name, tiling.tile_m if name == "query" else tiling.tile_n)
            coordinate = ix.substitute(coordinate, ix.bind([problem.batch], [tiling.score.batch]))
            members.append(index_method(problem, f"{name}_matrix", coordinate, {"batch": "int"}))
            maps.append(tensor_map)
        return members, tuple(maps)


TEMPLATES = (WgmmaAttention,)
