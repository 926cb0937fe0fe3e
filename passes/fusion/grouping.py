"""Decides which nodes share a kernel, with no list of patterns.

A node gets into a kernel in one of two ways. It is *pushed* when it can be computed from results that a kernel has in
registers, as elementwise nodes and reordering views can: it joins that kernel's group. Otherwise it stays *lazy*, a
formula that is *pulled* into whatever reads it. Only products, reductions and windows start groups of their own, and
a lazy node gets one only when something needs it in memory. A product of a few rows pulls in even a whole norm.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from mlcc.ir import Builder, Graph, Node, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir.groups import VECTOR_BYTES, Fusion, Group, Kind
from mlcc.ir.index import Index
from mlcc.passes.fusion import decoding, operands
from mlcc.passes.fusion.pieces import pieces_of
from mlcc.passes.fusion.storing import choose_stored, formula_cost, index_growth

_MOST_MEMBERS = 64
_MOST_REDUCTIONS = 6  # In one group. Each may double the size of its formulas.
_MOST_INDEX_GROWTH = 64  # How many times over a chain of views may repeat an index.
_MOST_TOGETHER = 16
_MOST_LAZY_COST = 96  # Scalar operations, past which a formula is worth a kernel of its own.
_MOST_REPEATED_COST = 12  # The same, if its reader evaluates each element many times.

_POINTWISE = ops.Elementwise | ops.BatchNorm
_LAZY = ops.Elementwise | ops.BatchNorm | ops.View | ops.Concat | ops.Gather | ops.Generate


def fuse(graph: Graph, *, enabled: bool = True) -> Fusion:
    """Groups in launch order. If not `enabled`, every node has a kernel of its own."""
    grouping = _Grouping(graph, enabled)
    for node in _breadth_first(graph):
        grouping.place(node)
    grouping.require_together(graph.outputs.values())
    stored = choose_stored(grouping.groups, grouping.owner, grouping.required)
    used = {*stored.values(), *(group for group in grouping.groups if group.pieces)}
    groups = tuple(group for group in grouping.groups if group in used)
    return Fusion(graph, groups, stored, frozenset(grouping.padded))


def _breadth_first(graph: Graph) -> list[Node]:
    """Sibling products become neighbours, which can overlap, and a sum of branches joins the longest branch."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = max((depth[one] for one in node.inputs), default=0) + operands.is_matrix_work(node)
    return sorted(graph.nodes, key=depth.__getitem__)


