"""Which function lowers which ONNX operator.

A lowering takes the builder, then the node's inputs by position (None for one that is left out), then its
attributes by name. So a parameter that is not keyword-only serves an operand that was an attribute in older opsets.
It returns the node's output, or a list of them.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import onnx

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    lower: Callable[..., Any]
    takes_sequences: bool
    takes_narrow_types: bool
    attributes: frozenset[str]


_OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(
    *op_types: str,
    domain: str = "",
    like: Callable[..., Any] | None = None,
    sequences: bool = False,
    narrow: bool = False,
) -> Callable[[Function], Function]:
    """Registers a lowering, which also accepts the attributes of the function that it is `like`.

    `sequences` and `narrow` admit operands that are sequences, or that the file holds in a narrow type.
    """

    def register(lower: Function) -> Function:
        signatures = (inspect.signature(function) for function in (lower, like or lower))
        attributes = frozenset(name for signature in signatures for name in signature.parameters)
        for op_type in op_types:
            _OPERATORS[domain, op_type] = Operator(lower, sequences, narrow, attributes)
        return lower

    return register


@cache
def operators() -> dict[tuple[str, str], Operator]:
    """Every lowering, by domain and type."""
    importlib.import_module("mlcc.importer.operators")
    return _OPERATORS


@cache
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """ONNX's definition of a standard operator."""
    if domain not in ("", ML):
        return None
    try:
        return onnx.defs.get_schema(op_type, min(opset, onnx.defs.onnx_opset_version()), domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    """Whether ONNX defines the operator in terms of others."""
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def supported_operators() -> tuple[str, ...]:
    """The operators that can be imported, sorted. Those outside the standard domain are prefixed with theirs."""
    newest = onnx.defs.onnx_opset_version()
    names = {f"{domain}.{op_type}" if domain else op_type for domain, op_type in operators()}
    schemas = onnx.defs.get_all_schemas()
    names.update(schema.name for schema in schemas if has_body(schema_of(schema.domain, schema.name, newest)))
    return tuple(sorted(names))
