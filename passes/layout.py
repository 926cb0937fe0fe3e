"""Chooses the shape in which each node is computed.

Products fix their own: convolutions are channels-last, and a product by a weight is one tall matrix. The importer
wraps them in views to and from the file's shapes. This pass moves each node that can work in any shape into that of
its input, which sinks the view below it, until the view meets its inverse at the next product and both vanish.

A node moves only if that strictly lowers the cost of the views on its inputs, and a move changes nothing upstream.
So one sweep settles the graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from mlcc.ir import Graph, Node, Rewriter, TensorType, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir.index import Shape
from mlcc.ir.ops import View
from mlcc.ir.strided import split_into_digits
from mlcc.passes.common import views
from mlcc.passes.common.formulas import elementwise
from mlcc.passes.common.products import PRODUCTS

Order = tuple[int, ...]
_UNUSABLE = 1 << 20


def sink_views(graph: Graph) -> Graph:
    """Afterwards, elementwise nodes, reductions, concatenations and gathers follow the layout of their inputs.

    Where inputs disagree, the one with the most products behind it wins, as the node may become its epilogue.
    """
    return rewrite(graph, _ViewSinker().move)


@dataclass(frozen=True)
class _Frame:
    """Another arrangement of a tensor's elements, as the views that lead into it and back."""

    enter: View
    leave: View

    @staticmethod
    def transposed(shape: Shape, order: Order) -> _Frame:
        enter = views.transposition(shape, order)
        return _Frame(enter, views.transposition(enter.shape, [order.index(axis) for axis in range(len(order))]))


class _ViewSinker:
    def __init__(self) -> None:
        self._depths: dict[Node, int] = {}
        self._statistics: dict[Node, bool] = {}

    def move(self, rewriter: Rewriter, node: Node) -> Node | None:
        for fact in (self._depth, self._is_statistic):  # Asking in order keeps their recursion shallow.
            fact(node)
        reads_view = any(isinstance(operand.op, View) and 0 not in operand.shape for operand in node.inputs)
        if 0 in node.shape or not reads_view:
            return None
        match node.op:
            case View() as view if isinstance(sunk := node.inputs[0].op, View) and views.composed(view, sunk):
                return views.viewed(rewriter, view, node.inputs[0])
            case ops.Elementwise() as op:
                return self._move_elementwise(rewriter, node, op)
            case ops.Reduce() as op:
                return _move_reduce(rewriter, node, op)
            case ops.Concat(axis=axis):
                return self._move_concat(rewriter, node, axis)
            case ops.Gather() as op:
                return self._move_gather(rewriter, node, op)
        return None

    def _depth(self, node: Node) -> int:
        """The most products on any path to the node."""
        if node not in self._depths:
            deepest = max(map(self._depth, node.inputs), default=0)
            self._depths[node] = deepest + 1 if isinstance(node.op, PRODUCTS) else deepest
        return self._depths[node]

    def _is_statistic(self, node: Node) -> bool:
        """Whether the node is a reduction, or only arithmetic on such."""
        if node not in self._statistics:
            follows = isinstance(node.op, View | ops.Elementwise) and all(map(self._is_statistic, node.inputs))
            self._statistics[node] = follows or isinstance(node.op, ops.Reduce)
        return self._statistics[node]

    def _cost(self, operands: Sequence[Node], entries: Sequence[View | None]) -> list[int]:
        """What it costs to read each operand through a further view. The deepest operands count first."""
        by_depth: Counter[int] = Counter()
        for operand, enter in zip(operands, entries, strict=True):
            by_depth[self._depth(operand)] += _cost_of_reading(operand, enter)
        return [by_depth[depth] for depth in sorted(by_depth, reverse=True)]

    def _move_elementwise(self, rewriter: Rewriter, node: Node, op: ops.Elementwise) -> Node | None:
        whole = [operand for operand in node.inputs if operand.shape == node.shape and not _is_known(operand)]
        statistics = [operand for operand in node.inputs if operand.shape != node.shape and self._is_statistic(operand)]

        def expands_statistics(frame: _Frame) -> bool:
            """A norm is one kernel only if its statistics broadcast plainly, in the frame that they were taken in."""
            shapes = (statistic.shape for statistic in statistics)
            return any(views.expands(views.for_operand(frame.enter, shape), shape) for shape in shapes)

        frames = [frame for operand in whole for frame in _frames_of(operand) if not expands_statistics(frame)]
        best = min([None, *frames], key=lambda frame: self._cost(whole, [frame.enter if frame else None] * len(whole)))
        if best is None:
            return None

        inputs = [_entered(rewriter, best, operand) for operand in node.inputs]
        result = elementwise(rewriter, op.expression, inputs, TensorType(node.dtype, best.enter.shape))
        return views.viewed(rewriter, best.leave, result)

    def _best_order(self, operands: Sequence[Node]) -> Order | None:
        def cost(order: Order | None) -> list[int]:
            entries = [views.transposition(operand.shape, order) if order else None for operand in operands]
            return self._cost(operands, entries)

        orders = [_axis_order(node.op, node.inputs[0].shape) for node in operands if isinstance(node.op, View)]
        return min([None, *dict.fromkeys(orders)], key=cost)

    def _move_concat(self, rewriter: Rewriter, node: Node, axis: int) -> Node | None:
        order = self._best_order([part for part in node.inputs if not _is_known(part)])
        if order is None:
            return None
        result = rewriter.concat([_transposed(rewriter, part, order) for part in node.inputs], order.index(axis))
        return views.viewed(rewriter, _Frame.transposed(node.shape, order).leave, result)

    def _move_gather(self, rewriter: Rewriter, node: Node, op: ops.Gather) -> Node | None:
        """Only a gather that leaves each axis in its place, as those of a resize do."""
        data, *indices = node.inputs
        in_place = data.rank == node.rank and all(followed in (None, axis) for axis, followed in enumerate(op.axes))
        order = self._best_order([data]) if in_place and not _is_known(data) else None
        if order is None:
            return None

        by_axis = dict(zip((axis for axis, followed in enumerate(op.axes) if followed is None), indices, strict=True))
        inputs = [data, *(by_axis[axis] for axis in order if axis in by_axis)]
        frame = _Frame.transposed(node.shape, order)
        axes = tuple(None if old in by_axis else new for new, old in enumerate(order))
        moved = [_transposed(rewriter, operand, order) for operand in inputs]
        return views.viewed(rewriter, frame.leave, rewriter.add(ops.Gather(frame.enter.shape, axes), *moved))


