"""The least that any kernel must do to solve a problem: the two sides of a roofline."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.plan.problems import AttentionProblem, DecodeAttention, Problem, Product, RowNest, extent_of


@dataclass(frozen=True)
class Work:
    multiply_adds: int
    bytes: int


def work_of(problem: Problem, sizes: Sizes | None = None) -> Work:
    def count(*variables: Index) -> int:
        return math.prod(ix.concrete(extent_of(one), sizes) for one in variables)

    elements: dict[int, int] = {}
    accesses = [(node.buffer, node.offset) for node in sc.walk(*problem.expressions()) if isinstance(node, sc.Load)]
    for buffer, offset in (*accesses, *((store.buffer, store.offset) for store in problem.stores)):
        variables = [leaf.expression for leaf in ix.leaves(offset) if isinstance(leaf, ix.Variable)]
        reach = ix.concrete(ix.span(offset)[1] - ix.span(offset)[0] + 1, sizes)
        elements[buffer] = max(elements.get(buffer, 0), min(count(*variables), reach))
    traffic = sum(number * problem.slots[buffer].dtype.bytes for buffer, number in elements.items())
    if isinstance(problem, AttentionProblem | DecodeAttention):
        both_heads = count(problem.depth) + count(problem.column)
        if isinstance(problem, AttentionProblem):  # Its operands are not among its expressions.
            read = count(problem.query, problem.depth) + count(problem.key) * both_heads
            traffic += count(problem.batch) * read * problem.format.dtype.bytes
        return Work(count(problem.batch, problem.query, problem.key) * both_heads, traffic)
    if isinstance(problem, Product):
        return Work(count(*problem.variables(), problem.depth) * len(problem.rights), traffic)
    outer = problem.rows if isinstance(problem, RowNest) else problem.variables()
    sums = [node for node in sc.walk(*problem.expressions()) if isinstance(node, sc.Reduction)]
    return Work(sum(count(*outer, *one.variables) for one in sums if _is_dot_product(one)), traffic)


def _is_dot_product(node: sc.Reduction) -> bool:
    is_product = isinstance(node.body, sc.Call) and node.body.name == "multiply"
    return node.combine == "add" and is_product and len(set(node.body.operands)) == 2
