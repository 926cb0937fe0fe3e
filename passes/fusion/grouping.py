"""Decides which nodes share a kernel.

A node gets into a kernel in one of two ways. It is *pushed* when it can be computed from results that a kernel has in
registers, as elementwise nodes and reordering views can: it joins that kernel's group, as its epilogue. Otherwise it
stays *lazy*, a formula that is *pulled* into whatever reads it. Only matrix operators, reductions and windows start
groups of their own, and a lazy node gets one only when something needs it in memory. What a matrix kernel can pull in
as its prologue is for its template to say.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from mlcc.ir import Builder, DType, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.passes.common.sensitivity import Sensitivity
from mlcc.passes.common.views import broadcast_index
from mlcc.passes.fusion import prologues
from mlcc.passes.fusion.ordering import breadth_first
from mlcc.passes.fusion.pieces import pieces_of, updates_behind
from mlcc.passes.fusion.storing import choose_stored, formula_cost, index_growth
from mlcc.plan.absorption import Absorption, InMemory, Prologue
from mlcc.plan.constants import picked_weights, weights_form
from mlcc.plan.groups import Crossing, Fusion, Group, Kind, Piece
from mlcc.targets.backend import Backend

_MOST_MEMBERS = 64
_MOST_REDUCTIONS = 6  # In one group. Each may double the size of its formulas.
_MOST_INDEX_GROWTH = 64  # How many times over a chain of views may repeat an index.
_MOST_TOGETHER, _MOST_LARGE_TOGETHER, _LARGE_ELEMENTS = 16, 3, 1 << 19
_MOST_LAZY_COST = 96  # Scalar operations, past which a formula is worth a kernel of its own.
_MOST_REPEATED_COST = 12  # The same, if its reader evaluates each element many times.

_POINTWISE = ops.Elementwise | ops.BatchNorm
_LAZY = ops.Elementwise | ops.BatchNorm | ops.View | ops.Concat | ops.Gather | ops.Generate | ops.Unpack | ops.Update


def fuse(
    graph: Graph, backend: Backend, sensitivity: Sensitivity, *, enabled: bool = True, crosses: Crossing | None = None
) -> Fusion:
    """Groups in launch order. If not `enabled`, every node has a kernel of its own."""
    offers = {
        node: offer for node in graph.nodes if (offer := backend.absorption(node, exact=node in sensitivity.strict))
    }
    grouping = _Grouping(graph, offers, enabled, crosses)
    for node in breadth_first(graph, offers):
        grouping.place(node)
    grouping.require_together(graph.outputs.values())

    stored = choose_stored(grouping.groups, grouping.owner, grouping.required)
    used = {*stored.values(), *(group for group in grouping.groups if group.pieces)}
    groups = tuple(group for group in grouping.groups if group in used)
    return Fusion(graph, groups, stored, grouping.padded, sensitivity.exact | sensitivity.strict, crosses)


class _Grouping:
    def __init__(
        self, graph: Graph, offers: Mapping[Node, Absorption], enabled: bool, crosses: Crossing | None
    ) -> None:
        self.graph, self.offers, self.enabled, self.crosses = graph, offers, enabled, crosses
        self.read_in_place = prologues.read_in_place(offers)
        self.groups: list[Group] = []
        self.owner: dict[Node, Group] = {}
        self.required: dict[Node, Group] = {}  # What must be in memory, and the last group that writes it.
        self.padded: dict[Node, int] = {}
        self.latest: dict[Node, int] = {}  # The order of the last group that a node depends on.
        self.lazy_cost: dict[Node, int] = {}
        self.index_growth: dict[Node, int] = {}
        self.row_groups: dict[tuple[ix.Shape, tuple[int, ...], int], Group] = {}
        self.matrix_groups: dict[Hashable, Group] = {}  # The latest, by all that siblings must have in common.

    def place(self, node: Node) -> None:
        if isinstance(node.op, ops.Stored):
            self.latest[node] = -1
            return
        if not prologues.only_moves(node) and not isinstance(node.op, ops.Update):
            self._write_in_place(update for update in updates_behind(node) if update not in self.read_in_place)

        if offer := self.offers.get(node):
            self._place_matrix(node, offer)
        elif isinstance(node.op, ops.Reduce) and node.op.in_line:
            self.latest[node], self.lazy_cost[node] = self._latest_input(node), 1  # Once for a row, it costs little.
        elif isinstance(node.op, ops.Moments) and (writer := self._leaving_moments(node.inputs[0])):
            writer.moments, self.required[node], self.latest[node] = node, writer, writer.order
        elif isinstance(node.op, ops.Reduce) and _combines_several(node.op, node.inputs[0]):
            self._place_reduction(node, node.op)
        elif isinstance(node.op, ops.Custom):
            self._place_alone(node)
        elif isinstance(node.op, _LAZY):
            self._place_lazily(node)
        else:
            for operand in node.inputs:
                self._limit_cost(operand, _MOST_REPEATED_COST)
            self._start(Kind.LOOP, node, node.shape)
        if not self.enabled or isinstance(node.op, ops.Suppress):  # Suppression reads back what it has kept.
            self.require(node)

    def require(self, node: Node) -> None:
        """Makes sure that the node itself is in memory."""
        if node in self.required or isinstance(node.op, ops.Stored):
            return
        if isinstance(node.op, ops.Update):
            self._write_in_place([node])
        elif node not in self.owner and not self._write_in_pieces(node):
            self._adopt(self._start(Kind.LOOP, node, node.shape), node)
        self.required.setdefault(node, self.groups[self.latest[node]])

    def require_together(self, wanted: Iterable[Node]) -> None:
        """Those of one shape that are still formulas, such as every layer's new key and value, share a kernel."""
        alike: defaultdict[ix.Shape, list[Node]] = defaultdict(list)
        wanted = list(dict.fromkeys(wanted))
        self._write_in_place(node for node in wanted if isinstance(node.op, ops.Update))
        for node in wanted:
            has_pieces = isinstance(node.op, ops.Concat) and node not in self.read_in_place
            if self.enabled and node in self.lazy_cost and not has_pieces:
                alike[node.shape].append(node)
            else:
                self.require(node)
        for shape, nodes in alike.items():
            for first in range(0, len(nodes), most := _most_together(shape)):
                self._share_kernel([node for node in nodes[first : first + most] if node not in self.owner])
            for node in nodes:
                self.require(node)

    # ---- Starting and joining groups ----

    def _start(self, kind: Kind, anchor: Node, shape: ix.Shape, reduced: tuple[int, ...] = ()) -> Group:
        group = Group(kind, len(self.groups), anchor, shape, reduced)
        self.groups.append(group)
        self._join(group, anchor, broadcast_index(ix.axes_of(shape), anchor.shape))
        return group

    def _join(self, group: Group, node: Node, place: tuple[Index, ...]) -> None:
        group.places[node] = place
        self.owner[node], self.latest[node] = group, group.order
        self.lazy_cost.pop(node, None)

    def _has_room(self, group: Group) -> bool:
        return self.enabled and len(group.places) < _MOST_MEMBERS and not isinstance(group.anchor.op, ops.Custom)

    def _place_alone(self, node: Node) -> None:
        """Code that is not ours reads memory, and writes nothing but its own result there."""
        self.require_together(node.inputs)
        self._start(Kind.LOOP, node, node.shape)
        self.require(node)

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

    # ---- Epilogues and formulas ----

    def _place_lazily(self, node: Node) -> None:
        for operand in node.inputs:
            repeats = ix.concrete(node.type.elements) > 2 * ix.concrete(operand.type.elements)
            is_costly = repeats and node not in self.read_in_place
            self._limit_cost(operand, _MOST_REPEATED_COST if is_costly else _MOST_LAZY_COST)

        continues = self._continue_indices(node)
        self.latest[node] = latest = self._latest_input(node)
        group = self.groups[latest] if latest >= 0 and continues and not self._widens_for_pools(node) else None
        place = self._pushed_place(group, node) if group and self._has_room(group) else None
        if group and place is not None:
            self._join(group, node, place)
        else:
            self.lazy_cost[node] = formula_cost(node) + sum(self.lazy_cost.get(operand, 0) for operand in node.inputs)

    def _widens_for_pools(self, node: Node) -> bool:
        """Codes are less to store than their values."""
        reads_codes = [operand.dtype.bytes == 1 and operand.dtype is not DType.BOOL for operand in node.inputs] == [
            True
        ]
        return reads_codes and node.dtype.bytes > 1 and self.graph.is_only_pooled(node)

    def _latest_input(self, node: Node) -> int:
        return max((self.latest[operand] for operand in node.inputs), default=-1)

    def _continue_indices(self, node: Node) -> bool:
        """Views that do not cancel grow an index exponentially, so a long chain of them is cut by going to memory."""
        latest = self._latest_input(node)
        inlined = [operand for operand in node.inputs if operand in self.lazy_cost or self.latest[operand] == latest]
        before = max((self.index_growth.get(operand, 1) for operand in inlined), default=1)
        own = index_growth(node)

        continues = min(before, own) == 1 or before * own <= _MOST_INDEX_GROWTH
        if not continues:
            for operand in inlined:
                self.require(operand)
        self.index_growth[node] = before * own if continues else own
        return continues

    def _pushed_place(self, group: Group, node: Node) -> tuple[Index, ...] | None:
        """The element of `node` that one step of `group` has the inputs for, if there is exactly one."""
        inside = [operand for operand in node.inputs if self.latest[operand] == group.order]
        if any(operand not in group.places for operand in inside):
            return None
        if isinstance(node.op, ops.View):
            inverse = node.op.inverse(inside[0].shape)
            return inverse.locate(group.places[inside[0]])[0] if inverse else None
        if isinstance(node.op, ops.Gather):  # The values that a sort has found the positions of.
            is_in_step = isinstance(group.anchor.op, ops.Sort) and inside == [*node.inputs[1:]]
            return group.places[inside[0]] if is_in_step and [x.shape for x in inside] == [node.shape] else None
        if not isinstance(node.op, _POINTWISE) or (isinstance(node.op, ops.BatchNorm) and inside != [node.inputs[0]]):
            return None

        options = [group.places[operand] for operand in inside if operand.shape == node.shape]
        if group.kind is Kind.ROWS and node.shape == group.shape:
            options.append(ix.axes_of(group.shape))  # A row's statistic spreads back over the row.
        for place in options:
            if all(group.places[operand] == broadcast_index(place, operand.shape) for operand in inside):
                return place
        return None

    def _limit_cost(self, node: Node, most: int) -> None:
        if self.lazy_cost.get(node, 0) > most:
            source = node.inputs[0] if isinstance(node.op, ops.View) else node
            self.require(source if source in self.lazy_cost else node)
            if node in self.lazy_cost:
                self.lazy_cost[node], self.latest[node] = formula_cost(node), self.latest[source]

    # ---- Reductions ----

    def _place_reduction(self, node: Node, op: ops.Reduce) -> None:
        (x,) = node.inputs
        axes = ix.axes_of(x.shape)
        key = (x.shape, op.axes, self.latest[x])

        group = self.owner.get(x)
        if group and self._may_take_mean(group, node):
            group.kind, group.anchor, group.reduced = Kind.ROWS, node, op.axes
        if not (group and (group.shape, group.reduced) == (x.shape, op.axes) and group.places[x] == axes):
            group = self.row_groups.get(key)  # A sibling, as when a variance is E[x²] - E[x]².

        if group and self._has_room(group) and _reductions_in(group) < _MOST_REDUCTIONS:
            self._join(group, node, broadcast_index(axes, node.shape))
        else:
            group = self.row_groups[key] = self._start(Kind.ROWS, node, x.shape, op.axes)
        self._adopt(group, node)

    def _may_take_mean(self, group: Group, reduction: Node) -> bool:
        """A depthwise convolution's kernel may become the reduction over its pixels that a squeeze-and-excite has."""
        (x,) = reduction.inputs
        is_window = group.kind is Kind.LOOP and isinstance(group.anchor.op, ops.Conv | ops.Pool) and not group.pieces
        is_in_step = group.shape == x.shape and group.places[x] == ix.axes_of(x.shape) and self._has_room(group)
        keeps_channels = reduction.shape[-1] == x.shape[-1]
        return is_window and is_in_step and keeps_channels and self.crosses is not None and self.crosses(reduction)

    def _leaving_moments(self, x: Node) -> Group | None:
        """The plain GEMM that has the rows of `x` as its own, and stores them."""
        group = self.owner.get(x)
        if not group or not group.absorption or not group.absorption.leaves_moments or group.moments:
            return None
        if group.shape != x.shape or group.places[x] != ix.axes_of(x.shape):
            return None
        self.require(x)
        return group

    # ---- Matrix operators, and their prologues ----

    def _place_matrix(self, node: Node, offer: Absorption) -> None:
        form = weights_form(node)
        likeness = node.op, offer.format, node.inputs[0], form
        group = self.matrix_groups.get(likeness)
        # A sibling joins a kernel that is already placed, so all that it adds must be there from the start.
        can_join = isinstance(node.op, ops.MatMul) and form is not None
        if group and can_join and len(group.products) < offer.most_products and self._has_room(group):
            self._join(group, node, ix.axes_of(node.shape))
        else:
            group = self._start_matrix(node, offer)
        group.products.append(node)
        if can_join:
            self.matrix_groups[likeness] = group

    def _start_matrix(self, node: Node, offer: Absorption) -> Group:
        intakes = list(zip(node.inputs, offer.operands, strict=True))
        if picked_weights(node):  # However dear the picks are, their matrices must not be copied.
            intakes[1] = node.inputs[1], Prologue(reads_once=True)
        unlimited = [
            operand
            for operand, intake in intakes
            if isinstance(intake, Prologue) and intake.most_cost is None and not intake.reads_once
        ]
        self.require_together(prologues.widely_shared(self.graph, unlimited, self.lazy_cost))

        operands, reductions = [], []
        for operand, intake in intakes:
            if isinstance(intake, InMemory):
                operands.append(self._put_in_memory(operand, intake, offer.alignment, node.origins))
            else:
                operands.append(operand)
                reductions += self._pull_in(operand, intake)

        group = self._start(Kind.MATRIX, node, node.shape)
        group.absorption, group.operands, group.prologues = offer, tuple(operands), reductions
        return group

    def _pull_in(self, operand: Node, prologue: Prologue) -> list[Group]:
        """Leaves the operand a formula, as far as the prologue allows. Returns the row reduction in it, if any."""
        if prologue.most_cost is not None:
            self._limit_cost(operand, prologue.most_cost)
        if prologue.reduces_rows and (writer := self.owner.get(operand)):
            if prologues.reduces_rows_of(writer, operand):
                return [writer]
            self.require(operand)
        return []

    def _put_in_memory(self, operand: Node, intake: InMemory, alignment: int, origins: tuple[str, ...]) -> Node:
        """Stores what the operand is a view of, or the operand, or else a padded copy. Returns what will be read."""
        is_view = isinstance(operand.op, ops.View) and operand not in self.required
        views = [operand, *prologues.through_siblings(self.graph, operand)] if is_view else []
        for read, source in (*((view, view.inputs[0]) for view in views), (operand, operand)):
            if intake.is_addressable(_element_if_stored(read, source)):
                self.require(source)
                return read

        builder = Builder()
        builder.origins = origins
        copy = builder.map(lambda value: value, operand, dtype=operand.dtype)
        self.place(copy)
        self.padded[copy] = alignment
        self.require(copy)
        return copy

    # ---- Concatenation ----

    def _write_in_pieces(self, whole: Node) -> bool:
        """Has the kernels that compute a concatenation's parts write them in place, if that saves a copy."""
        if not self.enabled or not isinstance(whole.op, ops.Concat):
            return False
        pieces = pieces_of(whole, self.owner)
        missing = [piece.node for piece in pieces if piece.node not in self.owner]
        has_custom = any(isinstance(piece.node.op, ops.Custom) for piece in pieces)
        if len(missing) > 1 or len(missing) == len(pieces) or has_custom:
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

    # ---- State ----

    def _write_in_place(self, updates: Iterable[Node]) -> None:
        """Only the new entries are written. Those of one shape, such as a layer's keys and values, share a kernel."""
        pending = [update for update in dict.fromkeys(updates) if update not in self.required]
        if earlier := [update.inputs[0] for update in pending if isinstance(update.inputs[0].op, ops.Update)]:
            self._write_in_place(earlier)

        open_groups: dict[ix.Shape, Group] = {}
        for update in (update for update in pending if update not in self.required):
            entries = update.inputs[1]
            group = open_groups.get(entries.shape)
            if group is None or len(group.pieces) == _most_together(entries.shape):
                group = open_groups[entries.shape] = Group(Kind.LOOP, len(self.groups), entries, entries.shape)
                self.groups.append(group)
            group.places[entries] = ix.axes_of(group.shape)
            group.pieces.append(Piece(entries, update, ()))
            self.required[update], self.latest[update] = group, group.order
            self.lazy_cost.pop(update, None)


def _element_if_stored(operand: Node, source: Node) -> sc.Scalar:
    """The element of `operand`, which is `source` or a view of it, if `source` were dense in memory."""
    dense = ops.Tensor(source.type, lambda index: sc.load(source.dtype, 0, ix.flatten(index, source.shape)))
    axes = ix.axes_of(operand.shape)
    return dense[axes] if operand is source else operand.op.element([dense], axes)


def _most_together(shape: ix.Shape) -> int:
    """Sharing saves launches, which large tensors do not notice. Too many streams at once slow memory down."""
    return _MOST_TOGETHER if ix.concrete(ix.product(shape)) < _LARGE_ELEMENTS else _MOST_LARGE_TOGETHER


def _reductions_in(group: Group) -> int:
    return sum(isinstance(member.op, ops.Reduce) for member in group.places)


def _combines_several(op: ops.Reduce, x: Node) -> bool:
    return ix.product(x.shape[axis] for axis in op.axes) not in (0, 1)
