"""Cuts a procedure into blocks, so that no other pass has to know about control flow.

A node is computed as late as it can be: in the block before the first step that needs it. A block ends only when
something needs what a step defines, so reads that do not depend on each other share one stop.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from mlcc.ir import Array, Graph, Node, Procedure, ops
from mlcc.ir import index as ix
from mlcc.ir.blocks import Block, Parameter, Partition, Place
from mlcc.ir.control import (
    Assign,
    Branch,
    Check,
    Cut,
    Exchange,
    Let,
    Loop,
    Read,
    Statement,
    Step,
    Steps,
    defined_by,
    expand,
    used_by,
    walk,
    with_bodies,
)
from mlcc.passes.common.formulas import before_widening
from mlcc.passes.common.handover import Handover
from mlcc.passes.common.magnitudes import magnitudes
from mlcc.passes.common.ranges import huge_nodes
from mlcc.passes.common.sensitivity import Need, find_needs


def partition(graph: Graph) -> Partition:
    """A plain graph is one block, just as it is."""
    declared = graph.declared
    inputs = {name: Parameter(declared[name], _local_for(x), _default_of(x)) for name, x in graph.inputs.items()}
    if isinstance(graph, Procedure):
        return _Partitioner(graph, inputs).run()

    outputs = {name: Parameter(node.type, _local_for(node)) for name, node in graph.outputs.items()}
    sources, destinations = ({name: Place(port.local) for name, port in ports.items()} for ports in (inputs, outputs))
    return Partition(inputs, outputs, (Block(graph, sources, destinations),))


def _local_for(node: Node) -> ops.Local:
    return ops.Local(node.dtype, ix.upper(node.type.elements))


def _updated_local(node: Node) -> ops.Local | None:
    """An update's result lies where its data did."""
    if not isinstance(node.op, ops.Update):
        return None
    data = node.inputs[0]
    return data.op.local if isinstance(data.op, ops.Fetch) else _updated_local(data)


def _default_of(node: Node) -> Array | None:
    return node.op.default if isinstance(node.op, ops.Input) else None


@dataclass(eq=False)
class _Draft:
    """A block that is still growing: the tensors that it leaves in memory."""

    stores: list[tuple[Node, Place]] = field(default_factory=list)


@dataclass
class _Stretch:
    """The open end of a list of steps: a block, and the steps that follow it."""

    done: list[_Draft | Step[_Draft]] = field(default_factory=list)
    draft: _Draft = field(default_factory=_Draft)
    waiting: list[Step[_Draft]] = field(default_factory=list)
    unsettled: set[ix.Size | ops.Local] = field(default_factory=set)  # What the waiting steps define.

    def close(self) -> None:
        self.done += [self.draft, *self.waiting]
        self.draft, self.waiting, self.unsettled = _Draft(), [], set()


