"""Turns each pair of `--state` into a local that outlasts the run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlcc.ir import Graph, Node, Procedure, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Assign, as_procedure
from mlcc.ir.editing import Editor, Source, sources_of
from mlcc.ir.state import State, StateTensor, Writing, find_pairs
from mlcc.options import Options
from mlcc.passes.state.in_place import Region, Write, find_writes
from mlcc.passes.state.storage import following_sizes, most_length, plan_tensors


@dataclass(frozen=True)
class _Route:
    """One way by which an output gets its value: each side of a branch has its own. With no writes, it starts anew."""

    source: Source
    writes: list[Write] | None


def bind_state(graph: Graph, options: Options) -> Graph:
    """Afterwards the pairs are no longer ports, and a state that is only added to is written in place."""
    if not (pairs := find_pairs(options.state, graph.inputs, graph.outputs)):
        return graph
    procedure = as_procedure(graph)
    following = following_sizes(procedure, pairs)
    routes = {name: _routes(procedure, name, output) for name, output in pairs.items()}
    writings = {name: _writing(found) for name, found in routes.items()}
    tensors = plan_tensors(procedure, pairs, writings, following, options)

    bound = _Binder(procedure, tensors, routes).run()
    return replace(bound, state=State(tuple(tensors), following, most_length(bound, following)))


def _routes(procedure: Procedure, name: str, output: str) -> list[_Route]:
    """None at all if the state has to be replaced."""
    old = procedure.inputs[name]
    routes = [_Route(x, find_writes(procedure, old, x.value)) for x in sources_of(procedure, procedure.outputs[output])]
    in_place = [route for route in routes if route.writes is not None]
    if len(routes) == 1:
        return in_place

    # A side that does not read the old value may overwrite it, as a merged decoder's first run does.
    readers = {*procedure.users[old], *(write.node for route in in_place for write in route.writes or ())}
    inside = {step for route in in_place for step in route.source.body}
    return routes if in_place and inside.issuperset(readers) and old not in procedure.results else []


def _writing(routes: list[_Route]) -> Writing:
    writes = [write for route in routes for write in route.writes or ()]
    if not writes:
        return Writing.KEPT if len(routes) == 1 else Writing.REPLACED
    return Writing.INDEXED if any(write.is_indexed for write in writes) else Writing.APPENDED


class _Binder:
    def __init__(self, procedure: Procedure, tensors: list[StateTensor], routes: Mapping[str, list[_Route]]) -> None:
        self._procedure, self._tensors, self._routes = procedure, tensors, routes
        self._editor = Editor(procedure)
        self._by_input = {procedure.inputs[tensor.input]: tensor for tensor in tensors}
        self._fetches: dict[StateTensor, Node] = {}
        self._settled: dict[Node, Node] = {}
        self._latest: dict[Source, Node] = {}  # The state as each route has left it so far.
        self._writes = {
            write.node: (tensor, route.source, write)
            for tensor in tensors
            for route in routes[tensor.input]
            for write in route.writes or ()
        }

    def run(self) -> Procedure:
        editor, old = self._editor, self._procedure
        editor.copy_nodes(self._replacement)
        for tensor in self._tensors:
            for route in self._routes[tensor.input]:
                self._finish(tensor, route)
        replaced = [tensor for tensor in self._tensors if not self._routes[tensor.input]]
        order = {node: number for number, node in enumerate(old.nodes)}
        for tensor in sorted(replaced, key=lambda tensor: order[old.outputs[tensor.output]]):
            self._replace(tensor)

        inputs = [name for name in old.inputs if old.inputs[name] not in self._by_input]
        outputs = [name for name in old.outputs if all(name != tensor.output for tensor in self._tensors)]
        return editor.finish_procedure(inputs, {name: editor.copies[old.outputs[name]] for name in outputs})

    def _replacement(self, node: Node) -> Node | None:
        if tensor := self._by_input.get(node):
            fetch = self._fetches[tensor] = self._editor.add(ops.Fetch(tensor.local, tensor.capacity))
            return self._read(fetch, Region.whole(node.rank), node)
        if node not in self._writes:
            return None

        tensor, source, write = self._writes[node]
        state = self._latest.get(source) or self._fetches[tensor]
        if isinstance(node.op, ops.Scatter):
            state = self._scattered(state, node, node.op, write.region)
        for part, region in write.parts:
            state = self._written(state, self._editor.copies[part], region)
        self._latest[source] = state
        return self._read(state, write.region, node)

    def _read(self, state: Node, region: Region, node: Node) -> Node:
        """It widens before the view, so that later views join this one, and mixed precision can drop the copy."""
        return self._editor.view(
            self._editor.cast(state, node.dtype), node.shape, lambda *_: region.indices(node.shape)
        )

    def _written(self, state: Node, value: Node, region: Region) -> Node:
        return self._editor.add(ops.Update.block(region.corner), state, region.laid_out(self._editor, value))

    def _scattered(self, state: Node, node: Node, op: ops.Scatter, region: Region) -> Node:
        b = self._editor
        updates, *indices = (b.copies[operand] for operand in node.inputs[1:])
        by_axis = dict(zip((axis for axis, followed in enumerate(op.axes) if followed is None), indices, strict=True))

        def from_start(axis: int) -> Node:
            """A negative index counts from the tensor's own end, and not from that of its room."""
            if isinstance(node.shape[axis], int):
                return by_axis[axis]
            return b.map(
                lambda at: sc.where(at < 0, at + sc.index_value(node.shape[axis], at.dtype), at), by_axis[axis]
            )

        unused = (axis for axis in range(node.rank) if axis not in region.axes)  # Those of size 1.
        order = [next(unused) if axis is None else axis for axis in region.axes]
        update = ops.Update(tuple(op.axes[axis] for axis in order), region.corner)
        return b.add(update, state, updates, *(from_start(axis) for axis in order if axis in by_axis))

    def _finish(self, tensor: StateTensor, route: _Route) -> None:
        with self._editor.in_place_of(route.source):
            state = self._latest.get(route.source)
            if route.writes is None:
                value = self._editor.copies[route.source.value]
                state = self._written(self._fetches[tensor], value, Region.whole(value.rank))
            if state:
                self._editor.emit(Assign(tensor.local, state))

    def _replace(self, tensor: StateTensor) -> None:
        """It is written once nothing reads the old value, and until then the new one waits in the arena.

        If each element follows from its own old value, as an optimiser's do, only the formula's other operands wait.
        """
        b, old, new = self._editor, self._procedure.inputs[tensor.input], self._procedure.outputs[tensor.output]
        is_formula = isinstance(new.op, ops.Elementwise) and old in new.inputs and old.type == new.type
        b.origins = new.origins
        if is_formula and old.type.is_static and tensor.local.dtype is old.dtype:
            operands = (b.copies[x] if x is old else self._at_the_end(x) for x in new.inputs)
            value = b.add(new.op, *operands, dtype=new.dtype)
            state = self._settled[new] = self._written(self._fetches[tensor], value, Region.whole(new.rank))
        else:
            state = self._written(self._fetches[tensor], self._at_the_end(new), Region.whole(new.rank))
        b.emit(Assign(tensor.local, state, is_last=True))

    def _at_the_end(self, node: Node) -> Node:
        """Its value, where overwriting the state cannot change it."""
        if node not in self._settled:
            value = self._editor.copies[node]
            waiting = ops.Local(value.dtype, ix.upper(value.type.elements))
            self._editor.emit(Assign(waiting, value))
            self._settled[node] = self._editor.add(ops.Fetch(waiting, value.shape), value)
        return self._settled[node]
