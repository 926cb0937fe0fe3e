"""Attention that never stores its scores: for blocks of queries. See attention.h."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.plan.absorption import Absorption, InMemory
from mlcc.problems import ACCUMULATOR, AttentionProblem, Format, Store, Strided, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common.emitter import split_into_lanes
from mlcc.targets.common.score import analyse_score
from mlcc.targets.common.source import constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method, value_method
from mlcc.targets.cpu.codegen.epilogue import Epilogue, in_chunks, within_bounds
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs, staging
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.gemm import ALIGNMENT, STAGED, own_format, register_tiles
from mlcc.targets.cpu.templates.operands import line_start
from mlcc.targets.template import Knobs

_LARGEST_HEAD = 512
_SOFTMAX_CYCLES = 10  # For a vector of scores.


def has_fixed_heads(node: Node) -> bool:
    heads = (matrix.shape[-1] for matrix in node.inputs[:3])
    return isinstance(node.op, ops.Attention) and all(isinstance(head, int) and head <= _LARGEST_HEAD for head in heads)


def extents(problem: AttentionProblem, sizes: Sizes) -> list[int]:
    variables = problem.batch, problem.query, problem.key, problem.depth, problem.column
    return [max(count_points([variable], sizes), 1) for variable in variables]


def _score(problem: AttentionProblem, along: Index, lanes: int) -> tuple[Store, Index]:
    """The score for a chunk of the queries or of the keys, and the lane."""
    score = analyse_score(problem)
    edges = {1: score.lowest, -1: score.highest}
    band = [sign * (score.key - score.query - edge) for sign, edge in edges.items() if edge is not None]
    value = sc.where(sc.holds(band), score.inside, score.outside)
    chunk, lane, in_bounds = split_into_lanes(along, lanes)
    whole = Store(0, 0, value if score.scale == 1 else value * score.scale)
    return within_bounds(whole.substitute(ix.bind([along], [chunk * lanes + lane])), in_bounds, chunk, lane), lane


def score_method(problem: AttentionProblem, along: Index, lanes: int, *place: str) -> str:
    score, lane = _score(problem, along, lanes)
    emitter = Emitter(problem, lane)
    emitter.bind(ACCUMULATOR, "dots", vector=True)
    return value_method(emitter, "score", score.value, "batch", *place, "Floats dots")


def chunk_method(problem: AttentionProblem, name: str, element: sc.Scalar, outer: str, along: Index, lanes: int) -> str:
    value, lane = in_chunks(element, along, lanes)
    return value_method(Emitter(problem, lane), name, value, "batch", outer, "chunk")


def common_members(problem: AttentionProblem, lanes: int) -> list[str]:
    head = {"DEPTH": count_points([problem.depth]), "COLUMNS": count_points([problem.column])}
    axes = {"batches": problem.batch, "queries": problem.query, "keys": problem.key}
    return [
        *constants({**head, "ZERO_NAN_WEIGHTS": problem.zero_nan_weights}),
        *(index_method(problem, name, count_of(variable)) for name, variable in axes.items()),
        chunk_method(problem, "query", problem.queries.element, "query", problem.depth, lanes),
    ]


class FlashAttention(CpuTemplate[AttentionProblem]):
    """Knobs: the `tile_m` queries of a block, and the `tile_n` keys that it takes at a time."""

    name = "flash_attention"
    solves = AttentionProblem

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        if not has_fixed_heads(node):
            return None
        matrices, extras = node.inputs[:3], [STAGED] * len(node.inputs[3:])
        if len({matrix.dtype for matrix in matrices}) > 1:
            return Absorption(Format.FLOAT32, (STAGED, STAGED, STAGED, *extras), ALIGNMENT)
        return Absorption(own_format(format), (*map(_in_rows, matrices), *extras), ALIGNMENT)

    def candidates(self, problem: AttentionProblem, sizes: Sizes) -> Iterator[Knobs]:
        _, queries, *_ = extents(problem, sizes)
        widest = max(vectors for rows, vectors in register_tiles(self.level, 8, queries) if rows >= 4)
        return (
            {"tile_m": vectors * self.lanes, "tile_n": keys} for vectors in range(1, widest + 1) for keys in (64, 128)
        )

    def _best_rows(self, count: int, vectors: int) -> tuple[float, int]:
        """The cycles for one step of a product with `count` rows, and the rows of a tile that give those."""
        tiles = (rows for rows, width in register_tiles(self.level, count, vectors * self.lanes) if width == vectors)
        return min(
            (math.ceil(count / rows) * costs.multiply_cycles(rows, vectors, self.lanes, 1), rows) for rows in tiles
        )

    def estimate(self, problem: AttentionProblem, knobs: Knobs, sizes: Sizes) -> float:
        batches, queries, keys, depth, columns = extents(problem, sizes)
        vectors, step = int(knobs["tile_m"]) // self.lanes, min(int(knobs["tile_n"]), keys)
        score, lane = _score(problem, analyse_score(problem).query, self.lanes)

        products = depth * self._best_rows(step, vectors)[0] + (step + 6) * self._best_rows(columns, vectors)[0]
        softmax = step * vectors * (_SOFTMAX_CYCLES + costs.step_cycles([score], lane, sizes))
        visited = (keys + vectors * self.lanes) / 2 if analyse_score(problem).can_skip else keys
        block = (products + softmax) * min(visited, keys) / step + 6 * vectors * (depth + columns)
        blocks = (
            math.ceil(queries / self.lanes) / vectors
            if isinstance(extent_of(problem.query), int)
            else math.ceil(queries / self.lanes / vectors)
        )

        is_in_place = line_start(problem, problem.keys.element, problem.depth)
        staged = 0 if is_in_place else keys * (depth + columns) / self.lanes * staging.CYCLES_PER_VECTOR
        return costs.time_us(batches * (blocks * block + staged), batches * math.ceil(blocks))

    def generate(self, problem: AttentionProblem, knobs: Knobs) -> CpuKernel:
        writer, score = KernelWriter(problem), analyse_score(problem)
        width, queries = int(knobs["tile_m"]), count_of(problem.query)
        vectors, (_, _, _, depth, columns) = width // self.lanes, extents(problem, {})
        step = max(min(int(knobs["tile_n"]), ix.upper(extent_of(problem.key))), 1)
        key_rows, column_rows = (self._best_rows(count, vectors)[1] for count in (step, columns))
        step += -step % key_rows
        lines = sum(ix.round_up(count, self.lanes) for count in (depth, columns)) + step + column_rows + 3
        last_vectors = math.ceil(queries % width / self.lanes) if isinstance(queries, int) else 0
        config = {
            "VECTORS": vectors,
            "FEWER_VECTORS": last_vectors % vectors,
            "KEYS": step,
            "KEY_ROWS": key_rows,
            "COLUMN_ROWS": column_rows,
            "SCRATCH_BYTES": 4 * width * ix.concrete(lines),
        }

        keys = count_of(problem.key)
        first = 0 if score.lowest is None or not score.can_skip else ix.maximum(score.query + score.lowest, 0)
        end = keys if score.highest is None or not score.can_skip else ix.minimum(score.query + score.highest + 1, keys)
        members = [
            *common_members(problem, self.lanes),
            *constants({"MUST_CHECK_ROWS": score.must_check_rows}),
            *self._matrix(writer, problem, "key", problem.keys.element, problem.depth),
            *self._matrix(writer, problem, "value", problem.values.element, problem.column),
            index_method(problem, "first_key", first, "batch", "query"),
            index_method(problem, "end_key", end, "batch", "query"),
            score_method(problem, score.query, self.lanes, "chunk", "key"),
        ]
        definitions = (
            struct("Config", constants(config)),
            struct("Body", members),
            Epilogue(problem, self.lanes).definition(),
        )
        writer.add_phase("FlashAttention<Config, Body, Epilogue>", *definitions)
        items = extent_of(problem.batch) * ix.ceil_divide(queries, width)
        return writer.finish("attention.h", items, thread_bytes=config["SCRATCH_BYTES"])

    def _matrix(
        self, writer: KernelWriter, problem: AttentionProblem, name: str, element: sc.Scalar, inner: Index
    ) -> list[str]:
        """Where the keys or the values are, as rows of float32."""
        axes = problem.batch, problem.key, inner
        layout = Strided.of(element, problem.key, inner, 1) if line_start(problem, element, inner) else None
        if layout is None:
            shape = list(map(count_of, axes))
            staged = staging.stage(writer, self.lanes, shape, lambda *at: sc.substitute(element, ix.bind(axes, at)))
            layout = Strided(len(writer.problem.slots) - 1, problem.batch * ix.product(staged.shape[1:]), shape[-1], 1)

        emitter = Emitter(writer.problem)
        address = emitter.address(layout.buffer, layout.start)
        return [
            method("const float*", f"{name}_matrix", ["batch"], [*emitter.lines, f"return {address};"]),
            index_method(problem, f"{name}_pitch", layout.outer_stride, result="int64_t"),
        ]


def _in_rows(matrices: Node) -> InMemory:
    *_, outer, depth = ix.axes_of(matrices.shape)

    def is_addressable(element: sc.Scalar) -> bool:
        layout = Strided.of(element, outer, depth, ALIGNMENT // matrices.dtype.bytes)
        return layout is not None and (depth == 0 or not layout.is_transposed)

    return InMemory(is_addressable)
