"""Checks a node against ONNX's definition of its operator, so that lowerings can trust what they are given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import onnx
from onnx.defs import OpSchema

from mlcc.errors import ModelError, ShapeError
from mlcc.importer.lowering import Value
from mlcc.importer.registry import schema_of
from mlcc.importer.structure import ParsedNode
from mlcc.ir import DType, Node


@dataclass(frozen=True)
class _Operand:
    name: str
    optional: bool
    kinds: frozenset[str]  # Of float, integer and bool. Which widths an opset lists makes no difference here.


@dataclass(frozen=True)
class _Definition:
    operands: tuple[_Operand, ...]
    fewest: int
    most: int
    attribute_types: Mapping[str, int]
    required_attributes: tuple[str, ...]


def check_node(
    step: ParsedNode, opset: int, inputs: Sequence[Value | None], attributes: Mapping[str, onnx.AttributeProto]
) -> None:
    """Raises `ModelError` for operands or attributes that are missing or of the wrong kind."""
    if (definition := _definition(step.domain, step.op_type, opset)) is None:
        return
    inputs = [*inputs, *[None] * (min(definition.fewest, len(step.inputs)) - len(inputs))]  # Those named "".
    if not definition.fewest <= len(inputs) <= definition.most:
        needed = f"at least {definition.fewest}" if len(inputs) < definition.fewest else f"at most {definition.most}"
        raise ModelError("the number of inputs is wrong", found=str(len(inputs)), needed=f"{needed} in opset {opset}")
    for position, value in enumerate(inputs):
        operand = definition.operands[min(position, len(definition.operands) - 1)]
        if value is None and not operand.optional:
            raise ModelError(f"the input {operand.name!r} is missing")
        if isinstance(value, Node) and _kind(value.dtype) not in operand.kinds:
            needed = " or ".join(sorted(operand.kinds)) or "a sequence"
            raise ShapeError(f"the input {operand.name!r} has the wrong type", found=str(value.type), needed=needed)
    for name in definition.required_attributes:
        if name not in attributes:
            raise ModelError(f"the attribute {name!r} is missing")
    for name, attribute in attributes.items():
        if attribute.type != (expected := definition.attribute_types.get(name, attribute.type)):
            needed = onnx.AttributeProto.AttributeType.Name(expected).lower()
            raise ModelError(f"the attribute {name!r} has the wrong type", needed=needed)


def _kind(dtype: DType) -> str:
    return "float" if dtype.is_float else "integer" if dtype.is_integer else "bool"


@cache
def _definition(domain: str, op_type: str, opset: int) -> _Definition | None:
    if (schema := schema_of(domain, op_type, opset)) is None:
        return None
    words = {"float": "float", "double": "float", "int": "integer", "bool": "bool"}
    operands = tuple(
        _Operand(
            formal.name,
            formal.option == OpSchema.FormalParameterOption.Optional,
            frozenset(kind for word, kind in words.items() if any(word in allowed for allowed in formal.types)),
        )
        for formal in schema.inputs
    )
    types = {name: int(attribute.type) for name, attribute in schema.attributes.items()}  # type: ignore[call-overload]
    required = tuple(sorted(name for name, attribute in schema.attributes.items() if attribute.required))
    return _Definition(operands, schema.min_input, schema.max_input, types, required)