def _move_reduce(rewriter: Rewriter, node: Node, op: ops.Reduce) -> Node | None:
    """Moves into the cheapest frame in which each axis is either wholly reduced or wholly kept."""
    (x,) = node.inputs
    variables = ix.axes_of(x.shape)
    reduced = [variables[axis] for axis in op.axes]
    kept = [variable for axis, variable in enumerate(variables) if axis not in op.axes]
    frames = [
        frame
        for frame in _frames_of(x)
        if not any(ix.depends_on(index, *reduced) and ix.depends_on(index, *kept) for index in frame.leave.indices)
    ]
    best = min([None, *frames], key=lambda frame: _cost_of_reading(x, frame.enter if frame else None))
    if best is None:
        return None

    axes = tuple(axis for axis, index in enumerate(best.leave.indices) if ix.depends_on(index, *reduced))
    result = rewriter.add(ops.Reduce(op.combine, axes), _entered(rewriter, best, x), dtype=node.dtype)
    indices = tuple(0 if axis in axes else index for axis, index in enumerate(best.leave.indices))
    return views.viewed(rewriter, View(node.shape, indices), result)


def _is_known(node: Node) -> bool:
    """Whether the node can take any layout for free."""
    return isinstance((node.inputs[0] if isinstance(node.op, View) else node).op, ops.Constant | ops.Generate)


def _entered(rewriter: Rewriter, frame: _Frame, x: Node) -> Node:
    return views.viewed(rewriter, views.for_operand(frame.enter, x.shape), x)


def _transposed(rewriter: Rewriter, x: Node, order: Order) -> Node:
    return views.viewed(rewriter, views.transposition(x.shape, order), x)


def _cost_of_reading(x: Node, enter: View | None) -> int:
    """0 for no view at all, 1 for a reshape, 2 for a view that keeps the order of the axes, 3 for any other."""
    view, source = enter, x.shape
    if isinstance(x.op, View):
        view = views.composed(enter, x.op) if enter else x.op
        source = x.inputs[0].shape
        if view is None:
            return _UNUSABLE
    if view is None or views.is_identity(view, source):
        return 0
    if views.is_reshape(view, source):
        return 1
    return 2 if _axis_order(view, source) == tuple(range(len(view.shape))) else 3


def _frames_of(x: Node) -> Iterator[_Frame]:
    """The frames that follow the memory behind a view: its source's shape, a finer one, and its own axes in order."""
    if isinstance(x.op, View):
        source = x.inputs[0].shape
        if undo := views.inverse(x.op, source):
            yield _Frame(undo, x.op)
            if finer := _digit_frame(x.op, source):
                yield finer
        yield _Frame.transposed(x.shape, _axis_order(x.op, source))


@lru_cache(maxsize=1 << 12)
def _digit_frame(view: View, source: Shape) -> _Frame | None:
    """A reshape of the source with an axis for each digit of the view's, as `[rows, groups, channels in a group]`."""
    if (split := split_into_digits(ix.flatten(view.indices, source), view.shape)) is None:
        return None
    digits = sorted(split.digits, key=lambda digit: -ix.upper(digit.stride))
    axes = ix.axes_of(view.shape)
    leave = View(view.shape, tuple(axes[digit.axis] // digit.weight % digit.extent for digit in digits))
    enter = views.inverse(leave, tuple(digit.extent for digit in digits))
    return _Frame(enter, leave) if enter else None


@lru_cache(maxsize=1 << 12)
def _axis_order(view: View, source: Shape) -> Order:
    """The view's axes in the order in which memory has them, slowest first. Those that move nothing fill the gaps."""
    axes = ix.axes_of(view.shape)
    feeds: dict[int, int] = {}  # The first axis of the source that each of the view's moves along.
    for axis, variable in enumerate(axes):
        for place, index in enumerate(view.indices):
            if ix.depends_on(index, variable):
                feeds.setdefault(axis, place)

    if len(source) == len(axes) and len(set(feeds.values())) == len(feeds):
        placed = {place: axis for axis, place in feeds.items()}
    else:
        by_stride = sorted(feeds, key=lambda axis: (feeds[axis], -_first_step(view, source, axis)))
        placed = dict(zip(feeds, by_stride, strict=True))
    idle = iter(axis for axis in range(len(axes)) if axis not in feeds)
    return tuple(placed[place] if place in placed else next(idle) for place in range(len(axes)))


def _first_step(view: View, source: Shape, axis: int) -> int:
    """How far in memory the second element along an axis is from the first."""
    start = [0] * len(view.shape)
    first, second = (view.locate([*start[:axis], at, *start[axis + 1 :]])[0] for at in (0, 1))
    return abs(ix.concrete(ix.flatten(second, source) - ix.flatten(first, source)))
