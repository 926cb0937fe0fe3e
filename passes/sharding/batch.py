"""Divides the batch, among replicas and into micro-batches. Each node follows its largest operand that is split."""

from __future__ import annotations

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir.index import Dim
from mlcc.passes.sharding.flow import Flow
from mlcc.passes.sharding.layouts import PARTIAL, REPLICATED, Layout, Split
from mlcc.passes.sharding.strategies import Strategy, formula_of


def batch_of(flow: Flow) -> Dim:
    """The first axis of the first input that has one."""
    return next((node.shape[0] for node in _given(flow)), 1)


def divide_batch(flow: Flow, parts: int) -> dict[Node, Strategy]:
    """Those that are left out are replicated. So are all locals, and with them the state."""
    batch = batch_of(flow)
    if parts == 1 or batch == 1:
        return {}
    # Every rank is given whole inputs, so to take its part of one is free.
    layouts: dict[Node, Layout] = {x: Split.of_axis(x.shape, 0, parts) for x in _given(flow) if x.shape[0] == batch}
    strategies = {}
    for node in flow.nodes:
        if strategy := _following(flow, node, [layouts.get(operand, REPLICATED) for operand in node.inputs]):
            strategies[node], layouts[node] = strategy, strategy.result
    return strategies


def _given(flow: Flow) -> list[Node]:
    inputs = flow.procedure.inputs.values()
    return [node for node in inputs if node.rank and isinstance(node.op, ops.Input) and node.op.default is None]


def _following(flow: Flow, node: Node, layouts: list[Layout]) -> Strategy | None:
    if set(layouts) <= {REPLICATED} or isinstance(node.op, ops.Update) or not (formula := formula_of(node)):
        return None
    sizes = [ix.upper(operand.type.elements) for operand in node.inputs]
    for position in sorted(range(len(layouts)), key=lambda position: -sizes[position]):
        if isinstance(split := layouts[position], Split) and (strategy := formula.following(position, split)):
            return strategy

    # A sum waits while that makes it no larger, and while no other reader would need it in any case.
    partial = [operand for operand, layout in zip(node.inputs, layouts, strict=True) if layout is PARTIAL]
    waits = ix.upper(node.type.elements) <= max(sizes) and all(len(flow.users[operand]) == 1 for operand in partial)
    return next((strategy for strategy in formula.linear if waits and list(strategy.operands) == layouts), None)
