"""Takes apart a product that makes the queries, the keys and the values at once, if those have unequal widths.

No digit of its columns would give a shard its own heads of all three. Each rank's search merges its parts again.
"""

from __future__ import annotations

from mlcc.ir import Array, Node, Procedure, ops
from mlcc.ir import index as ix
from mlcc.ir.editing import Editor
from mlcc.passes.sharding.flow import Flow


def unmerge_products(flow: Flow) -> Procedure:
    slices = {node: start for node in flow.nodes if (start := _first_column(node)) is not None}

    def is_merged(node: Node) -> bool:
        readers = [reader for reader, _ in flow.users[node]]
        is_sliced = all(x in slices for x in readers) and len({reader.shape[-1] for reader in readers}) > 1
        return is_sliced and node not in flow.procedure.results and _is_by_columns(flow, node)

    merged = set(filter(is_merged, {node.inputs[0] for node in slices}))
    if not merged:
        return flow.procedure
    b = Editor(flow.procedure)

    def columns(node: Node, start: int, width: ix.Dim) -> Node:
        if (array := _array_of(node)) is not None and node.shape[-1] != 1:  # On its own, it gets a layout of its own.
            return b.constant(array[..., start : start + ix.upper(width)])
        if node in flow.constants:
            return b.copies[node] if node.shape[-1] == 1 else b.slice(b.copies[node], -1, start, width)
        if isinstance(node.op, ops.MatMul):
            return b.add(node.op, b.copies[node.inputs[0]], columns(node.inputs[1], start, width), dtype=node.dtype)
        operands = [columns(operand, start, width) for operand in node.inputs]
        if isinstance(node.op, ops.View):
            return b.reshape(operands[0], (*node.shape[:-1], width))
        return b.add(node.op, *operands, dtype=node.dtype)

    b.copy_nodes(
        lambda x: columns(x.inputs[0], slices[x], x.shape[-1]) if x in slices and x.inputs[0] in merged else None
    )
    return b.finish_procedure(flow.procedure.inputs, {name: b.copies[x] for name, x in flow.procedure.outputs.items()})


def _array_of(node: Node) -> Array | None:
    if not isinstance(node.op, ops.View) or not node.type.is_static:
        return node.array
    return None if (source := _array_of(node.inputs[0])) is None else node.op.reference([source], {})


def _first_column(node: Node) -> int | None:
    """If it is a slice of the last axis."""
    if not isinstance(node.op, ops.View) or node.op.conditions or not node.rank == node.inputs[0].rank > 0:
        return None
    (*own, column), (*source, last) = ix.axes_of(node.shape), node.op.indices
    is_slice = own == source and node.shape[:-1] == node.inputs[0].shape[:-1]
    return start if is_slice and isinstance(start := last - column, int) else None


def _is_by_columns(flow: Flow, node: Node) -> bool:
    """Whether it is a product with constants, and then only reshapes and formulas that keep each column apart."""
    if isinstance(node.op, ops.MatMul):
        return node.inputs[1] in flow.constants
    operands = [operand for operand in node.inputs if operand not in flow.constants]
    if len(operands) != 1 or len(flow.users[operands[0]]) > 1 or operands[0].shape[-1:] != node.shape[-1:]:
        return False
    is_reshape = isinstance(node.op, ops.View) and node.op.is_reshape_of(operands[0].shape)
    return (is_reshape or isinstance(node.op, ops.Elementwise)) and _is_by_columns(flow, operands[0])
