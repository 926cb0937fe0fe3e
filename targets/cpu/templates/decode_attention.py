"""Attention for a few queries. See decode_attention.h."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.types import DType
from mlcc.plan.absorption import Absorption, Prologue
from mlcc.problems import AttentionProblem, Format, extent_of
from mlcc.targets.common.score import analyse_score
from mlcc.targets.common.source import constants, struct
from mlcc.targets.cpu.codegen.emitter import count_of, method
from mlcc.targets.cpu.codegen.epilogue import Epilogue
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.attention import chunk_method, common_members, extents, has_fixed_heads, score_method
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.gemm import ALIGNMENT, STAGED
from mlcc.targets.template import Knobs

_FEW_QUERIES = 4
_PART_KEYS = 128
_MOST_HEADS = 8


class DecodeAttention(CpuTemplate[AttentionProblem]):
    """It has no knobs."""

    name = "decode_attention"
    solves = AttentionProblem

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        """A few queries read each key and value about once, so those can be any formula: a cache need not be copied."""
        if not has_fixed_heads(node) or ix.upper(node.shape[-2]) > _FEW_QUERIES:
            return None
        matrices = STAGED, Prologue(reads_once=True), Prologue(reads_once=True)
        return Absorption(Format.FLOAT32, (*matrices, *[STAGED] * len(node.inputs[3:])), ALIGNMENT)

    def candidates(self, problem: AttentionProblem, sizes: Sizes) -> Iterator[Knobs]:
        yield {}

    def estimate(self, problem: AttentionProblem, knobs: Knobs, sizes: Sizes) -> float:
        batches, queries, keys, depth, columns = extents(problem, sizes)
        chunks = math.ceil(depth / self.lanes) + math.ceil(columns / self.lanes)
        items = batches // _heads(problem) * queries * math.ceil(keys / _part_keys(problem))
        return costs.time_us(batches * queries * (keys * (2 * chunks + 6) + 100), items)

    def generate(self, problem: AttentionProblem, knobs: Knobs) -> CpuKernel:
        writer, rows = KernelWriter(problem), count_of(problem.batch) * count_of(problem.query)
        parts = ix.ceil_divide(count_of(problem.key), _part_keys(problem))
        floats = ix.round_up(extent_of(problem.column), self.lanes) + 2 * self.lanes
        partials = writer.scratch(DType.FLOAT32, rows * parts * floats)

        members = [
            *common_members(problem, self.lanes),
            *constants({"HEADS": _heads(problem), "PART_KEYS": _part_keys(problem)}),
            method("float*", "partials", [], [f"return p.b{partials};"]),
            chunk_method(problem, "key", problem.keys.element, "key", problem.depth, self.lanes),
            chunk_method(problem, "value", problem.values.element, "key", problem.column, self.lanes),
            score_method(problem, analyse_score(problem).key, self.lanes, "query", "chunk"),
        ]
        epilogue = Epilogue(problem, self.lanes).definition()
        writer.add_phase("DecodeAttention<Body, Epilogue>", struct("Body", members), epilogue)
        return writer.finish("decode_attention.h", rows // _heads(problem) * parts)


def _part_keys(problem: AttentionProblem) -> int:
    """Many queries give the threads enough to share, and their parts would take much memory."""
    is_few = ix.upper(extent_of(problem.query)) <= _FEW_QUERIES
    return _PART_KEYS if is_few else max(ix.upper(extent_of(problem.key)), 1)


def _heads(problem: AttentionProblem) -> int:
    return max(count for count in range(1, _MOST_HEADS + 1) if problem.sharing % count == 0)