class _Partitioner:
    def __init__(self, procedure: Procedure, inputs: dict[str, Parameter]) -> None:
        self._procedure, self._inputs = procedure, inputs
        self._order = {node: number for number, node in enumerate(procedure.nodes)}
        self._assigns = [step for step in walk(procedure.steps) if isinstance(step, Assign)]
        self._repeatable = _repeatable_nodes(procedure)
        self._home: dict[Node, _Draft] = {}  # Of each node that is computed just once.
        self._places: dict[Node, Place] = {}  # Of those among them that reach memory.
        self._results = itertools.count()

        self._magnitudes, self._huge = magnitudes(procedure), huge_nodes(procedure)
        self._needs = self._find_needs()

    def run(self) -> Partition:
        procedure, stretch = self._procedure, _Stretch()
        updates = [step for step in procedure.steps if isinstance(step, Assign) and step.is_last]
        self._schedule([step for step in procedure.steps if step not in updates], stretch)

        outputs: dict[str, Parameter] = {}
        for name, node in procedure.outputs.items():
            outputs[name] = Parameter(node.type, self._output_local(node, stretch, outputs.values()))

        stretch.close()
        self._schedule(updates, stretch)
        stretch.close()

        drafts = [step for step in walk(stretch.done) if isinstance(step, _Draft)]
        for draft in reversed(drafts):  # A block adds what it reads to the stores of earlier ones.
            self._export_for(draft)
        steps = expand(tuple(stretch.done), lambda draft: [self._block(draft)] if draft.stores else [])
        draws = any(step.local is procedure.random_state for step in updates)
        random_state = procedure.random_state if draws else None
        return Partition(self._inputs, outputs, steps, random_state, procedure.state, procedure.rank)

    # ---- Which block computes what ----

    def _schedule(self, steps: Iterable[Statement | Step[Statement]], stretch: _Stretch) -> None:
        for step in steps:
            match step:
                case Assign():
                    self._require([step.value], stretch, used_by(step))
                    stretch.draft.stores.append((step.value, Place(step.local, step.offset)))
                case Cut():
                    self._require(step.nodes, stretch)
                    stretch.close()
                case Exchange():
                    stretch.waiting.append(step)
                    stretch.close()
                case Let() | Check() if stretch.unsettled.isdisjoint(used_by(step)):
                    stretch.done.append(step)
                case Read() | Let() | Check():
                    stretch.waiting.append(step)
                    stretch.unsettled.update(defined_by(step))
                case Branch() | Loop():
                    self._require(self._computed_before(step), stretch)
                    stretch.waiting.append(with_bodies(step, self._body))
                    stretch.unsettled.update(_set_within(step))

    def _body(self, steps: Steps[Statement]) -> Steps[_Draft]:
        stretch = _Stretch()
        self._schedule(steps, stretch)
        stretch.close()
        return tuple(stretch.done)

    def _require(self, roots: Iterable[Node], stretch: _Stretch, sizes: Iterable[ix.Size] = ()) -> None:
        """Has the open block compute whatever these still lack. It may have to be a new block."""
        missing = self._reach(roots, None)
        locals_read = (node.op.local for node in missing if isinstance(node.op, ops.Fetch))
        needed = {*sizes, *locals_read, *(size for node in missing for size in used_by(node))}
        if not stretch.unsettled.isdisjoint(needed):
            stretch.close()
        self._home.update((node, stretch.draft) for node in missing if node not in self._repeatable)

    def _reach(self, roots: Iterable[Node], draft: _Draft | None) -> set[Node]:
        """What the roots need, short of the nodes that a block other than `draft` computes."""
        reached: set[Node] = set()
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node not in reached and self._home.get(node, draft) is draft:
                reached.add(node)
                pending += _operands(node)
        return reached

    def _computed_before(self, step: Branch[Statement] | Loop[Statement]) -> list[Node]:
        """What the bodies use from outside, and what is the same on every trip of a loop."""
        inside = [inner for inner in _within(step) if isinstance(inner, Node | Assign)]
        own = set(inside) - _invariants(step) if isinstance(step, Loop) else set(inside)

        pending = [x for inner in inside if inner in own for x in _operands(inner) if x not in own]
        found: dict[Node, None] = {}
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = None
                pending += _operands(node) if node in self._repeatable else ()
        return [node for node in found if node not in self._repeatable]

    def _output_local(self, node: Node, stretch: _Stretch, earlier: Iterable[Parameter]) -> ops.Local:
        """A branch's result, or a tensor that an earlier block computes, goes straight to the caller's memory."""
        if isinstance(fetch := node.op, ops.Fetch) and all(output.local is not fetch.local for output in earlier):
            offsets = {fetch.offset, *(assign.offset for assign in self._assigns if assign.local is fetch.local)}
            if offsets == {0}:
                return fetch.local

        place = Place(_local_for(node))
        self._require([node], stretch)
        self._home.get(node, stretch.draft).stores.append((node, place))
        if node in self._home:
            self._places.setdefault(node, place)
        return place.local

    # ---- Each block as a graph ----

    def _nodes_of(self, draft: _Draft) -> tuple[list[Node], list[Node]]:
        """The block's own nodes in order, and those of other blocks that it reads."""
        roots = [node for node, _ in draft.stores]
        own = self._reach(roots, draft)
        foreign = {*roots, *(operand for node in own for operand in _operands(node))} - own
        return sorted(own, key=self._order.__getitem__), sorted(foreign, key=self._order.__getitem__)

    def _export_for(self, draft: _Draft) -> None:
        for node in self._nodes_of(draft)[1]:
            if node not in self._places:
                self._places[node] = Place(_updated_local(node) or _local_for(node))
                self._home[node].stores.append((node, self._places[node]))

    def _block(self, draft: _Draft) -> Block:
        own, foreign = self._nodes_of(draft)
        copies: dict[Node, Node] = {}
        inputs: dict[str, Node] = {}
        sources: dict[str, Place] = {}
        for node in (*foreign, *own):
            if node in foreign or isinstance(node.op, ops.Input | ops.Fetch):
                name = self._handover(f"%{self._order[node]}", node)
                copies[node] = inputs[name] = Node(ops.Input(name, node.type), (), node.type)
                sources[name] = self._source_of(node)
            else:
                operands = tuple(copies[operand] for operand in node.inputs)
                copies[node] = Node(node.op, operands, node.type, node.origins)

        names = [self._handover(f"result {next(self._results)}", node) for node, _ in draft.stores]
        outputs = {name: copies[node] for name, (node, _) in zip(names, draft.stores, strict=True)}
        destinations = {name: place for name, (_, place) in zip(names, draft.stores, strict=True)}
        return Block(Graph(inputs, outputs, tuple(copies.values())), sources, destinations)

    def _source_of(self, node: Node) -> Place:
        if isinstance(node.op, ops.Input):
            return Place(self._inputs[node.op.label].local)
        return Place(node.op.local, node.op.offset) if isinstance(node.op, ops.Fetch) else self._places[node]

    def _handover(self, text: str, node: Node) -> str:
        name = Handover(text)
        name.magnitude, name.need, name.is_huge = self._magnitudes[node], self._needs[node], node in self._huge
        return name

    def _find_needs(self) -> dict[Node, Need]:
        """A second round passes what the start of a trip needs back to the end of the one before."""
        needs = find_needs(self._procedure)
        of_local: dict[ops.Local, Need] = {}
        for node in self._procedure.nodes:
            if isinstance(node.op, ops.Fetch):
                of_local[node.op.local] = max(needs[node], of_local.get(node.op.local, Need.NOTHING))

        assigned = ((assign.value, of_local.get(assign.local, Need.NOTHING)) for assign in self._assigns)
        return find_needs(self._procedure, assigned)


