"""The answers for a model with a plugin's operators, which onnxruntime does not have.

onnxruntime runs the stretches between them, and each composite's definition. A kernel's own reference does the rest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import onnx
from onnx import helper, inliner

from mlcc import plugin
from mlcc.errors import InputError, ModelError
from mlcc.importer.model import opened
from mlcc.importer.plugins.kernels import CheckedRules
from mlcc.importer.plugins.loading import Definition, Plugins
from mlcc.importer.plugins.tracing import plain_attributes, trace
from mlcc.importer.program import ParsedModel
from mlcc.importer.registry import MICROSOFT, ML
from mlcc.importer.structure import ParsedNode
from mlcc.importer.tensors import TensorReader
from mlcc.ir import Array
from mlcc.verify.reference import Reference

_IR_VERSION = 10


def open_reference(path: Path, part: onnx.ModelProto | None, named: Sequence[Path]) -> Reference:
    """For the file, or that cut of it."""
    plugins = Plugins(named)
    try:
        return Reference(path, part.SerializeToString() if part else None)
    except ModelError:
        with opened(part or path) as (model, _):
            steps = ParsedModel(model, plugins).steps()
            foreign = [(step, is_supported) for step, is_supported in steps if step.domain not in (ML, MICROSOFT)]
        if missing := [step for step, is_supported in foreign if not is_supported]:
            message = f"onnxruntime cannot load {path}, since it has no operator {missing[0].title}"
            raise InputError(message, hint="name its --plugin here too") from None
        if not any(plugins.find(step.domain, step.op_type) for step, _ in foreign):
            raise
    return PluggedReference(path, model, plugins)


class PluggedReference(Reference):
    def __init__(self, path: Path, model: onnx.ModelProto, plugins: Plugins) -> None:
        self._path, self._plugins = path, plugins
        self._model = inliner.inline_local_functions(model) if model.functions else model
        program = ParsedModel(self._model, plugins)
        self._main = program.main
        for step, _ in program.steps():
            if self._definition(step) and step not in self._main.steps:
                raise ModelError(f"{step.title} {step.name!r} is inside a branch or a loop, where verify cannot run it")

        self.inputs = [name for name in self._main.inputs if name not in self._main.initializers]
        self.outputs = list(dict.fromkeys(self._main.outputs))

    def optimised(self) -> Reference:
        return self

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        reader = TensorReader(self._path)
        values = dict(feeds)

        def value(name: str) -> Array:
            return values[name] if name in values else reader.read(self._main.initializers[name])

        for definition, group in groupby(self._main.steps, self._definition):
            steps = list(group)
            if definition is None:
                values |= self._run_stretch(steps, values)
                continue
            for step in steps:
                inputs = [value(name) if name else None for name in step.inputs]
                values |= zip(step.outputs, self._run_custom(definition, step, inputs), strict=False)
        return {name: value(name) for name in self.outputs}

    def _definition(self, step: ParsedNode) -> Definition | None:
        return self._plugins.find(step.domain, step.op_type)

    def _run_stretch(self, steps: Sequence[ParsedNode], values: Mapping[str, Array]) -> dict[str, Array]:
        reads = dict.fromkeys(name for step in steps for name in step.reads)
        later = {*self.outputs, *(name for step in self._main.steps if step not in steps for name in step.reads)}
        outputs = [name for step in steps for name in step.outputs if name in later]
        stored = [x for name, x in self._main.initializers.items() if name in reads and name not in values]
        feeds = {name: values[name] for name in reads if name in values}
        return self._run_nodes([step.proto for step in steps], self._model.opset_import, stored, feeds, outputs)

    def _run_custom(self, definition: Definition, step: ParsedNode, inputs: list[Array | None]) -> list[Array]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = plain_attributes((attribute.name, attribute) for attribute in step.proto.attribute)
        if isinstance(definition.operator, plugin.Kernel):
            rules = CheckedRules(definition, definition.operator, attributes)
            return [rules.reference([x for x in inputs if x is not None])]

        function = trace(definition, definition.operator, [x is not None for x in inputs], attributes)
        feeds = {name: x for name, x in zip(function.input, inputs, strict=True) if x is not None}
        return list(self._run_nodes(function.node, function.opset_import, (), feeds, function.output).values())

    def _run_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        opsets: Sequence[onnx.OperatorSetIdProto],
        stored: Sequence[onnx.TensorProto | onnx.SparseTensorProto],
        feeds: Mapping[str, Array],
        outputs: Sequence[str],
    ) -> dict[str, Array]:
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
        graph = helper.make_graph(
            nodes,
            "stretch",
            [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [tensor for tensor in stored if isinstance(tensor, onnx.TensorProto)],
            sparse_initializer=[tensor for tensor in stored if isinstance(tensor, onnx.SparseTensorProto)],
        )
        model = helper.make_model(graph, opset_imports=opsets, ir_version=max(self._model.ir_version, _IR_VERSION))
        return Reference(self._path, model.SerializeToString(), logs=False).run(feeds)
