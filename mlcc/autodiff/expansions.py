"""Operators that are differentiated by spelling them out in simpler ones, which the backward pass computes again."""

from __future__ import annotations

from mlcc.autodiff.products import turned
from mlcc.errors import ModelError
from mlcc.ir import Builder, Node, ops
from mlcc.ir import scalar as sc


def expansion(b: Builder, node: Node) -> Node | None:
    match node.op:
        case ops.BatchNorm(epsilon=epsilon):
            return _batch_norm(b, node, epsilon)
        case ops.Attention():
            wide = node.dtype.arithmetic
            return b.unfused_attention(node.op, [*(b.cast(x, wide) for x in node.inputs[:3]), *node.inputs[3:]], wide)
        case ops.Recurrence():
            return _unrolled(b, node, node.op)
    return None


def _batch_norm(b: Builder, node: Node, epsilon: float) -> Node:
    x, gain, shift, mean, variance = (b.cast(operand, node.dtype.arithmetic) for operand in node.inputs)
    scale = b.map(lambda gain, variance: gain * sc.call("rsqrt", variance + epsilon), gain, variance)
    return b.map(lambda x, mean, scale, shift: (x - mean) * scale + shift, x, mean, scale, shift)


def _unrolled(b: Builder, node: Node, op: ops.Recurrence) -> Node:
    cell, (_, rows, _, units) = op.cell, node.shape
    if not isinstance(steps := node.shape[0] - cell.states, int):
        raise ModelError("its number of steps varies", hint="give that --dim one value")
    weights, lengths, *others = (b.cast(x, x.dtype.arithmetic) for x in node.inputs)

    def part(x: Node, *leading: int) -> Node:
        """`x[time, :, direction]`, `x[:, direction]` or the like, as `[rows, units]`."""
        *time, direction = leading
        return b.view(x, (rows, units), lambda row, unit: (*time, row, direction, unit))

    def formula(expression: sc.Scalar, arguments: list[Node]) -> Node:
        return b.broadcast(b.add(ops.Elementwise(expression), *arguments), (rows, units))

    directions = []
    for direction, is_backward in enumerate(op.backward):
        own = b.slice(weights, 0, direction, 1)
        matrices = [turned(b, b.reshape(b.slice(own, 1, gate, 1), (units, units))) for gate in range(cell.gates)]
        states, outputs = [part(x, direction) for x in others[: cell.states]], {}
        for time in reversed(range(steps)) if is_backward else range(steps):
            sums = [b.full((1, 1), 0, weights.dtype)] * cell.gates
            rest = [*states, *(part(x, time, direction) for x in others[cell.states :])]
            for stage in cell.stages:
                vectors = formula(stage.operand, [*sums, *rest])
                sums[stage.first_gate : stage.end_gate] = (b.matmul(vectors, matrices[gate]) for gate in stage.gates)

            is_active = b.call("less", b.full((1, 1), time, lengths.dtype), b.unsqueeze(lengths, [1]))
            updated = [formula(update, [*sums, *rest]) for update in cell.updates]
            states = [b.call("where", is_active, new, old) for new, old in zip(updated, states, strict=True)]
            outputs[time] = b.map(lambda is_active, state: sc.where(is_active, state, 0), is_active, states[0])
        results = (*(outputs[time] for time in range(steps)), *states)
        directions.append(b.concat([b.unsqueeze(result, [0, 2]) for result in results], 0))
    return b.concat(directions, 2)