def _operands(statement: Node | Assign) -> tuple[Node, ...]:
    if isinstance(statement, Assign):
        return (statement.value,)
    return () if isinstance(statement.op, ops.Fetch) else statement.inputs


def _within(step: Step[Statement]) -> list[Statement | Step[Statement]]:
    itself: Steps[Statement] = (step,)
    return list(walk(itself))


def _set_within(step: Step[Statement]) -> set[ix.Size | ops.Local]:
    found: set[ix.Size | ops.Local] = set()
    for inner in _within(step):
        found.update(defined_by(inner), [inner.local] if isinstance(inner, Assign) else [])
        found.update(parcel.local for parcel in (inner.parcels if isinstance(inner, Exchange) else ()))
    return found


def _repeatable_nodes(graph: Graph) -> set[Node]:
    """Those that each block makes for itself, since they cost nothing or fold: views, formulas and constants."""
    formulas: set[Node] = set()
    for node in graph.nodes:
        is_free = isinstance(node.op, ops.Generate | ops.Elementwise | ops.View) or not used_by(node)
        if is_free and not isinstance(node.op, ops.Input | ops.Fetch) and formulas.issuperset(node.inputs):
            formulas.add(node)
    return formulas | {
        node for node in graph.nodes if isinstance(node.op, ops.Stored | ops.View) or _widens_state(node)
    }


def _widens_state(node: Node) -> bool:
    source = before_widening(node)
    return source is not node and isinstance(source.op, ops.Fetch | ops.Update)


def _invariants(loop: Loop[Statement]) -> set[Node]:
    """The body's nodes that no trip changes. None moves ahead of a check that it might rely on."""
    changing = _set_within(loop)
    if any(isinstance(step, Check) and changing.isdisjoint(used_by(step)) for step in loop.body):
        return set()

    varying = {step for step in walk(loop.body) if isinstance(step, Node)}
    invariants: set[Node] = set()
    for node in (step for step in loop.body if isinstance(step, Node) and not isinstance(step.op, ops.Fetch)):
        if varying.isdisjoint(node.inputs) and changing.isdisjoint(used_by(node)):
            varying.remove(node)
            invariants.add(node)
    return invariants
