"""Lowers the group of a recurrence."""

from __future__ import annotations

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.plan.inlining import Inliner
from mlcc.problems import RecurrenceProblem


def recurrence_problem(inliner: Inliner) -> RecurrenceProblem | None:
    """The group's problem, if its anchor is a recurrence."""
    anchor, op = inliner.group.anchor, inliner.group.anchor.op
    if not isinstance(op, ops.Recurrence) or inliner.fusion.is_loaded(anchor, inliner.group):
        return None

    positions, rows, directions, units = anchor.shape
    steps = positions - op.cell.states
    position, time = ix.variable("position", positions), ix.variable("time", steps)
    row, direction = ix.variable("row", rows), ix.variable("direction", directions)
    gate, unit, depth = ix.variable("gate", op.cell.gates), ix.variable("unit", units), ix.variable("depth", units)

    weights, lengths, *others = map(inliner.tensor, anchor.inputs)
    weight = weights[direction, gate, unit, depth]
    given_length = sc.call("maximum", sc.cast(lengths[(row,)], DType.INT64), 0)
    length = sc.cast(sc.call("minimum", given_length, sc.index_value(steps)), DType.INT32)
    initial = tuple(state[row, direction, unit] for state in others[: op.cell.states])
    terms = tuple(term[time, row, direction, unit] for term in others[op.cell.states :])

    index = position, row, direction, unit
    inliner.provide(anchor, index, sc.argument(0, anchor.dtype))
    stores = inliner.stores(index)
    return RecurrenceProblem(
        inliner.slots, stores, inliner.is_exact, op, weights.type.dtype,
        position, time, row, direction, gate, unit, depth,
        weight, length, initial, terms,
    )  # fmt: skip
