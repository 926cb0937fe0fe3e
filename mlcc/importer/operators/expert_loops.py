"""Turns an unrolled loop over experts back into one product by gathered weights.

    for expert in range(experts):
        slot, token = torch.where(picks.T == expert)
        total.index_add_(0, token, layers[expert](x[token]) * shares[token, slot])

Each trip would make the host wait for a count. But the trips differ only in their weights, and each pick is in just one
of the masks. So the first trip is built with a row for every pick, and each row gathers the weights of its own trip.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mlcc.importer.intervals import interval_of
from mlcc.importer.lowering import Lowering
from mlcc.importer.operators.masked_assignment import DEEPEST, NeedsCount, Rebuilder, as_formula, rows_in
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.indexing import addressed
from mlcc.ir.specialising import with_sizes

_DEEPEST_MASK = 12  # Nodes between the picks and a mask.


@dataclass(frozen=True)
class _Trip:
    operands: Sequence[Node]  # The scatter's updates, and then its indices.
    count: Dim
    mask: Node


def as_one_product(b: Lowering, scatter: ops.Scatter, x: Node, operands: Sequence[Node]) -> Node | None:
    """The scatter's result, if it ends such a loop."""
    masks = {positions.shape[0]: mask for positions, mask in b.masks.items()}
    trips: list[_Trip] = []
    while scatter.combine == "add" and (count := next((x for x in masks if rows_in(operands[0].shape, x)), None)):
        trips.insert(0, _Trip(operands, count, masks[count]))
        if x.op != scatter:
            with suppress(NeedsCount):
                return _merged(b, scatter, x, trips) if len(trips) > 1 else None
            break
        x, *operands = x.inputs
    return None


def _merged(b: Lowering, scatter: ops.Scatter, total: Node, trips: Sequence[_Trip]) -> Node:
    first, *others = trips
    picks = _trip_of_each_row(b, trips)
    rebuilder = _Merger(b, first, picks, [_counterparts(b, first, other) for other in others])
    updates, *indices = map(rebuilder.dense, first.operands)

    # Each token has as many rows as picks, and they lie at even steps.
    target = addressed(scatter.axes, total.shape, list(map(as_formula, indices)), ix.axes_of(updates.shape))
    (row, *rest), tokens = ix.axes_of(updates.shape), total.shape[0]
    if updates.shape[1:] == total.shape[1:] and ix.divides(tokens, updates.shape[0]):
        each = updates.shape[0] // tokens
        for axis, shape in enumerate(((each, tokens), (tokens, each))):
            if target == (ix.unflatten(row, shape)[1 - axis], *rest):
                sums = b.reduce("add", b.reshape(updates, (*shape, *total.shape[1:])), [axis])
                return b.map(lambda old, new: old + new, total, b.reshape(sums, total.shape), dtype=total.dtype)
    return b.add(scatter, total, updates, *indices)


def _trip_of_each_row(b: Lowering, trips: Sequence[_Trip]) -> Node:
    """The masks must be tests of one integer tensor, each of whose possible values passes exactly one."""
    if len({trip.mask.shape for trip in trips}) > 1:
        raise NeedsCount
    sources: set[tuple[Node, tuple[Index, ...]]] = set()

    def tensor(node: Node, depth: int) -> ops.Tensor:
        def element(index: tuple[Index, ...]) -> sc.Scalar:
            if isinstance(node.op, ops.Constant) and all(isinstance(at, int) for at in index):
                return sc.literal(node.op.array[tuple(map(ix.upper, index))].item(), node.dtype)
            is_formula = isinstance(node.op, ops.View | ops.Elementwise | ops.Generate | ops.Gather)
            if depth and is_formula:
                return node.op.element([tensor(operand, depth - 1) for operand in node.inputs], index)
            sources.add((node, index))
            return sc.argument(0, node.dtype)

        return ops.Tensor(node.type, element)

    tests = [tensor(trip.mask, _DEEPEST_MASK)[ix.axes_of(trip.mask.shape)] for trip in trips]
    (source, place), *more = sources or [(trips[0].mask, ())]
    if more or not source.dtype.is_integer or interval_of(source) != (0, len(trips) - 1):
        raise NeedsCount
    if any(test.leaves for test in tests) or any(isinstance(x, sc.Lookup) for at in place for x in ix.leaves(at)):
        raise NeedsCount

    evaluator = Evaluator(arguments=[np.arange(len(trips), dtype=source.dtype.numpy)])
    passes = np.array([np.broadcast_to(evaluator.scalar(test), len(trips)) for test in tests], bool)
    if (passes.sum(0) != 1).any():
        raise NeedsCount
    return b.take(b.constant(passes.argmax(0), DType.INT32), b.add(ops.View(trips[0].mask.shape, place), source), 0)


