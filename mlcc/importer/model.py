"""Imports a whole model: its inputs, its graph and its outputs."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from mlcc.errors import InputError, MlccError, ModelError
from mlcc.importer.cut_inputs import apply_cut
from mlcc.importer.dimensions import input_types, spell_type
from mlcc.importer.files import read_model
from mlcc.importer.limits import check_port
from mlcc.importer.lowering import Value
from mlcc.importer.program import ParsedModel
from mlcc.importer.tensors import TensorReader, code_of, dtype_of
from mlcc.importer.values import DataDependentError
from mlcc.importer.walker import Scope, Walker, in_context
from mlcc.ir import Array, Graph, Node
from mlcc.options import Options

_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initializer had to be listed as an input.


@dataclass(frozen=True)
class ImportedModel:
    graph: Graph
    notices: tuple[str, ...]  # What was assumed, for the user to read.
    files: tuple[Path, ...]  # The model and its external data.


def import_model(
    source: Path | onnx.ModelProto, options: Options, *, constants: Mapping[str, Array] | None = None
) -> ImportedModel:
    """Lowers a model to the IR. The inputs named in `constants` become those values, and are inputs no more.

    If shapes depend on the values of shape-like inputs, the `DataDependentError` names those that the first node needs.
    """
    with opened(source) as (model, path):
        model, options, cut_notices = apply_cut(model, options, lambda other: import_model(source, other).graph)
        program, reader = ParsedModel(model), TensorReader(path)
        program.check()
        frozen: dict[str, None] = {}
        while True:  # Optional inputs that shapes turn out to depend on are constants in the next round.
            walker = Walker(program, reader)
            values, notices = _declare_inputs(walker, model, options, constants or {}, frozen)
            results = walker.run(program.main, Scope(program.opsets, ChainMap(values)))
            if not walker.builder.values.defaults_used:
                break
            frozen.update(walker.builder.values.defaults_used)
        outputs = {
            info.name: _checked_output(info, value) for info, value in zip(model.graph.output, results, strict=True)
        }
        for name, node in (*walker.builder.inputs.items(), *outputs.items()):
            check_port(name, node.type)
    notices += [f"input {name!r} is fixed at its default, because a shape depends on it" for name in frozen]
    graph = _without_unused_nodes(walker.builder.finish(outputs))
    return ImportedModel(graph, (*cut_notices, *notices), (path, *reader.files) if path else ())


def import_for_feeds(source: Path | onnx.ModelProto, feeds: Mapping[str, Array]) -> tuple[Graph, tuple[str, ...]]:
    """The graph for these very shapes, and the shape-like inputs whose values had to become constants in it."""
    bound: dict[str, Array] = {}
    while True:
        options = Options(shapes={name: array.shape for name, array in feeds.items() if name not in bound})
        try:
            imported = import_model(source, options, constants=bound)
        except DataDependentError as error:
            if not error.inputs:
                raise
            needed = list(error.inputs)
        else:
            if not (needed := [name for name in feeds if name not in bound and name not in imported.graph.inputs]):
                return imported.graph, tuple(bound)
        bound.update((name, feeds[name]) for name in needed)


@contextmanager
def opened(source: Path | onnx.ModelProto) -> Iterator[tuple[onnx.ModelProto, Path | None]]:
    """The model and its path. Errors raised meanwhile name the file."""
    if isinstance(source, onnx.ModelProto):
        yield source, None
        return
    try:
        yield read_model(Path(source)), Path(source)
    except MlccError as error:
        raise in_context(error, str(source)) from error


def _declare_inputs(
    walker: Walker, model: onnx.ModelProto, options: Options, constants: Mapping[str, Array], frozen: Collection[str]
) -> tuple[dict[str, Value | None], list[str]]:
    b, main = walker.builder, walker.program.main
    declared = {info.name: info for info in model.graph.input}
    values: dict[str, Value | None] = {}
    for name, array in constants.items():
        if name not in declared:
            raise InputError(f"{name!r} is not an input", needed=f"one of {list(declared)}")
        dtype = dtype_of(declared[name].type.tensor_type.elem_type)
        if array.dtype != dtype.numpy:
            raise InputError(f"input {name!r} has the wrong type", found=str(array.dtype), needed=str(dtype))
        values[name] = b.constant(np.array(array), dtype)
    freeze_all = options.freeze_initializers or model.ir_version < _FIRST_IR_WITH_DEFAULTS
    fixed = {*constants, *frozen, *(main.initializers.keys() & declared.keys() if freeze_all else ())}
    inputs = [info for name, info in declared.items() if name not in fixed]
    options = replace(options, shapes={name: options.shapes[name] for name in options.shapes if name not in fixed})
    defaults = {
        info.name: walker.reader.read(main.initializers[info.name]) for info in inputs if info.name in main.initializers
    }
    types, notices = input_types(inputs, options, {name: array.shape for name, array in defaults.items()})
    for name, tensor in types.items():
        default = defaults.get(name)
        if default is not None and default.dtype != tensor.dtype.numpy:
            raise ModelError(f"the initializer of input {name!r} is {default.dtype}", needed=str(tensor.dtype))
        try:
            fits = default is not None and default.shape == tensor.shape
            values[name] = b.input(name, tensor.dtype, tensor.shape, default if fits else None)
        except ModelError as error:
            raise in_context(error, f"input {name!r}") from error
    return values, notices


def _checked_output(declared: onnx.ValueInfoProto, value: Value | None) -> Node:
    """Declared shapes are not compared: exporters and graph editors leave stale ones, which onnxruntime allows."""
    if not isinstance(value, Node):
        raise ModelError(f"output {declared.name!r} is not a dense tensor", found=spell_type(declared))
    if declared.type.tensor_type.elem_type not in (onnx.TensorProto.UNDEFINED, code_of(value.dtype)):
        message = f"output {declared.name!r} does not have its declared type"
        raise ModelError(message, found=str(value.type), needed=spell_type(declared))
    return value


def _without_unused_nodes(graph: Graph) -> Graph:
    """Drops the arithmetic on shapes, whose results are now in the nodes' types."""
    needed = {*graph.inputs.values(), *graph.outputs.values()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    return Graph(graph.inputs, graph.outputs, tuple(node for node in graph.nodes if node in needed))
