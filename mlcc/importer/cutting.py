"""Cuts a model down to the part that lies between the tensors of `--from` and those of `--to`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import helper

from mlcc.errors import InputError


def cut_model(
    model: onnx.ModelProto,
    from_tensors: Sequence[str],
    to_tensors: Sequence[str],
    types: Mapping[str, onnx.ValueInfoProto] | None = None,
) -> onnx.ModelProto:
    """A copy with only what its outputs need, or the model itself if nothing is named. External data is not opened.

    The inputs are `from_tensors`, declared as in `types` or else as in the file, and then those of the file that are
    still read. The outputs are `to_tensors`, or else the file's.
    """
    graph = model.graph
    if not from_tensors and not to_tensors:
        return model
    defined = set(defined_in(graph))
    _check_names(graph, defined, "--from", from_tensors)
    _check_names(graph, defined, "--to", to_tensors)

    outputs = to_tensors or [info.name for info in graph.output]
    positions, needed = _needed_by(graph, outputs, set(from_tensors))
    for name in from_tensors:
        if name not in needed:
            raise InputError(
                f"--from names {name!r}, which no output needs",
                found=f"the outputs are {list(outputs)}",
                hint="leave it out, or name a tensor that follows from it with --to",
            )

    part = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        functions=model.functions,
    )
    part.graph.name = graph.name
    for position in positions:
        _copy_node(graph.node[position], position, part.graph, from_tensors)

    kept = needed - set(from_tensors)
    part.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in kept)
    part.graph.sparse_initializer.extend(sparse for sparse in graph.sparse_initializer if sparse.values.name in kept)
    part.graph.value_info.extend(info for info in graph.value_info if info.name in kept and info.name not in outputs)

    declared = {**declarations(graph), **(types or {})}
    inputs = [*from_tensors, *(info.name for info in graph.input if info.name in kept)]
    for ports, names in ((part.graph.input, inputs), (part.graph.output, outputs)):
        ports.extend(declared.get(name, helper.make_empty_tensor_value_info(name)) for name in names)
    return part


def declarations(graph: onnx.GraphProto) -> dict[str, onnx.ValueInfoProto]:
    """What the graph states about the types of its tensors."""
    stored = [(tensor.name, tensor.data_type, tensor.dims) for tensor in graph.initializer]
    stored += [(sparse.values.name, sparse.values.data_type, sparse.dims) for sparse in graph.sparse_initializer]
    weights = (helper.make_tensor_value_info(name, code, list(shape)) for name, code, shape in stored)
    return {info.name: info for info in (*graph.value_info, *graph.output, *weights, *graph.input)}


def _needed_by(graph: onnx.GraphProto, outputs: Iterable[str], given: set[str]) -> tuple[list[int], set[str]]:
    """The positions of the nodes that compute the outputs from what is given, and the tensors on the way."""
    producers = {name: position for position, node in enumerate(graph.node) for name in node.output if name}
    positions: set[int] = set()
    needed: set[str] = set()
    pending = list(outputs)
    while pending:
        needed.add(name := pending.pop())
        if name not in given and name in producers and producers[name] not in positions:
            positions.add(producers[name])
            pending += _read_by(graph.node[producers[name]])
    return sorted(positions), needed


def _copy_node(node: onnx.NodeProto, position: int, graph: onnx.GraphProto, from_tensors: Sequence[str]) -> None:
    graph.node.append(node)
    copy = graph.node[-1]
    if not node.name:  # It keeps the name that it gets in the whole file.
        copy.name = f"{node.op_type}_{position}"
    for place, name in enumerate(node.output):
        if name in from_tensors:  # The node stays for the sake of another output.
            copy.output[place] = f"{name}.unused"


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def defined_in(graph: onnx.GraphProto) -> Iterator[str]:
    """The names of its tensors, without those of its subgraphs."""
    yield from (info.name for info in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)


def _read_by(node: onnx.NodeProto) -> set[str]:
    """Its operands, and what its subgraphs take from around them, even for nodes that they do not need."""
    names = set(filter(None, node.input))
    for subgraph in _subgraphs(node):
        inner = {info.name for info in subgraph.output}.union(*map(_read_by, subgraph.node))
        names |= inner.difference(defined_in(subgraph))
    return names


def _defines_inside(node: onnx.NodeProto, name: str) -> bool:
    return any(
        name in defined_in(subgraph) or any(_defines_inside(inner, name) for inner in subgraph.node)
        for subgraph in _subgraphs(node)
    )


def _check_names(graph: onnx.GraphProto, defined: set[str], flag: str, names: Iterable[str]) -> None:
    for name in names:
        if name in defined:
            continue
        for node in graph.node:
            results = " ".join(f"{flag} {result!r}" for result in node.output if result)
            if _defines_inside(node, name):
                message = f"{flag} names {name!r}, which is inside a subgraph of {node.op_type} {node.name!r}"
                raise InputError(message, needed="a tensor of the main graph", hint=results)
            if name and name == node.name:
                raise InputError(f"{flag} names {name!r}, which is a node", needed="a tensor", hint=results)
        near = difflib.get_close_matches(name, sorted(map(str, defined)))
        raise InputError(
            f"{flag} names {name!r}, which is not a tensor of the model",
            needed="the name of an input, an initializer or a node's output",
            hint=" or ".join(f"{flag} {other!r}" for other in near),
        )
