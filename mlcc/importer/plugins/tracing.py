"""Turns a composite into an ONNX function, by running it on stand-ins. The importer and `verify` both use that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlcc import plugin
from mlcc.importer.plugins.loading import Definition
from mlcc.importer.registry import schema_of


def _binary(op_type: str, *, reflected: bool = False) -> Callable[[Value, Any], Any]:
    return lambda own, other: own.tracer.emit(op_type, *((other, own) if reflected else (own, other)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, by its name in the function."""

    tracer: Tracer
    name: str

    __array_ufunc__ = None  # NumPy then leaves `array * value` to this class.
    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", reflected=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", reflected=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")

    def __neg__(self) -> Any:
        return self.tracer.emit("Neg", self)

    def __invert__(self) -> Any:
        return self.tracer.emit("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while compiling: choose with op.Where")


class Tracer:
    """What a composite knows as `op`."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if schema_of("", op_type, self.opset) is None:
            raise AttributeError(f"ONNX has no operator {op_type} in opset {self.opset}")
        return partial(self.emit, op_type)

    def emit(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Adds a node. A number, list or array among the inputs takes the type of the tensors that must share it."""
        schema = schema_of("", op_type, self.opset)
        formals = [x.type_str for x in schema.inputs] if schema else []
        types = [formals[min(position, len(formals) - 1)] for position in range(len(inputs))]
        examples = {kind: x for kind, x in zip(types, inputs, strict=True) if isinstance(x, Value)}
        if op_type == "Pow":
            examples = dict.fromkeys(types, next(iter(examples.values())))
        names = [self._name(x, examples.get(kind)) for kind, x in zip(types, inputs, strict=True)]

        results = [Value(self, f"value{len(self.nodes)}_{position}") for position in range(outputs)]
        settings = {name: _attribute(value) for name, value in attributes.items()}
        self.nodes.append(helper.make_node(op_type, names, [result.name for result in results], **settings))
        return results[0] if outputs == 1 else results

    def _name(self, operand: Any, example: Value | None) -> str:
        if operand is None or isinstance(operand, Value):
            return "" if operand is None else operand.name
        array = np.asarray(operand)
        is_untyped = example is None and array.dtype == np.float64 and not isinstance(operand, np.ndarray)
        constant = self.emit("Constant", value=array.astype(np.float32) if is_untyped else array)
        return str((constant if example is None else self.emit("CastLike", constant, example)).name)


def _attribute(value: Any) -> Any:
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def plain_attributes(attributes: Iterable[tuple[str, onnx.AttributeProto]]) -> dict[str, Any]:
    """As a plugin gets them: numbers, text and arrays, and tuples of those."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {name: plain(helper.get_attribute_value(attribute)) for name, attribute in attributes}


def trace(
    definition: Definition, composite: plugin.Composite, given: Sequence[bool], attributes: Mapping[str, Any]
) -> onnx.FunctionProto:
    """`given` says which of the node's inputs are there. The composite gets None for the others."""
    tracer, names = Tracer(composite.opset), [f"input{position}" for position in range(len(given))]

    def run() -> list[str]:
        inputs = (Value(tracer, name) if is_given else None for name, is_given in zip(names, given, strict=True))
        returned = composite.function(tracer, *inputs, **attributes)
        results = returned if isinstance(returned, list | tuple) else [returned]
        if not all(isinstance(result, Value) for result in results):
            raise TypeError(f"it returns {returned!r}, where tensors are needed")
        return [tracer.emit("Identity", result).name for result in results]

    outputs = definition.call("definition", run)
    opsets = [helper.make_opsetid("", composite.opset)]
    return helper.make_function(composite.domain, composite.name, names, outputs, tracer.nodes, opsets)