class _Grouping:
    def __init__(self, graph: Graph, enabled: bool) -> None:
        self.graph, self.enabled = graph, enabled
        self.read_in_place = decoding.read_in_place(graph)
        self.groups: list[Group] = []
        self.owner: dict[Node, Group] = {}
        self.required: dict[Node, Group] = {}  # What must be in memory, and the last group that writes it.
        self.padded: set[Node] = set()
        self.latest: dict[Node, int] = {}  # The order of the last group that a node depends on.
        self.lazy_cost: dict[Node, int] = {}
        self.index_growth: dict[Node, int] = {}
        self.row_groups: dict[tuple[ix.Shape, tuple[int, ...], int], Group] = {}
        self.unpaired: dict[tuple[Node, TensorType], Group] = {}  # Few-row products, by left operand and weights.

    def place(self, node: Node) -> None:
        if isinstance(node.op, ops.Stored):
            self.latest[node] = -1
            return
        if decoding.has_few_rows(node) and self.enabled:
            self._place_few_rows(node)
        elif operands.is_matrix_work(node):
            self._start_matrix(node)
        elif isinstance(node.op, ops.Reduce) and _combines_several(node.op, node.inputs[0]):
            self._place_reduction(node, node.op)
        elif isinstance(node.op, _LAZY):
            self._place_lazily(node)
        else:
            for operand in node.inputs:
                self._limit_cost(operand, _MOST_REPEATED_COST)
            self._start(Kind.LOOP, node, node.shape)
        if not self.enabled:
            self.require(node)

    def require(self, node: Node) -> None:
        """Makes sure that the node itself is in memory."""
        if node in self.required or isinstance(node.op, ops.Stored):
            return
        if node not in self.owner and not self._write_in_pieces(node):
            self._adopt(self._start(Kind.LOOP, node, node.shape), node)
        self.required.setdefault(node, self.groups[self.latest[node]])

    def require_together(self, wanted: Iterable[Node]) -> None:
        """Those of one shape that are still formulas, such as every layer's new key and value, share a kernel."""
        alike: defaultdict[ix.Shape, list[Node]] = defaultdict(list)
        for node in dict.fromkeys(wanted):
            is_cache = node in self.read_in_place
            if self.enabled and node in self.lazy_cost and (is_cache or not isinstance(node.op, ops.Concat)):
                alike[node.shape].append(node)
            else:
                self.require(node)
        for nodes in alike.values():
            for first in range(0, len(nodes), _MOST_TOGETHER):
                self._share_kernel([node for node in nodes[first : first + _MOST_TOGETHER] if node not in self.owner])
            for node in nodes:
                self.require(node)

    # ---- Starting and joining groups ----

    def _start(self, kind: Kind, anchor: Node, shape: ix.Shape, reduced: tuple[int, ...] = ()) -> Group:
        group = Group(kind, len(self.groups), anchor, shape, reduced)
        self.groups.append(group)
        self._join(group, anchor, _broadcast(ix.axes_of(shape), anchor))
        return group

    def _join(self, group: Group, node: Node, place: tuple[Index, ...]) -> None:
        group.places[node] = place
        self.owner[node], self.latest[node] = group, group.order
        self.lazy_cost.pop(node, None)

    def _adopt(self, group: Group, reader: Node) -> None:
        """Lazy nodes that the group evaluates once per element become members, so that later readers can load them."""
        for node in reader.inputs:
            in_step = isinstance(node.op, _POINTWISE) and isinstance(reader.op, _POINTWISE | ops.Reduce)
            if self.enabled and in_step and node in self.lazy_cost and node.shape == group.shape:
                self._adopt(group, node)
                self._join(group, node, ix.axes_of(group.shape))

    def _share_kernel(self, nodes: list[Node]) -> None:
        if nodes:
            group = self._start(Kind.LOOP, nodes[0], nodes[0].shape)
            for node in nodes:
                self._join(group, node, ix.axes_of(group.shape))
                self._adopt(group, node)

    def _place_lazily(self, node: Node) -> None:
        for operand in node.inputs:
            repeats = ix.concrete(node.type.elements) > 2 * ix.concrete(operand.type.elements)
            is_costly = repeats and node not in self.read_in_place
            self._limit_cost(operand, _MOST_REPEATED_COST if is_costly else _MOST_LAZY_COST)
        continues = self._continue_indices(node)
        self.latest[node] = latest = max((self.latest[one] for one in node.inputs), default=-1)
        group = self.groups[latest] if latest >= 0 and continues else None
        if group and self._has_room(group) and (place := self._pushed_place(group, node)) is not None:
            return self._join(group, node, place)
        self.lazy_cost[node] = formula_cost(node) + sum(self.lazy_cost.get(one, 0) for one in node.inputs)

    def _continue_indices(self, node: Node) -> bool:
        """Views that do not cancel grow an index exponentially, so a long chain of them is cut by going to memory."""
        latest, own = max((self.latest[one] for one in node.inputs), default=-1), index_growth(node)
        inlined = [one for one in node.inputs if one in self.lazy_cost or self.latest[one] == latest]
        before = max((self.index_growth.get(one, 1) for one in inlined), default=1)
        continues = min(before, own) == 1 or before * own <= _MOST_INDEX_GROWTH
        for operand in () if continues else inlined:
            self.require(operand)
        self.index_growth[node] = before * own if continues else own
        return continues

    def _has_room(self, group: Group) -> bool:
        return self.enabled and len(group.places) < _MOST_MEMBERS

    def _pushed_place(self, group: Group, node: Node) -> tuple[Index, ...] | None:
        """The element of `node` that one step of `group` has the inputs for, if there is exactly one."""
        inside = [one for one in node.inputs if self.latest[one] == group.order]
        if any(one not in group.places for one in inside):
            return None
        if isinstance(node.op, ops.View):
            inverse = node.op.inverse(inside[0].shape)
            return inverse.locate(group.places[inside[0]])[0] if inverse else None
        if not isinstance(node.op, _POINTWISE) or (isinstance(node.op, ops.BatchNorm) and inside != [node.inputs[0]]):
            return None
        options = [group.places[one] for one in inside if one.shape == node.shape]
        if group.kind is Kind.ROWS and node.shape == group.shape:
            options.append(ix.axes_of(group.shape))  # A row's statistic spreads back over the row.
        return next(
            (place for place in options if all(group.places[one] == _broadcast(place, one) for one in inside)), None
        )

    def _limit_cost(self, node: Node, most: int) -> None:
        if self.lazy_cost.get(node, 0) > most:
            source = node.inputs[0] if isinstance(node.op, ops.View) else node
            self.require(source if source in self.lazy_cost else node)
            if node in self.lazy_cost:
                self.lazy_cost[node], self.latest[node] = formula_cost(node), self.latest[source]

    def _place_reduction(self, node: Node, op: ops.Reduce) -> None:
        (x,) = node.inputs
        axes, group = ix.axes_of(x.shape), self.owner.get(x)
        key = (x.shape, op.axes, self.latest[x])
        if not (group and (group.shape, group.reduced) == (x.shape, op.axes) and group.places[x] == axes):
            group = self.row_groups.get(key)  # A sibling, as when a variance is E[x²] - E[x]².
        if group and self._has_room(group) and _reductions_in(group) < _MOST_REDUCTIONS:
            self._join(group, node, _broadcast(axes, node))
        else:
            group = self.row_groups[key] = self._start(Kind.ROWS, node, x.shape, op.axes)
        self._adopt(group, node)

    # ---- Products ----

    def _start_matrix(self, node: Node) -> None:
        count = 3 if isinstance(node.op, ops.Attention) else 2
        decodes = decoding.has_few_queries(node)
        if decodes:
            self.require_together(decoding.shared_by_layers(self.graph, node.inputs[0], self.lazy_cost))
        matrices = [node.inputs[at] if decodes else self._matrix_operand(node, at) for at in range(count)]
        for extra in node.inputs[count:]:
            self._limit_cost(extra, 2 * _MOST_REPEATED_COST)
        group = self._start(Kind.MATRIX, node, node.shape)
        group.operands, group.decodes = (*matrices, *node.inputs[count:]), decodes

    def _place_few_rows(self, node: Node) -> None:
        """Pairs the product with a sibling, as a gate is. Or else starts a group, which pulls in its left operand."""
        left, weights = node.inputs
        if (group := self.unpaired.pop((left, weights.type), None)) and self._has_room(group):
            group.sibling = node
            return self._join(group, node, ix.axes_of(node.shape))
        self._limit_cost(left, decoding.affordable_cost(left))
        writer = self.owner.get(left)
        norm = writer if writer and decoding.normalises_rows(writer, left) else None
        if writer and not norm:
            self.require(left)
        group = self.unpaired[left, weights.type] = self._start(Kind.MATRIX, node, node.shape)
        group.operands, group.recomputes, group.decodes = node.inputs, norm, True

    def _matrix_operand(self, anchor: Node, position: int) -> Node:
        """Arranges for an operand to be in memory in a form that can be copied in bulk, where that pays."""
        operand = anchor.inputs[position]
        if position == 1 and operand.array is not None and not isinstance(anchor.op, ops.Attention):
            return operand  # The template packs it.
        if isinstance(anchor.op, ops.Conv) and (position == 1 or not operands.has_aligned_channels(anchor)):
            channels = ix.concrete(operand.shape[-1])
            if position == 1 or not operands.is_pointwise(anchor.op) or channels * operand.dtype.bytes < VECTOR_BYTES:
                self._limit_cost(operand, _MOST_REPEATED_COST)
                return operand  # It is gathered element by element, which converts an image on the way.
        viewed = isinstance(operand.op, ops.View) and operand not in self.required
        for source in (operand.inputs[0], operand) if viewed else (operand,):
            if operands.is_addressable(operand, source, anchor):
                self.require(source)
                return operand
        builder = Builder()
        builder.origins = anchor.origins
        copy = builder.map(lambda value: value, operand, dtype=operand.dtype)
        self.place(copy)
        self.padded.add(copy)
        self.require(copy)
        return copy

    # ---- Concatenation ----

    def _write_in_pieces(self, whole: Node) -> bool:
        """Has the kernels that compute a concatenation's parts write them in place, if that saves a copy."""
        if not self.enabled or not isinstance(whole.op, ops.Concat):
            return False
        pieces = pieces_of(whole, self.owner)
        missing = [piece.node for piece in pieces if piece.node not in self.owner]
        if len(missing) > 1 or len(missing) == len(pieces):
            return False
        writers = []
        for piece in pieces:
            group = self.owner.get(piece.node)
            if group is None:
                group = Group(Kind.LOOP, len(self.groups), piece.node, piece.node.shape)
                group.places[piece.node] = ix.axes_of(group.shape)
                self.groups.append(group)
            group.pieces.append(piece)
            writers.append(group.order)
        self.latest[whole] = max(writers)
        self.lazy_cost.pop(whole)
        return True


def _reductions_in(group: Group) -> int:
    return sum(isinstance(one.op, ops.Reduce) for one in group.places)


def _combines_several(op: ops.Reduce, x: Node) -> bool:
    return ix.product(x.shape[axis] for axis in op.axes) not in (0, 1)


def _broadcast(place: tuple[Index, ...], operand: Node) -> tuple[Index, ...]:
    return tuple(0 if extent == 1 else one for one, extent in zip(place, operand.shape, strict=True))
