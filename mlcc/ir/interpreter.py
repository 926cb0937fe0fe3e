"""Runs a graph with NumPy. It defines what a graph means; it is never what a user's model runs on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic

import numpy as np

from mlcc.errors import InputError
from mlcc.ir import index as ix
from mlcc.ir.control import (
    Assign,
    Branch,
    Check,
    Cut,
    Exchange,
    Let,
    Loop,
    Message,
    Procedure,
    Read,
    Statement,
    Step,
    Work,
)
from mlcc.ir.evaluate import Evaluator, Sizes, concrete_shape
from mlcc.ir.graph import Graph, Node
from mlcc.ir.ops import Fetch, Input, Local
from mlcc.ir.types import Array, TensorType


def evaluate_node(node: Node, inputs: Sequence[Array], sizes: Sizes | None = None) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(node.op.reference(inputs, sizes or {})).astype(node.dtype.numpy, copy=False)


def implied_sizes(declared: Mapping[str, TensorType], feeds: Mapping[str, Array]) -> dict[str, int]:
    """The run-time dimensions that the fed arrays imply."""
    sizes = {}
    for name, array in feeds.items():
        for dim, extent in zip(declared[name].shape, array.shape, strict=True):
            if isinstance(size := ix.as_atom(dim), ix.Size):
                sizes[size.name] = extent
    return sizes


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Every output, by name. Unlike a kernel, it rounds each node's result to that node's type."""
    sizes = implied_sizes(graph.declared, feeds)
    if isinstance(graph, Procedure):
        machine = StatementMachine(sizes, feeds)
        machine.run(graph.steps)
        return {name: machine.value_of(node) for name, node in graph.outputs.items()}

    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input) and node.op.label in feeds:
            values[node] = feeds[node.op.label]
        else:
            values[node] = evaluate_node(node, [values[operand] for operand in node.inputs], sizes)
        for operand in dict.fromkeys(node.inputs):
            if graph.users[operand][-1] is node and operand not in graph.results:
                del values[operand]
    return {name: values[node] for name, node in graph.outputs.items()}


class Machine(Generic[Work]):
    """Takes steps as a library's host code does after `seed(0)`, and raises `InputError` where that fails."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = dict(sizes)
        self._memory: dict[Local, Array] = {}

    def do(self, work: Work) -> None:
        raise NotImplementedError

    def exchange(self, step: Exchange) -> None:
        raise NotImplementedError  # It takes a machine for each rank.

    def run(self, steps: Iterable[Work | Step[Work]]) -> None:
        for step in steps:
            match step:
                case Read():
                    self._define(step, int(self.fetch(step.local, 0, ())))
                case Let():
                    self._define(step, int(Evaluator(self.sizes).scalar(step.value)))
                case Check():
                    self._require(self._value(step.difference) == 0, step.complaint)
                case Exchange():
                    self.exchange(step)
                case Branch():
                    self.run(step.taken if self._value(step.condition) else step.otherwise)
                case Loop():
                    self._repeat(step)
                case _:
                    self.do(step)

    def assign(self, local: Local, offset: ix.Dim, array: Array) -> None:
        self._window(local, offset, array.shape)[...] = array

    def fetch(self, local: Local, offset: ix.Dim, shape: ix.Shape) -> Array:
        return self._window(local, offset, concrete_shape(shape, self.sizes)).copy()

    def _window(self, local: Local, offset: ix.Dim, shape: tuple[int, ...]) -> Array:
        if local not in self._memory:
            self._memory[local] = np.zeros(local.elements, local.dtype.numpy)
        return self._memory[local][self._value(offset) :][: math.prod(shape)].reshape(shape)

    def _repeat(self, loop: Loop[Work]) -> None:
        self.sizes |= {carried.size.name: self._value(carried.first) for carried in loop.carried}
        while all(self._value(condition) >= 0 for condition in loop.conditions):
            self.run(loop.body)
            self.sizes |= {carried.size.name: self._value(carried.following) for carried in loop.carried}

    def _define(self, step: Read | Let, value: int) -> None:
        self.sizes[step.size.name] = value
        self._require(step.size.low <= value <= step.size.high or not step.complaint, step.complaint)

    def _require(self, condition: bool, complaint: Message) -> None:
        if not condition:
            raise InputError("".join(part if isinstance(part, str) else str(self._value(part)) for part in complaint))

    def _value(self, dim: ix.Dim) -> int:
        return ix.concrete(dim, self.sizes)


class StatementMachine(Machine[Statement]):
    def __init__(self, sizes: Sizes, feeds: Mapping[str, Array]) -> None:
        super().__init__(sizes)
        self._feeds = feeds
        self._values: dict[Node, Array] = {}

    def do(self, work: Statement) -> None:
        if isinstance(work, Cut):
            return
        if isinstance(work, Assign):
            self.assign(work.local, work.offset, self.value_of(work.value))
        elif isinstance(work.op, Fetch):
            self._values[work] = self.fetch(work.op.local, work.op.offset, work.shape)
        elif not isinstance(work.op, Input):
            self._values[work] = evaluate_node(work, [self.value_of(operand) for operand in work.inputs], self.sizes)

    def value_of(self, node: Node) -> Array:
        if isinstance(node.op, Input) and node.op.label in self._feeds:
            return self._feeds[node.op.label]
        return self._values[node] if node in self._values else evaluate_node(node, [], self.sizes)
