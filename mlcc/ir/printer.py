"""Graphs and expressions as stable, diffable text."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from mlcc.ir import scalar as sc
from mlcc.ir.blocks import Block, Partition, Place
from mlcc.ir.control import Assign, Branch, Check, Cut, Exchange, Let, Loop, Procedure, Read, Statement, Steps
from mlcc.ir.graph import Graph, Node
from mlcc.ir.ops import Constant, Fetch, Input, Local

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<=", "equal": "=="}


def format_scalar(root: sc.Scalar) -> str:
    """One line. A subexpression that is used twice gets a name, so the text grows as the expression does."""
    nodes = list(sc.walk(root))
    uses = Counter(operand for node in nodes for operand in node.operands)
    text: dict[sc.Scalar, str] = {}
    definitions: list[str] = []
    for node in nodes:
        text[node] = _format_one(node, [text[operand] for operand in node.operands])
        if uses[node] > 1 and node.operands:
            definitions.append(f"t{len(definitions)} = {text[node]}; ")
            text[node] = f"t{len(definitions) - 1}"
    return "".join(definitions) + text[root]


def _format_one(node: sc.Scalar, operands: list[str]) -> str:
    match node:
        case sc.Literal():
            return f"{node.value:.9g}" if node.dtype.is_float else str(node.value)
        case sc.Argument():
            return f"x{node.position}"
        case sc.IndexValue():
            return f"{node.dtype}({node.index})"
        case sc.Holds():
            return f"({_format_conditions(node.conditions)})"
        case sc.Load():
            return f"b{node.buffer}[{node.offset}{' if ' + _format_conditions(node.mask) if node.mask else ''}]"
        case sc.Reduction():
            ranges = ", ".join(
                f"{variable} < {extent}" for variable, extent in zip(node.variables, node.extents, strict=True)
            )
            return f"{node.combine}[{ranges}]({operands[0]})"
        case sc.Call() if node.name in _INFIX:
            return f"({operands[0]} {_INFIX[node.name]} {operands[1]})"
        case sc.Call():
            return f"{node.dtype if node.name == 'cast' else node.name}({', '.join(operands)})"
    raise TypeError(node)


def _format_conditions(conditions: sc.Conditions) -> str:
    return " and ".join(f"{condition} >= 0" for condition in conditions)


def format_value(value: object) -> str:
    """An attribute. Fields of a dataclass that have their default are left out."""
    if isinstance(value, sc.Scalar):
        return format_scalar(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if is_dataclass(value) and type(value).__name__ not in ("Expression", "TensorType"):
        pairs = ((field, getattr(value, field.name)) for field in fields(value) if field.repr)
        settings = (f"{field.name}: {format_value(setting)}" for field, setting in pairs if setting != field.default)
        return "{" + ", ".join(settings) + "}"
    return str(value)


def format_operator(node: Node) -> str:
    match node.op:
        case Input(label=label):
            return f"Input {json.dumps(label)}"
        case Constant(array=array):
            return f"Constant {array.ravel().tolist()}" if array.size <= 4 else "Constant"
    return f"{node.op.name} {format_value(node.op)}".removesuffix(" {}")


def format_graph(graph: Graph) -> str:
    names, place = {node: f"%{number}" for number, node in enumerate(graph.nodes)}, _PlaceNames()

    def format_statement(statement: Statement) -> list[str]:
        if isinstance(statement, Cut):
            return ["cut"]
        if isinstance(statement, Assign):
            return [f"{place(Place(statement.local, statement.offset))} = {names[statement.value]}"]
        if isinstance(fetch := statement.op, Fetch):
            return [f"{names[statement]}: {statement.type} = {place(Place(fetch.local, fetch.offset))}"]

        inputs = f" ({', '.join(names[operand] for operand in statement.inputs)})" if statement.inputs else ""
        origins = f"  # {', '.join(map(json.dumps, statement.origins))}" if statement.origins else ""
        return [f"{names[statement]}: {statement.type} = {format_operator(statement)}{inputs}{origins}"]

    lines = list(_format_steps(graph.steps if isinstance(graph, Procedure) else graph.nodes, format_statement, place))
    lines += [f"output {json.dumps(name)} = {names[node]}" for name, node in graph.outputs.items()]
    return "\n".join(lines) + "\n"


def format_partition(partition: Partition) -> str:
    """A model that is one block reads as that graph alone."""
    if len(partition.steps) == 1 and partition.blocks:
        return format_graph(partition.blocks[0].graph)

    ports = (*partition.inputs.items(), *partition.outputs.items())
    place = _PlaceNames({port.local: json.dumps(name) for name, port in ports})

    def format_block(block: Block) -> list[str]:
        sources = (f"{json.dumps(name)} from {place(source)}" for name, source in block.inputs.items())
        results = (f"{json.dumps(name)} to {place(target)}" for name, target in block.outputs.items())
        return [f"block {', '.join((*sources, *results))}:", *_indented(format_graph(block.graph).splitlines())]

    return "".join(f"{line}\n" for line in _format_steps(partition.steps, format_block, place))


class _PlaceNames(dict[Local, str]):
    """Numbers the locals that have no name, as they are met."""

    def __call__(self, place: Place) -> str:
        name = self.setdefault(place.local, f"local{len(self)}")
        return name if place.offset == 0 else f"{name}[{place.offset}:]"


def _format_steps(steps: Steps[Any], format_work: Callable[[Any], list[str]], place: _PlaceNames) -> Iterator[str]:
    for step in steps:
        match step:
            case Read(size=size):
                yield f"read {size} in {size.low}..{size.high} from {place(Place(step.local))}"
            case Let(size=size):
                yield f"let {size} in {size.low}..{size.high} = {format_scalar(step.value)}"
            case Check():
                yield f"check {step.difference} == 0"
            case Exchange():
                parcels = (f"{x.verb.value} {place(Place(x.local))} @{x.peer}" for x in step.parcels)
                yield f"{step.title}: {', '.join(parcels)}"
            case Branch():
                yield f"if {step.condition}:"
                yield from _indented(_format_steps(step.taken, format_work, place))
                yield "else:"
                yield from _indented(_format_steps(step.otherwise, format_work, place))
            case Loop():
                yield from (f"carry {size} = {first}, then {following}" for size, first, following in step.carried)
                yield f"while {_format_conditions(step.conditions)}:"
                yield from _indented(_format_steps(step.body, format_work, place))
            case _:
                yield from format_work(step)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
