"""Takes the steps of a recurrent layer: as one operator or, if they are few or the weights large, as a loop."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.importer.loops import repeat, row_of
from mlcc.importer.lowering import Lowering
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim
from mlcc.ir.ops.recurrence import Cell

_MOST_UNROLLED_STEPS = 2  # So few do not repay bringing the weights on chip.
_MOST_RESIDENT_WEIGHTS = 1 << 20  # Of one direction. In a half type, about what a cluster holds.


def run_steps(
    b: Lowering, op: ops.Recurrence, weights: Node, lengths: Node | None, initial: Sequence[Node], terms: Sequence[Node]
) -> tuple[Node, list[Node]]:
    """The outputs and the final states of `op`, whose first term has every step. With no `lengths`, rows are full."""
    steps, rows = terms[0].shape[:2]
    is_short = isinstance(steps, int) and 0 < steps <= _MOST_UNROLLED_STEPS
    is_large = ix.upper(ix.product(weights.shape[1:])) > _MOST_RESIDENT_WEIGHTS
    if is_short or is_large:
        return _step_by_step(b, op, weights, lengths, initial, terms)

    lengths = lengths or b.generate((rows,), lambda _: sc.index_value(steps, DType.INT32))
    result = b.add(op, weights, lengths, *initial, *terms)
    return b.slice(result, 0, 0, steps), [b.pick(result, 0, steps + state) for state in range(len(initial))]


def _step_by_step(
    b: Lowering, op: ops.Recurrence, weights: Node, lengths: Node | None, initial: Sequence[Node], terms: Sequence[Node]
) -> tuple[Node, list[Node]]:
    """The directions share the trips of one loop, so that their products can overlap."""
    steps, count, directions = terms[0].shape[0], op.cell.states, range(len(op.backward))
    matrices = [[_matrix(b, weights, way, stage.gates) for stage in op.cell.stages] for way in directions]

    def trip(index: Dim, states: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        next_states, outputs = [], []
        for way, backward in enumerate(op.backward):
            old = states[way * count : (way + 1) * count]
            new = _step(b, op.cell, matrices[way], old, [_term_at(b, term, way, backward, index) for term in terms])
            output = new[0]
            if lengths:
                time = steps - 1 - index if backward else index
                is_active = _is_before(b, time, b.along(lengths, 0, 2))
                output = b.map(lambda active, value: sc.where(active, value, 0), is_active, output)
                new = [b.wide(sc.where, is_active, *pair) for pair in zip(new, old, strict=True)]
            next_states += new
            outputs.append(b.cast(output, weights.dtype))
        return next_states, outputs

    starts = [b.cast(b.pick(state, 1, way), state.dtype.arithmetic) for way in directions for state in initial]
    ends, stacks = repeat(b, steps, starts, trip)
    in_time = [b.flip(stack, 0) if backward else stack for stack, backward in zip(stacks, op.backward, strict=True)]
    return b.stack(in_time, 2), [b.cast(b.stack(ends[state::count], 1), weights.dtype) for state in range(count)]


def _matrix(b: Lowering, weights: Node, direction: int, gates: range) -> Node:
    """`[units, gates * units]`."""
    units = weights.shape[-1]
    own = b.slice(b.pick(weights, 0, direction), 0, gates.start, len(gates))
    return b.swap_last(b.reshape(own, (len(gates) * units, units)))


def _term_at(b: Lowering, term: Node, direction: int, backward: bool, trip: Dim) -> Node:
    own = b.pick(term, 2, direction)
    if own.shape[0] == 1:
        return b.pick(own, 0, 0)
    return row_of(b, b.flip(own, 0) if backward else own, trip)


def _is_before(b: Lowering, time: Dim, lengths: Node) -> Node:
    return b.call("less", b.generate((), lambda: sc.index_value(time, lengths.dtype)), lengths)


def _step(
    b: Lowering, cell: Cell, matrices: Sequence[Node], states: Sequence[Node], terms: Sequence[Node]
) -> list[Node]:
    """The next states of one direction, in the arithmetic type."""
    arguments = dict(enumerate([*states, *terms], cell.gates))
    for stage, matrix in zip(cell.stages, matrices, strict=True):
        units = matrix.shape[0]
        sums = b.matmul(b.cast(_evaluate(b, stage.operand, arguments), matrix.dtype), matrix)
        arguments |= {gate: b.slice(sums, 1, place * units, units) for place, gate in enumerate(stage.gates)}
    return [_evaluate(b, update, arguments) for update in cell.updates]


def _evaluate(b: Lowering, expression: sc.Scalar, arguments: dict[int, Node]) -> Node:
    """An elementwise node that reads only the arguments that the expression has."""
    if isinstance(expression, sc.Argument):
        return arguments[expression.position]
    used = [node for node in sc.walk(expression) if isinstance(node, sc.Argument)]

    def renumbered(*values: sc.Scalar) -> sc.Scalar:
        replacements: dict[sc.Scalar, sc.Scalar] = dict(zip(used, values, strict=True))
        return sc.transform(expression, lambda node: replacements[node] if isinstance(node, sc.Argument) else node)

    return b.wide(renumbered, *(arguments[argument.position] for argument in used))
