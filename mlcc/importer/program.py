"""A model's graph and functions, parsed, and a survey of their nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from mlcc.errors import ModelError
from mlcc.importer.limits import OLDEST_OPSET, check_nesting, check_node_count
from mlcc.importer.non_numeric import check_numeric
from mlcc.importer.plugins.loading import Plugins
from mlcc.importer.registry import has_body, operators, schema_of
from mlcc.importer.structure import (
    Body,
    ParsedNode,
    canonical_domain,
    check_closed,
    opsets_of,
    parse_function,
    parse_graph,
)

_NAMES_SHOWN = 3
_DATA_DEPENDENT = ("ImageDecoder",)


@dataclass(frozen=True, eq=False)
class Function:
    body: Body
    opsets: Mapping[str, int]
    defaults: Mapping[str, onnx.AttributeProto]

    @staticmethod
    def parse(proto: onnx.FunctionProto, opsets: Mapping[str, int]) -> Function:
        """`opsets` serve for the domains that the function does not import itself."""
        body = parse_function(proto)
        check_closed(body)
        defaults = {attribute.name: attribute for attribute in proto.attribute_proto}
        return Function(body, {**opsets, **opsets_of(proto)}, defaults)


class ParsedModel:
    def __init__(self, model: onnx.ModelProto, plugins: Plugins | None = None) -> None:
        self.plugins = plugins or Plugins()
        if not model.HasField("graph"):
            raise ModelError("not a valid ONNX model: it has no graph, so it is incomplete or of another format")
        self.opsets = opsets_of(model)
        self._graph, self.main = model.graph, parse_graph(model.graph)
        self._functions = {
            (canonical_domain(function.domain), function.name, function.overload): Function.parse(function, self.opsets)
            for function in model.functions
        }
        self._counts: dict[Body, int] = {}

    def function_for(self, step: ParsedNode) -> Function | None:
        """The model's own function that the step calls."""
        return self._functions.get((step.domain, step.op_type, step.proto.overload)) if self._functions else None

    def node_count(self, body: Body, depth: int = 0) -> int:
        """The number of nodes with functions inlined, and each subgraph counted once."""
        check_nesting(depth)
        if body not in self._counts:
            inner = (nested for step in body.steps for nested, _ in self._bodies(step, self.opsets))
            self._counts[body] = len(body.steps) + sum(self.node_count(nested, depth + 1) for nested in inner)
        return self._counts[body]

    def steps(self) -> Iterator[tuple[ParsedNode, bool]]:
        """Every node that is reached, once, other than calls, and whether mlcc itself or a plugin supports it."""
        pending: list[tuple[Body, Mapping[str, int]]] = [(self.main, self.opsets)]
        seen = {self.main}
        for body, opsets in pending:
            for step in body.steps:
                if self.function_for(step) is None:
                    schema = schema_of(step.domain, step.op_type, opsets.get(step.domain, 1))
                    is_built_in = (step.domain, step.op_type) in operators() or has_body(schema)
                    yield step, is_built_in or self.plugins.find(step.domain, step.op_type) is not None
                for inner, inner_opsets in self._bodies(step, opsets):
                    if inner not in seen:
                        seen.add(inner)
                        pending.append((inner, inner_opsets))

    def check(self) -> None:
        """Refuses what can be seen to be wrong without lowering anything."""
        if not self.main.outputs:
            raise ModelError("the graph has no outputs")
        if not all(isinstance(name, str) and name for name in (*self.main.inputs, *self.main.outputs)):
            raise ModelError("the name of an input or output is empty or is not UTF-8")
        check_closed(self.main)
        check_node_count(self.node_count(self.main))
        if not self.opsets:
            raise ModelError("the model imports no opset, so it is incomplete", hint="download or export it again")
        self._check_opset()
        check_numeric(self._graph, self.main)
        if unsupported := [step for step, supported in self.steps() if not supported]:
            raise _unsupported(unsupported)

    def _check_opset(self) -> None:
        newest = onnx.defs.onnx_opset_version()
        opset = self.opsets.get("", newest)
        if opset > newest or (opset < OLDEST_OPSET and not all(_is_unchanged(step, opset) for step, _ in self.steps())):
            hint = "upgrade the onnx package" if opset > newest else "convert the model with onnx.version_converter"
            raise ModelError(f"opset {opset} is not supported", needed=f"{OLDEST_OPSET} to {newest}", hint=hint)

    def _bodies(self, step: ParsedNode, opsets: Mapping[str, int]) -> Iterator[tuple[Body, Mapping[str, int]]]:
        yield from ((body, opsets) for body in step.bodies.values())
        if function := self.function_for(step):
            yield function.body, function.opsets


def _is_unchanged(step: ParsedNode, opset: int) -> bool:
    """Whether the operator means in this older opset what it means in the oldest supported one."""
    schema = schema_of(step.domain, step.op_type, OLDEST_OPSET)
    return bool(step.domain) or (schema is not None and schema.since_version <= opset)


def _unsupported(steps: list[ParsedNode]) -> ModelError:
    lines = []
    by_title: dict[str, list[str]] = {}
    for step in steps:
        by_title.setdefault(step.title, []).append(repr(step.name))
    for title, every in by_title.items():
        count, names = len(every), every[:_NAMES_SHOWN]
        more = f" and {count - len(names)} more" if count > len(names) else ""
        reason = " (the shape of its result depends on data)" if title in _DATA_DEPENDENT else ""
        lines.append(f"{title}{reason}: {', '.join(names)}{more}")
    return ModelError(
        f"{len(steps)} node(s) have unsupported operators",
        found=("\n" + " " * 10).join(lines),
        hint="define them in a --plugin (see docs/plugins.md), export the model without them, or cut them off with "
        "--from or --to; `mlcc inspect` lists every one",
    )
