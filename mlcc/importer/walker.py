"""Lowers graphs step by step, inlining the functions and subgraphs that they use."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, helper

from mlcc import plugin
from mlcc.errors import MlccError, ModelError, ShapeError
from mlcc.importer.checks import check_node
from mlcc.importer.limits import check_nesting, check_node_count
from mlcc.importer.lowering import Lowering, Packed, Site, Value
from mlcc.importer.plugins.kernels import custom_op
from mlcc.importer.plugins.tracing import plain_attributes, trace
from mlcc.importer.program import Function, ParsedModel
from mlcc.importer.registry import Operator, has_body, operators, schema_of
from mlcc.importer.structure import Body, ParsedNode, Stored
from mlcc.importer.tensors import NARROW_TYPES, TensorReader, code_of, type_name
from mlcc.ir import Node
from mlcc.options import Options

Attributes = Mapping[str, AttributeProto]
# What Python raises when a lowering unpacks or indexes operands that have the wrong rank or length.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
# A single number among their later operands is never learned, though some exporters store it as they do weights.
_TAKE_SETTINGS = frozenset({"Clip", "Pad", "Pow", "Where"})


def in_context(error: MlccError, context: str) -> MlccError:
    """The error, with the place where it happened before its message."""
    placed = copy.copy(error)
    placed.message = f"{context}: {error.message}"
    placed.args = (placed.message,)
    return placed


@dataclass(frozen=True)
class Scope:
    """What names mean inside one graph, subgraph or call."""

    opsets: Mapping[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: Attributes = field(default_factory=dict)  # Of the call that is being inlined.
    prefix: str = ""  # Of the names of nodes.
    credit: str | None = None  # The node that stands for all those in a body that is not the file's own.
    depth: int = 0


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, which lowers itself each time it is called."""

    walker: Walker
    body: Body
    scope: Scope

    def __call__(self, *inputs: Value) -> list[Value]:
        b = self.walker.builder
        outer = b.origins, b.site, b.opset, b.wanted
        if len(inputs) != len(self.body.inputs):
            raise ModelError(f"a subgraph has {len(self.body.inputs)} inputs where {len(inputs)} are needed")
        given: dict[str, Value | None] = dict(zip(self.body.inputs, inputs, strict=True))
        try:
            results = self.walker.run(self.body, replace(self.scope, values=self.scope.values.new_child(given)))
        finally:
            b.origins, b.site, b.opset, b.wanted = outer
        return [result for result in results if result is not None]

    def check_copies(self, copies: int) -> None:
        """Refuses to unroll the subgraph past the limits."""
        check_node_count(copies * max(self.walker.program.node_count(self.body), 1))


