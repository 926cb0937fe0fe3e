"""Chooses what to differentiate by, and gives an imported graph the outputs of `--gradient-of`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import onnx

from mlcc.autodiff import gradients
from mlcc.errors import InputError, ModelError
from mlcc.importer.structure import Body, parse_graph
from mlcc.importer.tensors import TensorReader
from mlcc.ir import Array, DType, Graph, Node, Procedure, ops
from mlcc.ir.control import as_procedure, without_dead_steps
from mlcc.ir.editing import Editor

SUFFIX = ".grad"
# The operands from which on an operator takes statistics or settings, and not weights.
_FIRST_SETTING = {
    "BatchNormalization": 3, "Clip": 1, "DequantizeLinear": 1, "Dropout": 1, "NonMaxSuppression": 2, "Pad": 1, "Pow": 1,
    "QuantizeLinear": 1, "Range": 0, "Resize": 1, "Upsample": 1,
}  # fmt: skip
_MASKING = 1e4  # No weight is as large as the numbers in an attention mask.


def choose_variables(model: onnx.ModelProto, reader: TensorReader, patterns: Sequence[str]) -> dict[str, Array | None]:
    """The inputs and initializers that the globs match, with the latter's values. With no globs, all that can learn."""
    main = parse_graph(model.graph)
    stored = {name: reader.read(tensor) for name, tensor in main.initializers.items()}
    floats = {name: array for name, array in stored.items() if DType.of(array.dtype).is_float}
    settings = _settings(main)
    trainable = {
        name: array
        for name, array in floats.items()
        if array.ndim and array.size and name not in settings and np.abs(array).max() < _MASKING
    }
    if not patterns and not trainable:
        raise InputError("the model has no weights to differentiate by", hint="name an input with --wrt")

    # A glob leaves statistics and settings alone, which only their own names select.
    candidates = {**dict.fromkeys(name for name in main.inputs if name not in stored), **trainable}
    chosen: dict[str, Array | None] = {} if patterns else dict(trainable)
    for pattern in patterns:
        exact = {pattern: (candidates | floats)[pattern]} if pattern in candidates or pattern in floats else {}
        if not (matched := exact or {name: x for name, x in candidates.items() if fnmatchcase(name, pattern)}):
            found = f"names such as {', '.join(map(repr, list(candidates)[:4]))}"
            raise InputError(f"--wrt {pattern!r} matches no input and no float initializer", found=found)
        chosen |= matched
    return chosen


def running_statistics(model: onnx.ModelProto, reader: TensorReader) -> dict[str, Array]:
    """The means and variances of batch norms that are in training mode."""
    main = parse_graph(model.graph)
    norms = (step for step in main.steps if step.title == "BatchNormalization")
    learning = (step for step in norms if any(x.name == "training_mode" and x.i for x in step.proto.attribute))
    return {
        x: reader.read(main.initializers[x]) for step in learning for x in step.inputs[3:] if x in main.initializers
    }


def _settings(body: Body) -> set[str]:
    return {name for step in body.steps for name in step.inputs[_FIRST_SETTING.get(step.title, len(step.inputs)) :]}


def with_gradients(graph: Graph, output: str, variables: Mapping[str, Array | None]) -> Graph:
    """The initializers among the variables have been imported as inputs, and become constants again."""
    if output not in graph.outputs or not graph.outputs[output].dtype.is_float:
        floats = [name for name, node in graph.outputs.items() if node.dtype.is_float]
        raise InputError(f"--gradient-of {output!r} is not a float output", needed=f"one of {floats}")
    variables = {name: array for name, array in variables.items() if graph.inputs[name].dtype.is_float}
    stored = {graph.inputs[name]: array for name, array in variables.items() if array is not None}

    b = Editor(as_procedure(graph))
    b.copy_nodes(lambda node: b.constant(stored[node]) if node in stored else None)
    result, b.origins = b.copies[graph.outputs[output]], ()
    if result.type.elements == 1:
        seed = b.full(result.shape, 1, result.dtype.arithmetic)
    else:
        seed = b.cast(b.input(_unused(output + SUFFIX, graph), result.dtype, result.shape), result.dtype.arithmetic)

    sources = {name: b.copies[graph.inputs[name]] for name in variables}
    found = checked_gradients(b, result, seed, sources, output)
    outputs = {name: b.copies[node] for name, node in graph.outputs.items()}
    outputs |= {_unused(name + SUFFIX, graph): b.cast(found[name], x.dtype) for name, x in sources.items()}
    return finished(b, (name for name, node in graph.inputs.items() if node not in stored), outputs)


def checked_gradients(b: Editor, result: Node, seed: Node, sources: Mapping[str, Node], title: str) -> dict[str, Node]:
    """Zeros where nothing flows back. If that is so for all of them, it is surely a mistake."""
    found = gradients(b, result, seed, dict.fromkeys(sources.values()))
    if not found:
        raise ModelError(
            f"{title!r} has no gradient for {', '.join(map(repr, list(sources)[:3])) or 'any float tensor'}",
            found=_obstacle(b.nodes, result, sources.values()),
        )
    return {name: found.get(x) or b.full(x.shape, 0, x.dtype.arithmetic) for name, x in sources.items()}


def _obstacle(nodes: Iterable[Node], result: Node, sources: Iterable[Node]) -> str:
    paths: dict[Node, tuple[str, ...]] = dict.fromkeys(sources, ())
    for node in nodes:
        if (before := next((paths[x] for x in node.inputs if x in paths), None)) is not None:
            paths[node] = tuple(dict.fromkeys((*before, *node.origins)))
    if result not in paths:
        return "no path between them"
    return f"the path {' -> '.join(map(repr, paths[result][-8:]))}, which rounds, compares or goes through integers"


def _unused(name: str, graph: Graph) -> str:
    if name in graph.inputs or name in graph.outputs:
        raise ModelError(f"the model already has a tensor {name!r}", hint="rename it")
    return name


def finished(b: Editor, kept: Iterable[str], outputs: Mapping[str, Node]) -> Graph:
    """With those of the old inputs, and all that the editor has added."""
    procedure = b.finish_procedure(kept, outputs)
    declared = {**procedure.interface, **{name: node.type for name, node in b.inputs.items()}}
    whole: Procedure = without_dead_steps(
        replace(procedure, inputs={**procedure.inputs, **b.inputs}, interface=declared)
    )
    is_plain = all(isinstance(step, Node) and not isinstance(step.op, ops.Fetch) for step in whole.steps)
    return Graph(whole.inputs, outputs, whole.nodes) if is_plain else whole
