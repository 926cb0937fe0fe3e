"""One pass over a model's main graph: declares its inputs, lowers its nodes and collects its outputs."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from mlcc.errors import InputError, ModelError
from mlcc.importer.dimensions import input_types, spell_type
from mlcc.importer.learning import Facts, input_checks, solve
from mlcc.importer.limits import check_port
from mlcc.importer.lowering import Value
from mlcc.importer.operators.random import count_run
from mlcc.importer.plugins.loading import Plugins
from mlcc.importer.program import ParsedModel
from mlcc.importer.tensors import TensorReader, code_of, dtype_of
from mlcc.importer.walker import Scope, Walker, in_context
from mlcc.ir import Array, DType, Graph, Node, Procedure, TensorType
from mlcc.ir import index as ix
from mlcc.ir.control import sizes_in, without_dead_steps
from mlcc.ir.index import Dim
from mlcc.options import Options

UPDATED = ".updated"  # Ends the name of an output with the next value of a running statistic.
_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initializer had to be listed as an input.


@dataclass(frozen=True)
class Attempt:
    graph: Graph
    notices: tuple[str, ...]


@dataclass(frozen=True)
class MainGraph:
    model: onnx.ModelProto
    reader: TensorReader
    options: Options
    constants: Mapping[str, Array]
    plugins: Plugins = field(default_factory=Plugins)
    meanings: Mapping[str, Dim] = field(default_factory=dict)  # Of axes whose names spell a wrong formula.
    state: Collection[str] = ()  # The inputs that will live in the context.
    variables: Mapping[str, Array] = field(default_factory=dict)  # Initializers that are to be inputs instead.

    def implied(self, labels: Collection[str]) -> dict[str, Dim]:
        """What the graph needs some of these variable sizes to be, in terms of the others."""
        try:
            graph = self.lower().graph
        except ModelError:
            return {}
        unknowns = [size for size in graph.sizes if size.name in labels]
        solutions = filter(None, (solve(check.difference, unknowns) for check in input_checks(graph)))
        return {size.name: dim for size, dim in solutions if {*unknowns}.isdisjoint(ix.leaves(dim))}

    def with_usual(self, usual: Mapping[str, int]) -> MainGraph:
        dims = {name: replace(size, usual=usual.get(name, size.usual)) for name, size in self.options.dims.items()}
        moved = {
            size.expression: replace(size, usual=usual.get(size.name, size.usual)).expression
            for size in sizes_in(tuple(self.meanings.values()))
        }
        meanings = {label: ix.substitute(dim, moved) for label, dim in self.meanings.items()}
        return replace(self, options=replace(self.options, dims=dims), meanings=meanings)

    def lower(self, facts: Facts | None = None) -> Attempt:
        program, facts = ParsedModel(self.model, self.plugins), facts or Facts()
        program.check()

        frozen: dict[str, None] = {}
        while True:  # Optional inputs that shapes turn out to depend on are constants in the next round.
            walker = Walker(program, self.reader, self.options)
            values, declared, notices = self._declare_inputs(walker, frozen, facts)
            results = walker.run(program.main, Scope(program.opsets, ChainMap(values)))
            if not walker.builder.values.defaults_used:
                break
            frozen.update(walker.builder.values.defaults_used)

        b, infos = walker.builder, self.model.graph.output
        outputs = {info.name: _checked_output(info, value) for info, value in zip(infos, results, strict=True)}
        for name, node in (*b.inputs.items(), *outputs.items()):
            check_port(name, node.type)
        outputs |= {name + UPDATED: b.updates[x] for name in self.variables if (x := b.inputs[name]) in b.updates}
        b.measurer.check_names()
        count_run(b)

        steps = tuple(b.steps.bodies[0].steps)
        procedure = without_dead_steps(Procedure(b.inputs, outputs, tuple(b.nodes), steps, declared, b.random_state))
        is_plain = all(isinstance(step, Node) for step in procedure.steps)

        notices += [f"input {name!r} is fixed at its default, because a shape depends on it" for name in frozen]
        graph = Graph(procedure.inputs, outputs, procedure.nodes) if is_plain else procedure
        return Attempt(graph, tuple(dict.fromkeys((*notices, *b.notices))))

    def _declare_inputs(
        self, walker: Walker, frozen: Collection[str], facts: Facts
    ) -> tuple[dict[str, Value | None], dict[str, TensorType], list[str]]:
        b, main, options = walker.builder, walker.program.main, self.options
        declared = {info.name: info for info in self.model.graph.input}
        values: dict[str, Value | None] = {}
        for name, array in self.constants.items():
            if name not in declared:
                raise InputError(f"{name!r} is not an input", needed=f"one of {list(declared)}")
            dtype = dtype_of(declared[name].type.tensor_type.elem_type)
            if array.dtype != dtype.numpy:
                raise InputError(f"input {name!r} has the wrong type", found=str(array.dtype), needed=str(dtype))
            values[name] = b.constant(np.array(array), dtype)

        freeze_all = options.freeze_initializers or self.model.ir_version < _FIRST_IR_WITH_DEFAULTS
        fixed = {
            *self.constants,
            *frozen,
            *self.variables,
            *(main.initializers.keys() & declared.keys() if freeze_all else ()),
        }
        inputs = [info for name, info in declared.items() if name not in fixed]
        options = replace(options, shapes={name: options.shapes[name] for name in options.shapes if name not in fixed})
        optional = (info.name for info in inputs if info.name in main.initializers)
        defaults = {name: self.reader.read(main.initializers[name]) for name in optional}
        types, notices = input_types(inputs, options, {name: x.shape for name, x in defaults.items()}, self.meanings)

        b.steps.declare(sizes_in((*types.values(), *facts.bindings.values())), facts.steps)
        for name, tensor in types.items():
            default = defaults.get(name)
            if default is not None and default.dtype != tensor.dtype.numpy:
                raise ModelError(f"the initializer of input {name!r} is {default.dtype}", needed=str(tensor.dtype))
            try:
                fits = default is not None and default.shape == tensor.shape
                values[name] = b.input(name, tensor.dtype, [*map(facts.apply, tensor.shape)], default if fits else None)
            except ModelError as error:
                raise in_context(error, f"input {name!r}") from error
        values |= {name: b.input(name, DType.of(x.dtype), x.shape) for name, x in self.variables.items()}
        b.state = {node for name, node in b.inputs.items() if name in self.state}
        return values, types, notices


def _checked_output(declared: onnx.ValueInfoProto, value: Value | None) -> Node:
    """Declared shapes are not compared: exporters and graph editors leave stale ones, which onnxruntime allows."""
    if not isinstance(value, Node):
        raise ModelError(f"output {declared.name!r} is not a dense tensor", found=spell_type(declared))
    if declared.type.tensor_type.elem_type not in (onnx.TensorProto.UNDEFINED, code_of(value.dtype)):
        message = f"output {declared.name!r} does not have its declared type"
        raise ModelError(message, found=str(value.type), needed=spell_type(declared))
    return value