def _counterparts(b: Lowering, first: _Trip, other: _Trip) -> dict[Node, Node]:
    """For each constant of the first trip that differs in the other, that one's. All else must be alike."""
    size = ix.as_atom(other.count)
    renamed = with_sizes({size: first.count} if isinstance(size, ix.Size) else {})
    pairs: dict[Node, Node] = {}
    constants: dict[Node, Node] = {}
    pending = list(zip(first.operands, other.operands, strict=True))
    while pending:
        own, theirs = pending.pop()
        if own is theirs or pairs.get(own) is theirs or (own in b.masks and theirs in b.masks):
            continue
        pairs[own] = theirs
        if own.type != renamed(theirs.type):
            raise NeedsCount
        if _is_plain_constant(own) and _is_plain_constant(theirs):
            constants |= {} if np.array_equal(b.array(own), b.array(theirs)) else {own: theirs}
        elif own.op == renamed(theirs.op) and len(own.inputs) == len(theirs.inputs):
            pending += zip(own.inputs, theirs.inputs, strict=True)
        else:
            raise NeedsCount
    return constants


def _is_plain_constant(node: Node) -> bool:
    """Quantised weights are not, since stacking their values would widen them."""
    is_moved = node.op.only_moves_data and bool(node.inputs) and all(map(_is_plain_constant, node.inputs))
    return node.type.is_static and (node.array is not None or is_moved)


class _Merger(Rebuilder):
    def __init__(self, b: Lowering, first: _Trip, picks: Node, others: Sequence[dict[Node, Node]]) -> None:
        super().__init__(b, first.count, first.mask)
        self._picks, self._others = picks, others
        self._differing = {constant for constants in others for constant in constants}
        self._is_shared: dict[Node, bool] = {}

    def dense(self, node: Node, depth: int = DEEPEST) -> Node:
        """Whatever has no rows must be the same in all trips, unless it is a product's weights or its bias."""
        if not rows_in(node.shape, self._count) and not self._is_common(node):
            raise NeedsCount
        return super().dense(node, depth)

    def _is_common(self, node: Node) -> bool:
        if node not in self._is_shared:
            pending, seen = [node], {node}
            while pending and (inner := pending.pop()) not in self._differing:
                pending += [x for x in inner.inputs if x not in seen and not self._is_shared.get(x)]
                seen.update(inner.inputs)
            self._is_shared[node] = self._differing.isdisjoint(seen)
        return self._is_shared[node]

    def _rebuilt(self, node: Node, depth: int) -> Node:
        b, has_plain_rows = self._b, node.rank == 2 and node.shape[0] == self._count
        if isinstance(node.op, ops.MatMul) and has_plain_rows:
            rows, weights = self.dense(node.inputs[0], depth - 1), node.inputs[1]
            if weights not in self._differing:
                return b.add(node.op, rows, self.dense(weights), dtype=node.dtype)
            return b.squeeze(b.add(ops.MatMul(), b.unsqueeze(rows, [1]), self._picked(weights), dtype=node.dtype), [1])
        if isinstance(node.op, ops.Elementwise) and has_plain_rows:
            operands = (
                b.squeeze(self._picked(x), [1]) if x in self._differing else self.dense(x, depth - 1)
                for x in node.inputs
            )
            return b.add(node.op, *operands, dtype=node.dtype)
        return super()._rebuilt(node, depth)

    def _picked(self, constant: Node) -> Node:
        versions = constant, *(constants.get(constant, constant) for constants in self._others)
        return self._b.take(self._b.constant(np.stack(list(map(self._b.array, versions)))), self._picks, 0)