class Walker:
    def __init__(self, program: ParsedModel, reader: TensorReader, options: Options) -> None:
        self.program, self.reader = program, reader
        self.builder = Lowering(options)
        self._initializers: dict[tuple[Body, str], Node] = {}
        self._lowered = 0

    def run(self, body: Body, scope: Scope) -> list[Value | None]:
        """The body's outputs. Its inputs are in the scope already."""
        check_nesting(scope.depth)
        settings = {name for step in body.steps if step.op_type in _TAKE_SETTINGS for name in step.inputs[1:]}
        for name, tensor in body.initializers.items():
            if name not in scope.values.maps[0]:
                if (body, name) not in self._initializers:
                    self.builder.origins = ()
                    self._initializers[body, name] = self._constant(tensor, is_weight=name not in settings)
                scope.values[name] = self._initializers[body, name]
        for step in body.steps:
            self._lowered += scope.credit is None
            check_node_count(self._lowered)
            inputs = [scope.values[name] if name else None for name in step.inputs]
            try:
                results = self._lower(step, list(inputs), scope)
            except MlccError as error:
                raise _at_node(error, step, inputs, scope) from error
            scope.values.update(zip(step.outputs, results, strict=False))
        return [scope.values.get(name) for name in body.outputs]

    def _constant(self, tensor: Stored, *, is_weight: bool = False) -> Node:
        array = self.reader.read(tensor)
        node = self.builder.weight(array) if is_weight else self.builder.constant(array)
        if isinstance(tensor, onnx.TensorProto) and (name := type_name(tensor.data_type)) in NARROW_TYPES:
            self.builder.narrow[node] = name
        return node

    def _lower(self, step: ParsedNode, inputs: list[Value | None], scope: Scope) -> Sequence[Value | None]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = _resolved_attributes(step, scope)
        inner = replace(scope, prefix=f"{scope.prefix}{step.name}/", depth=scope.depth + 1)
        origin, opset = scope.credit or scope.prefix + step.name, scope.opsets.get(step.domain, 1)
        if scope.credit is None:
            tensors = tuple(filter(None, (*step.outputs, *step.inputs))) or (step.name,)
            self.builder.site = Site(f"{step.title} {origin!r}", tensors)

        if function := self.program.function_for(step):
            results = self._call(function, inputs, attributes, inner)
        else:
            check_node(step, opset, inputs, attributes)
            if operator := operators().get((step.domain, step.op_type)):
                b = self.builder
                b.origins, b.opset, b.wanted = (origin,), opset, tuple(map(bool, step.outputs))
                decoded = {name: self._decode(attribute, step, inner) for name, attribute in attributes.items()}
                results = self._apply(operator, inputs, decoded)
            elif not has_body(schema_of(step.domain, step.op_type, opset)):
                results = self._lower_custom(step, inputs, attributes, replace(inner, credit=origin))
            else:
                function = _standard_body(step, inputs, attributes, scope.opsets)
                results = self._call(function, inputs, attributes, replace(inner, credit=origin))
        for position, name in enumerate(step.outputs):
            if name and (position >= len(results) or results[position] is None):
                raise ModelError(f"output {position} ({name!r}) is not supported")
        return results

    def _lower_custom(
        self, step: ParsedNode, inputs: Sequence[Value | None], attributes: Attributes, scope: Scope
    ) -> list[Value | None]:
        if (definition := self.program.plugins.find(step.domain, step.op_type)) is None:
            raise ModelError(f"{step.title} is not supported")
        operator, settings = definition.operator, plain_attributes(attributes.items())
        if isinstance(operator, plugin.Composite):
            function = Function.parse(trace(definition, operator, [x is not None for x in inputs], settings), {})
            try:
                return self._call(function, inputs, {}, scope)
            except ModelError as error:
                raise in_context(error, f"in its definition by the plugin {definition.source}") from error

        if len(tensors := [x for x in inputs if isinstance(x, Node)]) < len(inputs):
            raise ModelError("a plugin's kernel takes only tensors, and none may be left out")
        self.program.plugins.files |= {Path(path): None for path in (operator.cuda, operator.cpp) if path}
        self.builder.origins = (scope.credit or step.name,)
        return [self.builder.add(custom_op(definition, operator, [x.type for x in tensors], settings), *tensors)]

    def _call(
        self, function: Function, inputs: Sequence[Value | None], attributes: Attributes, scope: Scope
    ) -> list[Value | None]:
        names = function.body.inputs
        if len(inputs) > len(names):
            raise ModelError(f"the function has {len(names)} inputs and is given {len(inputs)}")
        values = ChainMap({**dict.fromkeys(names), **dict(zip(names, inputs, strict=False))})
        attributes = {**function.defaults, **attributes}
        return self.run(function.body, replace(scope, opsets=function.opsets, values=values, attributes=attributes))

    def _apply(
        self, operator: Operator, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> list[Value | None]:
        b = self.builder
        for operand in inputs:
            if isinstance(operand, tuple | Packed) and not operator.takes_sequences:
                raise ModelError("an input is a sequence where a tensor is needed")
            if operand in b.narrow and not operator.takes_narrow_types:
                raise ModelError(f"the element type {b.narrow[operand]} is supported only for dequantising")
        for name in attributes:
            if name not in operator.attributes:
                raise ModelError(f"the attribute {name!r} is not supported")
        try:
            results = operator.lower(b, *inputs, **attributes)
        except MlccError:
            raise
        except _MALFORMED as error:
            raise ShapeError(f"the operands and attributes do not fit the operator ({error})") from error
        listed = results if isinstance(results, list) else [results]
        return [b.settle(result) if isinstance(result, Node) else result for result in listed]

    def _decode(self, attribute: AttributeProto, step: ParsedNode, scope: Scope) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._constant(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._constant(attribute.sparse_tensor)
            case AttributeProto.GRAPH if attribute.name in step.bodies:
                return Subgraph(self, step.bodies[attribute.name], scope)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                if not attribute.ref_attr_name:
                    return helper.get_attribute_value(attribute)
        raise ModelError(f"the attribute {attribute.name!r} is of a kind that is not supported")


def _resolved_attributes(step: ParsedNode, scope: Scope) -> dict[str, AttributeProto]:
    """The step's attributes, with references replaced by those of the call, or dropped if it has none."""
    resolved = {}
    for attribute in step.proto.attribute:
        value = scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if value is not None:
            resolved[attribute.name] = value
    return resolved


def _standard_body(
    step: ParsedNode, inputs: Sequence[Value | None], attributes: Attributes, opsets: Mapping[str, int]
) -> Function:
    """The function by which ONNX defines the step's operator."""
    opset = opsets.get(step.domain, 1)
    schema: Any = schema_of(step.domain, step.op_type, opset)
    defaults = {name: formal.default_value for name, formal in schema.attributes.items() if formal.default_value.type}
    names = [name if value is not None else "" for name, value in zip(step.inputs, inputs, strict=False)]
    node = helper.make_node(step.op_type, names, step.outputs)
    for name, attribute in {**defaults, **attributes}.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    types = [
        helper.make_tensor_type_proto(
            code_of(operand.dtype), [dim if isinstance(dim, int) else str(dim) for dim in operand.shape]
        )
        if isinstance(operand, Node)
        else onnx.TypeProto()
        for operand in inputs
    ]
    try:
        if schema.has_context_dependent_function:
            version = _nearest(schema.context_dependent_function_opset_versions, opset)
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [type_proto.SerializeToString() for type_proto in types]
            )
        else:
            text = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, opset))
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"ONNX rejects these operands and attributes ({error})") from error
    proto = onnx.FunctionProto.FromString(text)
    if not proto.node:
        raise ModelError("ONNX does not define the operator for these operands and attributes")
    for position in range(len(proto.output)):  # A body does not define the outputs that the node leaves out.
        if position >= len(step.outputs) or not step.outputs[position]:
            proto.output[position] = ""
    return replace(Function.parse(proto, opsets), defaults=defaults)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _at_node(error: MlccError, step: ParsedNode, inputs: Sequence[Value | None], scope: Scope) -> MlccError:
    if scope.credit:  # The node is not in the user's file.
        return error
    placed = in_context(error, f"{step.title} {step.name!r}")
    if isinstance(error, ShapeError):
        types = [operand.type for operand in inputs if isinstance(operand, Node)]
        placed.found = placed.found or ", ".join(map(str, types[:8]))
        if not placed.hint and not all(tensor.is_static for tensor in types):
            placed.hint = (
                "no sizes within the ranges of --dim fit here; widen a range, or check which axis has which name"
            )
    return placed
