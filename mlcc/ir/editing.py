"""Changes a procedure's nodes and adds to its steps, for the few passes that come before it is cut into blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mlcc.ir import ops
from mlcc.ir.builder import Builder
from mlcc.ir.control import Assign, Branch, Procedure, Statement, Step, Steps, expand, walk
from mlcc.ir.graph import Node
from mlcc.ir.types import DType


@dataclass(frozen=True, eq=False)
class Source:
    """Where an output gets a value: at the end of the procedure, or by an `assign` in the `body` of a branch."""

    value: Node
    assign: Assign | None = None
    body: Steps[Statement] = ()


def sources_of(procedure: Procedure, output: Node) -> list[Source]:
    """One for each side, if the output is the result of a branch and serves for nothing else."""
    if isinstance(output.op, ops.Fetch) and not procedure.users[output]:
        local = output.op.local
        for branch in (step for step in procedure.steps if isinstance(step, Branch)):
            sides = [
                Source(step.value, step, tuple(walk(body)))
                for body in (branch.taken, branch.otherwise)
                for step in body
                if isinstance(step, Assign) and step.local is local
            ]
            if len(sides) == 2 and list(procedure.outputs.values()).count(output) == 1:
                return sides
    return [Source(output)]


class Editor(Builder):
    """A builder whose nodes, and the steps that it emits, go where it is told: by default, at the end."""

    def __init__(self, procedure: Procedure) -> None:
        super().__init__()
        self.copies: dict[Node, Node] = {}
        self._procedure = procedure
        self._replacements: dict[Statement, list[Statement]] = {}
        self._last: list[Statement] = []
        self._open = self._last

    def add(self, op: ops.Op, *inputs: Node, dtype: DType | None = None) -> Node:
        self.emit(node := super().add(op, *inputs, dtype=dtype))
        return node

    def emit(self, statement: Statement) -> None:
        self._open.append(statement)

    def copy_nodes(self, rule: Callable[[Node], Node | None] = lambda _: None) -> None:
        """The rule may build a node's replacement, from the `copies` of earlier ones."""
        for node in self._procedure.nodes:
            self.origins = node.origins
            with self._in_place_of(node):
                inputs = (self.copies[operand] for operand in node.inputs)
                self.copies[node] = rule(node) or self.add(node.op, *inputs, dtype=node.dtype)

    @contextmanager
    def in_place_of(self, source: Source) -> Iterator[None]:
        self.origins = source.value.origins
        with self._in_place_of(source.assign):
            yield

    @contextmanager
    def _in_place_of(self, statement: Statement | None) -> Iterator[None]:
        self._open = self._last if statement is None else self._replacements.setdefault(statement, [])
        yield
        self._open = self._last

    def finish_procedure(
        self, inputs: Iterable[str], outputs: Mapping[str, Node], first: Iterable[Step[Statement]] = ()
    ) -> Procedure:
        def change(statement: Statement) -> list[Statement]:
            if isinstance(statement, Assign) and statement not in self._replacements:
                return [replace(statement, value=self.copies[statement.value])]
            return self._replacements[statement]

        old = self._procedure
        kept = {name: self.copies[old.inputs[name]] for name in inputs}
        changed: Steps[Statement] = expand(old.steps, change)  # type: ignore[arg-type]
        steps = (*first, *changed, *self._last)
        interface = {name: old.declared[name] for name in kept}
        return replace(old, inputs=kept, outputs=outputs, nodes=tuple(self.nodes), steps=steps, interface=interface)
