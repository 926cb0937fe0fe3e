"""Imports a whole model: its inputs, its graph and its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from mlcc.errors import MlccError, ModelError, ShapeError
from mlcc.importer.cut_inputs import apply_cut
from mlcc.importer.dimensions import formula_labels
from mlcc.importer.files import read_model
from mlcc.importer.gradients import choose_variables, running_statistics, with_gradients
from mlcc.importer.learning import input_checks, learn
from mlcc.importer.main_graph import Attempt, MainGraph
from mlcc.importer.plugins.loading import Plugins
from mlcc.importer.state import with_state
from mlcc.importer.tensors import TensorReader
from mlcc.importer.values import DataDependentError
from mlcc.importer.walker import in_context
from mlcc.ir import Array, Graph
from mlcc.ir.assumptions import nearest_allowed
from mlcc.options import DimensionRange, Options

_OPEN_RANGE = DimensionRange(0, 1, 1 << 20)  # For a size whose formula is to be found.


@dataclass(frozen=True)
class ImportedModel:
    graph: Graph  # A `Procedure`, unless the model is straight-line code with nothing to check.
    notices: tuple[str, ...]  # What was assumed, for the user to read.
    files: tuple[Path, ...]  # The model, its external data, and the plugins.
    # For training: initializers that are inputs of the graph. It learns the first, and has updates of the second.
    weights: Mapping[str, Array] = field(default_factory=dict)
    statistics: Mapping[str, Array] = field(default_factory=dict)


def import_model(
    source: Path | onnx.ModelProto, options: Options, *, constants: Mapping[str, Array] | None = None
) -> ImportedModel:
    """Lowers a model to the IR. The inputs named in `constants` become those values, and are inputs no more.

    If shapes depend on the values of shape-like inputs, the `DataDependentError` names those that the first node needs.
    """
    plugins = Plugins(options.plugins)
    with opened(source) as (model, path):
        model, options, cut_notices = apply_cut(model, options, lambda other: import_model(source, other).graph)
        reader = TensorReader(path)
        learns = options.gradient_of is not None or options.trains
        variables = choose_variables(model, reader, options.wrt) if learns else {}
        weights = {name: array for name, array in variables.items() if array is not None}
        statistics = running_statistics(model, reader) if options.trains else {}

        main = MainGraph(model, reader, options, constants or {}, plugins, variables=weights | statistics)
        main, state_notices = with_state(main)
        attempt = _using_assumptions(*_with_true_labels(main))
        graph = attempt.graph
        if options.gradient_of is not None:
            graph = with_gradients(graph, options.gradient_of, variables)
    notices = *cut_notices, *state_notices, *attempt.notices
    return ImportedModel(graph, notices, (path, *reader.files, *plugins.files) if path else (), weights, statistics)


def _with_true_labels(main: MainGraph) -> tuple[MainGraph, Attempt]:
    """An axis named `past + 1` is taken at its word, unless the model then needs an assumption or fails."""
    try:
        attempt = main.lower()
    except ShapeError:
        if mended := _relabelled(main):
            return mended
        raise
    return (input_checks(attempt.graph) and _relabelled(main)) or (main, attempt)


def _relabelled(main: MainGraph) -> tuple[MainGraph, Attempt] | None:
    """Leaves such axes open, to see what the graph itself needs them to be."""
    if not (labels := formula_labels(main.model.graph.input, main.options)):
        return None

    dims = {**main.options.dims, **dict.fromkeys(labels, _OPEN_RANGE)}
    if meanings := replace(main, options=replace(main.options, dims=dims)).implied(labels):
        with suppress(ModelError):
            mended = replace(main, meanings={**main.meanings, **meanings})
            return mended, mended.lower()
    return None


def _using_assumptions(main: MainGraph, attempt: Attempt) -> Attempt:
    """Imports the model again, at usual sizes that it allows and with what its checks guarantee."""
    if not input_checks(attempt.graph):
        return attempt

    usual = {size.name: size.usual for size in attempt.graph.sizes}
    moved = {
        name: value for name, value in nearest_allowed(attempt.graph, usual).items() if usual.get(name, value) != value
    }
    if moved:
        main = main.with_usual(moved)
        attempt = main.lower()

    facts = learn(input_checks(attempt.graph), attempt.graph.sizes)
    with suppress(ModelError):  # The first import stands, with its plainer addresses.
        attempt = main.lower(facts) if facts.bindings else attempt
    notices = (
        f"the usual {name!r} is taken as {value}, since the model cannot run at {usual[name]}"
        for name, value in moved.items()
    )
    return replace(attempt, notices=(*attempt.notices, *notices))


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
